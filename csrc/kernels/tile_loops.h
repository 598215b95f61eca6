/* The tiles of "rot8" and "rot4" for any instruction set. The file that includes this one first
 * defines what float_loops.h needs, and:
 *
 *   hadamard_of_lanes(values)         the stages of the transform that lie within one vector
 *   limit_magnitudes(values, limit)   gw_limit_magnitude of each lane
 *
 * A short tile, and one with an infinity or a NaN, are left to the reference.
 */
#ifndef GW_KERNELS_TILE_LOOPS_H
#define GW_KERNELS_TILE_LOOPS_H

#include "kernels/float_loops.h"
#include "kernels/tile.h"

enum {
    TILE_VECTORS = GW_TILE_ELEMENTS / LANES,
    HALF_TILE = GW_TILE_ELEMENTS / 2
};

typedef int32_t words __attribute__((vector_size(sizeof(floats))));
typedef uint8_t code_bytes __attribute__((vector_size(sizeof(floats))));

TARGET GW_INLINE floats signs_at(size_t vector) {
    return load_floats((const uint8_t *)(gw_tile_signs + vector * LANES), GW_FLOAT32);
}

TARGET GW_INLINE words indices_at(size_t vector) {
    static const int32_t lanes[] = {0, 1, 2, 3, 4, 5, 6, 7};
    words first;
    memcpy(&first, lanes, sizeof first);
    return first + (int32_t)(vector * LANES);
}

TARGET GW_INLINE void hadamard(floats *values) {
#pragma GCC unroll 32
    for (size_t vector = 0; vector < TILE_VECTORS; vector++) {
        values[vector] = hadamard_of_lanes(values[vector]);
    }
#pragma GCC unroll 5
    for (int stage = 0; stage < __builtin_ctz(TILE_VECTORS); stage++) {
        const size_t stride = (size_t)1 << stage;
#pragma GCC unroll 16
        for (size_t pair = 0; pair < TILE_VECTORS / 2; pair++) {
            const size_t vector = 2 * pair - pair % stride;
            const floats low = values[vector];
            const floats high = values[vector + stride];
            values[vector] = low + high;
            values[vector + stride] = low - high;
        }
    }
}

/* As bits. Two chains halve the wait for each comparison. */
TARGET GW_INLINE uint32_t largest_in_tile(const floats *values) {
    floats even = values[0];
    floats odd = values[1];
#pragma GCC unroll 16
    for (size_t vector = 2; vector < TILE_VECTORS; vector += 2) {
        even = larger_magnitudes(even, values[vector]);
        odd = larger_magnitudes(odd, values[vector + 1]);
    }
    return largest_lane(larger_magnitudes(even, odd));
}

TARGET GW_INLINE uint32_t first_with_magnitude(const floats *values, uint32_t magnitude) {
    floats from_end = {0};
#pragma GCC unroll 32
    for (size_t vector = 0; vector < TILE_VECTORS; vector++) {
        const words has_it =
            ((words)values[vector] & (int32_t)GW_MAGNITUDE_BITS) == (int32_t)magnitude;
        from_end =
            larger_magnitudes(from_end, (floats)(has_it & (GW_TILE_ELEMENTS - indices_at(vector))));
    }
    return GW_TILE_ELEMENTS - largest_lane(from_end);
}

TARGET GW_INLINE void pack_nibbles(uint8_t *target, const uint8_t *codes) {
    for (size_t index = 0; index < HALF_TILE; index += sizeof(code_bytes)) {
        code_bytes low;
        code_bytes high;
        memcpy(&low, codes + index, sizeof low);
        memcpy(&high, codes + index + HALF_TILE, sizeof high);
        low = (low & 0xF) | high << 4;
        memcpy(target + index, &low, sizeof low);
    }
}

TARGET GW_INLINE void unpack_nibbles(uint8_t *codes, const uint8_t *source) {
    for (size_t index = 0; index < HALF_TILE; index += sizeof(code_bytes)) {
        code_bytes both;
        memcpy(&both, source + index, sizeof both);
        const code_bytes low = ((both & 0xF) ^ 8) - 8;
        const code_bytes high = ((both >> 4) ^ 8) - 8;
        memcpy(codes + index, &low, sizeof low);
        memcpy(codes + index + HALF_TILE, &high, sizeof high);
    }
}

/* Codes a tile whose peak is in `head`, and zero in `plain`. */
TARGET static void code_tile(uint8_t *tile, unsigned bits, gw_tile_head head, const floats *plain) {
    floats rotated[TILE_VECTORS];
#pragma GCC unroll 32
    for (size_t vector = 0; vector < TILE_VECTORS; vector++) {
        rotated[vector] = plain[vector] * signs_at(vector) * (1.0F / GW_TILE_ELEMENTS);
    }
    hadamard(rotated);
    gw_choose_step(&head, gw_float_of(largest_in_tile(plain)),
                   gw_float_of(largest_in_tile(rotated)), bits);
    gw_write_tile_head(tile, head);

    const floats *chosen = head.is_rotated ? rotated : plain;
    uint8_t wide[GW_TILE_ELEMENTS];
    uint8_t *codes = bits == 8 ? tile + GW_TILE_HEAD_BYTES : wide;
#pragma GCC unroll 8
    for (size_t vector = 0; vector < TILE_VECTORS; vector += 4) {
        store_codes(codes + vector * LANES, chosen + vector, 1.0F / head.step);
    }
    if (bits == 4) {
        pack_nibbles(tile + GW_TILE_HEAD_BYTES, wide);
    }
}

