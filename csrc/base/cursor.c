#include "base/cursor.h"

#include "base/array.h"

static uint64_t fail(gw_cursor *cursor) {
    cursor->failed = true;
    cursor->left = 0;
    return 0;
}

uint64_t gw_take_number(gw_cursor *cursor) {
    uint64_t number = 0;
    for (unsigned shift = 0; shift < 64 && cursor->left > 0; shift += 7) {
        const uint64_t byte = *cursor->next++;
        cursor->left--;
        if (shift == 63 && byte > 1) {
            break;
        }
        number |= (byte & 0x7F) << shift;
        if (byte < 0x80) {
            return number;
        }
    }
    return fail(cursor);
}

uint64_t gw_take_below(gw_cursor *cursor, uint64_t bound) {
    const uint64_t number = gw_take_number(cursor);
    return number < bound ? number : fail(cursor);
}

uint32_t gw_take_count(gw_cursor *cursor) {
    return (uint32_t)gw_take_below(cursor, gw_min(cursor->left, GW_NO_INDEX));
}

gw_bytes gw_take_raw(gw_cursor *cursor, uint64_t size) {
    if (size > cursor->left) {
        size = fail(cursor);
    }
    const gw_bytes bytes = {cursor->next, size};
    if (size > 0) {
        cursor->next += size;
        cursor->left -= size;
    }
    return bytes;
}

gw_bytes gw_take_bytes(gw_cursor *cursor) {
    return gw_take_raw(cursor, gw_take_number(cursor));
}
