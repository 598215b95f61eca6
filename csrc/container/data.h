/* Moves the data region between a message and the memory of its tensors, checksumming each chunk
 * in the same pass. */
#ifndef GW_CONTAINER_DATA_H
#define GW_CONTAINER_DATA_H

#include "container/stream.h"

/* Bytes of the data region, and where they are or go in memory. */
typedef struct {
    uint64_t position;
    uint64_t size;
    uint8_t *memory;
} gw_span;

/* The bytes between spans are written as zeros, and are only checksummed when read. */
typedef struct {
    const gw_span *spans; /* In order, without overlap. */
    size_t span_count;
    uint64_t size;
    uint8_t *checksums; /* Gets four bytes for each chunk. */
} gw_data;

/* Calls `task` on ranges that make up [0, count), perhaps from several threads. */
typedef void (*gw_task)(int64_t begin, int64_t end, void *context);
typedef void (*gw_parallel_for)(int64_t count, gw_task task, void *context);

/* `parallel_for` may be NULL. */
void gw_data_store(const gw_data *data, uint8_t *region, gw_parallel_for parallel_for);
void gw_data_fetch(const gw_data *data, const uint8_t *region, gw_parallel_for parallel_for);

GW_CHECKED gw_status gw_data_write(const gw_data *data, gw_stream *stream, gw_error *error);
GW_CHECKED gw_status gw_data_read(const gw_data *data, gw_stream *stream, gw_error *error);

/* Asks for huge pages under memory that is about to be filled: page faults are most of a large
 * copy's cost. */
void gw_prefer_huge_pages(void *memory, size_t size);

#endif
