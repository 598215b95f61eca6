/* The mask kernels for any instruction set that can shuffle bytes. The file that includes this one
 * first defines TARGET, the attribute that enables its instructions, and:
 *
 *   nonzero_bits(elements, width)          the mask byte of eight elements
 *   shuffle(target, source, order, size)   8 or 16 bytes, rearranged; an index of 0x80 gives zero
 */
#pragma once

#include "kernels/table.h"

enum {
    WIDTH_COUNT = 5,
    SHUFFLE_BYTES = 16
};

/* Byte orders for `shuffle`, by the logarithm of the width and the mask bits of one vector. */
static uint8_t pack_orders[WIDTH_COUNT][256][SHUFFLE_BYTES];
static uint8_t unpack_orders[WIDTH_COUNT][256][SHUFFLE_BYTES];

/* Elements in one shuffle. No more than eight, so that a table has at most 256 rows. */
GW_INLINE size_t lanes_of(size_t width) {
    return width == 1 ? 8 : SHUFFLE_BYTES / width;
}

static void build_orders(void) {
    for (size_t row = 0; row < WIDTH_COUNT; row++) {
        const size_t width = (size_t)1 << row;
        for (size_t bits = 0; bits < (size_t)1 << lanes_of(width); bits++) {
            memset(unpack_orders[row][bits], 0x80, SHUFFLE_BYTES);
            uint8_t packed = 0;
            for (size_t byte = 0; byte < lanes_of(width) * width; byte++) {
                if ((bits >> (byte >> row)) & 1) {
                    pack_orders[row][bits][packed] = (uint8_t)byte;
                    unpack_orders[row][bits][byte] = packed++;
                }
            }
        }
    }
}

/* Packs or unpacks eight elements, and returns the bytes of the packed values. It may touch all of
 * 8 * width bytes on both sides. */
TARGET GW_INLINE size_t move_eight(bool packs, uint8_t *target, const uint8_t *source,
                                   unsigned byte, size_t width) {
    const size_t lanes = lanes_of(width);
    size_t used = 0;
#pragma GCC unroll 8
    for (size_t lane = 0; lane < 8; lane += lanes) {
        const unsigned bits = (byte >> lane) & ((1U << lanes) - 1);
        const uint8_t *order = (packs ? pack_orders : unpack_orders)[__builtin_ctzl(width)][bits];
        shuffle(target + (packs ? used : lane * width), source + (packs ? lane * width : used),
                order, lanes * width);
        used += (size_t)__builtin_popcount(bits) * width;
    }
    return used;
}

TARGET GW_INLINE void mask_of_loop(uint8_t *mask, const uint8_t *elements, size_t count,
                                   size_t width) {
    const size_t whole = count / 8;
#pragma GCC unroll 4
    for (size_t index = 0; index < whole; index++) {
        mask[index] = nonzero_bits(elements + 8 * index * width, width);
    }
    gw_scalar_kernels.mask_of(mask + whole, elements + 8 * whole * width, count % 8, width);
}

/* Both loops leave to the reference what follows the point where fewer than eight values remain,
 * since a shuffle there would pass the end. It skips what has no bits. */
TARGET GW_INLINE void pack_loop(uint8_t *values, size_t kept, const uint8_t *mask,
                                const uint8_t *elements, size_t count, size_t width) {
    size_t index = 0;
    size_t used = 0;
    for (; index < count / 8 && used + 8 * width <= kept * width; index++) {
        gw_read_ahead(elements + 8 * index * width, 8 * width);
        used += move_eight(true, values + used, elements + 8 * index * width, mask[index], width);
    }
    gw_scalar_kernels.pack(values + used, kept - used / width, mask + index,
                           elements + 8 * index * width, count - 8 * index, width);
}

TARGET GW_INLINE void unpack_loop(uint8_t *elements, const uint8_t *mask, const uint8_t *values,
                                  size_t kept, size_t count, size_t width) {
    size_t index = 0;
    size_t used = 0;
    for (; index < count / 8 && used + 8 * width <= kept * width; index++) {
        used += move_eight(false, elements + 8 * index * width, values + used, mask[index], width);
    }
    gw_scalar_kernels.unpack(elements + 8 * index * width, mask + index, values + used,
                             kept - used / width, count - 8 * index, width);
}

/* Calls `loop` with `width` as a constant last argument. */
#define FOR_WIDTH(width, loop, ...)                                                                \
    ((width) == 1   ? loop(__VA_ARGS__, 1)                                                         \
     : (width) == 2 ? loop(__VA_ARGS__, 2)                                                         \
     : (width) == 4 ? loop(__VA_ARGS__, 4)                                                         \
     : (width) == 8 ? loop(__VA_ARGS__, 8)                                                         \
                    : loop(__VA_ARGS__, 16))

TARGET static void mask_of(uint8_t *mask, const uint8_t *elements, size_t count, size_t width) {
    FOR_WIDTH(width, mask_of_loop, mask, elements, count);
}

TARGET static size_t count_bits(const uint8_t *mask, size_t count) {
    size_t total = 0;
#pragma GCC unroll 4
    for (; count >= 64; count -= 64, mask += 8) {
        uint64_t word;
        memcpy(&word, mask, sizeof word);
        total += (size_t)__builtin_popcountll(word);
    }
    return total + gw_scalar_kernels.count_bits(mask, count);
}

TARGET static void pack(uint8_t *values, size_t kept, const uint8_t *mask, const uint8_t *elements,
                        size_t count, size_t width) {
    FOR_WIDTH(width, pack_loop, values, kept, mask, elements, count);
}

TARGET static void unpack(uint8_t *elements, const uint8_t *mask, const uint8_t *values,
                          size_t kept, size_t count, size_t width) {
    FOR_WIDTH(width, unpack_loop, elements, mask, values, kept, count);
}
