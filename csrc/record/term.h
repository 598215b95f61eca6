/* Terms: the one encoding of plain values, used for the sent object and for op arguments.
 * A term is a token followed by its children, in prefix order. See docs/format.md. */
#pragma once

#include "base/cursor.h"

typedef enum {
    /* Nothing follows the tag. */
    GW_TERM_NONE,
    GW_TERM_FALSE,
    GW_TERM_TRUE,
    /* A number follows. */
    GW_TERM_INTEGER,
    GW_TERM_TENSOR,
    GW_TERM_VALUE,
    GW_TERM_DTYPE,
    GW_TERM_LAYOUT,
    GW_TERM_MEMORY_FORMAT,
    /* 8 and 16 bytes follow. */
    GW_TERM_FLOAT,
    GW_TERM_COMPLEX,
    /* Sized bytes follow. */
    GW_TERM_BIG_INTEGER,
    GW_TERM_STRING,
    GW_TERM_BYTES,
    GW_TERM_DEVICE,
    GW_TERM_PROGRAM,
    /* A count follows, and then the children. */
    GW_TERM_LIST,
    GW_TERM_TUPLE,
    GW_TERM_SET,
    GW_TERM_FROZENSET,
    GW_TERM_DICT,
    /* The kind follows as sized bytes, and then one child. */
    GW_TERM_OBJECT,
    /* A number follows, and then one child. Terms with the same number are one container. */
    GW_TERM_SHARED,
    GW_TERM_TAG_COUNT,
} gw_tag;

_Static_assert(GW_TERM_SHARED == 22, "tags are part of the format");

enum {
    GW_MEMORY_FORMAT_COUNT = 4
};

typedef struct {
    gw_tag tag;
    uint64_t number; /* The number or count, for tags that have one. */
    gw_bytes bytes;  /* Borrowed from the cursor, for tags that have them. */
} gw_token;

gw_token gw_take_token(gw_cursor *cursor);

/* How many terms follow the token as its children. */
uint64_t gw_token_children(const gw_token *token);

void gw_put_token(gw_buffer *buffer, gw_token token);

/* A token of a tag that has a number or a count, or nothing. */
static inline void gw_put_tagged(gw_buffer *buffer, gw_tag tag, uint64_t number) {
    gw_put_token(buffer, (gw_token){.tag = tag, .number = number});
}

static inline uint64_t gw_zigzag(int64_t integer) {
    return ((uint64_t)integer << 1) ^ (integer < 0 ? UINT64_MAX : 0);
}

static inline int64_t gw_unzigzag(uint64_t number) {
    return (int64_t)((number >> 1) ^ (0 - (number & 1)));
}

/* Its name in torch. `number` is below GW_MEMORY_FORMAT_COUNT. */
const char *gw_memory_format_name(uint64_t number);
