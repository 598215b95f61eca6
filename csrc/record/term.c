#include "record/term.h"

typedef enum {
    NOTHING,
    NUMBER,
    COUNT,
    DOUBLES,
    SIZED_BYTES,
} payload;

static const payload payloads[GW_TERM_TAG_COUNT] = {
    [GW_TERM_INTEGER... GW_TERM_MEMORY_FORMAT] = NUMBER,
    [GW_TERM_FLOAT... GW_TERM_COMPLEX] = DOUBLES,
    [GW_TERM_BIG_INTEGER... GW_TERM_PROGRAM] = SIZED_BYTES,
    [GW_TERM_LIST... GW_TERM_DICT] = COUNT,
    [GW_TERM_OBJECT] = SIZED_BYTES,
    [GW_TERM_SHARED] = NUMBER,
};

gw_token gw_take_token(gw_cursor *cursor) {
    gw_token token = {.tag = (gw_tag)gw_take_below(cursor, GW_TERM_TAG_COUNT)};
    const payload kind = payloads[token.tag];
    if (kind == NUMBER || kind == COUNT) {
        token.number = kind == NUMBER ? gw_take_number(cursor) : gw_take_count(cursor);
    } else if (kind == DOUBLES) {
        token.bytes = gw_take_raw(cursor, (token.tag == GW_TERM_COMPLEX ? 2 : 1) * sizeof(double));
    } else if (kind == SIZED_BYTES) {
        token.bytes = gw_take_bytes(cursor);
    }
    return token;
}

uint64_t gw_token_children(const gw_token *token) {
    if (token->tag == GW_TERM_OBJECT || token->tag == GW_TERM_SHARED) {
        return 1;
    }
    if (token->tag == GW_TERM_DICT) {
        return 2 * token->number;
    }
    return payloads[token->tag] == COUNT ? token->number : 0;
}

void gw_put_token(gw_buffer *buffer, gw_token token) {
    gw_put_number(buffer, token.tag);
    const payload kind = payloads[token.tag];
    if (kind == NUMBER || kind == COUNT) {
        gw_put_number(buffer, token.number);
    } else if (kind == DOUBLES) {
        gw_put_raw(buffer, token.bytes.data, token.bytes.size);
    } else if (kind == SIZED_BYTES) {
        gw_put_bytes(buffer, token.bytes);
    }
}

const char *gw_memory_format_name(uint64_t number) {
    static const char *const names[GW_MEMORY_FORMAT_COUNT] = {
        "contiguous_format", "preserve_format", "channels_last", "channels_last_3d"};
    return names[number];
}
