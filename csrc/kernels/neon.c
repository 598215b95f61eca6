/* The vector operations of the codecs' kernels, for 64-bit Arm. */
#include "kernels/element.h"
#include "kernels/table.h"

#if defined(__aarch64__)
#include <arm_neon.h>

/* Every 64-bit Arm processor has NEON. */
#define TARGET

typedef float32x4_t floats;
typedef uint8x16_t sixteen;
enum {
    LANES = 4
};

/* All ones for each of two elements of 8 or 16 bytes that is not zero. */
GW_INLINE uint32x2_t nonzero_pair(const uint8_t *elements, size_t width) {
    uint64x2_t words = vreinterpretq_u64_u8(vld1q_u8(elements));
    if (width == 16) {
        const uint64x2_t more = vreinterpretq_u64_u8(vld1q_u8(elements + 16));
        words = vorrq_u64(vzip1q_u64(words, more), vzip2q_u64(words, more));
    }
    return vmovn_u64(vtstq_u64(words, words));
}

GW_INLINE uint16x4_t nonzero_four(const uint8_t *elements, size_t width) {
    if (width == 4) {
        const uint32x4_t words = vreinterpretq_u32_u8(vld1q_u8(elements));
        return vmovn_u32(vtstq_u32(words, words));
    }
    return vmovn_u32(
        vcombine_u32(nonzero_pair(elements, width), nonzero_pair(elements + 2 * width, width)));
}

GW_INLINE uint8_t nonzero_bits(const uint8_t *elements, size_t width) {
    uint8x8_t flags;
    if (width == 1) {
        flags = vtst_u8(vld1_u8(elements), vld1_u8(elements));
    } else if (width == 2) {
        const uint16x8_t halves = vreinterpretq_u16_u8(vld1q_u8(elements));
        flags = vmovn_u16(vtstq_u16(halves, halves));
    } else {
        flags = vmovn_u16(
            vcombine_u16(nonzero_four(elements, width), nonzero_four(elements + 4 * width, width)));
    }
    return vaddv_u8(vand_u8(flags, vcreate_u8(0x8040201008040201)));
}

GW_INLINE void shuffle(uint8_t *target, const uint8_t *source, const uint8_t *order, size_t size) {
    if (size == 8) {
        vst1_u8(target, vtbl1_u8(vld1_u8(source), vld1_u8(order)));
    } else {
        vst1q_u8(target, vqtbl1q_u8(vld1q_u8(source), vld1q_u8(order)));
    }
}

GW_INLINE uint16x4_t narrow_to_bfloat16(floats values) {
    const uint32x4_t bits = vreinterpretq_u32_f32(values);
    const uint32x4_t odd = vandq_u32(vshrq_n_u32(bits, 16), vdupq_n_u32(1));
    const uint32x4_t rounded = vaddq_u32(vaddq_u32(bits, vdupq_n_u32(0x7FFF)), odd);
    const uint32x4_t quiet = vorrq_u32(bits, vdupq_n_u32(GW_NAN_BITS));
    return vshrn_n_u32(vbslq_u32(vceqq_f32(values, values), rounded, quiet), 16);
}

GW_INLINE floats load_floats(const uint8_t *elements, gw_dtype dtype) {
    switch (dtype) {
    case GW_FLOAT16:
        return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(elements)));
    case GW_BFLOAT16:
        return vreinterpretq_f32_u32(vshll_n_u16(vreinterpret_u16_u8(vld1_u8(elements)), 16));
    case GW_FLOAT64:
        return vcvt_high_f32_f64(vcvt_f32_f64(vreinterpretq_f64_u8(vld1q_u8(elements))),
                                 vreinterpretq_f64_u8(vld1q_u8(elements + 16)));
    default:
        return vreinterpretq_f32_u8(vld1q_u8(elements));
    }
}

GW_INLINE void store_floats(uint8_t *elements, gw_dtype dtype, floats values) {
    switch (dtype) {
    case GW_FLOAT16:
        vst1_u8(elements, vreinterpret_u8_f16(vcvt_f16_f32(values)));
        break;
    case GW_BFLOAT16:
        vst1_u8(elements, vreinterpret_u8_u16(narrow_to_bfloat16(values)));
        break;
    case GW_FLOAT64:
        vst1q_u8(elements, vreinterpretq_u8_f64(vcvt_f64_f32(vget_low_f32(values))));
        vst1q_u8(elements + 16, vreinterpretq_u8_f64(vcvt_high_f64_f32(values)));
        break;
    default:
        vst1q_u8(elements, vreinterpretq_u8_f32(values));
    }
}

GW_INLINE uint32_t largest_lane(floats values) {
    return vmaxvq_u32(vreinterpretq_u32_f32(values));
}

GW_INLINE int8x8_t rounded_pair(const floats two[2], float reciprocal) {
    const int16x4_t low = vmovn_s32(vcvtnq_s32_f32(vmulq_n_f32(two[0], reciprocal)));
    return vmovn_s16(vmovn_high_s32(low, vcvtnq_s32_f32(vmulq_n_f32(two[1], reciprocal))));
}

GW_INLINE void store_codes(uint8_t *codes, const floats four[4], float reciprocal) {
    const int8x16_t bytes =
        vcombine_s8(rounded_pair(four, reciprocal), rounded_pair(four + 2, reciprocal));
    vst1q_u8(codes, vreinterpretq_u8_s8(bytes));
}

GW_INLINE floats load_codes(const uint8_t *codes, float step) {
    uint32_t four;
    memcpy(&four, codes, sizeof four);
    const int32x4_t wide = vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(four))));
    return vmulq_n_f32(vcvtq_f32_s32(wide), step);
}

GW_INLINE bool has_special_code(const uint8_t *codes) {
    int8x16_t largest = vdupq_n_s8(0);
    for (size_t index = 0; index < GW_GROUP_ELEMENTS; index += 16) {
        largest = vmaxq_s8(largest, vqabsq_s8(vreinterpretq_s8_u8(vld1q_u8(codes + index))));
    }
    return vmaxvq_s8(largest) > GW_CODE_LARGEST;
}

/* The lower lane of each pair gets their sum, and the upper their difference. */
GW_INLINE floats butterfly(floats values, floats partners, uint32x4_t upper_signs) {
    return vaddq_f32(partners,
                     vreinterpretq_f32_u32(veorq_u32(vreinterpretq_u32_f32(values), upper_signs)));
}

GW_INLINE floats hadamard_of_lanes(floats values) {
    values = butterfly(values, vrev64q_f32(values), (uint32x4_t){0, GW_SIGN_BIT, 0, GW_SIGN_BIT});
    return butterfly(values, vextq_f32(values, values, 2),
                     (uint32x4_t){0, 0, GW_SIGN_BIT, GW_SIGN_BIT});
}

GW_INLINE floats larger_bits(floats left, floats right) {
    return vreinterpretq_f32_u32(
        vmaxq_u32(vreinterpretq_u32_f32(left), vreinterpretq_u32_f32(right)));
}

GW_INLINE floats limit_magnitudes(floats values, uint32_t limit) {
    const uint32x4_t limited =
        vminq_u32(vreinterpretq_u32_f32(vabsq_f32(values)), vdupq_n_u32(limit));
    return vbslq_f32(vdupq_n_u32(GW_SIGN_BIT), values, vreinterpretq_f32_u32(limited));
}

GW_INLINE sixteen zip_low(sixteen left, sixteen right) {
    return vzip1q_u8(left, right);
}

GW_INLINE sixteen zip_high(sixteen left, sixteen right) {
    return vzip2q_u8(left, right);
}

#include "kernels/vector_loops.h"
#endif
