// Which of a library's architectures a card runs.
#pragma once

#include <cstdlib>
#include <cstring>

#include "byoc/host/driver.h"

namespace byoc {

// The place of the newest that `device` runs, in a list such as "sm_80,sm_90a", the oldest first.
// Code for one with a suffix runs on that card alone, and other code on every later one too.
inline int pick_arch(const char* target, const Device& device) {
  int picked = -1, place = 0;
  for (const char* at = target; (at = std::strchr(at, '_')); ++place) {
    char* suffix;
    const long capability = std::strtol(++at, &suffix, 10);
    if (*suffix == 'a' ? device.capability == capability : device.capability >= capability) {
      picked = place;
    }
  }
  if (picked < 0) throw wrong_card(target, device);
  return picked;
}

}  // namespace byoc
