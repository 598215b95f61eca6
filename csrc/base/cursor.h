/* Reading untrusted bytes. A bad read yields zero and is remembered, so that readers check
 * `failed` once for each record, and before they use what they read. */
#pragma once

#include "base/buffer.h"

typedef struct {
    const uint8_t *next;
    size_t left;
    bool failed;
} gw_cursor;

static inline gw_cursor gw_cursor_over(gw_bytes bytes) {
    return (gw_cursor){bytes.data, bytes.size, false};
}

uint64_t gw_take_number(gw_cursor *cursor);

/* A number that must be less than `bound`. */
uint64_t gw_take_below(gw_cursor *cursor, uint64_t bound);

/* The number of items that follow. Each takes a byte at least, which bounds allocations. */
uint32_t gw_take_count(gw_cursor *cursor);

gw_bytes gw_take_raw(gw_cursor *cursor, uint64_t size);

/* A size, then that many bytes. */
gw_bytes gw_take_bytes(gw_cursor *cursor);
