/* Arithmetic on sizes that come from outside. Each checked function returns false on overflow. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

_Static_assert(sizeof(size_t) == 8, "gradwire needs a 64-bit platform");
_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__,
               "gradwire needs a little-endian platform");

#define GW_COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

/* No size or offset may pass this, so sums of a few of them fit a signed 64-bit integer. */
#define GW_MAX_SIZE (UINT64_C(1) << 60)

static inline bool gw_add(uint64_t left, uint64_t right, uint64_t *sum) {
    return !__builtin_add_overflow(left, right, sum) && *sum <= GW_MAX_SIZE;
}

static inline bool gw_multiply(uint64_t left, uint64_t right, uint64_t *product) {
    return !__builtin_mul_overflow(left, right, product) && *product <= GW_MAX_SIZE;
}

static inline uint64_t gw_round_up(uint64_t size, uint64_t multiple) {
    return (size + multiple - 1) / multiple * multiple;
}

static inline uint64_t gw_min(uint64_t left, uint64_t right) {
    return left < right ? left : right;
}

static inline uint64_t gw_max(uint64_t left, uint64_t right) {
    return left > right ? left : right;
}
