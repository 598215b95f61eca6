#include "link/channel.h"

#include "kernels/kernels.h"

#include <sched.h>
#include <time.h>

/* Each direction's buffer has room for the largest header and fields. */
#define BUFFER_SIZE ((size_t)128 * 1024)
/* From this size on, copying a piece costs more than the system call that it would save. */
#define DIRECT_SIZE ((size_t)32 * 1024)

/* Waking a sleeping processor, whose caches have gone cold, takes about as long as a small step's
 * own work. So while a peer keeps answering within this many seconds, the reader stays awake. */
#define SPIN_SECONDS 500e-6

_Static_assert(BUFFER_SIZE >= GW_FRAME_HEADER_SIZE + GW_FRAME_MAX_FIELDS, "a head must fit");

typedef struct {
    double deadline;
    double next_interrupt;
    size_t moved;
} progress;

static double now(void) {
    struct timespec time;
    (void)clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + ((double)time.tv_nsec * 1e-9);
}

static progress start_progress(double seconds) {
    const double time = now();
    return (progress){.deadline = time + seconds,
                      .next_interrupt = time + (GW_TRANSPORT_SLICE_MS * 1e-3)};
}

static gw_status check_interrupt(gw_channel *channel, progress *state, double time,
                                 gw_error *error) {
    if (channel->interrupted == NULL || time < state->next_interrupt) {
        return GW_OK;
    }
    state->next_interrupt = time + (GW_TRANSPORT_SLICE_MS * 1e-3);
    return channel->interrupted(channel->interrupt_context, error);
}

/* Called between the attempts to move a frame that is not finished. */
static gw_status keep_going(gw_channel *channel, progress *state, size_t moved, const char *verb,
                            gw_error *error) {
    const double time = now();
    state->moved += moved;
    if (state->moved >= GW_CHANNEL_STRIDE) {
        state->moved = 0;
        state->deadline = time + channel->timeout;
    }
    if (time >= state->deadline) {
        return GW_FAIL(error, GW_TIMEOUT, "the peer stopped %s for %g s inside a message", verb,
                       channel->timeout);
    }
    return check_interrupt(channel, state, time, error);
}

gw_status gw_channel_open(gw_channel *channel, gw_error *error) {
    channel->inbound = (gw_inbound){
        .lock = PTHREAD_MUTEX_INITIALIZER, .data = malloc(BUFFER_SIZE), .capacity = BUFFER_SIZE};
    channel->outbound = (gw_outbound){.data = malloc(BUFFER_SIZE)};
    if (channel->inbound.data == NULL || channel->outbound.data == NULL) {
        return GW_FAIL(error, GW_MEMORY, "no memory for a connection's buffers");
    }
    return GW_OK;
}

void gw_channel_destroy(gw_channel *channel) {
    free(channel->inbound.data);
    free(channel->outbound.data);
    channel->inbound.data = NULL;
    channel->outbound.data = NULL;
}

/* Receiving. These run with the inbound lock held. */

static size_t buffered(const gw_inbound *inbound) {
    return inbound->end - inbound->start;
}

/* A stream reports its end once, perhaps to a sender that reads ahead, so the end is kept. */
static gw_status pull(gw_channel *channel, void *target, size_t size, bool wait, uint32_t *checksum,
                      size_t *moved, gw_error *error) {
    gw_inbound *inbound = &channel->inbound;
    *moved = 0;
    if (inbound->ended) {
        *error = inbound->ending;
        return GW_CLOSED;
    }
    const gw_transport *stream = &channel->stream;
    const gw_status status =
        checksum == NULL
            ? stream->read(stream->context, target, size, wait, moved, error)
            : stream->read_summed(stream->context, target, size, checksum, moved, error);
    if (status == GW_CLOSED) {
        inbound->ended = true;
        inbound->ending = *error;
    }
    return status;
}

static void compact(gw_inbound *inbound) {
    memmove(inbound->data, inbound->data + inbound->start, buffered(inbound));
    inbound->end -= inbound->start;
    inbound->start = 0;
}

static bool resize(gw_inbound *inbound, size_t capacity) {
    uint8_t *data = realloc(inbound->data, capacity);
    if (data == NULL) {
        return false;
    }
    inbound->data = data;
    inbound->capacity = capacity;
    return true;
}

