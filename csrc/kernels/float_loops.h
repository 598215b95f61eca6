/* The floating-point kernels for any instruction set. The file that includes this one first defines
 * TARGET, a type `floats` of LANES float32 values, and:
 *
 *   load_floats(elements, dtype)           store_floats(elements, dtype, values)
 *   larger_bits(left, right)               each lane, compared as an unsigned integer
 *   largest_lane(values)                   as bits
 *   store_codes(codes, four, reciprocal)   four vectors, scaled and rounded to even
 *   load_codes(codes, step)                one vector
 *   has_special_code(codes)                whether a whole group has an infinity or a NaN
 *
 * A group with an infinity or a NaN is rare, and is left to the reference.
 */
#pragma once

#include "kernels/element.h"
#include "kernels/table.h"

enum {
    GROUP_VECTORS = GW_GROUP_ELEMENTS / LANES
};

typedef int32_t words __attribute__((vector_size(sizeof(floats))));

TARGET GW_INLINE floats magnitudes_in(floats values) {
    return (floats)((words)values & (int32_t)GW_MAGNITUDE_BITS);
}

GW_INLINE size_t width_of(gw_dtype dtype) {
    return dtype == GW_FLOAT64 ? 8 : (dtype == GW_FLOAT32 ? 4 : 2);
}

/* Calls `loop` with `dtype` as a constant last argument. */
#define FOR_DTYPE(dtype, loop, ...)                                                                \
    ((dtype) == GW_FLOAT32    ? loop(__VA_ARGS__, GW_FLOAT32)                                      \
     : (dtype) == GW_FLOAT16  ? loop(__VA_ARGS__, GW_FLOAT16)                                      \
     : (dtype) == GW_BFLOAT16 ? loop(__VA_ARGS__, GW_BFLOAT16)                                     \
                              : loop(__VA_ARGS__, GW_FLOAT64))

TARGET GW_INLINE void cast_loop(uint8_t *target, const uint8_t *source, size_t count,
                                gw_dtype source_dtype, gw_dtype target_dtype) {
    for (; count >= LANES; count -= LANES) {
        gw_read_ahead(source, LANES * width_of(source_dtype));
        store_floats(target, target_dtype, load_floats(source, source_dtype));
        source += LANES * width_of(source_dtype);
        target += LANES * width_of(target_dtype);
    }
    gw_scalar_kernels.cast(target, target_dtype, source, source_dtype, count);
}

TARGET GW_INLINE void cast_from(uint8_t *target, gw_dtype target_dtype, const uint8_t *source,
                                size_t count, gw_dtype source_dtype) {
    FOR_DTYPE(target_dtype, cast_loop, target, source, count, source_dtype);
}

TARGET GW_INLINE void quantize_group(uint8_t *group, const uint8_t *elements, gw_dtype dtype) {
    floats values[GROUP_VECTORS];
    floats largest = {0};
#pragma GCC unroll 16
    for (size_t vector = 0; vector < GROUP_VECTORS; vector++) {
        values[vector] = load_floats(elements + vector * LANES * width_of(dtype), dtype);
        largest = larger_bits(largest, magnitudes_in(values[vector]));
    }
    const uint32_t magnitude = largest_lane(largest);
    if (magnitude >= GW_INFINITY_BITS) {
        gw_scalar_kernels.quantize(group, elements, dtype, GW_GROUP_ELEMENTS);
        return;
    }
    const float step = gw_step_for(magnitude);
    memcpy(group, &step, GW_STEP_BYTES);
#pragma GCC unroll 4
    for (size_t vector = 0; vector < GROUP_VECTORS; vector += 4) {
        store_codes(group + GW_STEP_BYTES + vector * LANES, values + vector, 1.0F / step);
    }
}

TARGET GW_INLINE void dequantize_group(uint8_t *elements, const uint8_t *group, gw_dtype dtype) {
    const uint8_t *codes = group + GW_STEP_BYTES;
    if (has_special_code(codes)) {
        gw_scalar_kernels.dequantize(elements, dtype, group, GW_GROUP_ELEMENTS);
        return;
    }
    const float step = gw_read_step(group);
#pragma GCC unroll 4
    for (size_t index = 0; index < GW_GROUP_ELEMENTS; index += LANES) {
        store_floats(elements + index * width_of(dtype), dtype, load_codes(codes + index, step));
    }
}

TARGET GW_INLINE void quantize_loop(uint8_t *groups, const uint8_t *elements, size_t count,
                                    gw_dtype dtype) {
    for (; count >= GW_GROUP_ELEMENTS; count -= GW_GROUP_ELEMENTS) {
        gw_read_ahead(elements, GW_GROUP_ELEMENTS * width_of(dtype));
        quantize_group(groups, elements, dtype);
        groups += GW_GROUP_BYTES;
        elements += GW_GROUP_ELEMENTS * width_of(dtype);
    }
    gw_scalar_kernels.quantize(groups, elements, dtype, count);
}

TARGET GW_INLINE void dequantize_loop(uint8_t *elements, const uint8_t *groups, size_t count,
                                      gw_dtype dtype) {
    for (; count >= GW_GROUP_ELEMENTS; count -= GW_GROUP_ELEMENTS) {
        gw_read_ahead(groups, GW_GROUP_BYTES);
        dequantize_group(elements, groups, dtype);
        groups += GW_GROUP_BYTES;
        elements += GW_GROUP_ELEMENTS * width_of(dtype);
    }
    gw_scalar_kernels.dequantize(elements, dtype, groups, count);
}

TARGET static void cast(uint8_t *target, gw_dtype target_dtype, const uint8_t *source,
                        gw_dtype source_dtype, size_t count) {
    FOR_DTYPE(source_dtype, cast_from, target, target_dtype, source, count);
}

TARGET static void quantize(uint8_t *groups, const uint8_t *elements, gw_dtype dtype,
                            size_t count) {
    FOR_DTYPE(dtype, quantize_loop, groups, elements, count);
}

TARGET static void dequantize(uint8_t *elements, gw_dtype dtype, const uint8_t *groups,
                              size_t count) {
    FOR_DTYPE(dtype, dequantize_loop, elements, groups, count);
}
