/* Exact reads and writes through a caller's function. Small ones are gathered, to spare calls;
 * large ones go straight to or from their memory. */
#pragma once

#include "base/status.h"

enum {
    GW_STAGE_SIZE = 1 << 16,
    /* A file that is written in aligned pieces of this size gets huge pages in the page cache,
     * where the file system has them, and is then quicker to map. */
    GW_FILE_PIECE_SIZE = 2 << 20,
    /* A piece of this size is still in the cache for its second pass, and a peer that waits for it
     * can start soon. */
    GW_LINK_PIECE_SIZE = 256 << 10,
};

/* Moves up to `size` bytes and says how many. Moving none means the end of the stream. */
typedef gw_status (*gw_move_function)(void *context, uint8_t *memory, size_t size, size_t *moved);

/* Continues a CRC32C over the bytes as it moves them. Any that it leaves go through `move`. */
typedef gw_status (*gw_summing_function)(void *context, uint8_t *memory, size_t size,
                                         uint32_t *checksum, size_t *moved);

/* A stream is either read or written. Set the fields up to `size`, and zero the rest. */
typedef struct {
    gw_move_function move;
    gw_summing_function move_summed; /* May be NULL. */
    void *context;
    uint8_t *stage; /* GW_STAGE_SIZE bytes. */
    /* The data region moves in pieces of this size, each checksummed right before or after. With
     * 0, it is that of a file. */
    size_t piece_size;
    uint64_t size; /* Reading never goes past this position. */
    uint64_t position;
    size_t staged_start;
    size_t staged_end;
} gw_stream;

GW_CHECKED gw_status gw_stream_write(gw_stream *stream, const uint8_t *data, size_t size,
                                     gw_error *error);
GW_CHECKED gw_status gw_stream_flush(gw_stream *stream, gw_error *error);

/* Reads `size` bytes, or as many as come before the stream ends. */
GW_CHECKED gw_status gw_stream_read_some(gw_stream *stream, uint8_t *data, size_t size,
                                         size_t *received);

GW_CHECKED gw_status gw_stream_read(gw_stream *stream, uint8_t *data, size_t size, gw_error *error);

/* These also continue a CRC32C over the bytes, in one pass where the stream can. */
GW_CHECKED gw_status gw_stream_write_summed(gw_stream *stream, uint8_t *data, size_t size,
                                            uint32_t *checksum, gw_error *error);
GW_CHECKED gw_status gw_stream_read_summed(gw_stream *stream, uint8_t *data, size_t size,
                                           uint32_t *checksum, gw_error *error);

/* Counts the bytes up to `position` as read. Returns how many of them the stream has yet to take
 * from its source, which the caller must move on by as many. */
uint64_t gw_stream_skip_to(gw_stream *stream, uint64_t position);
