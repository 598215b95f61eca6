/* Copies the kernels' source into this binary, for Python to compile with NVRTC. */
#include "cuda/cuda.h"

/* Starts a hidden symbol in read-only data. Mach-O spells that in its own way. */
#if defined(__APPLE__)
#define BEGIN_DATA(name)                                                                           \
    ".pushsection __TEXT,__const\n.globl _" name "\n.private_extern _" name "\n_" name ":\n"
#else
#define BEGIN_DATA(name) ".pushsection .rodata\n.globl " name "\n.hidden " name "\n" name ":\n"
#endif

/* Each file follows those that it includes. The paths are from the folder where the compiler runs.
 */
__asm__(BEGIN_DATA("gw_kernel_source") ".incbin \"csrc/base/dtype.h\"\n"
                                       ".incbin \"csrc/kernels/element.h\"\n"
                                       ".incbin \"csrc/cuda/threads.h\"\n"
                                       ".incbin \"csrc/cuda/kernels.cu\"\n"
                                       ".byte 0\n.popsection");
