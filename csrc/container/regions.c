#include "container/regions.h"

#include "container/pattern.h"

enum {
    WIDE_RATIO = 4,
    WIDE_BYTES = 4096,
    /* Enough to tell apart the tiles of a batch of images. */
    MOST_SPLITS = 6,
    /* The lanes before this are for misaligned regions, one for each remainder of an address. */
    FIRST_OWN_LANE = 17,
};

bool gw_has_wide_gaps(uint64_t size, uint64_t extent) {
    return extent > WIDE_RATIO * size && extent - size > WIDE_BYTES;
}

static int order(uint64_t left, uint64_t right) {
    return (left > right) - (left < right);
}

/* By address, with a region before all those that it contains. */
static int compare_regions(const void *left_pointer, const void *right_pointer) {
    const gw_region *left = left_pointer;
    const gw_region *right = right_pointer;
    const int keys[] = {
        order(left->lane, right->lane),     order(left->space, right->space),
        order(left->start, right->start),   order(right->end, left->end),
        order(right->size, left->size),     order(right->named, left->named),
        order(left->tensor, right->tensor),
    };
    for (size_t i = 0; i < GW_COUNT_OF(keys); i++) {
        if (keys[i] != 0) {
            return keys[i];
        }
    }
    return 0;
}

size_t gw_group_size(const gw_regions *regions, size_t first) {
    const gw_region *group = &regions->items[first];
    uint64_t end = group->end;
    size_t count = 1;
    for (; first + count < regions->count && group[count].lane == group->lane &&
           group[count].space == group->space && group[count].start < end;
         count++) {
        end = gw_max(end, group[count].end);
    }
    return count;
}

const gw_region *gw_widest_region(const gw_region *group, size_t count) {
    const gw_region *widest = group;
    for (size_t i = 1; i < count; i++) {
        widest = group[i].element_size > widest->element_size ? &group[i] : widest;
    }
    return widest;
}

/* A shadow is a range that holds the remainders of all of a region's addresses, for some modulus.
 * Two regions whose shadows do not overlap share no byte. For example, modulo the size of a table's
 * row, the shadows of two of its columns do not overlap. */
typedef struct {
    uint64_t start;
    uint64_t end;
    gw_region *region;
} shadow;

static int compare_shadows(const void *left, const void *right) {
    return order(((const shadow *)left)->start, ((const shadow *)right)->start);
}

/* Sorts the shadows for a modulus. False if one wraps around, which makes them useless. */
static bool cast_shadows(const gw_tables *tables, shadow *shadows, size_t count, uint64_t modulus) {
    uint64_t lowest = UINT64_MAX;
    for (size_t i = 0; i < count; i++) {
        lowest = gw_min(lowest, shadows[i].region->start);
    }
    for (size_t i = 0; i < count; i++) {
        const gw_region *region = shadows[i].region;
        shadows[i].start = (region->start - lowest) % modulus;
        shadows[i].end = shadows[i].start + region->pattern.run;
        for (uint32_t index = 0; index < region->pattern.axis_count; index++) {
            const gw_axis axis = gw_pattern_axis(tables, &region->pattern, index);
            shadows[i].end += (axis.count - 1) * (axis.stride % modulus);
        }
        if (shadows[i].end > modulus) {
            return false;
        }
    }
    qsort(shadows, count, sizeof *shadows, compare_shadows);
    return true;
}

/* How many of the sorted shadows overlap the first, directly or through others. */
static size_t cluster_size(const shadow *shadows, size_t count) {
    uint64_t end = shadows->end;
    size_t size = 1;
    for (; size < count && shadows[size].start < end; size++) {
        end = gw_max(end, shadows[size].end);
    }
    return size;
}

/* Splits the regions by their addresses, or by those modulo a stride, until some stand alone. It
 * may miss a region that does, and never marks one that does not. */
static void mark_alone(const gw_tables *tables, shadow *shadows, size_t count, unsigned splits) {
    if (count == 1) {
        shadows->region->alone = true;
    }
    if (count <= 1 || splits == 0) {
        return;
    }
    const gw_pattern *richest = &shadows->region->pattern;
    for (size_t i = 1; i < count; i++) {
        const gw_pattern *next = &shadows[i].region->pattern;
        richest = next->axis_count > richest->axis_count ? next : richest;
    }
    for (uint32_t index = richest->axis_count + 1; index-- > 0;) {
        const uint64_t modulus = index == richest->axis_count
                                     ? UINT64_MAX
                                     : gw_pattern_axis(tables, richest, index).stride;
        if (cast_shadows(tables, shadows, count, modulus) && cluster_size(shadows, count) < count) {
            for (size_t first = 0, size = 0; first < count; first += size) {
                size = cluster_size(shadows + first, count - first);
                mark_alone(tables, shadows + first, size, splits - 1);
            }
            return;
        }
    }
}

