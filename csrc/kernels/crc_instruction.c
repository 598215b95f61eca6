/* CRC32C with the processor's own instruction. x86 has had one since SSE4.2. Arm's is optional in
 * Armv8.0, and required since Armv8.1. */
#include "kernels/crc32c.h"

#if defined(__x86_64__)
#define TARGET __attribute__((target("sse4.2")))
#define CRC_WORD __builtin_ia32_crc32di
#define CRC_BYTE __builtin_ia32_crc32qi
#elif defined(__aarch64__) && defined(__clang__)
/* Older <arm_acle.h> headers hide these unless the whole file is compiled for the extension. */
#define TARGET __attribute__((target("crc")))
#define CRC_WORD __builtin_arm_crc32cd
#define CRC_BYTE __builtin_arm_crc32cb
#elif defined(__aarch64__)
#define TARGET __attribute__((target("+crc")))
#define CRC_WORD __builtin_aarch64_crc32cx
#define CRC_BYTE __builtin_aarch64_crc32cb
#endif

#if defined(TARGET)

TARGET GW_INLINE uint64_t add_word(uint64_t state, uint64_t word) {
    return CRC_WORD(state, word);
}

TARGET GW_INLINE uint32_t add_byte(uint32_t state, uint8_t byte) {
    return CRC_BYTE(state, byte);
}

TARGET uint32_t gw_crc32c_instruction(uint32_t state, uint8_t *target, const uint8_t *source,
                                      size_t size) {
    return gw_crc32c_in_lanes(state, target, source, size, add_word, add_byte);
}

void gw_use_crc_instruction(gw_kernel_table *table) {
    table->crc32c = gw_crc32c_instruction;
}

#endif
