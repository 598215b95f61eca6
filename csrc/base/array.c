#include "base/array.h"

enum {
    FIRST_CAPACITY = 4
};

void *gw_array_extend(void *items, size_t *count, size_t *capacity, size_t item_size,
                      size_t extra) {
    char *memory = NULL;
    memcpy((void *)&memory, items, sizeof memory);
    /* Indices are 32 bits wide everywhere. */
    if (extra >= GW_NO_INDEX - *count) {
        return NULL;
    }
    const size_t needed = *count + extra;
    if (needed > *capacity || memory == NULL) {
        const size_t grown = gw_max(needed, gw_max(*capacity * 2, FIRST_CAPACITY));
        char *moved = realloc(memory, grown * item_size);
        if (moved == NULL) {
            return NULL;
        }
        memory = moved;
        memcpy(items, (const void *)&memory, sizeof memory);
        *capacity = grown;
    }
    char *first = memory + (*count * item_size);
    memset(first, 0, extra * item_size);
    *count = needed;
    return first;
}

void *gw_allocate(size_t count, size_t item_size) {
    return calloc(count + 1, item_size);
}

void gw_free_local(void *local) {
    void *memory = NULL;
    memcpy((void *)&memory, local, sizeof memory);
    free(memory);
}
