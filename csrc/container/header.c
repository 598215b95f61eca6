#include "container/header.h"

#include "kernels/kernels.h"

/* As in PNG: a byte with the high bit set and both kinds of line ending expose a text transfer. */
static const uint8_t magic[] = {0x89, 'G', 'W', 'R', '\r', '\n', 0x1A, '\n'};

_Static_assert(sizeof(gw_header) == GW_HEADER_SIZE, "the header has no padding");

static uint32_t checksum_of(const gw_header *wire) {
    return gw_crc32c(0, wire, offsetof(gw_header, checksum));
}

void gw_header_write(gw_header header, uint8_t bytes[GW_HEADER_SIZE]) {
    memcpy(header.magic, magic, sizeof magic);
    header.major = GW_FORMAT_MAJOR;
    header.minor = GW_FORMAT_MINOR;
    header.checksum = checksum_of(&header);
    memcpy(bytes, &header, sizeof header);
}

static bool has_at(gw_bytes bytes, size_t offset, const char *text, size_t size) {
    return bytes.size >= offset + size && memcmp(bytes.data + offset, text, size) == 0;
}

#define HAS_AT(bytes, offset, literal) has_at(bytes, offset, literal, sizeof(literal) - 1)

#define CONVERT "make a gradwire file of it with `gradwire convert FILE model.gw`"

/* Says what bytes with the wrong magic are. */
static const char *diagnose(gw_bytes bytes) {
    /* This comes first, since the length before it may look like the start of anything. */
    if (HAS_AT(bytes, 4, "\0\0\0\0{")) {
        return "not a gradwire message: this is a safetensors file; read it with safetensors, "
               "or " CONVERT;
    }
    if (HAS_AT(bytes, 0, "PK\3\4")) {
        return "not a gradwire message: this is a zip archive, as torch.save writes; read it "
               "with torch.load, or " CONVERT;
    }
    if (HAS_AT(bytes, 0, "\x80") && bytes.size > 1 && bytes.data[1] >= 2 && bytes.data[1] <= 5) {
        return "not a gradwire message: this is a pickle, or a file in torch.save's legacy format; "
               "if it is the latter, " CONVERT;
    }
    if (HAS_AT(bytes, 0, "{\"") || HAS_AT(bytes, 0, "{\n") || HAS_AT(bytes, 0, "{\r")) {
        return "not a gradwire message: this is JSON; if it is an index of shards, " CONVERT;
    }
    /* Re-encoding drops the first byte or widens it, after a byte order mark perhaps. */
    for (size_t offset = 0; offset <= 6; offset++) {
        if (HAS_AT(bytes, offset, "GWR") || HAS_AT(bytes, offset, "G\0W\0R")) {
            return "the message is damaged, as by a text-mode transfer: its line endings or its "
                   "encoding were changed; copy it again as binary";
        }
    }
    return "not a gradwire message: it does not begin with gradwire's magic bytes";
}

static gw_status check_magic(gw_bytes bytes, gw_header wire, gw_error *error) {
    GW_FAIL_IF(bytes.size == 0, error, GW_FORMAT, "the message is truncated: it is empty");
    if (memcmp(wire.magic, magic, gw_min(bytes.size, sizeof magic)) == 0) {
        return GW_OK;
    }
    const char *diagnosis = diagnose(bytes);
    memcpy(wire.magic, magic, sizeof magic);
    if (checksum_of(&wire) == wire.checksum && !HAS_AT(bytes, 1, "GWR")) {
        diagnosis = "the message is damaged: its magic bytes were changed";
    }
    return GW_FAIL(error, GW_FORMAT, "%s", diagnosis);
}

