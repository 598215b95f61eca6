/* The kernels' entry points. The extension holds this source, and NVRTC compiles it on first use.
 */
#include "cuda/threads.h"

#define DEFINE_KERNEL(name)                                                                        \
    extern "C" __global__ void name(const gw_job job) {                                            \
        const uint64_t stride = (uint64_t)gridDim.x * blockDim.x;                                  \
        uint64_t thread = (uint64_t)blockIdx.x * blockDim.x + threadIdx.x;                         \
        for (; thread < job.threads; thread += stride) {                                           \
            name##_thread(&job, thread);                                                           \
        }                                                                                          \
    }

GW_DEVICE_KERNELS(DEFINE_KERNEL)