TARGET GW_INLINE void encode_tile(uint8_t *tile, unsigned bits, const uint8_t *elements,
                                  gw_dtype dtype) {
    floats values[TILE_VECTORS];
#pragma GCC unroll 32
    for (size_t vector = 0; vector < TILE_VECTORS; vector++) {
        values[vector] = load_floats(elements + vector * LANES * width_of(dtype), dtype);
    }
    const uint32_t largest = largest_in_tile(values);
    if (largest >= GW_INFINITY_BITS) {
        gw_encode_tiles_scalar(tile, bits, elements, dtype, GW_TILE_ELEMENTS);
        return;
    }
    /* The remainder keeps the index inside the tile whatever the comparisons found. */
    const uint32_t index = first_with_magnitude(values, largest) % GW_TILE_ELEMENTS;
    const words with_peak = (words)values[index / LANES];
    const gw_tile_head head = {.peak = (uint32_t)with_peak[index % LANES], .peak_index = index};
    values[index / LANES] = (floats)(with_peak & (indices_at(index / LANES) != (int32_t)index));
    code_tile(tile, bits, head, values);
}

TARGET GW_INLINE void decode_tile(uint8_t *elements, const uint8_t *tile, unsigned bits,
                                  gw_dtype dtype) {
    const gw_tile_head head = gw_read_tile_head(tile);
    if (head.has_specials) {
        gw_decode_tiles_scalar(elements, dtype, tile, bits, GW_TILE_ELEMENTS);
        return;
    }
    const uint8_t *codes = tile + GW_TILE_HEAD_BYTES;
    uint8_t wide[GW_TILE_ELEMENTS];
    if (bits == 4) {
        unpack_nibbles(wide, codes);
        codes = wide;
    }
    floats values[TILE_VECTORS];
#pragma GCC unroll 32
    for (size_t vector = 0; vector < TILE_VECTORS; vector++) {
        values[vector] = load_codes(codes + vector * LANES, 1.0F);
    }
    if (head.is_rotated) {
        hadamard(values);
#pragma GCC unroll 32
        for (size_t vector = 0; vector < TILE_VECTORS; vector++) {
            values[vector] *= signs_at(vector);
        }
    }
#pragma GCC unroll 32
    for (size_t vector = 0; vector < TILE_VECTORS; vector++) {
        store_floats(elements + vector * LANES * width_of(dtype), dtype,
                     limit_magnitudes(values[vector] * head.step, head.peak & GW_MAGNITUDE_BITS));
    }
    gw_store_float(elements, head.peak_index, dtype, head.peak);
}

TARGET GW_INLINE void encode_tiles_loop(uint8_t *tiles, unsigned bits, const uint8_t *elements,
                                        size_t count, gw_dtype dtype) {
    for (; count >= GW_TILE_ELEMENTS; count -= GW_TILE_ELEMENTS) {
        gw_read_ahead(elements, GW_TILE_ELEMENTS * width_of(dtype));
        encode_tile(tiles, bits, elements, dtype);
        tiles += gw_tile_bytes(bits);
        elements += GW_TILE_ELEMENTS * width_of(dtype);
    }
    gw_encode_tiles_scalar(tiles, bits, elements, dtype, count);
}

TARGET GW_INLINE void decode_tiles_loop(uint8_t *elements, const uint8_t *tiles, unsigned bits,
                                        size_t count, gw_dtype dtype) {
    for (; count >= GW_TILE_ELEMENTS; count -= GW_TILE_ELEMENTS) {
        gw_read_ahead(tiles, gw_tile_bytes(8));
        decode_tile(elements, tiles, bits, dtype);
        tiles += gw_tile_bytes(bits);
        elements += GW_TILE_ELEMENTS * width_of(dtype);
    }
    gw_decode_tiles_scalar(elements, dtype, tiles, bits, count);
}

TARGET static void encode_tiles(uint8_t *tiles, unsigned bits, const uint8_t *elements,
                                gw_dtype dtype, size_t count) {
    FOR_DTYPE(dtype, encode_tiles_loop, tiles, bits, elements, count);
}

TARGET static void decode_tiles(uint8_t *elements, gw_dtype dtype, const uint8_t *tiles,
                                unsigned bits, size_t count) {
    FOR_DTYPE(dtype, decode_tiles_loop, elements, tiles, bits, count);
}

static void use_tile_loops(gw_kernel_table *table) {
    table->encode_tiles = encode_tiles;
    table->decode_tiles = decode_tiles;
}

#endif
