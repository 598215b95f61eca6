/* A stand-in for libcuda whose device memory is the host's, and whose kernels are loops over the
 * real per-thread code. It is stricter than a GPU: queued work runs only when it is waited for, so
 * a missing wait gives wrong bytes every time. Each thread has its own queue and context. */
#include "host_driver.h"

#include <elf.h>
#include <stdlib.h>

#include "base/checked.h"
#include "cuda/device.h"

int host_driver_capability = 90;
int host_driver_eager;
int host_driver_calls_to_failure;
int host_driver_broken_kernel = -1;
atomic_long host_driver_resources;
atomic_long host_driver_pinnings;
atomic_long host_driver_launches;
atomic_long host_driver_bytes_moved;
void *_Atomic host_driver_last_stream;

enum {
    INVALID_VALUE = 1,
    INVALID_CONTEXT = 201,
    NOT_FOUND = 500,
    UNKNOWN = 999,
    QUEUE_CAPACITY = 64
};

typedef struct {
    const char *name;
    void (*thread)(const gw_job *job, uint64_t index);
} kernel_entry;

#define KERNEL_ENTRY(name) {#name, name##_thread},
static kernel_entry kernels[] = {GW_DEVICE_KERNELS(KERNEL_ENTRY)};

/* A launch if `kernel` is set, and otherwise a copy. */
typedef struct {
    void *stream;
    const kernel_entry *kernel;
    gw_job job;
    void *target;
    const void *source;
    size_t size;
} work;

static _Thread_local work queue[QUEUE_CAPACITY];
static _Thread_local size_t queued;
static _Thread_local size_t finished;
static _Thread_local int context_depth;

size_t host_driver_pending(void) {
    return queued - finished;
}

#define DECLARE(member, symbol, result, parameters) result symbol parameters;
GW_DRIVER_FUNCTIONS(DECLARE)

static bool is_time_to_fail(void) {
    if (host_driver_calls_to_failure == 0) {
        return false;
    }
    return --host_driver_calls_to_failure == 0;
}

#define MAY_FAIL()                                                                                 \
    do {                                                                                           \
        if (context_depth != 1) {                                                                  \
            return INVALID_CONTEXT;                                                                \
        }                                                                                          \
        if (is_time_to_fail()) {                                                                   \
            return UNKNOWN;                                                                        \
        }                                                                                          \
    } while (0)

static void finish(size_t position) {
    for (; finished < position; finished++) {
        const work *next = &queue[finished % QUEUE_CAPACITY];
        if (next->kernel == NULL) {
            memcpy(next->target, next->source, next->size);
        } else if (next->kernel - kernels != host_driver_broken_kernel) {
            /* Backwards, since threads may not count on an order. */
            for (uint64_t thread = next->job.threads; thread-- > 0;) {
                next->kernel->thread(&next->job, thread);
            }
        }
    }
}

static int enqueue(work next) {
    MAY_FAIL();
    if (queued - finished == QUEUE_CAPACITY) {
        finish(finished + 1);
    }
    host_driver_last_stream = next.stream;
    host_driver_bytes_moved += (long)next.size;
    queue[queued++ % QUEUE_CAPACITY] = next;
    if (host_driver_eager) {
        finish(queued);
    }
    return 0;
}

static int acquire(void **resource, size_t size) {
    MAY_FAIL();
    *resource = memset(malloc(size), 0xCD, size);
    host_driver_resources++;
    return 0;
}

static int release(void *resource) {
    free(resource);
    host_driver_resources--;
    return 0;
}

int cuInit(unsigned flags) {
    return flags == 0 ? 0 : INVALID_VALUE;
}

int cuGetErrorString(int result, const char **text) {
    *text = result == UNKNOWN ? "injected failure" : NULL;
    return *text != NULL ? 0 : INVALID_VALUE;
}

int cuDeviceGet(int *device, int ordinal) {
    *device = ordinal;
    return ordinal == 0 ? 0 : INVALID_VALUE;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = attribute == GW_CAPABILITY_MAJOR ? host_driver_capability / 10
                                              : host_driver_capability % 10;
    return device == 0 ? 0 : INVALID_VALUE;
}

