/* The tiles of "rot8" and "rot4" for any instruction set. The file that includes this one first
 * defines what float_loops.h needs, and:
 *
 *   hadamard_of_lanes(values)         the stages of the transform that lie within one vector
 *   limit_magnitudes(values, limit)   gw_limit_magnitude of each lane
 *
 * A short tile, and one with an infinity or a NaN, are left to the reference.
 */
#pragma once

#include "kernels/float_loops.h"
#include "kernels/tile.h"

enum {
    TILE_VECTORS = GW_TILE_ELEMENTS / LANES,
    HALF_TILE = GW_TILE_ELEMENTS / 2,
    BATCH_TILES = 8
};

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
    floats even = magnitudes_in(values[0]);
    floats odd = magnitudes_in(values[1]);
#pragma GCC unroll 16
    for (size_t vector = 2; vector < TILE_VECTORS; vector += 2) {
        even = larger_bits(even, magnitudes_in(values[vector]));
        odd = larger_bits(odd, magnitudes_in(values[vector + 1]));
    }
    return largest_lane(larger_bits(even, odd));
}

TARGET GW_INLINE int count_zeros(const floats *values) {
    words counts = {0};
#pragma GCC unroll 32
    for (size_t vector = 0; vector < TILE_VECTORS; vector++) {
        counts -= values[vector] == 0; /* True is -1. */
    }
    int total = 0;
    for (size_t lane = 0; lane < LANES; lane++) {
        total += counts[lane];
    }
    return total;
}

/* Moves the first element of that magnitude from `values` to a new head. */
TARGET GW_INLINE gw_tile_head take_peak(floats *values, uint32_t magnitude) {
    floats from_end = {0};
#pragma GCC unroll 32
    for (size_t vector = 0; vector < TILE_VECTORS; vector++) {
        const words has_it = (words)magnitudes_in(values[vector]) == (int32_t)magnitude;
        from_end =
            larger_bits(from_end, (floats)(has_it & (GW_TILE_ELEMENTS - indices_at(vector))));
    }
    gw_tile_head head = {.peak_index = GW_TILE_ELEMENTS - largest_lane(from_end)};
    head.peak = gw_load_float((const uint8_t *)values, head.peak_index, GW_FLOAT32);
    const size_t vector = head.peak_index / LANES;
    values[vector] =
        (floats)((words)values[vector] & (indices_at(vector) != (int32_t)head.peak_index));
    return head;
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

/* A tile on its way to being encoded. The magnitudes are bits. */
typedef struct {
    floats plain[TILE_VECTORS];
    floats rotated[TILE_VECTORS];
    uint32_t peak_magnitude;
    uint32_t largest_plain;
    uint32_t largest_rotated;
    int zeros;
    gw_tile_head head;
    float reciprocal;
} pending_tile;

TARGET GW_INLINE void load_tile(pending_tile *tile, const uint8_t *elements, gw_dtype dtype) {
    gw_read_ahead(elements, GW_TILE_ELEMENTS * width_of(dtype));
#pragma GCC unroll 32
    for (size_t vector = 0; vector < TILE_VECTORS; vector++) {
        tile->plain[vector] = load_floats(elements + vector * LANES * width_of(dtype), dtype);
    }
    tile->peak_magnitude = largest_in_tile(tile->plain);
}

TARGET GW_INLINE void rotate_tile(pending_tile *tile) {
    tile->largest_plain = largest_in_tile(tile->plain);
    tile->zeros = count_zeros(tile->plain);
#pragma GCC unroll 32
    for (size_t vector = 0; vector < TILE_VECTORS; vector++) {
        tile->rotated[vector] = tile->plain[vector] * signs_at(vector) * (1.0F / GW_TILE_ELEMENTS);
    }
    hadamard(tile->rotated);
    tile->largest_rotated = largest_in_tile(tile->rotated);
}

TARGET GW_INLINE void store_tile(uint8_t *target, unsigned bits, const pending_tile *tile) {
    gw_write_tile_head(target, tile->head);
    const floats *chosen = tile->head.is_rotated ? tile->rotated : tile->plain;
    const float reciprocal = tile->reciprocal;
    uint8_t wide[GW_TILE_ELEMENTS];
    uint8_t *codes = bits == 8 ? target + GW_TILE_HEAD_BYTES : wide;
#pragma GCC unroll 8
    for (size_t vector = 0; vector < TILE_VECTORS; vector += 4) {
        store_codes(codes + vector * LANES, chosen + vector, reciprocal);
    }
    if (bits == 4) {
        pack_nibbles(target + GW_TILE_HEAD_BYTES, wide);
    }
}

/* Each stage waits for the end of the one before. Taking several tiles through each stage gives the
 * processor other work meanwhile. */
TARGET static void code_tiles(uint8_t *target, unsigned bits, pending_tile *tiles, size_t count) {
    for (pending_tile *tile = tiles; tile < tiles + count; tile++) {
        tile->head = take_peak(tile->plain, tile->peak_magnitude);
    }
    for (pending_tile *tile = tiles; tile < tiles + count; tile++) {
        rotate_tile(tile);
    }
    for (pending_tile *tile = tiles; tile < tiles + count; tile++) {
        gw_choose_step(&tile->head, gw_float_of(tile->largest_plain),
                       gw_float_of(tile->largest_rotated), tile->zeros, bits);
        tile->reciprocal = 1.0F / tile->head.step;
    }
    for (size_t index = 0; index < count; index++) {
        store_tile(target + index * gw_tile_bytes(bits), bits, &tiles[index]);
    }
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
    const size_t size = GW_TILE_ELEMENTS * width_of(dtype);
    pending_tile batch[BATCH_TILES];
    while (count >= GW_TILE_ELEMENTS) {
        size_t taken = 0;
        for (; taken < BATCH_TILES && (taken + 1) * GW_TILE_ELEMENTS <= count; taken++) {
            load_tile(&batch[taken], elements + taken * size, dtype);
            if (batch[taken].peak_magnitude >= GW_INFINITY_BITS) {
                break;
            }
        }
        if (taken > 0) {
            code_tiles(tiles, bits, batch, taken);
        } else {
            gw_encode_tiles_scalar(tiles, bits, elements, dtype, GW_TILE_ELEMENTS);
            taken = 1;
        }
        tiles += taken * gw_tile_bytes(bits);
        elements += taken * size;
        count -= taken * GW_TILE_ELEMENTS;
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
