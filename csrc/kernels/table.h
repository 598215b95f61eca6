/* The dispatch table. Every implementation gives the same bytes as the scalar one, takes pointers
 * of any alignment, and touches no byte outside the sizes that it is given. */
#pragma once

#include "base/dtype.h"
#include "base/status.h"

/* For loops that take a width, a dtype or a function, and must be compiled once for each. */
#define GW_INLINE static inline __attribute__((always_inline))

/* A processor's own prefetcher stops at each 4 KiB page, so a loop over a tensor asks for the
 * `size` bytes that it will reach soon. Past the tensor's end, that is harmless. */
GW_INLINE void gw_read_ahead(const uint8_t *position, size_t size) {
#pragma GCC unroll 16
    for (size_t line = 0; line < size; line += 64) {
        __builtin_prefetch(position + 2048 + line);
    }
}

typedef struct {
    const char *name;
    /* Advances the CRC register, and copies to `target` unless that is NULL. */
    uint32_t (*crc32c)(uint32_t state, uint8_t *target, const uint8_t *source, size_t size);
    /* The same, with stores that pass the cache by. NULL where there are none. */
    uint32_t (*crc32c_uncached)(uint32_t state, uint8_t *target, const uint8_t *source,
                                size_t size);

    /* Sets bit i of `mask` (least significant first, (count + 7) / 8 bytes, spare bits zero) where
     * element i has a non-zero byte. `width` is the element's size: 1, 2, 4, 8 or 16. */
    void (*mask_of)(uint8_t *mask, const uint8_t *elements, size_t count, size_t width);

    /* The number of set bits among the first `count` of a mask. */
    size_t (*count_bits)(const uint8_t *mask, size_t count);
    /* Gathers the elements that have a bit in `mask`. `kept` is the number of such bits, and
     * bounds what is written to `values` whatever the mask holds. */
    void (*pack)(uint8_t *values, size_t kept, const uint8_t *mask, const uint8_t *elements,
                 size_t count, size_t width);
    /* The reverse, with zeros where there is no bit. `kept` bounds what is read. */
    void (*unpack)(uint8_t *elements, const uint8_t *mask, const uint8_t *values, size_t kept,
                   size_t count, size_t width);

    /* Casts by way of float32. Dtypes here are float16, bfloat16, float32 and float64. */
    void (*cast)(uint8_t *target, gw_dtype target_dtype, const uint8_t *source,
                 gw_dtype source_dtype, size_t count);
    /* Between elements and the int8 codec's groups, of which the last may be short. */
    void (*quantize)(uint8_t *groups, const uint8_t *elements, gw_dtype dtype, size_t count);
    void (*dequantize)(uint8_t *elements, gw_dtype dtype, const uint8_t *groups, size_t count);
    /* Between elements and the tiles of tile.h, whose codes have 8 or 4 `bits`. */
    void (*encode_tiles)(uint8_t *tiles, unsigned bits, const uint8_t *elements, gw_dtype dtype,
                         size_t count);
    void (*decode_tiles)(uint8_t *elements, gw_dtype dtype, const uint8_t *tiles, unsigned bits,
                         size_t count);

    /* Between elements of 2, 4 or 8 bytes and a plane for each byte, `stride` apart. An element's
     * top 16 bits are rotated left by one, which gives a float32's exponent a plane to itself. */
    void (*split_planes)(uint8_t *planes, size_t stride, const uint8_t *elements, size_t count,
                         size_t width);
    void (*join_planes)(uint8_t *elements, const uint8_t *planes, size_t stride, size_t count,
                        size_t width);
} gw_kernel_table;

extern const gw_kernel_table gw_scalar_kernels;

/* The tables that this processor runs, from the scalar one at 0 to the fastest, then NULL. */
const gw_kernel_table *gw_kernels_at(size_t index);

/* The fastest table. It is chosen when the program or library is loaded. */
const gw_kernel_table *gw_kernels(void);

/* Each overwrites the entries that its instruction set does better. */
void gw_use_crc_instruction(gw_kernel_table *table);
void gw_use_vector_loops(gw_kernel_table *table); /* From avx2.c or neon.c. */
void gw_use_vpclmul(gw_kernel_table *table);
