#include "base/buffer.h"

enum {
    FIRST_CAPACITY = 256,
    LONGEST_NUMBER = 10,
};

static bool reserve(gw_buffer *buffer, size_t extra) {
    if (buffer->failed) {
        return false;
    }
    if (extra <= buffer->capacity - buffer->size) {
        return true;
    }
    const size_t grown = gw_max(buffer->size + extra, gw_max(buffer->capacity * 2, FIRST_CAPACITY));
    uint8_t *data = realloc(buffer->data, grown);
    if (data == NULL) {
        buffer->failed = true;
        return false;
    }
    buffer->data = data;
    buffer->capacity = grown;
    return true;
}

void gw_put_raw(gw_buffer *buffer, const void *data, size_t size) {
    if (size > 0 && reserve(buffer, size)) {
        memcpy(buffer->data + buffer->size, data, size);
        buffer->size += size;
    }
}

void gw_put_number(gw_buffer *buffer, uint64_t number) {
    if (!reserve(buffer, LONGEST_NUMBER)) {
        return;
    }
    for (; number >= 0x80; number >>= 7) {
        buffer->data[buffer->size++] = (uint8_t)(number | 0x80);
    }
    buffer->data[buffer->size++] = (uint8_t)number;
}

void gw_put_bytes(gw_buffer *buffer, gw_bytes bytes) {
    gw_put_number(buffer, bytes.size);
    gw_put_raw(buffer, bytes.data, bytes.size);
}

void gw_put_buffer(gw_buffer *buffer, const gw_buffer *part) {
    buffer->failed |= part->failed;
    gw_put_raw(buffer, part->data, part->size);
}

void gw_buffer_release(gw_buffer *buffer) {
    free(buffer->data);
    *buffer = (gw_buffer){0};
}
