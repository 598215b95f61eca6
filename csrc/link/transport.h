/* A duplex stream of bytes, as a channel needs it. */
#pragma once

#include "base/status.h"

#include <sys/uio.h>

/* No call on a stream waits longer, so that deadlines and signals are looked at this often. */
#define GW_TRANSPORT_SLICE_MS 50

typedef gw_status (*gw_summed_move)(void *context, void *memory, size_t size, uint32_t *checksum,
                                    size_t *moved, gw_error *error);

/* One thread may read while another writes. A call that can move nothing yet reports zero bytes;
 * a stream that has ended or failed returns GW_CLOSED. */
typedef struct {
    void *context;
    gw_status (*read)(void *context, void *target, size_t size, bool wait, size_t *moved,
                      gw_error *error);
    /* Takes one or two spans, and never waits. After zero bytes, the next call offers the same
     * bytes. */
    gw_status (*write)(void *context, struct iovec *spans, size_t count, size_t *moved,
                       gw_error *error);
    gw_status (*wait_writable)(void *context, bool or_readable, gw_error *error);
    /* NULL, unless this process copies the bytes itself. Then these are a `read` that waits and a
     * `write`, which continue a CRC32C in the same pass. */
    gw_summed_move read_summed;
    gw_summed_move write_summed;
} gw_transport;

/* The stream of a connected socket, which the caller still owns. `descriptor` must outlive it. */
GW_CHECKED gw_status gw_socket_transport(gw_transport *stream, int *descriptor, gw_error *error);
