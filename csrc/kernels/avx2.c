/* The vector operations of the codecs' kernels, for x86 with AVX2 and F16C. */
#include "kernels/element.h"
#include "kernels/table.h"

#if defined(__x86_64__)
#include <immintrin.h>

#define TARGET __attribute__((target("avx2,f16c,popcnt")))

typedef __m256 floats;
typedef uint8_t sixteen __attribute__((vector_size(16)));
enum {
    LANES = 8
};

TARGET GW_INLINE __m128i load8(const uint8_t *source) {
    return _mm_loadl_epi64((const void *)source);
}

TARGET GW_INLINE __m128i load16(const uint8_t *source) {
    return _mm_loadu_si128((const void *)source);
}

TARGET GW_INLINE __m256i load32(const uint8_t *source) {
    return _mm256_loadu_si256((const void *)source);
}

/* A bit for each zero among four elements of 8 or 16 bytes. */
TARGET GW_INLINE int zeros_of_four(const uint8_t *elements, size_t width) {
    __m256i words = load32(elements);
    if (width == 16) {
        const __m256i more = load32(elements + 32);
        words =
            _mm256_or_si256(_mm256_unpacklo_epi64(words, more), _mm256_unpackhi_epi64(words, more));
        words = _mm256_permute4x64_epi64(words, _MM_SHUFFLE(3, 1, 2, 0));
    }
    return _mm256_movemask_pd(
        _mm256_castsi256_pd(_mm256_cmpeq_epi64(words, _mm256_setzero_si256())));
}

TARGET GW_INLINE uint8_t nonzero_bits(const uint8_t *elements, size_t width) {
    const __m128i zero = _mm_setzero_si128();
    int zeros;
    if (width == 1) {
        zeros = _mm_movemask_epi8(_mm_cmpeq_epi8(load8(elements), zero));
    } else if (width == 2) {
        zeros = _mm_movemask_epi8(_mm_packs_epi16(_mm_cmpeq_epi16(load16(elements), zero), zero));
    } else if (width == 4) {
        const __m256i equal = _mm256_cmpeq_epi32(load32(elements), _mm256_setzero_si256());
        zeros = _mm256_movemask_ps(_mm256_castsi256_ps(equal));
    } else {
        zeros = zeros_of_four(elements, width) | zeros_of_four(elements + 4 * width, width) << 4;
    }
    return (uint8_t)~zeros;
}

TARGET GW_INLINE void shuffle(uint8_t *target, const uint8_t *source, const uint8_t *order,
                              size_t size) {
    if (size == 8) {
        _mm_storel_epi64((void *)target, _mm_shuffle_epi8(load8(source), load16(order)));
    } else {
        _mm_storeu_si128((void *)target, _mm_shuffle_epi8(load16(source), load16(order)));
    }
}

TARGET GW_INLINE __m256i magnitudes_of(floats values) {
    return _mm256_and_si256(_mm256_castps_si256(values), _mm256_set1_epi32(GW_MAGNITUDE_BITS));
}

TARGET GW_INLINE __m128i narrow_to_bfloat16(floats values) {
    const __m256i bits = _mm256_castps_si256(values);
    const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    const __m256i rounded =
        _mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7FFF)), odd);
    const __m256i quiet = _mm256_or_si256(bits, _mm256_set1_epi32(GW_NAN_BITS));
    const __m256i is_nan = _mm256_castps_si256(_mm256_cmp_ps(values, values, _CMP_UNORD_Q));
    const __m256i halves = _mm256_srli_epi32(_mm256_blendv_epi8(rounded, quiet, is_nan), 16);
    return _mm_packus_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1));
}

TARGET GW_INLINE floats load_floats(const uint8_t *elements, gw_dtype dtype) {
    switch (dtype) {
    case GW_FLOAT16:
        return _mm256_cvtph_ps(load16(elements));
    case GW_BFLOAT16:
        return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load16(elements)), 16));
    case GW_FLOAT64:
        return _mm256_set_m128(_mm256_cvtpd_ps(_mm256_castsi256_pd(load32(elements + 32))),
                               _mm256_cvtpd_ps(_mm256_castsi256_pd(load32(elements))));
    default:
        return _mm256_castsi256_ps(load32(elements));
    }
}