gw_status gw_header_read(gw_bytes bytes, gw_header *header, gw_error *error) {
    gw_header wire = {0};
    if (bytes.size > 0) {
        memcpy(&wire, bytes.data, gw_min(bytes.size, sizeof wire));
    }
    GW_TRY(check_magic(bytes, wire, error));
    GW_FAIL_IF(bytes.size < GW_HEADER_SIZE, error, GW_FORMAT,
               "the message is truncated: %zu bytes of a %d-byte header", bytes.size,
               GW_HEADER_SIZE);
    GW_FAIL_IF(checksum_of(&wire) != wire.checksum, error, GW_FORMAT,
               "the message is damaged: its header fails its checksum");
    GW_FAIL_IF(wire.major != GW_FORMAT_MAJOR || wire.is_signed > 1, error, GW_FORMAT,
               "the message has format version %u.%u, and this gradwire reads version "
               "%d.%d; upgrade to a newer gradwire",
               wire.major, wire.minor, GW_FORMAT_MAJOR, GW_FORMAT_MINOR);
    GW_FAIL_IF(wire.metadata_size > GW_MAX_SIZE || wire.data_size > GW_MAX_SIZE ||
                   wire.metadata_size % GW_ALIGNMENT != 0,
               error, GW_FORMAT, "malformed message: its header has impossible sizes");
    *header = wire;
    return GW_OK;
}

gw_status gw_header_check_size(const gw_header *header, uint64_t available, gw_error *error) {
    const uint64_t size = gw_message_size(header);
    GW_FAIL_IF(available < size, error, GW_FORMAT,
               "the message is truncated: %" PRIu64 " of its %" PRIu64 " bytes are here", available,
               size);
    GW_FAIL_IF(available > size, error, GW_FORMAT,
               "trailing bytes follow the message's end, at byte %" PRIu64
               "; if more messages were appended to it, read the file with gw.open, or "
               "open it and call gw.load once for each",
               size);
    return GW_OK;
}

uint64_t gw_chunk_count(const gw_header *header) {
    return (header->data_size + GW_CHUNK_SIZE - 1) / GW_CHUNK_SIZE;
}

uint64_t gw_signature_offset(const gw_header *header) {
    return gw_chunk_count(header) * GW_CHECKSUM_SIZE;
}

uint64_t gw_trailer_size(const gw_header *header) {
    return gw_signature_offset(header) + (header->is_signed ? GW_SIGNATURE_SIZE : 0) +
           GW_CHECKSUM_SIZE;
}

uint64_t gw_message_size(const gw_header *header) {
    return GW_HEADER_SIZE + header->metadata_size + header->data_size + gw_trailer_size(header);
}

void gw_trailer_seal(const gw_header *header, uint8_t *trailer) {
    const uint64_t covered = gw_trailer_size(header) - GW_CHECKSUM_SIZE;
    const uint32_t checksum = gw_crc32c(0, trailer, covered);
    memcpy(trailer + covered, &checksum, GW_CHECKSUM_SIZE);
}

gw_status gw_trailer_check(const gw_header *header, const uint8_t *trailer,
                           const uint8_t *checksums, gw_error *error) {
    const uint64_t covered = gw_trailer_size(header) - GW_CHECKSUM_SIZE;
    const uint32_t checksum = gw_crc32c(0, trailer, covered);
    GW_FAIL_IF(memcmp(trailer + covered, &checksum, GW_CHECKSUM_SIZE) != 0, error, GW_FORMAT,
               "the message is damaged: its trailer fails its checksum");
    const uint64_t data_start = GW_HEADER_SIZE + header->metadata_size;
    for (uint64_t chunk = 0; chunk < gw_chunk_count(header); chunk++) {
        const uint64_t offset = chunk * GW_CHECKSUM_SIZE;
        const uint64_t start = chunk * GW_CHUNK_SIZE;
        GW_FAIL_IF(
            memcmp(trailer + offset, checksums + offset, GW_CHECKSUM_SIZE) != 0, error, GW_FORMAT,
            "the message is damaged: the tensor data in bytes %" PRIu64 " to %" PRIu64
            " fails its checksum",
            data_start + start, data_start + gw_min(start + GW_CHUNK_SIZE, header->data_size));
    }
    return GW_OK;
}
