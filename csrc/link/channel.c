#include "link/channel.h"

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
    GW_FAIL_IF(time >= state->deadline, error, GW_TIMEOUT,
               "the peer stopped %s for %g s inside a message", verb, channel->timeout);
    return check_interrupt(channel, state, time, error);
}

gw_status gw_channel_open(gw_channel *channel, gw_error *error) {
    channel->inbound = (gw_inbound){
        .lock = PTHREAD_MUTEX_INITIALIZER, .data = malloc(BUFFER_SIZE), .capacity = BUFFER_SIZE};
    channel->outbound = (gw_outbound){.data = malloc(BUFFER_SIZE)};
    GW_FAIL_IF(channel->inbound.data == NULL || channel->outbound.data == NULL, error, GW_MEMORY,
               "no memory for a connection's buffers");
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
static gw_status pull(gw_channel *channel, gw_io_span target, bool wait, size_t *moved,
                      gw_error *error) {
    gw_inbound *inbound = &channel->inbound;
    *moved = 0;
    if (inbound->ended) {
        *error = inbound->ending;
        return GW_CLOSED;
    }
    const gw_transport *stream = &channel->stream;
    const gw_status status = stream->read(stream->context, target, wait, moved, error);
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

/* Reads at most `size` more bytes into the room that the buffer has. */
static gw_status append(gw_channel *channel, size_t size, bool wait, size_t *moved,
                        gw_error *error) {
    gw_inbound *inbound = &channel->inbound;
    size = gw_min(size, inbound->capacity - inbound->end);
    GW_TRY(
        pull(channel, (gw_io_span){inbound->data + inbound->end, size, NULL}, wait, moved, error));
    inbound->end += *moved;
    return GW_OK;
}

/* The same, for a buffer that holds less than a head. */
static gw_status fill(gw_channel *channel, size_t size, bool wait, size_t *moved, gw_error *error) {
    compact(&channel->inbound);
    if (channel->inbound.capacity > BUFFER_SIZE) {
        (void)resize(&channel->inbound, BUFFER_SIZE);
    }
    return append(channel, size, wait, moved, error);
}

static void advance(gw_io_span *span, size_t size) {
    span->data = span->data == NULL ? NULL : span->data + size;
    span->size -= size;
}

/* A target without `data` discards the bytes. */
static gw_status read_body(gw_channel *channel, gw_io_span target, gw_error *error) {
    gw_inbound *inbound = &channel->inbound;
    GW_FAIL_IF(target.size > inbound->body_left, error, GW_FORMAT,
               "a message is longer than its frame");
    progress state = start_progress(channel->timeout);
    while (target.size > 0) {
        size_t taken = gw_min(target.size, buffered(inbound));
        size_t moved = 0;
        if (taken > 0) {
            if (target.data != NULL) {
                gw_copy_summed(target.data, inbound->data + inbound->start, taken, target.checksum);
            }
            inbound->start += taken;
        } else if (target.data != NULL && target.size >= DIRECT_SIZE) {
            GW_TRY(pull(channel, target, true, &moved, error));
            taken = moved;
        } else {
            GW_TRY(fill(channel, DIRECT_SIZE, true, &moved, error));
        }
        advance(&target, taken);
        inbound->body_left -= taken;
        if (target.size > 0) {
            GW_TRY(keep_going(channel, &state, moved, "sending", error));
        }
    }
    return GW_OK;
}

static gw_status take_head(gw_channel *channel, bool *arrived, gw_frame *frame, uint8_t *fields,
                           gw_error *error) {
    gw_inbound *inbound = &channel->inbound;
    const uint8_t *head = inbound->data + inbound->start;
    GW_TRY(gw_frame_parse(frame, arrived, head, buffered(inbound), channel->max_body_size, error));
    if (*arrived) {
        memcpy(fields, head + GW_FRAME_HEADER_SIZE, frame->fields_size);
        inbound->start += GW_FRAME_HEADER_SIZE + (size_t)frame->fields_size;
        inbound->body_left = frame->body_size;
    }
    return GW_OK;
}

static gw_status next_head(gw_channel *channel, double seconds, bool *arrived, gw_frame *frame,
                           uint8_t *fields, gw_error *error) {
    GW_TRY(read_body(channel, (gw_io_span){.size = channel->inbound.body_left}, error));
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

gw_status gw_channel_read(gw_channel *channel, gw_io_span target, gw_error *error) {
    (void)pthread_mutex_lock(&channel->inbound.lock);
    const gw_status status = read_body(channel, target, error);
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
        status = listening ? append(channel, SIZE_MAX, false, &heard, error) : GW_OK;
        (void)pthread_mutex_unlock(&inbound->lock);
    }
    GW_TRY(status);
    const gw_transport *stream = &channel->stream;
    return heard > 0 ? GW_OK : stream->wait_writable(stream->context, listening, error);
}

/* Sends what is buffered, and then `source`. */
static gw_status flush(gw_channel *channel, gw_io_span source, gw_error *error) {
    gw_io_span spans[] = {{channel->outbound.data, channel->outbound.size, NULL}, source};
    channel->outbound.size = 0;
    progress state = start_progress(channel->timeout);
    for (;;) {
        size_t moved = 0;
        GW_TRY(channel->stream.write(channel->stream.context, spans, &moved, error));
        const size_t of_buffer = gw_min(moved, spans[0].size);
        advance(&spans[0], of_buffer);
        advance(&spans[1], moved - of_buffer);
        if (spans[0].size + spans[1].size == 0) {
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
    GW_FAIL_IF(outbound->body_left > 0, error, GW_CLOSED, "an earlier message was left unfinished");
    gw_frame_write(outbound->data, frame, fields);
    memcpy(outbound->data + GW_FRAME_HEADER_SIZE, fields, frame->fields_size);
    outbound->size = GW_FRAME_HEADER_SIZE + (size_t)frame->fields_size;
    outbound->body_left = frame->body_size;
    return frame->body_size == 0 ? flush(channel, (gw_io_span){0}, error) : GW_OK;
}

gw_status gw_channel_write(gw_channel *channel, gw_io_span source, gw_error *error) {
    gw_outbound *outbound = &channel->outbound;
    const size_t size = source.size;
    GW_FAIL_IF(size > outbound->body_left, error, GW_FORMAT, "a message is longer than its frame");
    if (size == 0) {
        return GW_OK;
    }
    const bool is_large = size >= DIRECT_SIZE || size > BUFFER_SIZE - outbound->size;
    if (source.checksum != NULL || is_large || size == outbound->body_left) {
        GW_TRY(flush(channel, source, error));
    } else {
        memcpy(outbound->data + outbound->size, source.data, size);
        outbound->size += size;
    }
    outbound->body_left -= size;
    return GW_OK;
}