TARGET GW_INLINE void store_floats(uint8_t *elements, gw_dtype dtype, floats values) {
    switch (dtype) {
    case GW_FLOAT16:
        _mm_storeu_si128((void *)elements, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
        break;
    case GW_BFLOAT16:
        _mm_storeu_si128((void *)elements, narrow_to_bfloat16(values));
        break;
    case GW_FLOAT64:
        _mm256_storeu_pd((void *)elements, _mm256_cvtps_pd(_mm256_castps256_ps128(values)));
        _mm256_storeu_pd((void *)(elements + 32),
                         _mm256_cvtps_pd(_mm256_extractf128_ps(values, 1)));
        break;
    default:
        _mm256_storeu_ps((void *)elements, values);
    }
}

TARGET GW_INLINE uint32_t largest_lane(floats values) {
    const __m256i bits = _mm256_castps_si256(values);
    __m128i largest =
        _mm_max_epu32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256(bits, 1));
    largest = _mm_max_epu32(largest, _mm_shuffle_epi32(largest, _MM_SHUFFLE(1, 0, 3, 2)));
    largest = _mm_max_epu32(largest, _mm_shuffle_epi32(largest, _MM_SHUFFLE(2, 3, 0, 1)));
    return (uint32_t)_mm_cvtsi128_si32(largest);
}

TARGET GW_INLINE __m256i rounded_pair(const floats two[2], float reciprocal) {
    const floats factor = _mm256_set1_ps(reciprocal);
    return _mm256_packs_epi32(_mm256_cvtps_epi32(_mm256_mul_ps(two[0], factor)),
                              _mm256_cvtps_epi32(_mm256_mul_ps(two[1], factor)));
}

TARGET GW_INLINE void store_codes(uint8_t *codes, const floats four[4], float reciprocal) {
    const __m256i bytes =
        _mm256_packs_epi16(rounded_pair(four, reciprocal), rounded_pair(four + 2, reciprocal));
    /* Packing works within each half of a register, which interleaves the four vectors. */
    const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    _mm256_storeu_si256((void *)codes, _mm256_permutevar8x32_epi32(bytes, order));
}

TARGET GW_INLINE floats load_codes(const uint8_t *codes, float step) {
    return _mm256_mul_ps(_mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(load8(codes))),
                         _mm256_set1_ps(step));
}

TARGET GW_INLINE bool has_special_code(const uint8_t *codes) {
    __m256i largest = _mm256_setzero_si256();
#pragma GCC unroll 4
    for (size_t index = 0; index < GW_GROUP_ELEMENTS; index += 32) {
        largest = _mm256_max_epu8(largest, _mm256_abs_epi8(load32(codes + index)));
    }
    /* The special magnitudes are 127 and 128, so adding one sets the sign of those alone. */
    return _mm256_movemask_epi8(_mm256_add_epi8(largest, _mm256_set1_epi8(1))) != 0;
}

/* The lower lane of each pair gets their sum, and the upper their difference. */
TARGET GW_INLINE floats butterfly(floats values, floats partners, floats upper_signs) {
    return _mm256_add_ps(partners, _mm256_xor_ps(values, upper_signs));
}

TARGET GW_INLINE floats hadamard_of_lanes(floats values) {
    const float flip = -0.0F;
    values = butterfly(values, _mm256_permute_ps(values, _MM_SHUFFLE(2, 3, 0, 1)),
                       _mm256_setr_ps(0, flip, 0, flip, 0, flip, 0, flip));
    values = butterfly(values, _mm256_permute_ps(values, _MM_SHUFFLE(1, 0, 3, 2)),
                       _mm256_setr_ps(0, 0, flip, flip, 0, 0, flip, flip));
    return butterfly(values, _mm256_permute2f128_ps(values, values, 1),
                     _mm256_setr_ps(0, 0, 0, 0, flip, flip, flip, flip));
}

TARGET GW_INLINE floats larger_bits(floats left, floats right) {
    return _mm256_castsi256_ps(
        _mm256_max_epu32(_mm256_castps_si256(left), _mm256_castps_si256(right)));
}

TARGET GW_INLINE floats limit_magnitudes(floats values, uint32_t limit) {
    const __m256i limited = _mm256_min_epu32(magnitudes_of(values), _mm256_set1_epi32((int)limit));
    return _mm256_or_ps(_mm256_castsi256_ps(limited), _mm256_and_ps(values, _mm256_set1_ps(-0.0F)));
}

TARGET GW_INLINE sixteen zip_low(sixteen left, sixteen right) {
    return (sixteen)_mm_unpacklo_epi8((__m128i)left, (__m128i)right);
}

TARGET GW_INLINE sixteen zip_high(sixteen left, sixteen right) {
    return (sixteen)_mm_unpackhi_epi8((__m128i)left, (__m128i)right);
}

#include "kernels/vector_loops.h"
#endif
