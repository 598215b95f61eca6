/* Building bytes. A failed allocation is remembered, so that writers check `failed` once. */
#pragma once

#include "base/status.h"

/* Borrowed bytes. */
typedef struct {
    const uint8_t *data;
    size_t size;
} gw_bytes;

/* Owned bytes. Zeroed, it is empty. */
typedef struct {
    uint8_t *data;
    size_t size;
    size_t capacity;
    bool failed;
} gw_buffer;

void gw_put_raw(gw_buffer *buffer, const void *data, size_t size);

/* Unsigned LEB128. */
void gw_put_number(gw_buffer *buffer, uint64_t number);

/* The size as a number, then the bytes. */
void gw_put_bytes(gw_buffer *buffer, gw_bytes bytes);

/* Appends the contents of `part`, and inherits its failure. */
void gw_put_buffer(gw_buffer *buffer, const gw_buffer *part);

void gw_buffer_release(gw_buffer *buffer);

static inline gw_bytes gw_buffer_bytes(const gw_buffer *buffer) {
    return (gw_bytes){buffer->data, buffer->size};
}
