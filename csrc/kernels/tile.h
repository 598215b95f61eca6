/* What the "rot8" and "rot4" codecs decide about one tile, for every implementation.
 *
 * One outlier would make a tile's step coarse for all of its elements. So the largest element, the
 * peak, is stored apart, and a Hadamard transform spreads any further outliers over the whole tile.
 * A tile that the transform would not help, or that has an infinity or a NaN, is not rotated.
 * docs/format.md specifies the bytes. */
#pragma once

#include <stddef.h>

#include "kernels/element.h"

enum {
    GW_TILE_ELEMENTS = 128,
    GW_TILE_HEAD_BYTES = 7
};

typedef struct {
    uint32_t peak; /* The bits of a finite float32. */
    uint32_t peak_index;
    float step;
    bool is_rotated;
    bool has_specials; /* Three codes stand for the infinities and NaN. */
} gw_tile_head;

/* 1 or -1 for each element, before the transform. Without them, it would gather a tile's mean into
 * one outlier. */
extern const float gw_tile_signs[GW_TILE_ELEMENTS];

/* `bits` is the size of a code: 8 or 4. */
static inline size_t gw_tile_bytes(unsigned bits) {
    return GW_TILE_HEAD_BYTES + GW_TILE_ELEMENTS * bits / 8;
}

/* With specials, this code is infinity, and the one below its negative is NaN. */
static inline int gw_top_code(unsigned bits) {
    return (1 << (bits - 1)) - 1;
}

/* The least bfloat16 with which `largest` rounds to at most `top_code`. The floor keeps the step
 * and its reciprocal normal numbers. */
static inline float gw_tile_step(float largest, int top_code) {
    const uint32_t exact = gw_bits_of(largest / ((float)top_code + 0.49F));
    const uint32_t least = gw_bits_of(0x1p-126F);
    return gw_float_of(exact > least ? (exact + 0xFFFF) & 0xFFFF0000U : least);
}

/* Takes the largest magnitudes beside the peak, before and after rotation. Rotating back multiplies
 * errors by the square root of 128. It would also blur the zeros of a mask or a ReLU. */
static inline void gw_choose_step(gw_tile_head *head, float plain, float rotated, int zeros,
                                  unsigned bits) {
    head->is_rotated =
        !head->has_specials && zeros < GW_TILE_ELEMENTS / 4 && rotated * 11.3125F < plain;
    head->step = gw_tile_step(head->is_rotated ? rotated : plain,
                              gw_top_code(bits) - (head->has_specials ? 1 : 0));
}

static inline void gw_write_tile_head(uint8_t *tile, gw_tile_head head) {
    const uint16_t step = (uint16_t)(gw_bits_of(head.step) >> 16 | (head.has_specials << 15));
    memcpy(tile, &head.peak, 4);
    memcpy(tile + 4, &step, 2);
    tile[6] = (uint8_t)(head.peak_index | (head.is_rotated << 7));
}

static inline uint32_t gw_limit_magnitude(uint32_t bits, uint32_t limit) {
    return (bits & GW_MAGNITUDE_BITS) > limit ? (bits & GW_SIGN_BIT) | limit : bits;
}

/* Any bytes make a head, which decodes alike everywhere. */
static inline gw_tile_head gw_read_tile_head(const uint8_t *tile) {
    const uint32_t step = gw_load_float(tile + 4, 0, GW_BFLOAT16);
    const bool has_specials = (step & GW_SIGN_BIT) != 0;
    return (gw_tile_head){
        .peak = gw_limit_magnitude(gw_load_float(tile, 0, GW_FLOAT32), GW_INFINITY_BITS - 1),
        .peak_index = tile[6] & 0x7FU,
        .step = gw_float_of(gw_limit_magnitude(step & GW_MAGNITUDE_BITS, GW_INFINITY_BITS - 1)),
        .is_rotated = !has_specials && (tile[6] & 0x80) != 0,
        .has_specials = has_specials,
    };
}

/* The reference, in scalar_tiles.c. */
void gw_encode_tiles_scalar(uint8_t *tiles, unsigned bits, const uint8_t *elements, gw_dtype dtype,
                            size_t count);
void gw_decode_tiles_scalar(uint8_t *elements, gw_dtype dtype, const uint8_t *tiles, unsigned bits,
                            size_t count);
