/* What the codecs do to one element. The scalar reference and the CUDA kernels both compile this
 * file, so it keeps to what C11 and CUDA C++ have in common. NaNs are handled as bits, because
 * processors disagree on what arithmetic does to their payloads. */
#pragma once

#include <math.h>
#include <string.h>

#include "base/dtype.h"

#define GW_SIGN_BIT 0x80000000U
#define GW_MAGNITUDE_BITS 0x7FFFFFFFU
#define GW_INFINITY_BITS 0x7F800000U
#define GW_NAN_BITS 0x7FC00000U

/* The int8 codec stores groups: a float32 step, then one signed code for each element. */
enum {
    GW_GROUP_ELEMENTS = 128,
    GW_STEP_BYTES = 4,
    GW_GROUP_BYTES = GW_STEP_BYTES + GW_GROUP_ELEMENTS,
    GW_CODE_LARGEST = 126,
    GW_CODE_INFINITY = 127,
    GW_CODE_NAN = -128
};

static inline uint32_t gw_bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float gw_float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint16_t gw_narrow_to_float16(uint32_t bits) {
    const uint32_t magnitude = bits & GW_MAGNITUDE_BITS;
    uint32_t half;
    if (magnitude > GW_INFINITY_BITS) {
        half = 0x7E00 | ((magnitude >> 13) & 0x3FF);
    } else if (magnitude >= gw_bits_of(65520.0F)) {
        half = 0x7C00;
    } else if (magnitude < gw_bits_of(0x1p-14F)) {
        /* Next to 0.5, float32 has the spacing of float16's subnormals, so the sum rounds. */
        half = gw_bits_of(gw_float_of(magnitude) + 0.5F) - gw_bits_of(0.5F);
    } else {
        half = (magnitude - ((127 - 15) << 23) + 0xFFF + ((magnitude >> 13) & 1)) >> 13;
    }
    return (uint16_t)(((bits & GW_SIGN_BIT) >> 16) | half);
}

static inline uint32_t gw_widen_float16(uint16_t half) {
    const uint32_t magnitude = half & 0x7FFFU;
    uint32_t bits;
    if (magnitude >= 0x7C00) {
        bits = (magnitude << 13) | (magnitude > 0x7C00 ? GW_NAN_BITS : GW_INFINITY_BITS);
    } else if (magnitude < 0x400) {
        bits = gw_bits_of((float)magnitude * 0x1p-24F);
    } else {
        bits = (magnitude << 13) + ((127 - 15) << 23);
    }
    return ((half & 0x8000U) << 16) | bits;
}

