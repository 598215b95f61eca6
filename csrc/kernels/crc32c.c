#include "kernels/crc32c.h"

/* A uint32_t holds a polynomial with its bits reflected: the top bit is the coefficient of x^0. */
static const uint32_t POLYNOMIAL = 0x82F63B78;
static const uint32_t ONE = 0x80000000;

uint32_t gw_crc32c_lane_table[4][256];

/* Row n holds, for each byte, the state that 0 becomes after that byte and then n zero bytes. */
static uint32_t byte_table[8][256];

static uint32_t times_x(uint32_t value) {
    return (value >> 1) ^ ((value & 1) ? POLYNOMIAL : 0);
}

static uint32_t multiply(uint32_t left, uint32_t right) {
    uint32_t product = 0;
    for (; left != 0; left <<= 1) {
        product ^= (left & ONE) ? right : 0;
        right = times_x(right);
    }
    return product;
}

uint32_t gw_crc32c_power(size_t exponent) {
    uint32_t power = ONE;
    for (uint32_t square = times_x(ONE); exponent != 0; exponent >>= 1) {
        if (exponent & 1) {
            power = multiply(power, square);
        }
        square = multiply(square, square);
    }
    return power;
}

/* Each byte of input, zero or not, multiplies the state by x^8. */
static void fill_row(uint32_t row[256], unsigned shift, size_t byte_count) {
    const uint32_t factor = gw_crc32c_power(8 * byte_count);
    for (uint32_t byte = 0; byte < 256; byte++) {
        row[byte] = multiply(factor, byte << shift);
    }
}

void gw_crc32c_build_tables(void) {
    for (unsigned row = 0; row < 8; row++) {
        fill_row(byte_table[row], 0, row + 1);
    }
    for (unsigned row = 0; row < 4; row++) {
        fill_row(gw_crc32c_lane_table[row], 8 * row, GW_CRC_LANE);
    }
}

GW_INLINE uint64_t add_word(uint64_t state, uint64_t word) {
    word ^= state;
    uint32_t next = 0;
#pragma GCC unroll 8
    for (unsigned byte = 0; byte < 8; byte++) {
        next ^= byte_table[7 - byte][(word >> (8 * byte)) & 0xFF];
    }
    return next;
}

GW_INLINE uint32_t add_byte(uint32_t state, uint8_t byte) {
    return (state >> 8) ^ byte_table[0][(state ^ byte) & 0xFF];
}

uint32_t gw_crc32c_scalar(uint32_t state, uint8_t *target, const uint8_t *source, size_t size) {
    return gw_crc32c_in_lanes(state, target, source, size, add_word, add_byte);
}
