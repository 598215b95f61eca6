/* The reference for the tiles of "rot8" and "rot4". */
#include "base/checked.h"
#include "kernels/tile.h"

enum {
    HALF_TILE = GW_TILE_ELEMENTS / 2
};

/* The Rudin-Shapiro sequence, whose own transform is as flat as any can be. */
#define SIGN(i) (__builtin_parity((i) & ((i) >> 1)) ? -1.0F : 1.0F)
#define SIGNS_4(i) SIGN(i), SIGN((i) + 1), SIGN((i) + 2), SIGN((i) + 3)
#define SIGNS_16(i) SIGNS_4(i), SIGNS_4((i) + 4), SIGNS_4((i) + 8), SIGNS_4((i) + 12)
#define SIGNS_64(i) SIGNS_16(i), SIGNS_16((i) + 16), SIGNS_16((i) + 32), SIGNS_16((i) + 48)

const float gw_tile_signs[GW_TILE_ELEMENTS] = {SIGNS_64(0), SIGNS_64(64)};

/* The order of the stages decides the bits of the sums. */
static void hadamard(float *values) {
    for (size_t stride = 1; stride < GW_TILE_ELEMENTS; stride *= 2) {
        for (size_t first = 0; first < GW_TILE_ELEMENTS; first += 2 * stride) {
            for (size_t index = first; index < first + stride; index++) {
                const float low = values[index];
                const float high = values[index + stride];
                values[index] = low + high;
                values[index + stride] = low - high;
            }
        }
    }
}

static size_t index_of_largest(const float *values) {
    size_t found = 0;
    for (size_t index = 1; index < GW_TILE_ELEMENTS; index++) {
        found = fabsf(values[index]) > fabsf(values[found]) ? index : found;
    }
    return found;
}

static float largest_magnitude(const float *values) {
    return fabsf(values[index_of_largest(values)]);
}

/* The code of an infinity or a NaN, or 0 for a finite value. */
static int special_code(uint32_t value, unsigned bits) {
    const int top = gw_top_code(bits);
    if ((value & GW_MAGNITUDE_BITS) == GW_INFINITY_BITS) {
        return (value & GW_SIGN_BIT) ? -top : top;
    }
    return (value & GW_MAGNITUDE_BITS) > GW_INFINITY_BITS ? -top - 1 : 0;
}

static void write_codes(uint8_t *target, unsigned bits, const int *codes) {
    for (size_t index = 0; index < GW_TILE_ELEMENTS * bits / 8; index++) {
        const unsigned code = (unsigned)codes[index];
        target[index] =
            (uint8_t)(bits == 8 ? code : (code & 0xF) | (unsigned)codes[index + HALF_TILE] << 4);
    }
}

static int read_code(const uint8_t *source, unsigned bits, size_t index) {
    const int field =
        bits == 8 ? source[index] : (source[index % HALF_TILE] >> (index / HALF_TILE * 4)) & 0xF;
    return field > gw_top_code(bits) ? field - (1 << bits) : field;
}

static void encode_tile(uint8_t *tile, unsigned bits, const uint8_t *elements, gw_dtype dtype,
                        size_t count) {
    gw_tile_head head = {0};
    float plain[GW_TILE_ELEMENTS] = {0};
    int codes[GW_TILE_ELEMENTS] = {0};
    for (size_t index = 0; index < count; index++) {
        const uint32_t value = gw_load_float(elements, index, dtype);
        codes[index] = special_code(value, bits);
        head.has_specials |= codes[index] != 0;
        plain[index] = codes[index] != 0 ? 0 : gw_float_of(value);
    }
    head.peak_index = (uint32_t)index_of_largest(plain);
    head.peak = gw_bits_of(plain[head.peak_index]);
    plain[head.peak_index] = 0;

    /* Dividing first keeps the sums finite. */
    float rotated[GW_TILE_ELEMENTS];
    int zeros = 0;
    for (size_t index = 0; index < GW_TILE_ELEMENTS; index++) {
        rotated[index] = plain[index] * gw_tile_signs[index] * (1.0F / GW_TILE_ELEMENTS);
        zeros += plain[index] == 0;
    }
    hadamard(rotated);
    gw_choose_step(&head, largest_magnitude(plain), largest_magnitude(rotated), zeros, bits);

    const float *chosen = head.is_rotated ? rotated : plain;
    for (size_t index = 0; index < GW_TILE_ELEMENTS; index++) {
        codes[index] += (int)rintf(chosen[index] * (1.0F / head.step));
    }
    gw_write_tile_head(tile, head);
    write_codes(tile + GW_TILE_HEAD_BYTES, bits, codes);
}

static void decode_tile(uint8_t *elements, gw_dtype dtype, const uint8_t *tile, unsigned bits,
                        size_t count) {
    const gw_tile_head head = gw_read_tile_head(tile);
    const int top = gw_top_code(bits);
    float values[GW_TILE_ELEMENTS];
    for (size_t index = 0; index < GW_TILE_ELEMENTS; index++) {
        values[index] = (float)read_code(tile + GW_TILE_HEAD_BYTES, bits, index);
    }
    if (head.is_rotated) {
        hadamard(values);
    }
    for (size_t index = 0; index < count; index++) {
        const float code = head.is_rotated ? values[index] * gw_tile_signs[index] : values[index];
        /* No element was larger than the peak, so none overflows its dtype. */
        uint32_t value =
            gw_limit_magnitude(gw_bits_of(code * head.step), head.peak & GW_MAGNITUDE_BITS);
        if (head.has_specials && code < (float)-top) {
            value = GW_NAN_BITS;
        } else if (head.has_specials && fabsf(code) == (float)top) {
            value = (gw_bits_of(code) & GW_SIGN_BIT) | GW_INFINITY_BITS;
        } else if (index == head.peak_index) {
            value = head.peak;
        }
        gw_store_float(elements, index, dtype, value);
    }
}

void gw_encode_tiles_scalar(uint8_t *tiles, unsigned bits, const uint8_t *elements, gw_dtype dtype,
                            size_t count) {
    for (size_t first = 0; first < count; first += GW_TILE_ELEMENTS, tiles += gw_tile_bytes(bits)) {
        encode_tile(tiles, bits, elements + first * gw_dtype_size(dtype), dtype,
                    gw_min(GW_TILE_ELEMENTS, count - first));
    }
}

void gw_decode_tiles_scalar(uint8_t *elements, gw_dtype dtype, const uint8_t *tiles, unsigned bits,
                            size_t count) {
    for (size_t first = 0; first < count; first += GW_TILE_ELEMENTS, tiles += gw_tile_bytes(bits)) {
        decode_tile(elements + first * gw_dtype_size(dtype), dtype, tiles, bits,
                    gw_min(GW_TILE_ELEMENTS, count - first));
    }
}
