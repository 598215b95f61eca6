/* Runs the same cases on every kernel table that this processor has, against the reference. It
 * prints each table's name and a checksum of all its output, which is the same on every platform.
 */
#include "check.h"

#include "kernels/element.h"
#include "kernels/kernels.h"
#include "kernels/table.h"
#include "kernels/tile.h"

enum {
    CAPACITY = 1 << 20,
    LONGEST = 5000
};

static const gw_dtype FLOAT_DTYPES[] = {GW_FLOAT16, GW_BFLOAT16, GW_FLOAT32, GW_FLOAT64};
static const gw_kernel_table *const reference = &gw_scalar_kernels;

static uint8_t *input_end;
static uint8_t *mask_end;
static uint8_t *output_end;
static uint8_t expected[CAPACITY];
static uint32_t digests[8];

/* Runs `call` with `table` and `output` bound to the reference's, and then to each table's. */
#define COMPARE(size, call, ...)                                                                   \
    do {                                                                                           \
        const gw_kernel_table *table = reference;                                                  \
        uint8_t *output = expected;                                                                \
        table->call;                                                                               \
        output = output_end - (size);                                                              \
        for (size_t at = 0; (table = gw_kernels_at(at)) != NULL; at++) {                           \
            memset(output, 0xA5, size);                                                            \
            table->call;                                                                           \
            CHECK(memcmp(output, expected, size) == 0, __VA_ARGS__);                               \
            digests[at] = gw_crc32c(digests[at], output, size);                                    \
        }                                                                                          \
    } while (0)

/* Every length around the vector and group sizes, then a few longer ones. */
static size_t next_count(size_t count) {
    return count < 270 ? count + 1 : count + 251;
}

static uint32_t crc_by_definition(uint32_t state, const uint8_t *bytes, size_t size) {
    for (size_t index = 0; index < size; index++) {
        state ^= bytes[index];
        for (int bit = 0; bit < 8; bit++) {
            state = (state >> 1) ^ ((state & 1) ? 0x82F63B78 : 0);
        }
    }
    return state;
}

static void test_crc32c(void) {
    CHECK(gw_crc32c(0, "123456789", 9) == 0xE3069283, "the standard's check value");
    CHECK(gw_crc32c(gw_crc32c(0, "1234", 4), "56789", 5) == 0xE3069283, "in two parts");
    for (size_t size = 0; size < CAPACITY; size = size < 1700 ? size + 1 : 3 * size) {
        uint8_t *source = input_end - size;
        uint8_t *target = output_end - size;
        fill_random(source, size);
        const uint32_t state = (uint32_t)random_word();
        const uint32_t crc = crc_by_definition(state, source, size);
        const gw_kernel_table *table;
        for (size_t at = 0; (table = gw_kernels_at(at)) != NULL; at++) {
            memset(target, 0, size);
            CHECK(table->crc32c(state, NULL, source, size) == crc, "%s, %zu", table->name, size);
            CHECK(table->crc32c(state, target, source, size) == crc, "%s, %zu", table->name, size);
            CHECK(memcmp(target, source, size) == 0, "%s, %zu", table->name, size);
        }
        /* The target ends where it may, so that its last bytes are a part of a cache line too. */
        target -= random_word() % 64 % (CAPACITY - size);
        memset(target, 0, size);
        CHECK(~gw_copy_crc32c_uncached(~state, target, source, size) == crc, "uncached, %zu", size);
        CHECK(memcmp(target, source, size) == 0, "uncached, %zu", size);
    }
}

/* A kept element has a single set bit, so a test of only part of it goes wrong. */
static size_t fill_sparse(uint8_t *elements, size_t count, size_t width, unsigned percent) {
    memset(elements, 0, count * width);
    size_t kept = 0;
    for (size_t index = 0; index < count; index++) {
        if (random_word() % 100 < percent) {
            const size_t bit = random_word() % (8 * width);
            elements[index * width + bit / 8] = (uint8_t)(1U << (bit % 8));
            kept++;
        }
    }
    return kept;
}

#define MASK_CASE "%s, %zu of width %zu, %u%% kept", table->name, count, width, percent