/* Reads at most `size` more bytes into a buffer that holds less than a head. */
static gw_status fill(gw_channel *channel, size_t size, bool wait, size_t *moved, gw_error *error) {
    gw_inbound *inbound = &channel->inbound;
    compact(inbound);
    if (inbound->capacity > BUFFER_SIZE) {
        (void)resize(inbound, BUFFER_SIZE);
    }
    size = gw_min(size, inbound->capacity - inbound->end);
    GW_TRY(pull(channel, inbound->data + inbound->end, size, wait, NULL, moved, error));
    inbound->end += *moved;
    return GW_OK;
}

static gw_status read_body(gw_channel *channel, uint8_t *target, uint64_t size, uint32_t *checksum,
                           gw_error *error) {
    gw_inbound *inbound = &channel->inbound;
    if (size > inbound->body_left) {
        return GW_FAIL(error, GW_FORMAT, "a message is longer than its frame");
    }
    progress state = start_progress(channel->timeout);
    while (size > 0) {
        size_t taken = gw_min(size, buffered(inbound));
        size_t moved = 0;
        if (taken > 0) {
            if (checksum != NULL) {
                *checksum =
                    gw_copy_crc32c(*checksum, target, inbound->data + inbound->start, taken);
            } else if (target != NULL) {
                memcpy(target, inbound->data + inbound->start, taken);
            }
            inbound->start += taken;
        } else if (target != NULL && size >= DIRECT_SIZE) {
            GW_TRY(pull(channel, target, size, true, checksum, &moved, error));
            taken = moved;
        } else {
            GW_TRY(fill(channel, DIRECT_SIZE, true, &moved, error));
        }
        target = target == NULL ? NULL : target + taken;
        size -= taken;
        inbound->body_left -= taken;
        if (size > 0) {
            GW_TRY(keep_going(channel, &state, moved, "sending", error));
        }
    }
    return GW_OK;
}

static gw_status take_head(gw_channel *channel, bool *arrived, gw_frame *frame, uint8_t *fields,
                           gw_error *error) {
    gw_inbound *inbound = &channel->inbound;
    const uint8_t *header = inbound->data + inbound->start;
    if (buffered(inbound) < GW_FRAME_HEADER_SIZE) {
        return gw_frame_check_start(header, buffered(inbound), error);
    }
    GW_TRY(gw_frame_parse(frame, header, channel->max_body_size, error));
    const size_t head_size = GW_FRAME_HEADER_SIZE + (size_t)frame->fields_size;
    if (buffered(inbound) < head_size) {
        return GW_OK;
    }
    memcpy(fields, header + GW_FRAME_HEADER_SIZE, frame->fields_size);
    GW_TRY(gw_frame_check_fields(frame, fields, error));
    inbound->start += head_size;
    inbound->body_left = frame->body_size;
    *arrived = true;
    return GW_OK;
}

static gw_status next_head(gw_channel *channel, double seconds, bool *arrived, gw_frame *frame,
                           uint8_t *fields, gw_error *error) {
    GW_TRY(read_body(channel, NULL, channel->inbound.body_left, NULL, error));
    GW_TRY(take_head(channel, arrived, frame, fields, error));
    progress state = start_progress(seconds);
    const double quick_until = state.deadline - seconds + SPIN_SECONDS;
    bool spins = channel->may_spin && channel->inbound.came_quickly;
    while (!*arrived) {
        size_t moved = 0;
        GW_TRY(fill(channel, 2 * DIRECT_SIZE, seconds > 0 && !spins, &moved, error));
        GW_TRY(take_head(channel, arrived, frame, fields, error));
        const double time = now();
        if (seconds > 0) {
            channel->inbound.came_quickly = time < quick_until;
        }
        if (*arrived || time >= state.deadline) {
            break;
        }
        spins = spins && time < quick_until;
        if (spins) {
            (void)sched_yield();
        }
        GW_TRY(check_interrupt(channel, &state, time, error));
    }
    return GW_OK;
}

gw_status gw_channel_next(gw_channel *channel, double seconds, bool *arrived, gw_frame *frame,
                          uint8_t *fields, gw_error *error) {
    *arrived = false;
    (void)pthread_mutex_lock(&channel->inbound.lock);
    const gw_status status = next_head(channel, seconds, arrived, frame, fields, error);
    (void)pthread_mutex_unlock(&channel->inbound.lock);
    return status;
}

gw_status gw_channel_read(gw_channel *channel, void *target, size_t size, gw_error *error) {
    return gw_channel_read_summed(channel, target, size, NULL, error);
}

gw_status gw_channel_read_summed(gw_channel *channel, void *target, size_t size, uint32_t *checksum,
                                 gw_error *error) {
    (void)pthread_mutex_lock(&channel->inbound.lock);
    const gw_status status = read_body(channel, target, size, checksum, error);
    (void)pthread_mutex_unlock(&channel->inbound.lock);
    return status;
}

