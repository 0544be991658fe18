/* A caller of version 1 of the interface: y = relu(x @ w), with x of (n, 64) and w of (64, 32).
 * It prints what each call answers. No pointer is read. */
#include <stdio.h>

#include "small_kernels.h"

#define AT(megabytes) ((char*)0x7f0000000000 + ((long)(megabytes) << 20))

static void call(const char* name, const void* x, void* y, int64_t rows, int device) {
  const byoc_status status = small_fused_cutlass_matmul_0(x, AT(100), y, rows, device, NULL);
  const char* why = status == BYOC_OK ? "" : small_last_error();
  printf("{\"case\": \"%s\", \"status\": %d, \"why\": \"", name, status);
  for (; *why; ++why) printf("%02x", (unsigned char)*why);
  printf("\"}\n");
  fflush(stdout);
}

int main(void) {
  if (small_interface_version() != 1 || BYOC_INTERFACE_VERSION != 1) return 1;
  call("good", AT(0), AT(1), 100, 0);
  call("empty", NULL, NULL, 0, 0);
  call("adjacent", AT(0), AT(0) + 100 * 64 * 2, 100, 0);
  call("null", NULL, AT(1), 100, 0);
  call("unaligned", AT(0), AT(1) + 2, 100, 0);
  call("negative", AT(0), AT(1), -1, 0);
  call("huge", AT(0), AT(1), INT64_MAX, 0);
  call("overlapping", AT(0), AT(0) + 100 * 64 * 2 - 16, 100, 0);
  call("past the kernel's limit", AT(200), AT(1 << 20), (int64_t)1 << 31, 0);
  call("no device", AT(0), AT(1), 100, -1);
  call("absent card", AT(0), AT(1), 100, 2);
  call("old card", AT(0), AT(1), 100, 1);
  return 0;
}
