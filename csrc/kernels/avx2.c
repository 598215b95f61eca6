#include "kernels/table.h"

#if defined(__x86_64__)
void gw_use_avx2(gw_kernel_table *table) {
    (void)table;
}
#endif
