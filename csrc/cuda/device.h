/* The inside of gw_device, and the part of the CUDA driver API that it uses. Handles are opaque
 * pointers, and a device address has the size and calling convention of a pointer. */
#pragma once

#include <pthread.h>

#include "base/symbols.h"
#include "cuda/cuda.h"
#include "cuda/threads.h"

/* The rows are those of base/symbols.h. Each returns a CUresult, which is 0 for success. */
#define GW_DRIVER_FUNCTIONS(X)                                                                     \
    X(initialize, cuInit, int, (unsigned flags))                                                   \
    X(error_text, cuGetErrorString, int, (int result, const char **text))                          \
    X(get_device, cuDeviceGet, int, (int *device, int ordinal))                                    \
    X(get_attribute, cuDeviceGetAttribute, int, (int *value, int attribute, int device))           \
    X(retain_context, cuDevicePrimaryCtxRetain, int, (void **context, int device))                 \
    X(push_context, cuCtxPushCurrent_v2, int, (void *context))                                     \
    X(pop_context, cuCtxPopCurrent_v2, int, (void **context))                                      \
    X(allocate_pinned, cuMemHostAlloc, int, (void **address, size_t size, unsigned flags))         \
    X(free_pinned, cuMemFreeHost, int, (void *address))                                            \
    X(download, cuMemcpyDtoHAsync_v2, int,                                                         \
      (void *target, const uint8_t *source, size_t size, void *stream))                            \
    X(upload, cuMemcpyHtoDAsync_v2, int,                                                           \
      (uint8_t *target, const void *source, size_t size, void *stream))                            \
    X(create_event, cuEventCreate, int, (void **event, unsigned flags))                            \
    X(destroy_event, cuEventDestroy_v2, int, (void *event))                                        \
    X(record_event, cuEventRecord, int, (void *event, void *stream))                               \
    X(wait_for_event, cuEventSynchronize, int, (void *event))                                      \
    X(wait_for_stream, cuStreamSynchronize, int, (void *stream))                                   \
    X(load_module, cuModuleLoadData, int, (void **module, const void *image))                      \
    X(get_kernel, cuModuleGetFunction, int, (void **kernel, void *module, const char *name))       \
    X(launch, cuLaunchKernel, int,                                                                 \
      (void *kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,          \
       unsigned block_y, unsigned block_z, unsigned shared_size, void *stream, void **arguments,   \
       void **extra))

enum {
    GW_CAPABILITY_MAJOR = 75, /* CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR */
    GW_CAPABILITY_MINOR = 76,
    GW_EVENT_WITHOUT_TIMING = 2, /* CU_EVENT_DISABLE_TIMING */
};

#define GW_KERNEL_CONSTANT(name) name##_kernel,
typedef enum {
    GW_DEVICE_KERNELS(GW_KERNEL_CONSTANT) GW_KERNEL_COUNT
} gw_kernel;

enum {
    GW_PINNED_SIZE = 1 << 20,
    GW_RING_CHUNKS = 3
};

/* The pinned chunks of one transfer. Each event follows the latest copy of its chunk. */
typedef struct gw_ring {
    uint8_t *memory;
    void *events[GW_RING_CHUNKS];
    struct gw_ring *next;
} gw_ring;

struct gw_device {
    struct {
        GW_DRIVER_FUNCTIONS(GW_FUNCTION_MEMBER)
    } driver;
    int handle;
    void *context;
    void *module;
    void *kernels[GW_KERNEL_COUNT];
    pthread_mutex_t rings_lock;
    gw_ring *idle_rings;
};

/* Turns a CUresult into a status. */
gw_status gw_check_result(gw_device *device, int result, const char *action, gw_error *error);

/* The halves of GW_DRIVER. */
gw_status gw_enter_context(gw_device *device, gw_error *error);
gw_status gw_leave_context(gw_device *device, int result, const char *action, gw_error *error);

/* Calls the driver in the device's context, and then restores the thread's own. The context is
 * entered for each call because handlers run between them, and may select another device. */
#define GW_DRIVER(device, error, function, ...)                                                    \
    (gw_enter_context((device), (error)) != GW_OK                                                  \
         ? GW_DEVICE                                                                               \
         : gw_leave_context((device), (device)->driver.function(__VA_ARGS__), #function, (error)))
