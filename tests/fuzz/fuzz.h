/* What the fuzz targets share. Each is one file that defines LLVMFuzzerTestOneInput. */
#ifndef GW_TESTS_FUZZ_H
#define GW_TESTS_FUZZ_H

#include "base/buffer.h"
#include "base/limits.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* libFuzzer keeps the input of a run that aborts. */
#define EXPECT(condition)                                                                          \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            (void)fprintf(stderr, "%s:%d: expected %s\n", __FILE__, __LINE__, #condition);         \
            abort();                                                                               \
        }                                                                                          \
    } while (0)

/* Small, so that inputs reach them. Only the fixed cap holds nesting. */
static const gw_limits fuzz_limits = {
    .message_bytes = 1 << 22,
    .tensor_bytes = 1 << 21,
    .nesting = UINT64_MAX,
    .tensors = 256,
    .ops = 256,
};

/* Zeros of exactly this size, so that AddressSanitizer sees an overrun by one byte. */
static inline uint8_t *exact_zeros(size_t size) {
    uint8_t *memory = calloc(size, 1); /* NOLINT(clang-analyzer-optin.portability.UnixAPI) */
    EXPECT(memory != NULL);
    return memory;
}

/* `size` bytes that repeat `pattern`, or are zeros if it is empty. */
static inline uint8_t *exact_repeat(gw_bytes pattern, size_t size) {
    uint8_t *memory = exact_zeros(size);
    for (size_t done = 0; pattern.size > 0 && done < size; done += pattern.size) {
        memcpy(memory + done, pattern.data,
               size - done < pattern.size ? size - done : pattern.size);
    }
    return memory;
}

#endif