/* Sending. */

static bool make_room(gw_channel *channel) {
    gw_inbound *inbound = &channel->inbound;
    if (inbound->end < inbound->capacity) {
        return true;
    }
    if (inbound->start >= inbound->capacity / 2) {
        compact(inbound);
        return true;
    }
    const uint64_t most = gw_min(channel->max_body_size, GW_MAX_SIZE) + BUFFER_SIZE;
    return buffered(inbound) < most && resize(inbound, 2 * inbound->capacity);
}

/* First takes what the peer has sent, in case it too is waiting to write. A receiver that holds the
 * lock does that itself. */
static gw_status wait_to_write(gw_channel *channel, gw_error *error) {
    gw_inbound *inbound = &channel->inbound;
    bool listening = false;
    size_t heard = 0;
    gw_status status = GW_OK;
    if (pthread_mutex_trylock(&inbound->lock) == 0) {
        listening = make_room(channel);
        if (listening) {
            status = pull(channel, inbound->data + inbound->end, inbound->capacity - inbound->end,
                          false, NULL, &heard, error);
            inbound->end += heard;
        }
        (void)pthread_mutex_unlock(&inbound->lock);
    }
    GW_TRY(status);
    const gw_transport *stream = &channel->stream;
    return heard > 0 ? GW_OK : stream->wait_writable(stream->context, listening, error);
}

/* Sends what is buffered, and then `size` bytes of `source`, which `checksum` covers unless NULL.
 */
static gw_status flush(gw_channel *channel, const void *source, size_t size, uint32_t *checksum,
                       gw_error *error) {
    const gw_transport *stream = &channel->stream;
    struct iovec spans[] = {{channel->outbound.data, channel->outbound.size},
                            {(void *)source, size}};
    channel->outbound.size = 0;
    progress state = start_progress(channel->timeout);
    for (;;) {
        const size_t first = spans[0].iov_len == 0 ? 1 : 0;
        size_t moved = 0;
        const size_t count = checksum == NULL ? 2 - first : 1;
        GW_TRY(checksum == NULL || first == 0
                   ? stream->write(stream->context, spans + first, count, &moved, error)
                   : stream->write_summed(stream->context, spans[1].iov_base, spans[1].iov_len,
                                          checksum, &moved, error));
        for (size_t index = first, left = moved; index < 2 && left > 0; index++) {
            const size_t part = gw_min(left, spans[index].iov_len);
            spans[index].iov_base = (uint8_t *)spans[index].iov_base + part;
            spans[index].iov_len -= part;
            left -= part;
        }
        if (spans[0].iov_len + spans[1].iov_len == 0) {
            return GW_OK;
        }
        if (moved == 0) {
            GW_TRY(wait_to_write(channel, error));
        }
        GW_TRY(keep_going(channel, &state, moved, "receiving", error));
    }
}

gw_status gw_channel_begin(gw_channel *channel, const gw_frame *frame, const void *fields,
                           gw_error *error) {
    gw_outbound *outbound = &channel->outbound;
    if (outbound->body_left > 0) {
        return GW_FAIL(error, GW_CLOSED, "an earlier message was left unfinished");
    }
    gw_frame_write(outbound->data, frame, fields);
    memcpy(outbound->data + GW_FRAME_HEADER_SIZE, fields, frame->fields_size);
    outbound->size = GW_FRAME_HEADER_SIZE + (size_t)frame->fields_size;
    outbound->body_left = frame->body_size;
    return frame->body_size == 0 ? flush(channel, NULL, 0, NULL, error) : GW_OK;
}

gw_status gw_channel_write(gw_channel *channel, const void *source, size_t size, gw_error *error) {
    return gw_channel_write_summed(channel, source, size, NULL, error);
}

gw_status gw_channel_write_summed(gw_channel *channel, const void *source, size_t size,
                                  uint32_t *checksum, gw_error *error) {
    gw_outbound *outbound = &channel->outbound;
    if (size > outbound->body_left) {
        return GW_FAIL(error, GW_FORMAT, "a message is longer than its frame");
    }
    if (size == 0) {
        return GW_OK;
    }
    const bool is_large = size >= DIRECT_SIZE || size > BUFFER_SIZE - outbound->size;
    if (checksum != NULL || is_large || size == outbound->body_left) {
        GW_TRY(flush(channel, source, size, checksum, error));
    } else {
        memcpy(outbound->data + outbound->size, source, size);
        outbound->size += size;
    }
    outbound->body_left -= size;
    return GW_OK;
}
