#include "kernels/table.h"

#if defined(__aarch64__)
void gw_use_neon(gw_kernel_table *table) {
    (void)table;
}
#endif
