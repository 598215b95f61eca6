/* CRC32C by carry-less multiplication. The bytes pass through vector registers in address order,
 * so a copy costs one more store and the checksum hides behind the wait for memory. */
#include "kernels/crc32c.h"

#if defined(__x86_64__)
#include <immintrin.h>

#define TARGET __attribute__((target("avx2,pclmul,vpclmulqdq")))

enum {
    VECTOR = 32,
    STRIDE = 4 * VECTOR,
    CACHE_LINE = 64,
    SMALLEST_UNCACHED = 1024,
};

typedef enum {
    NO_STORE,
    CACHED,
    UNCACHED, /* To an aligned target. */
} store;

/* Multipliers that move the two halves of a 16-byte lane forward by a fixed distance. */
static uint64_t by_two_strides[2];
static uint64_t by_stride[2];
static uint64_t by_vector[2];

static void set_distance(uint64_t multipliers[2], size_t bytes) {
    multipliers[0] = gw_crc32c_power(8 * bytes + 31);
    multipliers[1] = gw_crc32c_power(8 * bytes - 33);
}

TARGET GW_INLINE __m256i fold(__m256i sum, const uint64_t multipliers[2], __m256i next) {
    const __m256i factors = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)multipliers));
    const __m256i low = _mm256_clmulepi64_epi128(sum, factors, 0x00);
    const __m256i high = _mm256_clmulepi64_epi128(sum, factors, 0x11);
    return _mm256_xor_si256(_mm256_xor_si256(low, next), high);
}

TARGET GW_INLINE __m256i take(store how, uint8_t *target, const uint8_t *source, size_t offset) {
    const __m256i bytes = _mm256_loadu_si256((const void *)(source + offset));
    if (how == CACHED) {
        _mm256_storeu_si256((void *)(target + offset), bytes);
    } else if (how == UNCACHED) {
        _mm256_stream_si256((void *)(target + offset), bytes);
    }
    return bytes;
}

/* Takes two strides. The CRC instruction has an execution unit of its own, so it reduces the first
 * stride to a register, which joins the start of the second. */
TARGET GW_INLINE void fold_with_both_units(__m256i sums[4], const uint8_t *source) {
    uint64_t crc = 0;
#pragma GCC unroll 16
    for (size_t offset = 0; offset < STRIDE; offset += 8) {
        crc = _mm_crc32_u64(crc, gw_load64(source + offset));
    }
#pragma GCC unroll 4
    for (size_t lane = 0; lane < 4; lane++) {
        sums[lane] =
            fold(sums[lane], by_two_strides, take(NO_STORE, NULL, source, STRIDE + lane * VECTOR));
    }
    sums[0] = _mm256_xor_si256(sums[0], _mm256_set_epi64x(0, 0, 0, (int64_t)crc));
}

/* `size` is a multiple of VECTOR, and at least STRIDE. */
TARGET GW_INLINE uint32_t fold_all(uint32_t state, store how, uint8_t *target,
                                   const uint8_t *source, size_t size) {
    __m256i sums[4];
#pragma GCC unroll 4
    for (size_t lane = 0; lane < 4; lane++) {
        sums[lane] = take(how, target, source, lane * VECTOR);
    }
    sums[0] = _mm256_xor_si256(sums[0], _mm256_set_epi64x(0, 0, 0, state));
    size_t done = STRIDE;
    for (const size_t pair = (size_t)2 * STRIDE; how == NO_STORE && size - done >= pair;
         done += pair) {
        gw_read_ahead(source + done, pair);
        fold_with_both_units(sums, source + done);
    }
    for (; size - done >= STRIDE; done += STRIDE) {
        gw_read_ahead(source + done, STRIDE);
#pragma GCC unroll 4
        for (size_t lane = 0; lane < 4; lane++) {
            sums[lane] =
                fold(sums[lane], by_stride, take(how, target, source, done + lane * VECTOR));
        }
    }
    __m256i sum =
        fold(fold(fold(sums[0], by_vector, sums[1]), by_vector, sums[2]), by_vector, sums[3]);
    for (; done < size; done += VECTOR) {
        sum = fold(sum, by_vector, take(how, target, source, done));
    }
    uint64_t words[4];
    _mm256_storeu_si256((void *)words, sum);
    uint64_t crc = 0;
    for (size_t word = 0; word < 4; word++) {
        crc = _mm_crc32_u64(crc, words[word]);
    }
    return (uint32_t)crc;
}

TARGET static uint32_t crc32c(uint32_t state, uint8_t *target, const uint8_t *source, size_t size) {
    if (size < STRIDE) {
        return gw_crc32c_instruction(state, target, source, size);
    }
    const size_t body = size - size % VECTOR;
    if (target == NULL) {
        return gw_crc32c_instruction(fold_all(state, NO_STORE, NULL, source, body), NULL,
                                     source + body, size - body);
    }
    state = fold_all(state, CACHED, target, source, body);
    return gw_crc32c_instruction(state, target + body, source + body, size - body);
}

TARGET static uint32_t crc32c_uncached(uint32_t state, uint8_t *target, const uint8_t *source,
                                       size_t size) {
    if (size < SMALLEST_UNCACHED) {
        return crc32c(state, target, source, size);
    }
    const size_t lead = -(uintptr_t)target % CACHE_LINE;
    const size_t end = size - ((size - lead) % CACHE_LINE);
    state = gw_crc32c_instruction(state, target, source, lead);
    state = fold_all(state, UNCACHED, target + lead, source + lead, end - lead);
    _mm_sfence();
    return gw_crc32c_instruction(state, target + end, source + end, size - end);
}

void gw_use_vpclmul(gw_kernel_table *table) {
    set_distance(by_two_strides, (size_t)2 * STRIDE);
    set_distance(by_stride, STRIDE);
    set_distance(by_vector, VECTOR);
    table->crc32c = crc32c;
    table->crc32c_uncached = crc32c_uncached;
}
#endif
