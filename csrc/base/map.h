/* A hash table from non-zero 64-bit keys, such as addresses, to indices. Zeroed, it is empty. */
#pragma once

#include "base/array.h"

typedef struct {
    uint64_t key;
    uint32_t index;
} gw_map_slot;

typedef struct {
    gw_map_slot *slots;
    size_t count;
    size_t capacity;
} gw_map;

/* Makes one key of two numbers, with the finaliser of SplitMix64. It is never 0 or 1. */
static inline uint64_t gw_mix(uint64_t left, uint64_t right) {
    uint64_t key = left + ((right + 1) * UINT64_C(0x9E3779B97F4A7C15));
    key = (key ^ (key >> 30)) * UINT64_C(0xBF58476D1CE4E5B9);
    key = (key ^ (key >> 27)) * UINT64_C(0x94D049BB133111EB);
    return (key ^ (key >> 31)) | 2;
}

/* GW_NO_INDEX if the key is absent. */
uint32_t gw_map_get(const gw_map *map, uint64_t key);

/* Adds or replaces. False when memory runs out. */
GW_CHECKED bool gw_map_put(gw_map *map, uint64_t key, uint32_t index);

void gw_map_release(gw_map *map);
