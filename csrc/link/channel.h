/* Frames over a stream, with every wait bounded. A channel knows nothing of what frames mean.
 *
 * One thread may send while another receives. Large bodies go from the caller's memory to the
 * stream and from the stream to the caller's memory; small ones share a system call with their
 * header. A sender that has to wait keeps reading, so two peers that send at once both finish.
 *
 * After a failure inside a frame, that direction of the channel is of no more use. */
#pragma once

#include "link/frame.h"
#include "link/transport.h"

#include <pthread.h>

/* A frame in motion has stalled when fewer bytes than this move in one timeout. */
#define GW_CHANNEL_STRIDE ((size_t)64 * 1024)

/* Bytes read from the stream and not yet handed on are data[start, end). */
typedef struct {
    pthread_mutex_t lock;
    uint8_t *data;
    size_t start;
    size_t end;
    size_t capacity;
    uint64_t body_left;
    bool came_quickly; /* The latest frame that was waited for. */
    bool ended;
    gw_error ending;
} gw_inbound;

typedef struct {
    uint8_t *data;
    size_t size;
    uint64_t body_left;
} gw_outbound;

typedef struct {
    gw_transport stream;
    double timeout;         /* In seconds. */
    uint64_t max_body_size; /* Of a received frame. It also bounds what a sender reads ahead. */
    /* Called while waiting, unless NULL. A failure ends the wait. */
    gw_status (*interrupted)(void *context, gw_error *error);
    void *interrupt_context;
    bool may_spin; /* A read that finds nothing is cheap, and holds up no other thread. */
    gw_inbound inbound;
    gw_outbound outbound;
} gw_channel;

/* Prepares a channel whose other members the caller has set. Destroy it even if this fails. */
GW_CHECKED gw_status gw_channel_open(gw_channel *channel, gw_error *error);
void gw_channel_destroy(gw_channel *channel);

/* Starts a frame, which is on its way once `frame->body_size` bytes have been written. */
GW_CHECKED gw_status gw_channel_begin(gw_channel *channel, const gw_frame *frame,
                                      const void *fields, gw_error *error);
/* Here and in a read, the span may have a checksum only if the stream `sums`. */
GW_CHECKED gw_status gw_channel_write(gw_channel *channel, gw_io_span source, gw_error *error);

/* Waits up to `seconds` for the next frame's header and fields, after skipping any unread body.
 * `fields` has room for GW_FRAME_MAX_FIELDS bytes. A wait that ends with `*arrived` false, or is
 * interrupted, consumes nothing of that frame and can be repeated. */
GW_CHECKED gw_status gw_channel_next(gw_channel *channel, double seconds, bool *arrived,
                                     gw_frame *frame, uint8_t *fields, gw_error *error);

/* Fills `target` from the current frame's body. */
GW_CHECKED gw_status gw_channel_read(gw_channel *channel, gw_io_span target, gw_error *error);
