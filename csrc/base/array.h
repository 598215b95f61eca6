/* Growable arrays. A zeroed array is empty; growing one moves its items. */
#pragma once

#include "base/status.h"

/* The index that refers to nothing. */
#define GW_NO_INDEX UINT32_MAX

#define GW_ARRAY(type)                                                                             \
    struct {                                                                                       \
        type *items;                                                                               \
        size_t count;                                                                              \
        size_t capacity;                                                                           \
    }

void *gw_array_extend(void *items, size_t *count, size_t *capacity, size_t item_size, size_t extra);

/* Appends `extra` zeroed items and yields the first, or NULL when memory runs out. */
#define GW_EXTEND(array, extra)                                                                    \
    ((__typeof__((array).items))gw_array_extend((void *)&(array).items, &(array).count,            \
                                                &(array).capacity, sizeof *(array).items,          \
                                                (extra)))

#define GW_PUSH(array) GW_EXTEND(array, 1)

/* Zeroed room for `count` items, which may be none, or NULL when memory runs out. */
void *gw_allocate(size_t count, size_t item_size);

/* For a local pointer or GW_ARRAY, whose memory is then freed at the end of its scope. */
#define GW_SCOPED GW_CLEANUP(gw_free_local)
void gw_free_local(void *local);

/* A binary search. Yields the first `index` below `count` for which `condition` holds, or else
 * `count`. The condition must hold for every later index too. */
#define GW_FIRST_WHERE(index, count, condition)                                                    \
    ({                                                                                             \
        size_t gw_low = 0;                                                                         \
        for (size_t gw_high = (count); gw_low < gw_high;) {                                        \
            const size_t index = gw_low + ((gw_high - gw_low) / 2);                                \
            (condition) ? (gw_high = (index)) : (gw_low = (index) + 1);                            \
        }                                                                                          \
        gw_low;                                                                                    \
    })

#define GW_RELEASE(array)                                                                          \
    (free((void *)(array).items), (array).items = NULL, (array).count = (array).capacity = 0)
