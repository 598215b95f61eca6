#include "link/frame.h"

#include "base/checked.h"
#include "kernels/kernels.h"

#include <inttypes.h>
#include <string.h>

static const uint8_t magic[4] = {'G', 'W', 'L', 'K'};

/* The header as it lies on the wire. */
typedef struct {
    uint8_t magic[4];
    uint8_t kind;
    uint8_t flags;
    uint16_t fields_size;
    uint64_t id;
    uint64_t body_size;
    uint32_t fields_crc;
    uint32_t header_crc;
} wire_header;

_Static_assert(sizeof(wire_header) == GW_FRAME_HEADER_SIZE && offsetof(wire_header, id) == 8 &&
                   offsetof(wire_header, header_crc) == 28,
               "the header's layout is part of the protocol");

static uint32_t checksum_of(const wire_header *wire) {
    return gw_crc32c(0, wire, offsetof(wire_header, header_crc));
}

void gw_frame_write(uint8_t header[GW_FRAME_HEADER_SIZE], const gw_frame *frame,
                    const void *fields) {
    wire_header wire = {
        .kind = frame->kind,
        .flags = frame->flags,
        .fields_size = frame->fields_size,
        .id = frame->id,
        .body_size = frame->body_size,
        .fields_crc = gw_crc32c(0, fields, frame->fields_size),
    };
    memcpy(wire.magic, magic, sizeof magic);
    wire.header_crc = checksum_of(&wire);
    memcpy(header, &wire, sizeof wire);
}

gw_status gw_frame_check_start(const uint8_t *bytes, size_t size, gw_error *error) {
    if (memcmp(bytes, magic, gw_min(size, sizeof magic)) == 0) {
        return GW_OK;
    }
    /* The record types of a TLS alert and of a TLS handshake. */
    if (bytes[0] == 0x15 || bytes[0] == 0x16) {
        return GW_FAIL(error, GW_FORMAT,
                       "the bytes look like TLS, not a frame: pass tls= on both sides");
    }
    return GW_FAIL(error, GW_FORMAT, "the bytes are not a gradwire frame");
}

gw_status gw_frame_parse(gw_frame *frame, const uint8_t header[GW_FRAME_HEADER_SIZE],
                         uint64_t max_body_size, gw_error *error) {
    GW_TRY(gw_frame_check_start(header, GW_FRAME_HEADER_SIZE, error));
    wire_header wire;
    memcpy(&wire, header, sizeof wire);
    if (wire.header_crc != checksum_of(&wire)) {
        return GW_FAIL(error, GW_FORMAT, "a frame's header fails its checksum");
    }
    if (wire.body_size > gw_min(max_body_size, GW_MAX_SIZE)) {
        return GW_FAIL(error, GW_LIMIT, "a frame holds %" PRIu64 " bytes; the limit is %" PRIu64,
                       wire.body_size, max_body_size);
    }
    *frame = (gw_frame){
        .kind = wire.kind,
        .flags = wire.flags,
        .fields_size = wire.fields_size,
        .id = wire.id,
        .body_size = wire.body_size,
        .fields_crc = wire.fields_crc,
    };
    return GW_OK;
}

gw_status gw_frame_check_fields(const gw_frame *frame, const void *fields, gw_error *error) {
    if (frame->fields_crc != gw_crc32c(0, fields, frame->fields_size)) {
        return GW_FAIL(error, GW_FORMAT, "a frame's fields fail their checksum");
    }
    return GW_OK;
}