static void check_masks(size_t count, size_t width, unsigned percent) {
    static uint8_t original[CAPACITY];
    const size_t size = count * width;
    const size_t mask_size = (count + 7) / 8;
    uint8_t *elements = input_end - size;
    uint8_t *mask = mask_end - mask_size;
    const size_t kept = fill_sparse(elements, count, width, percent);
    memcpy(original, elements, size);

    COMPARE(mask_size, mask_of(output, elements, count, width), MASK_CASE);
    memcpy(mask, expected, mask_size);

    for (size_t at = 0; gw_kernels_at(at) != NULL; at++) {
        CHECK(gw_kernels_at(at)->count_bits(mask, count) == kept, "table %zu, %zu bits", at, count);
    }

    /* A mask with more bits than `kept` says must not carry either kernel past the values. */
    const size_t fewer = kept / 2;
    COMPARE(fewer * width, pack(output, fewer, mask, elements, count, width), MASK_CASE);
    COMPARE(size, unpack(output, mask, input_end - fewer * width, fewer, count, width), MASK_CASE);

    COMPARE(kept * width, pack(output, kept, mask, elements, count, width), MASK_CASE);
    const uint8_t *values = memcpy(input_end - kept * width, expected, kept * width);
    COMPARE(size, unpack(output, mask, values, kept, count, width), MASK_CASE);
    CHECK(memcmp(expected, original, size) == 0, "round trip of %zu of width %zu", count, width);
}

static void test_masks(void) {
    static const unsigned percents[] = {0, 3, 50, 97, 100};
    for (size_t width = 1; width <= 16; width *= 2) {
        for (size_t count = 0; count < LONGEST; count = next_count(count)) {
            for (size_t index = 0; index < GW_COUNT_OF(percents); index++) {
                check_masks(count, width, percents[index]);
            }
        }
    }
}

#define FLOAT_CASE "%s, %zu of %s", table->name, count, gw_dtype_name(dtype)

static void check_tiles(const uint8_t *elements, gw_dtype dtype, size_t count, unsigned bits) {
    const size_t width = gw_dtype_size(dtype);
    const size_t size =
        gw_round_up(count, GW_TILE_ELEMENTS) / GW_TILE_ELEMENTS * gw_tile_bytes(bits);
    COMPARE(size, encode_tiles(output, bits, elements, dtype, count), FLOAT_CASE);
    uint8_t *tiles = memcpy(mask_end - size, expected, size);
    COMPARE(count * width, decode_tiles(output, dtype, tiles, bits, count), FLOAT_CASE);
    fill_random(tiles, size);
    COMPARE(count * width, decode_tiles(output, dtype, tiles, bits, count), FLOAT_CASE);
}

static void check_planes(const uint8_t *elements, gw_dtype dtype, size_t count) {
    const size_t width = gw_dtype_size(dtype);
    const size_t size = count * width;
    COMPARE(size, split_planes(output, count, elements, count, width), FLOAT_CASE);
    const uint8_t *planes = memcpy(mask_end - size, expected, size);
    COMPARE(size, join_planes(output, planes, count, count, width), FLOAT_CASE);
    CHECK(memcmp(expected, elements, size) == 0, "planes of %zu of width %zu", count, width);
}

static void check_floats(const uint8_t *elements, gw_dtype dtype, size_t count) {
    static const gw_dtype narrow[] = {GW_FLOAT16, GW_BFLOAT16};
    static const gw_dtype wide[] = {GW_FLOAT32, GW_FLOAT64};
    const size_t width = gw_dtype_size(dtype);
    for (size_t index = 0; index < 2; index++) {
        const gw_dtype other = width == 2 ? wide[index] : narrow[index];
        COMPARE(count * gw_dtype_size(other), cast(output, other, elements, dtype, count),
                FLOAT_CASE);
    }
    const size_t size =
        count + gw_round_up(count, GW_GROUP_ELEMENTS) / GW_GROUP_ELEMENTS * GW_STEP_BYTES;
    COMPARE(size, quantize(output, elements, dtype, count), FLOAT_CASE);
    uint8_t *groups = memcpy(mask_end - size, expected, size);
    COMPARE(count * width, dequantize(output, dtype, groups, count), FLOAT_CASE);

    /* Any bytes decode alike, with the special codes and without. */
    fill_random(groups, size);
    COMPARE(count * width, dequantize(output, dtype, groups, count), FLOAT_CASE);
    for (size_t index = 0; index < size; index++) {
        groups[index] =
            index % GW_GROUP_BYTES < GW_STEP_BYTES ? groups[index] : groups[index] & 0xC6;
        groups[index] += groups[index] == 0x80 ? 2 : 0;
    }
    COMPARE(count * width, dequantize(output, dtype, groups, count), FLOAT_CASE);
}

