/* CRC32C arithmetic that the implementations share. Polynomials are bit-reflected, and `state` is
 * the register without the standard's first and last inversion.
 *
 * A function with a `target` also copies the bytes there, unless it is NULL. It must not overlap
 * `source`. Words are read as little-endian, which base/checked.h asserts. */
#pragma once

#include "kernels/table.h"

/* dispatch.c calls this when the library is loaded, before any checksum is computed. */
void gw_crc32c_build_tables(void);

/* x to the power `exponent`, modulo the CRC's polynomial. Multiplying a state by it has the
 * effect of `exponent` zero bits of input. */
uint32_t gw_crc32c_power(size_t exponent);

uint32_t gw_crc32c_scalar(uint32_t state, uint8_t *target, const uint8_t *source, size_t size);

enum {
    GW_CRC_LANE = 256 /* The bytes in each of the three lanes of the loop below. A multiple of 8. */
};

/* What each byte of the register becomes after GW_CRC_LANE zero bytes. */
extern uint32_t gw_crc32c_lane_table[4][256];

GW_INLINE uint32_t gw_crc32c_skip_lane(uint32_t state) {
    return gw_crc32c_lane_table[0][state & 0xFF] ^ gw_crc32c_lane_table[1][(state >> 8) & 0xFF] ^
           gw_crc32c_lane_table[2][(state >> 16) & 0xFF] ^ gw_crc32c_lane_table[3][state >> 24];
}

GW_INLINE uint64_t gw_load64(const uint8_t *source) {
    uint64_t word;
    memcpy(&word, source, sizeof word);
    return word;
}

/* The loop for processors with a CRC instruction, which `add_word` and `add_byte` wrap. It has a
 * latency of about three cycles and can start every cycle, so three lanes run side by side. */
GW_INLINE uint32_t gw_crc32c_in_lanes(uint32_t state, uint8_t *target, const uint8_t *source,
                                      size_t size, uint64_t (*add_word)(uint64_t, uint64_t),
                                      uint32_t (*add_byte)(uint32_t, uint8_t)) {
    const size_t lane = GW_CRC_LANE;
    size_t done = 0;
    for (; size - done >= 3 * lane; done += 3 * lane) {
        uint64_t first = 0;
        uint64_t second = 0;
        uint64_t third = 0;
#pragma GCC unroll 4
        for (size_t at = 0; at < lane; at += 8) {
            /* The lanes read 24 bytes from three places. Prefetching and copying keep pace with
             * them, but go through the same block in address order. */
            gw_read_ahead(source + done + 3 * at, 24);
            first = add_word(first, gw_load64(source + done + at));
            second = add_word(second, gw_load64(source + done + lane + at));
            third = add_word(third, gw_load64(source + done + 2 * lane + at));
            if (target != NULL) {
                memcpy(target + done + 3 * at, source + done + 3 * at, 24);
            }
        }
        state = gw_crc32c_skip_lane(state) ^ (uint32_t)first;
        state = gw_crc32c_skip_lane(state) ^ (uint32_t)second;
        state = gw_crc32c_skip_lane(state) ^ (uint32_t)third;
    }
    if (target != NULL && done < size) {
        memcpy(target + done, source + done, size - done);
    }
    uint64_t wide = state;
    for (; size - done >= 8; done += 8) {
        wide = add_word(wide, gw_load64(source + done));
    }
    state = (uint32_t)wide;
    for (; done < size; done++) {
        state = add_byte(state, source[done]);
    }
    return state;
}

/* With the CRC32C instruction of SSE4.2 or Armv8. The caller checks that the processor has it. */
uint32_t gw_crc32c_instruction(uint32_t state, uint8_t *target, const uint8_t *source, size_t size);
