/* The input is what a peer sends. Its frames' checksums are repaired, and a channel reads it in
 * pieces of uneven size, and answers each frame through a transport that keeps it waiting. */
#include "fuzz.h"

#include "base/checked.h"
#include "kernels/kernels.h"
#include "link/channel.h"

enum {
    MAX_BODY_SIZE = 1 << 18,
    FIELDS_SIZE_AT = 6,
    BODY_SIZE_AT = 16,
    FIELDS_CHECKSUM_AT = 24,
    HEADER_CHECKSUM_AT = 28,
};

typedef struct {
    gw_bytes rest;
    uint32_t dice;
    uint64_t taken; /* Bytes that the channel has written. */
} peer;

static uint32_t roll(peer *self) {
    self->dice = (self->dice * 1103515245U) + 12345U;
    return self->dice >> 8;
}

static size_t piece_size(peer *self, size_t most) {
    const uint32_t bits = roll(self) % 19;
    return gw_min(most, roll(self) % (1U << bits));
}

static gw_status peer_read(void *context, gw_io_span target, bool wait, size_t *moved,
                           gw_error *error) {
    peer *self = context;
    (void)wait;
    if (self->rest.size == 0) {
        return GW_FAIL(error, GW_CLOSED, "the input has ended");
    }
    *moved = piece_size(self, gw_min(target.size, self->rest.size));
    memcpy(target.data, self->rest.data, *moved);
    self->rest = (gw_bytes){self->rest.data + *moved, self->rest.size - *moved};
    return GW_OK;
}

static gw_status peer_write(void *context, const gw_io_span spans[2], size_t *moved,
                            gw_error *error) {
    peer *self = context;
    (void)error;
    const gw_io_span first = spans[0].size > 0 ? spans[0] : spans[1];
    EXPECT(first.size > 0);
    *moved = piece_size(self, first.size);
    (void)gw_crc32c(0, first.data, *moved);
    self->taken += *moved;
    return GW_OK;
}

static gw_status peer_wait(void *context, bool or_readable, gw_error *error) {
    (void)context;
    (void)or_readable;
    (void)error;
    return GW_OK;
}

/* A frame whose kind is 255 keeps the checksums that it has. */
static void repair(uint8_t *stream, size_t size) {
    for (uint64_t at = 0; at + GW_FRAME_HEADER_SIZE <= size && stream[at + 4] != UINT8_MAX;) {
        uint8_t *header = stream + at;
        uint16_t fields_size = 0;
        uint64_t body_size = 0;
        memcpy(&fields_size, header + FIELDS_SIZE_AT, sizeof fields_size);
        memcpy(&body_size, header + BODY_SIZE_AT, sizeof body_size);
        at += GW_FRAME_HEADER_SIZE;
        uint32_t checksum = gw_crc32c(0, stream + at, gw_min(fields_size, size - at));
        memcpy(header + FIELDS_CHECKSUM_AT, &checksum, sizeof checksum);
        checksum = gw_crc32c(0, header, HEADER_CHECKSUM_AT);
        memcpy(header + HEADER_CHECKSUM_AT, &checksum, sizeof checksum);
        at += fields_size + gw_min(body_size, GW_MAX_SIZE);
    }
}

/* Reads some of the body, which must be the bytes that were sent, and sends the frame back. */
static gw_status answer(gw_channel *channel, gw_frame frame, const uint8_t *fields,
                        const uint8_t *sent_body) {
    peer *self = channel->stream.context;
    gw_error error;
    frame.body_size /= 1 + (frame.flags % 2);
    uint8_t *body = exact_zeros(frame.body_size);
    gw_status status = gw_channel_read(channel, (gw_io_span){body, frame.body_size, NULL}, &error);
    if (status == GW_OK) {
        EXPECT(memcmp(body, sent_body, frame.body_size) == 0);
        self->taken = 0;
        status = gw_channel_begin(channel, &frame, fields, &error);
    }
    if (status == GW_OK) {
        status = gw_channel_write(channel, (gw_io_span){body, frame.body_size, NULL}, &error);
        EXPECT(status != GW_OK ||
               self->taken == GW_FRAME_HEADER_SIZE + frame.fields_size + frame.body_size);
    }
    free(body);
    return status;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static uint8_t fields[GW_FRAME_MAX_FIELDS];
    if (size < 2) {
        return 0;
    }
    /* The first byte may have the rest repeated, so that the channel's buffers fill up. */
    const size_t stream_size = data[0] < 240 ? size - 1 : (size_t)(data[0] - 239) << 15;
    uint8_t *stream = exact_repeat((gw_bytes){data + 1, size - 1}, stream_size);
    repair(stream, stream_size);
    peer other = {.rest = {stream, stream_size}, .dice = data[0]};
    gw_channel channel = {.stream = {.context = &other,
                                     .read = peer_read,
                                     .write = peer_write,
                                     .wait_writable = peer_wait},
                          .timeout = 1000,
                          .max_body_size = MAX_BODY_SIZE};
    gw_error error;
    gw_status status = gw_channel_open(&channel, &error);
    for (uint64_t position = 0; status == GW_OK;) {
        gw_frame frame;
        bool arrived = false;
        status = gw_channel_next(&channel, 1000, &arrived, &frame, fields, &error);
        if (status == GW_OK) {
            EXPECT(arrived && frame.body_size <= MAX_BODY_SIZE);
            position += GW_FRAME_HEADER_SIZE;
            EXPECT(memcmp(fields, stream + position, frame.fields_size) == 0);
            position += frame.fields_size;
            status = answer(&channel, frame, fields, stream + position);
            position += frame.body_size;
        }
    }
    EXPECT(status == GW_CLOSED || status == GW_FORMAT || status == GW_LIMIT);
    gw_channel_destroy(&channel);
    free(stream);
    return 0;
}
