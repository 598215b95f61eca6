#include "base/map.h"

enum {
    FIRST_CAPACITY = 16
};

static gw_map_slot *find(const gw_map *map, uint64_t key) {
    /* Fibonacci hashing: the low bits of an address say little. */
    size_t position = (size_t)((key * UINT64_C(0x9E3779B97F4A7C15)) >> 32);
    for (;; position++) {
        gw_map_slot *slot = &map->slots[position & (map->capacity - 1)];
        if (slot->key == key || slot->key == 0) {
            return slot;
        }
    }
}

static bool grow(gw_map *map) {
    gw_map grown = {.count = map->count};
    grown.capacity = map->capacity == 0 ? FIRST_CAPACITY : map->capacity * 4;
    grown.slots = calloc(grown.capacity, sizeof *grown.slots);
    if (grown.slots == NULL) {
        return false;
    }
    for (size_t i = 0; i < map->capacity; i++) {
        if (map->slots[i].key != 0) {
            *find(&grown, map->slots[i].key) = map->slots[i];
        }
    }
    free(map->slots);
    *map = grown;
    return true;
}

uint32_t gw_map_get(const gw_map *map, uint64_t key) {
    if (map->count == 0) {
        return GW_NO_INDEX;
    }
    const gw_map_slot *slot = find(map, key);
    return slot->key == 0 ? GW_NO_INDEX : slot->index;
}

bool gw_map_put(gw_map *map, uint64_t key, uint32_t index) {
    if (map->count * 2 >= map->capacity && !grow(map)) {
        return false;
    }
    gw_map_slot *slot = find(map, key);
    map->count += slot->key == 0;
    *slot = (gw_map_slot){key, index};
    return true;
}

void gw_map_release(gw_map *map) {
    free(map->slots);
    *map = (gw_map){0};
}
