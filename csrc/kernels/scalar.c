/* The reference: plain C that defines what every other implementation must produce. */
#include <stdbool.h>
#include <string.h>

#include "kernels/crc32c.h"
#include "kernels/table.h"

static bool is_nonzero(const uint8_t *element, size_t width) {
    uint8_t bits = 0;
    for (size_t byte = 0; byte < width; byte++) {
        bits |= element[byte];
    }
    return bits != 0;
}

static bool has_bit(const uint8_t *mask, size_t index) {
    return (mask[index / 8] >> (index % 8)) & 1;
}

static void mask_of(uint8_t *mask, const uint8_t *elements, size_t count, size_t width) {
    for (size_t index = 0; index < count; index++) {
        const unsigned earlier = index % 8 == 0 ? 0 : mask[index / 8];
        const unsigned bit = is_nonzero(elements + index * width, width);
        mask[index / 8] = (uint8_t)(earlier | bit << (index % 8));
    }
}

static void mask_expand(uint8_t *elements, const uint8_t *mask, const uint8_t *one, size_t count,
                        size_t width) {
    for (size_t index = 0; index < count; index++) {
        const uint8_t keep = has_bit(mask, index) ? 0xFF : 0;
        for (size_t byte = 0; byte < width; byte++) {
            elements[index * width + byte] = one[byte] & keep;
        }
    }
}

const gw_kernel_table gw_scalar_kernels = {
    .name = "scalar",
    .crc32c = gw_crc32c_scalar,
    .mask_of = mask_of,
    .mask_expand = mask_expand,
};