static inline uint16_t gw_narrow_to_bfloat16(uint32_t bits) {
    if ((bits & GW_MAGNITUDE_BITS) > GW_INFINITY_BITS) {
        return (uint16_t)((bits | GW_NAN_BITS) >> 16);
    }
    return (uint16_t)((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
}

static inline uint32_t gw_narrow_float64(uint64_t bits) {
    if ((bits << 1) > 0xFFE0000000000000ULL) {
        return ((uint32_t)(bits >> 32) & GW_SIGN_BIT) | GW_NAN_BITS |
               ((uint32_t)(bits >> 29) & 0x7FFFFF);
    }
    double value;
    memcpy(&value, &bits, sizeof value);
    return gw_bits_of((float)value);
}

static inline uint64_t gw_widen_to_float64(uint32_t bits) {
    if ((bits & GW_MAGNITUDE_BITS) > GW_INFINITY_BITS) {
        return ((uint64_t)(bits & GW_SIGN_BIT) << 32) | 0x7FF8000000000000ULL |
               ((uint64_t)(bits & 0x7FFFFF) << 29);
    }
    const double value = gw_float_of(bits);
    uint64_t wide;
    memcpy(&wide, &value, sizeof wide);
    return wide;
}

/* The bits of element `index` as a float32. `dtype` is float16, bfloat16, float32 or float64. */
static inline uint32_t gw_load_float(const uint8_t *elements, uint64_t index, gw_dtype dtype) {
    if (dtype == GW_FLOAT32) {
        uint32_t bits;
        memcpy(&bits, elements + 4 * index, sizeof bits);
        return bits;
    }
    if (dtype == GW_FLOAT64) {
        uint64_t wide;
        memcpy(&wide, elements + 8 * index, sizeof wide);
        return gw_narrow_float64(wide);
    }
    uint16_t half;
    memcpy(&half, elements + 2 * index, sizeof half);
    return dtype == GW_FLOAT16 ? gw_widen_float16(half) : (uint32_t)half << 16;
}

static inline void gw_store_float(uint8_t *elements, uint64_t index, gw_dtype dtype,
                                  uint32_t bits) {
    if (dtype == GW_FLOAT32) {
        memcpy(elements + 4 * index, &bits, sizeof bits);
    } else if (dtype == GW_FLOAT64) {
        const uint64_t wide = gw_widen_to_float64(bits);
        memcpy(elements + 8 * index, &wide, sizeof wide);
    } else {
        const uint16_t half =
            dtype == GW_FLOAT16 ? gw_narrow_to_float16(bits) : gw_narrow_to_bfloat16(bits);
        memcpy(elements + 2 * index, &half, sizeof half);
    }
}

/* The step of a group, from the bits of its largest finite magnitude. The floor keeps the step
 * and its reciprocal normal numbers. */
static inline float gw_step_for(uint32_t largest) {
    const uint32_t least = gw_bits_of(0x1p-119F);
    return gw_float_of(largest > least ? largest : least) / (float)GW_CODE_LARGEST;
}

static inline float gw_step_of_group(const uint8_t *elements, uint64_t first, uint64_t end,
                                     gw_dtype dtype) {
    uint32_t largest = 0;
    for (uint64_t index = first; index < end; index++) {
        const uint32_t magnitude = gw_load_float(elements, index, dtype) & GW_MAGNITUDE_BITS;
        if (magnitude < GW_INFINITY_BITS && magnitude > largest) {
            largest = magnitude;
        }
    }
    return gw_step_for(largest);
}

static inline int8_t gw_quantize_element(uint32_t bits, float step) {
    const uint32_t magnitude = bits & GW_MAGNITUDE_BITS;
    if (magnitude > GW_INFINITY_BITS) {
        return GW_CODE_NAN;
    }
    if (magnitude == GW_INFINITY_BITS) {
        return (int8_t)((bits & GW_SIGN_BIT) ? -GW_CODE_INFINITY : GW_CODE_INFINITY);
    }
    return (int8_t)(int32_t)rintf(gw_float_of(bits) * (1.0F / step));
}

/* Any step in a message decodes to the same bytes everywhere: its sign is ignored, and one that
 * is not finite counts as the largest float32. */
static inline float gw_read_step(const uint8_t *group) {
    const uint32_t magnitude = gw_load_float(group, 0, GW_FLOAT32) & GW_MAGNITUDE_BITS;
    return gw_float_of(magnitude < GW_INFINITY_BITS ? magnitude : GW_INFINITY_BITS - 1);
}

static inline uint32_t gw_dequantize_element(int8_t code, float step) {
    if (code == GW_CODE_NAN) {
        return GW_NAN_BITS;
    }
    if (code == GW_CODE_INFINITY || code == -GW_CODE_INFINITY) {
        return code < 0 ? GW_SIGN_BIT | GW_INFINITY_BITS : GW_INFINITY_BITS;
    }
    return gw_bits_of((float)code * step);
}

/* Byte `index` of the mask of `count` elements: a bit for each one that has a non-zero byte. */
static inline uint8_t gw_mask_byte(const uint8_t *elements, uint64_t index, uint64_t count,
                                   uint64_t width) {
    uint32_t bits = 0;
    for (uint64_t bit = 0; bit < 8 && 8 * index + bit < count; bit++) {
        uint32_t any = 0;
        for (uint64_t byte = 0; byte < width; byte++) {
            any |= elements[(8 * index + bit) * width + byte];
        }
        bits |= (any != 0 ? 1U : 0U) << bit;
    }
    return (uint8_t)bits;
}

static inline uint32_t gw_mask_bit(const uint8_t *mask, uint64_t index) {
    return (mask[index / 8] >> (index % 8)) & 1U;
}

static inline uint32_t gw_count_bits(uint64_t word) {
    word -= (word >> 1) & 0x5555555555555555ULL;
    word = (word & 0x3333333333333333ULL) + ((word >> 2) & 0x3333333333333333ULL);
    word = (word + (word >> 4)) & 0x0F0F0F0F0F0F0F0FULL;
    return (uint32_t)((word * 0x0101010101010101ULL) >> 56);
}
