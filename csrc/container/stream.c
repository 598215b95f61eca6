#include "container/stream.h"

#include "kernels/kernels.h"

enum {
    LARGE = GW_STAGE_SIZE / 2
};

static gw_status write_all(gw_stream *stream, const uint8_t *data, size_t size, gw_error *error) {
    for (size_t done = 0, moved = 0; done < size; done += moved) {
        GW_TRY(stream->move(stream->context, (uint8_t *)data + done, size - done, &moved));
        GW_FAIL_IF(moved == 0, error, GW_FORMAT,
                   "the file took no more bytes, so what it holds is truncated");
    }
    return GW_OK;
}

gw_status gw_stream_flush(gw_stream *stream, gw_error *error) {
    const size_t size = stream->staged_end;
    stream->staged_end = 0;
    return write_all(stream, stream->stage, size, error);
}

gw_status gw_stream_write(gw_stream *stream, const uint8_t *data, size_t size, gw_error *error) {
    stream->position += size;
    if (size >= LARGE || size > GW_STAGE_SIZE - stream->staged_end) {
        GW_TRY(gw_stream_flush(stream, error));
    }
    if (size >= LARGE) {
        return write_all(stream, data, size, error);
    }
    memcpy(stream->stage + stream->staged_end, data, size);
    stream->staged_end += size;
    return GW_OK;
}

gw_status gw_stream_read_some(gw_stream *stream, uint8_t *data, size_t size, size_t *received) {
    *received = 0;
    while (*received < size) {
        const size_t wanted = size - *received;
        size_t moved = 0;
        if (stream->staged_start == stream->staged_end && wanted >= LARGE) {
            GW_TRY(stream->move(stream->context, data + *received, wanted, &moved));
        } else {
            if (stream->staged_start == stream->staged_end) {
                stream->staged_start = 0;
                stream->staged_end = 0;
                GW_TRY(stream->move(stream->context, stream->stage,
                                    gw_min(GW_STAGE_SIZE, stream->size - stream->position),
                                    &stream->staged_end));
            }
            moved = gw_min(wanted, stream->staged_end - stream->staged_start);
            memcpy(data + *received, stream->stage + stream->staged_start, moved);
            stream->staged_start += moved;
        }
        if (moved == 0) {
            break;
        }
        *received += moved;
        stream->position += moved;
    }
    return GW_OK;
}

gw_status gw_stream_read(gw_stream *stream, uint8_t *data, size_t size, gw_error *error) {
    size_t received = 0;
    GW_TRY(gw_stream_read_some(stream, data, size, &received));
    GW_FAIL_IF(received < size, error, GW_FORMAT,
               "the message is truncated: %" PRIu64 " of its %" PRIu64 " bytes are here",
               stream->position, stream->size);
    return GW_OK;
}

/* Moves and checksums as much of a range as the stream can in one pass, and shortens the range. */
static gw_status move_summed(gw_stream *stream, uint8_t **data, size_t *size, uint32_t *checksum) {
    size_t moved = 0;
    GW_TRY(stream->move_summed(stream->context, *data, *size, checksum, &moved));
    stream->position += moved;
    *data += moved;
    *size -= moved;
    return GW_OK;
}

gw_status gw_stream_write_summed(gw_stream *stream, uint8_t *data, size_t size, uint32_t *checksum,
                                 gw_error *error) {
    if (stream->move_summed != NULL && size >= LARGE) {
        GW_TRY(gw_stream_flush(stream, error));
        GW_TRY(move_summed(stream, &data, &size, checksum));
    }
    *checksum = gw_crc32c(*checksum, data, size);
    return gw_stream_write(stream, data, size, error);
}

gw_status gw_stream_read_summed(gw_stream *stream, uint8_t *data, size_t size, uint32_t *checksum,
                                gw_error *error) {
    const size_t staged = stream->staged_end - stream->staged_start;
    if (stream->move_summed != NULL && size >= staged + LARGE) {
        GW_TRY(gw_stream_read(stream, data, staged, error));
        *checksum = gw_crc32c(*checksum, data, staged);
        data += staged;
        size -= staged;
        GW_TRY(move_summed(stream, &data, &size, checksum));
    }
    GW_TRY(gw_stream_read(stream, data, size, error));
    *checksum = gw_crc32c(*checksum, data, size);
    return GW_OK;
}

uint64_t gw_stream_skip_to(gw_stream *stream, uint64_t position) {
    const uint64_t size = position - stream->position;
    const size_t staged = gw_min(size, stream->staged_end - stream->staged_start);
    stream->staged_start += staged;
    stream->position = position;
    return size - staged;
}
