/* CRC32C with the instruction that x86 has had since SSE4.2. */
#include "kernels/crc32c.h"

#if defined(__x86_64__)
#include <nmmintrin.h>

#define TARGET __attribute__((target("sse4.2")))

TARGET GW_INLINE uint64_t add_word(uint64_t state, uint64_t word) {
    return _mm_crc32_u64(state, word);
}

TARGET GW_INLINE uint32_t add_byte(uint32_t state, uint8_t byte) {
    return _mm_crc32_u8(state, byte);
}

TARGET uint32_t gw_crc32c_sse42(uint32_t state, uint8_t *target, const uint8_t *source,
                                size_t size) {
    return gw_crc32c_in_lanes(state, target, source, size, add_word, add_byte);
}

void gw_use_sse42(gw_kernel_table *table) {
    table->crc32c = gw_crc32c_sse42;
}
#endif