int cuDevicePrimaryCtxRetain(void **context, int device) {
    *context = kernels;
    host_driver_resources++;
    return device == 0 ? 0 : INVALID_VALUE;
}

int cuCtxPushCurrent_v2(void *context) {
    context_depth++;
    return context == kernels ? 0 : INVALID_CONTEXT;
}

int cuCtxPopCurrent_v2(void **context) {
    *context = kernels;
    return --context_depth == 0 ? 0 : INVALID_CONTEXT;
}

int cuMemHostAlloc(void **address, size_t size, unsigned flags) {
    host_driver_pinnings++;
    return flags == 0 ? acquire(address, size) : INVALID_VALUE;
}

int cuMemFreeHost(void *address) {
    return release(address);
}

int cuMemcpyDtoHAsync_v2(void *target, const uint8_t *source, size_t size, void *stream) {
    return enqueue((work){.stream = stream, .target = target, .source = source, .size = size});
}

int cuMemcpyHtoDAsync_v2(uint8_t *target, const void *source, size_t size, void *stream) {
    return cuMemcpyDtoHAsync_v2(target, source, size, stream);
}

int cuEventCreate(void **event, unsigned flags) {
    return flags == GW_EVENT_WITHOUT_TIMING ? acquire(event, sizeof(size_t)) : INVALID_VALUE;
}

int cuEventDestroy_v2(void *event) {
    return release(event);
}

/* An event on another stream than the work waits for none of it. */
static size_t position_of(void *stream) {
    return queued > 0 && queue[(queued - 1) % QUEUE_CAPACITY].stream == stream ? queued : 0;
}

int cuEventRecord(void *event, void *stream) {
    MAY_FAIL();
    *(size_t *)event = position_of(stream);
    return 0;
}

int cuEventSynchronize(void *event) {
    MAY_FAIL();
    finish(*(size_t *)event);
    return 0;
}

int cuStreamSynchronize(void *stream) {
    finish(position_of(stream));
    return 0;
}

/* The image is NVRTC's real output: an ELF file, with the compute capability among its flags. */
int cuModuleLoadData(void **module, const void *image) {
    const Elf64_Ehdr *header = image;
    const unsigned capability =
        (header->e_flags >> (header->e_ident[EI_ABIVERSION] < 8 ? 0 : 8)) & 0xFF;
    if (header->e_machine != EM_CUDA || capability != (unsigned)host_driver_capability) {
        return INVALID_VALUE;
    }
    const Elf64_Shdr *sections = (const void *)((const char *)image + header->e_shoff);
    const Elf64_Shdr *names = &sections[header->e_shstrndx];
    const int result = acquire(module, sizeof(size_t) + names->sh_size);
    if (result == 0) {
        *(size_t *)*module = names->sh_size;
        memcpy((size_t *)*module + 1, (const char *)image + names->sh_offset, names->sh_size);
    }
    return result;
}

int cuModuleGetFunction(void **kernel, void *module, const char *name) {
    const size_t *section_names = module;
    if (memmem(section_names + 1, *section_names, name, strlen(name) + 1) == NULL) {
        return NOT_FOUND;
    }
    for (size_t index = 0; index < GW_COUNT_OF(kernels); index++) {
        if (strcmp(kernels[index].name, name) == 0) {
            *kernel = &kernels[index];
            return 0;
        }
    }
    return NOT_FOUND;
}

int cuLaunchKernel(void *kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                   unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_size,
                   void *stream, void **arguments, void **extra) {
    if (grid_x == 0 || block_x == 0 || block_x > 1024 || grid_y * grid_z * block_y * block_z != 1 ||
        shared_size != 0 || extra != NULL) {
        return INVALID_VALUE;
    }
    host_driver_launches++;
    return enqueue((work){.stream = stream, .kernel = kernel, .job = *(gw_job *)arguments[0]});
}
