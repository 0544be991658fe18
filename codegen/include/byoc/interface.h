/* What the C interfaces of all folders from `byoc codegen` have in common. */
#ifndef BYOC_INTERFACE_H
#define BYOC_INTERFACE_H

#include <stdint.h>

/* Raised by one whenever the order or the meaning of parameters or statuses changes. */
#define BYOC_INTERFACE_VERSION 1

#define BYOC_API __attribute__((visibility("default")))

typedef enum byoc_status {
  BYOC_OK = 0,           /* The work is in the stream. */
  BYOC_BAD_ARGUMENT = 1, /* A pointer, a size or the device's number is refused. */
  BYOC_WRONG_CARD = 2,   /* The library has no code for this card. */
  BYOC_FAILED = 3        /* The driver is missing, or it reported an error. */
} byoc_status;

#endif
