/* What the C test programs share: a check that ends the program, repeatable random bytes, and
 * buffers that end at a guard page. */
#ifndef GW_TESTS_CHECK_H
#define GW_TESTS_CHECK_H

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/checked.h"

#define CHECK(condition, ...)                                                                      \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            (void)fprintf(stderr, "%s:%d: %s: ", __FILE__, __LINE__, #condition);                  \
            (void)fprintf(stderr, __VA_ARGS__);                                                    \
            (void)fputc('\n', stderr);                                                             \
            exit(1);                                                                               \
        }                                                                                          \
    } while (0)

static inline uint64_t random_word(void) {
    static uint64_t state = 1;
    state ^= state << 13;
    state ^= state >> 7;
    state ^= state << 17;
    return state;
}

static inline void fill_random(uint8_t *bytes, size_t size) {
    for (size_t index = 0; index < size; index++) {
        bytes[index] = (uint8_t)(random_word() >> 24);
    }
}

/* Returns the end of `capacity` bytes. The last n of them make a buffer that faults on an overrun,
 * and whose alignment varies with n. */
static inline uint8_t *guarded_end(size_t capacity) {
    const size_t page = (size_t)sysconf(_SC_PAGESIZE);
    const size_t size = gw_round_up(capacity, page);
    uint8_t *start =
        mmap(NULL, size + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(start != MAP_FAILED, "%zu bytes", size);
    CHECK(mprotect(start + size, page, PROT_NONE) == 0, "%zu bytes", size);
    return start + size;
}

#endif
