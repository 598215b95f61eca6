/* The reference: plain C that defines what every other implementation must produce. */
#include "kernels/crc32c.h"
#include "kernels/element.h"
#include "kernels/table.h"
#include "kernels/tile.h"

static void mask_of(uint8_t *mask, const uint8_t *elements, size_t count, size_t width) {
    for (size_t index = 0; 8 * index < count; index++) {
        mask[index] = gw_mask_byte(elements, index, count, width);
    }
}

static size_t count_bits(const uint8_t *mask, size_t count) {
    size_t total = 0;
    for (size_t index = 0; index < count / 8; index++) {
        total += gw_count_bits(mask[index]);
    }
    for (size_t index = count - count % 8; index < count; index++) {
        total += gw_mask_bit(mask, index);
    }
    return total;
}

/* Moves `index` forward to a set bit, and says whether there is one. */
static bool find_bit(const uint8_t *mask, size_t count, size_t *index) {
    size_t at = *index;
    while (at < count && !gw_mask_bit(mask, at)) {
        at = mask[at / 8] == 0 ? (at | 7) + 1 : at + 1;
    }
    *index = at;
    return at < count;
}

static void pack(uint8_t *values, size_t kept, const uint8_t *mask, const uint8_t *elements,
                 size_t count, size_t width) {
    size_t index = 0;
    for (size_t taken = 0; taken < kept && find_bit(mask, count, &index); taken++, index++) {
        memcpy(values + taken * width, elements + index * width, width);
    }
}

static void unpack(uint8_t *elements, const uint8_t *mask, const uint8_t *values, size_t kept,
                   size_t count, size_t width) {
    memset(elements, 0, count * width);
    size_t index = 0;
    for (size_t taken = 0; taken < kept && find_bit(mask, count, &index); taken++, index++) {
        memcpy(elements + index * width, values + taken * width, width);
    }
}

static void cast(uint8_t *target, gw_dtype target_dtype, const uint8_t *source,
                 gw_dtype source_dtype, size_t count) {
    for (size_t index = 0; index < count; index++) {
        gw_store_float(target, index, target_dtype, gw_load_float(source, index, source_dtype));
    }
}

static void quantize(uint8_t *groups, const uint8_t *elements, gw_dtype dtype, size_t count) {
    for (size_t first = 0; first < count; first += GW_GROUP_ELEMENTS) {
        const size_t end = gw_min(first + GW_GROUP_ELEMENTS, count);
        const float step = gw_step_of_group(elements, first, end, dtype);
        memcpy(groups, &step, GW_STEP_BYTES);
        groups += GW_STEP_BYTES;
        for (size_t index = first; index < end; index++) {
            *groups++ = (uint8_t)gw_quantize_element(gw_load_float(elements, index, dtype), step);
        }
    }
}

static void dequantize(uint8_t *elements, gw_dtype dtype, const uint8_t *groups, size_t count) {
    for (size_t first = 0; first < count; first += GW_GROUP_ELEMENTS) {
        const size_t end = gw_min(first + GW_GROUP_ELEMENTS, count);
        const float step = gw_read_step(groups);
        groups += GW_STEP_BYTES;
        for (size_t index = first; index < end; index++) {
            gw_store_float(elements, index, dtype, gw_dequantize_element((int8_t)*groups++, step));
        }
    }
}

static void split_planes(uint8_t *planes, size_t stride, const uint8_t *elements, size_t count,
                         size_t width) {
    for (size_t index = 0; index < count; index++, elements += width) {
        for (size_t plane = 0; plane < width - 2; plane++) {
            planes[plane * stride + index] = elements[plane];
        }
        const uint8_t low = elements[width - 2];
        const uint8_t high = elements[width - 1];
        planes[(width - 2) * stride + index] = (uint8_t)(low << 1 | high >> 7);
        planes[(width - 1) * stride + index] = (uint8_t)(high << 1 | low >> 7);
    }
}

static void join_planes(uint8_t *elements, const uint8_t *planes, size_t stride, size_t count,
                        size_t width) {
    for (size_t index = 0; index < count; index++, elements += width) {
        for (size_t plane = 0; plane < width - 2; plane++) {
            elements[plane] = planes[plane * stride + index];
        }
        const uint8_t low = planes[(width - 2) * stride + index];
        const uint8_t high = planes[(width - 1) * stride + index];
        elements[width - 2] = (uint8_t)(low >> 1 | high << 7);
        elements[width - 1] = (uint8_t)(high >> 1 | low << 7);
    }
}

const gw_kernel_table gw_scalar_kernels = {
    .name = "scalar",
    .crc32c = gw_crc32c_scalar,
    .mask_of = mask_of,
    .count_bits = count_bits,
    .pack = pack,
    .unpack = unpack,
    .cast = cast,
    .quantize = quantize,
    .dequantize = dequantize,
    .encode_tiles = gw_encode_tiles_scalar,
    .decode_tiles = gw_decode_tiles_scalar,
    .split_planes = split_planes,
    .join_planes = join_planes,
};