static void check_all(const uint8_t *elements, gw_dtype dtype, size_t count) {
    check_floats(elements, dtype, count);
    check_tiles(elements, dtype, count, 8);
    check_tiles(elements, dtype, count, 4);
    check_planes(elements, dtype, count);
}

/* Finite values within a few powers of two of each other, as real tensors have. */
static void fill_similar(uint8_t *elements, gw_dtype dtype, size_t count) {
    const uint32_t exponent = dtype == GW_FLOAT16 ? 100 + random_word() % 40 : random_word() % 252;
    for (size_t index = 0; index < count; index++) {
        const uint32_t bits = ((uint32_t)random_word() & 0x81FFFFFF) + (exponent << 23);
        gw_store_float(elements, index, dtype, bits);
    }
}

/* Tiles on both sides of each choice: with outliers that tie, with more and fewer zeros, and now
 * and then with a value that is not finite. */
static void add_outliers(uint8_t *elements, gw_dtype dtype, size_t count) {
    const uint32_t outlier = count == 0 ? 0 : gw_load_float(elements, 0, dtype) + (5U << 23);
    const uint64_t zeros = random_word() % 400;
    for (size_t index = 0; index < count; index++) {
        const uint64_t draw = random_word() % 1000;
        if (draw < zeros) {
            gw_store_float(elements, index, dtype, (uint32_t)draw << 31);
        } else if (draw >= 975) {
            gw_store_float(elements, index, dtype,
                           draw == 999 ? GW_INFINITY_BITS : outlier ^ (uint32_t)draw << 31);
        }
    }
}

static void test_floats(void) {
    for (size_t index = 0; index < GW_COUNT_OF(FLOAT_DTYPES); index++) {
        const gw_dtype dtype = FLOAT_DTYPES[index];
        for (size_t count = 0; count < LONGEST; count = next_count(count)) {
            uint8_t *elements = input_end - count * gw_dtype_size(dtype);
            fill_random(elements, count * gw_dtype_size(dtype));
            check_all(elements, dtype, count);
            fill_similar(elements, dtype, count);
            check_all(elements, dtype, count);
            add_outliers(elements, dtype, count);
            check_all(elements, dtype, count);
        }
    }
}

/* Every pattern of the top 16 bits, with the low bits at and beside each rounding tie. */
static void test_float_edges(void) {
    static const uint64_t lows[] = {0,      1,      0x0FFF, 0x1000, 0x1001, 0x3000,
                                    0x7FFF, 0x8000, 0x8001, 0xEFFF, 0xF000, 0xFFFF};
    const size_t count = 1 << 16;
    for (size_t index = 0; index < GW_COUNT_OF(FLOAT_DTYPES); index++) {
        const size_t width = gw_dtype_size(FLOAT_DTYPES[index]);
        uint8_t *elements = input_end - count * width;
        for (size_t low = 0; low < (width == 2 ? 1 : GW_COUNT_OF(lows)); low++) {
            for (uint64_t top = 0; top < count; top++) {
                const uint64_t bits = (top << 48 | lows[low] << 32) >> (64 - 8 * width);
                memcpy(elements + top * width, &bits, width);
            }
            (low == 0 ? check_all : check_floats)(elements, FLOAT_DTYPES[index], count);
        }
    }
}

int main(void) {
    input_end = guarded_end(CAPACITY);
    mask_end = guarded_end(CAPACITY);
    output_end = guarded_end(CAPACITY);
    test_crc32c();
    test_masks();
    test_floats();
    test_float_edges();
    for (size_t at = 0; gw_kernels_at(at) != NULL; at++) {
        printf("%s %08x\n", gw_kernels_at(at)->name, digests[at]);
    }
    return 0;
}