/* Whether a region would stay unaligned if its storage were shifted to align the widest one. */
static bool is_out_of_step(const gw_region *region, const gw_region *widest) {
    return (region->start - widest->start) % region->element_size != 0;
}

/* Moves to other lanes those of a group that should not or cannot share its storage. */
static gw_status choose_lanes(const gw_tables *tables, const gw_source *sources, gw_region *group,
                              size_t count, bool *moved, gw_error *error) {
    const gw_region *widest = gw_widest_region(group, count);
    uint64_t size = 0;
    uint64_t end = 0;
    bool in_step = true;
    for (size_t i = 0; i < count; i++) {
        size = gw_min(size + group[i].size, GW_MAX_SIZE);
        end = gw_max(end, group[i].end);
        in_step = in_step && !is_out_of_step(&group[i], widest);
    }
    const bool is_wide = gw_has_wide_gaps(size, end - group->start);
    if (in_step && !is_wide) {
        return GW_OK;
    }
    GW_SCOPED shadow *shadows = gw_allocate(count, sizeof *shadows);
    GW_TRY_MEMORY(shadows, error);
    for (size_t i = 0; i < count; i++) {
        shadows[i].region = &group[i];
    }
    mark_alone(tables, shadows, count, MOST_SPLITS);
    for (size_t i = 0; i < count; i++) {
        gw_region *next = &group[i];
        next->loose = is_wide && next->alone && !next->named &&
                      !sources[next->tensor].keeps_strides &&
                      gw_pattern_is_nested(tables, &next->pattern);
        if (next->loose) {
            next->lane = FIRST_OWN_LANE + (uint64_t)next->tensor;
        } else if (is_out_of_step(next, widest)) {
            GW_FAIL_IF(!next->alone, error, GW_UNSENDABLE,
                       "tensors overlap in memory at a distance that is no whole number "
                       "of elements, so they cannot arrive tied; send a clone() of one");
            next->lane = 1 + (next->start % next->element_size);
        }
        *moved |= next->lane != 0;
    }
    return GW_OK;
}

static gw_status add_region(gw_tables *tables, const gw_source *source, uint32_t row,
                            gw_regions *regions, gw_error *error) {
    gw_region *next = GW_PUSH(*regions);
    GW_TRY_MEMORY(next, error);
    const gw_tensor *tensor = &tables->tensors.items[row];
    *next = (gw_region){.space = source->lazy_storage != 0 ? source->lazy_storage
                                                           : (uintptr_t)source->device.data,
                        .start = source->address,
                        .tensor = row,
                        .element_size = (uint32_t)gw_dtype_size(tensor->dtype),
                        .named = source->named};
    GW_TRY(gw_pattern_of(tables, tensor, &next->pattern, error));
    uint64_t extent = 0;
    GW_FAIL_IF(!gw_pattern_measure(tables, &next->pattern, &next->size, &extent), error, GW_LIMIT,
               "a tensor has more than 2^60 bytes");
    next->end = next->start + extent;
    return GW_OK;
}

gw_status gw_find_regions(gw_tables *tables, const gw_source *sources, gw_regions *regions,
                          gw_error *error) {
    for (uint32_t row = 0; row < tables->tensors.count; row++) {
        if (sources[row].address != 0) {
            GW_TRY(add_region(tables, &sources[row], row, regions, error));
        }
    }
    if (regions->count == 0) {
        return GW_OK;
    }
    qsort(regions->items, regions->count, sizeof *regions->items, compare_regions);
    bool moved = false;
    for (size_t first = 0, count = 0; first < regions->count; first += count) {
        count = gw_group_size(regions, first);
        GW_TRY(choose_lanes(tables, sources, &regions->items[first], count, &moved, error));
    }
    if (moved) {
        qsort(regions->items, regions->count, sizeof *regions->items, compare_regions);
    }
    return GW_OK;
}
