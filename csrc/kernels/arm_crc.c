/* CRC32C with the instructions that are optional in Armv8.0 and required since Armv8.1. */
#include "kernels/crc32c.h"

#if defined(__aarch64__)

/* Older <arm_acle.h> headers hide these unless the whole file is compiled for the extension. */
#if defined(__clang__)
#define TARGET __attribute__((target("crc")))
#define CRC_WORD __builtin_arm_crc32cd
#define CRC_BYTE __builtin_arm_crc32cb
#else
#define TARGET __attribute__((target("+crc")))
#define CRC_WORD __builtin_aarch64_crc32cx
#define CRC_BYTE __builtin_aarch64_crc32cb
#endif

TARGET GW_INLINE uint64_t add_word(uint64_t state, uint64_t word) {
    return CRC_WORD((uint32_t)state, word);
}

TARGET GW_INLINE uint32_t add_byte(uint32_t state, uint8_t byte) {
    return CRC_BYTE(state, byte);
}

TARGET static uint32_t crc32c(uint32_t state, uint8_t *target, const uint8_t *source, size_t size) {
    return gw_crc32c_in_lanes(state, target, source, size, add_word, add_byte);
}

void gw_use_arm_crc(gw_kernel_table *table) {
    table->crc32c = crc32c;
}
#endif
