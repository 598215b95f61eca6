/* Moves the data region between a message and the memory of its tensors, checksumming each chunk
 * in the same pass. */
#pragma once

#include "base/callbacks.h"
#include "container/stream.h"

typedef struct gw_span gw_span;

/* Passes `size` bytes of a span, from `offset`, through `handle` in order. */
typedef gw_status (*gw_relay)(const gw_span *span, uint64_t offset, uint64_t size,
                              gw_piece_handler handle, void *context, gw_error *error);

/* Bytes of the data region, and where they are or go in memory. Those that do not lie in host
 * memory as they are, being coded on the way or on a device, have a relay. */
struct gw_span {
    uint64_t position;
    uint64_t size;
    uint8_t *memory;
    gw_relay relay;
    const void *context; /* The relay's. */
};

/* The bytes between spans are written as zeros, and are only checksummed when read. */
typedef struct {
    const gw_span *spans; /* In order, without overlap. */
    size_t span_count;
    uint64_t size;
    uint8_t *checksums; /* Gets four bytes for each chunk. */
    /* The message's side is a stream or, if that is NULL, the region in memory. */
    gw_stream *stream;
    uint8_t *region;
    gw_parallel_for parallel_for; /* For a region in memory. May be NULL. */
    /* For reading such a region: the spans are not in the cache, and would not fit. */
    bool is_cold;
} gw_data;

/* The chunks from `begin` up to `end`. */
typedef struct {
    uint64_t begin;
    uint64_t end;
} gw_chunks;

bool gw_data_has_relays(const gw_data *data);

GW_CHECKED gw_status gw_data_write(const gw_data *data, gw_error *error);
/* The reverse, for some chunks. A stream stands at the first of them. */
GW_CHECKED gw_status gw_data_read(const gw_data *data, gw_chunks chunks, gw_error *error);
