/* A duplex stream of bytes, as a channel needs it. */
#pragma once

#include "base/status.h"
#include "kernels/kernels.h"

/* No call on a stream waits longer, so that deadlines and signals are looked at this often. */
#define GW_TRANSPORT_SLICE_MS 50

/* Bytes to move. Unless `checksum` is NULL, it is a CRC32C to continue over them. */
typedef struct {
    uint8_t *data;
    size_t size;
    uint32_t *checksum;
} gw_io_span;

/* One thread may read while another writes. A call that can move nothing yet reports zero bytes;
 * a stream that has ended or failed returns GW_CLOSED. */
typedef struct {
    void *context;
    gw_status (*read)(void *context, gw_io_span target, bool wait, size_t *moved, gw_error *error);
    /* Never waits. One of the spans may be empty. After zero bytes, the next call offers the same
     * bytes. */
    gw_status (*write)(void *context, const gw_io_span spans[2], size_t *moved, gw_error *error);
    gw_status (*wait_writable)(void *context, bool or_readable, gw_error *error);
    /* Whether it takes spans with checksums, which it can if this process copies the bytes. */
    bool sums;
} gw_transport;

static inline void gw_copy_summed(void *target, const void *source, size_t size,
                                  uint32_t *checksum) {
    if (checksum == NULL) {
        memcpy(target, source, size);
    } else {
        *checksum = gw_copy_crc32c(*checksum, target, source, size);
    }
}

/* The stream of a connected socket, which the caller still owns. `descriptor` must outlive it. */
GW_CHECKED gw_status gw_socket_transport(gw_transport *stream, int *descriptor, gw_error *error);
