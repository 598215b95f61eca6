#include "link/frame.h"

#include "kernels/kernels.h"

static const uint8_t magic[4] = {'G', 'W', 'L', 'K'};

_Static_assert(sizeof(gw_frame) == GW_FRAME_HEADER_SIZE && offsetof(gw_frame, id) == 8 &&
                   offsetof(gw_frame, header_crc) == 28,
               "the header's layout is part of the protocol");

static uint32_t checksum_of(const gw_frame *frame) {
    return gw_crc32c(0, frame, offsetof(gw_frame, header_crc));
}

void gw_frame_write(uint8_t header[GW_FRAME_HEADER_SIZE], const gw_frame *frame,
                    const void *fields) {
    gw_frame wire = *frame;
    wire.fields_crc = gw_crc32c(0, fields, frame->fields_size);
    memcpy(wire.magic, magic, sizeof magic);
    wire.header_crc = checksum_of(&wire);
    memcpy(header, &wire, sizeof wire);
}

gw_status gw_frame_parse(gw_frame *frame, bool *is_whole, const uint8_t *bytes, size_t size,
                         uint64_t max_body_size, gw_error *error) {
    if (memcmp(bytes, magic, gw_min(size, sizeof magic)) != 0) {
        /* The record types of a TLS alert and of a TLS handshake. */
        const bool is_tls = bytes[0] == 0x15 || bytes[0] == 0x16;
        return GW_FAIL(error, GW_FORMAT, "the bytes %s",
                       is_tls ? "look like TLS, not a frame: pass tls= on both sides"
                              : "are not a gradwire frame");
    }
    if (size < sizeof *frame) {
        return GW_OK;
    }
    memcpy(frame, bytes, sizeof *frame);
    GW_FAIL_IF(frame->header_crc != checksum_of(frame), error, GW_FORMAT,
               "a frame's header fails its checksum");
    GW_FAIL_IF(frame->body_size > gw_min(max_body_size, GW_MAX_SIZE), error, GW_LIMIT,
               "a frame holds %" PRIu64 " bytes; the limit is %" PRIu64, frame->body_size,
               max_body_size);
    *is_whole = size >= sizeof *frame + frame->fields_size;
    GW_FAIL_IF(*is_whole &&
                   frame->fields_crc != gw_crc32c(0, bytes + sizeof *frame, frame->fields_size),
               error, GW_FORMAT, "a frame's fields fail their checksum");
    return GW_OK;
}
