/* The fixed header and the trailer of a message. See docs/format.md. */
#pragma once

#include "base/buffer.h"

enum {
    GW_FORMAT_MAJOR = 1,
    GW_FORMAT_MINOR = 2,
    GW_HEADER_SIZE = 64,
    GW_ALIGNMENT = 64,
    GW_ID_SIZE = 16,
    GW_SIGNATURE_SIZE = 32,
    GW_CHECKSUM_SIZE = 4,
    GW_CHUNK_SIZE = 1 << 20, /* The data has a checksum for each piece of this size. */
};

/* The header as it lies in a message. gw_header_write sets the magic, the version and the last
 * checksum in the bytes that it writes. */
typedef struct {
    uint8_t magic[8];
    uint16_t major;
    uint16_t minor;
    uint32_t is_signed;     /* These are the flags. This version knows only the lowest. */
    uint64_t metadata_size; /* A multiple of GW_ALIGNMENT. */
    uint64_t data_size;
    uint8_t id[GW_ID_SIZE];
    uint64_t reserved;
    uint32_t metadata_checksum;
    uint32_t checksum;
} gw_header;

void gw_header_write(gw_header header, uint8_t bytes[GW_HEADER_SIZE]);

/* `bytes` is the start of a message, and may be shorter than a header. */
GW_CHECKED gw_status gw_header_read(gw_bytes bytes, gw_header *header, gw_error *error);

/* Checks that the `available` bytes are the whole message and no more. */
GW_CHECKED gw_status gw_header_check_size(const gw_header *header, uint64_t available,
                                          gw_error *error);

uint64_t gw_chunk_count(const gw_header *header);
uint64_t gw_trailer_size(const gw_header *header);
uint64_t gw_message_size(const gw_header *header);

/* Where the signature begins, within the trailer. It covers all bytes of the message before it. */
uint64_t gw_signature_offset(const gw_header *header);

/* Ends a trailer, whose checksums and signature are in place, with its own checksum. */
void gw_trailer_seal(const gw_header *header, uint8_t *trailer);

/* Compares a trailer with the `checksums` of the data that was read. */
GW_CHECKED gw_status gw_trailer_check(const gw_header *header, const uint8_t *trailer,
                                      const uint8_t *checksums, gw_error *error);
