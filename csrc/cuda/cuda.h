/* Moves and codes tensors that live on an NVIDIA GPU.
 *
 * The driver and NVRTC are found at run time, so building needs no CUDA. Bytes cross
 * the bus through a small ring of pinned chunks (transfer.c), so that one chunk is checksummed
 * or written while the next is in flight. The codecs' kernels are compiled at first use
 * (by `_format.nvrtc`) from the same per-element code as the host's reference. Python's
 * `_format.devices` trusts neither until it has given the host's bytes on that device.
 *
 * A gw_device owns its pinned chunks and kernels. The caller owns the stream and all device
 * memory that it passes. All work is queued on that stream, behind what is already there. Every
 * function may be called from any thread, except as noted. */
#pragma once

#include "base/callbacks.h"
#include "codecs/codec.h"

/* A GPU's primary context, which torch uses too, with its pinned buffers and kernels. */
typedef struct gw_device gw_device;

typedef struct {
    gw_device *device;
    void *stream; /* A CUstream. NULL is the default stream. */
} gw_queue;

/* `driver` is the path of libcuda. The device stays open until the process ends. */
GW_CHECKED gw_status gw_device_open(const char *driver, int ordinal, gw_device **opened,
                                    gw_error *error);

/* Both go through pinned chunks: one crosses the bus while `handle` works on another. Nothing is in
 * flight when they return, even with an error. */
GW_CHECKED gw_status gw_download(gw_queue queue, const uint8_t *source, uint64_t size,
                                 gw_piece_handler handle, void *context, gw_error *error);
GW_CHECKED gw_status gw_upload(gw_queue queue, uint8_t *target, uint64_t size,
                               gw_piece_handler handle, void *context, gw_error *error);

/* The same, with host memory at the other end. */
GW_CHECKED gw_status gw_copy_to_host(gw_queue queue, void *target, const uint8_t *source,
                                     uint64_t size, gw_error *error);
GW_CHECKED gw_status gw_copy_to_device(gw_queue queue, uint8_t *target, const void *source,
                                       uint64_t size, gw_error *error);

/* The text of kernels.cu, after that of the headers that it includes. */
extern const char gw_kernel_source[] __attribute__((visibility("hidden")));

/* Gives the device's compute capability, such as 90 for sm_90. */
GW_CHECKED gw_status gw_device_capability(gw_device *device, int *capability, gw_error *error);

/* `image` is that source, compiled to a cubin for the device. One thread calls this, once, before
 * any calls the functions below. */
GW_CHECKED gw_status gw_device_load_kernels(gw_device *device, const void *image, gw_error *error);

/* The bytes of device memory that coding needs: the block at its start, then working space. */
uint64_t gw_device_workspace(gw_coding coding);

/* Leaves the block of `*size` bytes at the start of `workspace`, which is aligned to 16 bytes. */
GW_CHECKED gw_status gw_device_encode(gw_queue queue, gw_coding coding, uint8_t *workspace,
                                      const uint8_t *elements, uint64_t *size, gw_error *error);

/* Decodes the block at the start of `workspace`, which has passed gw_check_coding. It returns when
 * the work is queued. */
GW_CHECKED gw_status gw_device_decode(gw_queue queue, gw_coding coding, uint8_t *elements,
                                      uint8_t *workspace, uint64_t size, gw_error *error);
