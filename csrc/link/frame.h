/* The head of a link frame: 32 bytes, and then fields. docs/link-protocol.md is its specification.
 */
#pragma once

#include "base/status.h"

#define GW_FRAME_HEADER_SIZE 32
#define GW_FRAME_MAX_FIELDS UINT16_MAX

/* The header as it lies on the wire. `gw_frame_write` fills in the magic and the checksums. */
typedef struct {
    uint8_t magic[4];
    uint8_t kind;
    uint8_t flags;
    uint16_t fields_size;
    uint64_t id;
    uint64_t body_size;
    uint32_t fields_crc;
    uint32_t header_crc;
} gw_frame;

void gw_frame_write(uint8_t header[GW_FRAME_HEADER_SIZE], const gw_frame *frame,
                    const void *fields);

/* Reads a head from the `size` bytes that have come, and sets `*is_whole` if all of it is there. It
 * refuses bytes that no frame starts with, however few they are. */
GW_CHECKED gw_status gw_frame_parse(gw_frame *frame, bool *is_whole, const uint8_t *bytes,
                                    size_t size, uint64_t max_body_size, gw_error *error);
