/* Byte planes for any instruction set. The file that includes this one first defines TARGET, a type
 * `sixteen` of 16 unsigned bytes, and:
 *
 *   zip_low(left, right), zip_high(left, right)   the bytes of one half of each, in turns
 */
#pragma once

#include "kernels/table.h"

/* Each round deals `width` vectors like a perfect shuffle, which rotates the bits of each byte's
 * position left by one. Four rounds turn 16 elements into planes, and log2(width) turn them back.
 */
TARGET GW_INLINE void interleave(sixteen *vectors, int rounds, size_t width) {
#pragma GCC unroll 4
    for (int round = 0; round < rounds; round++) {
        sixteen dealt[8];
#pragma GCC unroll 4
        for (size_t index = 0; index < width / 2; index++) {
            dealt[2 * index] = zip_low(vectors[index], vectors[index + width / 2]);
            dealt[2 * index + 1] = zip_high(vectors[index], vectors[index + width / 2]);
        }
#pragma GCC unroll 8
        for (size_t index = 0; index < width; index++) {
            vectors[index] = dealt[index];
        }
    }
}

TARGET GW_INLINE void split_planes_loop(uint8_t *planes, size_t stride, const uint8_t *elements,
                                        size_t count, size_t width) {
    for (; count >= 16; count -= 16, planes += 16, elements += 16 * width) {
        sixteen vectors[8];
        gw_read_ahead(elements, 16 * width);
#pragma GCC unroll 8
        for (size_t index = 0; index < width; index++) {
            memcpy(&vectors[index], elements + 16 * index, 16);
        }
        interleave(vectors, 4, width);
        const sixteen low = vectors[width - 2];
        const sixteen high = vectors[width - 1];
        vectors[width - 2] = low << 1 | high >> 7;
        vectors[width - 1] = high << 1 | low >> 7;
#pragma GCC unroll 8
        for (size_t plane = 0; plane < width; plane++) {
            memcpy(planes + plane * stride, &vectors[plane], 16);
        }
    }
    gw_scalar_kernels.split_planes(planes, stride, elements, count, width);
}

TARGET GW_INLINE void join_planes_loop(uint8_t *elements, const uint8_t *planes, size_t stride,
                                       size_t count, size_t width) {
    for (; count >= 16; count -= 16, planes += 16, elements += 16 * width) {
        sixteen vectors[8];
#pragma GCC unroll 8
        for (size_t plane = 0; plane < width; plane++) {
            memcpy(&vectors[plane], planes + plane * stride, 16);
        }
        const sixteen low = vectors[width - 2];
        const sixteen high = vectors[width - 1];
        vectors[width - 2] = low >> 1 | high << 7;
        vectors[width - 1] = high >> 1 | low << 7;
        interleave(vectors, __builtin_ctzl(width), width);
#pragma GCC unroll 8
        for (size_t index = 0; index < width; index++) {
            memcpy(elements + 16 * index, &vectors[index], 16);
        }
    }
    gw_scalar_kernels.join_planes(elements, planes, stride, count, width);
}

/* Calls `loop` with `width` as a constant last argument. */
#define FOR_FLOAT_WIDTH(width, loop, ...)                                                          \
    ((width) == 2   ? loop(__VA_ARGS__, 2)                                                         \
     : (width) == 4 ? loop(__VA_ARGS__, 4)                                                         \
                    : loop(__VA_ARGS__, 8))

TARGET static void split_planes(uint8_t *planes, size_t stride, const uint8_t *elements,
                                size_t count, size_t width) {
    FOR_FLOAT_WIDTH(width, split_planes_loop, planes, stride, elements, count);
}

TARGET static void join_planes(uint8_t *elements, const uint8_t *planes, size_t stride,
                               size_t count, size_t width) {
    FOR_FLOAT_WIDTH(width, join_planes_loop, elements, planes, stride, count);
}
