#include "container/plan.h"

#include "base/checked.h"
#include "container/header.h"
#include "container/pattern.h"

enum {
    WIDEST_ELEMENT = 16
};

/* The memory of one tensor. */
typedef struct {
    uintptr_t device;
    uint64_t start;
    uint64_t end;
    gw_pattern pattern;
    uint64_t size;
    uint32_t tensor;
    bool named;
    bool sent;
} region;

typedef struct {
    gw_tables *tables;
    const gw_source *sources;
    gw_origins *origins;
    gw_error *error;
    bool keep_alignment;
    /* The storage being filled, which is the last of the tables. */
    uint64_t origin;
    uint32_t first_block;
} planner;

static int order(uint64_t left, uint64_t right) {
    return (left > right) - (left < right);
}

/* By address, with a region before all those that it contains. */
static int compare_regions(const void *left_pointer, const void *right_pointer) {
    const region *left = left_pointer;
    const region *right = right_pointer;
    const int keys[] = {
        order(left->device, right->device), order(left->start, right->start),
        order(right->end, left->end),       order(right->size, left->size),
        order(right->named, left->named),   order(left->tensor, right->tensor),
    };
    for (size_t i = 0; i < GW_COUNT_OF(keys); i++) {
        if (keys[i] != 0) {
            return keys[i];
        }
    }
    return 0;
}

/* Whether `outer`, which does not begin after it, surely touches every byte of `inner`. */
static bool covers(const gw_tables *tables, const region *outer, const region *inner) {
    if (outer->pattern.axis_count == 0) {
        return inner->end <= outer->end;
    }
    return outer->start == inner->start &&
           gw_patterns_equal(tables, &outer->pattern, &inner->pattern);
}

static void anchor_to_names(planner *plan, region *group, size_t count) {
    const region *named = NULL;
    for (size_t i = 0; i < count; i++) {
        region *next = &group[i];
        const gw_source *source = &plan->sources[next->tensor];
        next->sent = !source->hollow && !source->by_reference;
        if (next->named) {
            named = named == NULL || next->end > named->end ? next : named;
        } else if (named != NULL && covers(plan->tables, named, next)) {
            gw_tensor *tensor = &plan->tables->tensors.items[next->tensor];
            tensor->flags |= GW_TENSOR_HAS_ANCHOR;
            tensor->anchor = named->tensor;
            next->sent = false;
        }
    }
}

static gw_status add_block(planner *plan, const region *from) {
    gw_block *block = GW_PUSH(plan->tables->blocks);
    gw_origin *origin = GW_PUSH(*plan->origins);
    if (block == NULL || origin == NULL) {
        return GW_OUT_OF_MEMORY(plan->error);
    }
    *block = (gw_block){
        .role = plan->sources[from->tensor].role,
        .dtype = plan->tables->tensors.items[from->tensor].dtype,
        .offset = from->start - plan->origin,
        .pattern = from->pattern,
        .size = from->size,
        .stored_size = from->size,
    };
    *origin = (gw_origin){from->start, from->tensor};
    return GW_OK;
}

/* Makes a block carry `other` too. A block with a run that ends too soon is lengthened. */
static void absorb(planner *plan, size_t index, const region *other) {
    gw_block *block = &plan->tables->blocks.items[index];
    const gw_role role = plan->sources[other->tensor].role;
    block->role = role < block->role ? role : block->role;
    if (block->dtype != plan->tables->tensors.items[other->tensor].dtype) {
        block->dtype = GW_UINT8;
    }
    if (block->pattern.axis_count == 0) {
        block->pattern.run = gw_max(block->pattern.run, other->end - plan->origin - block->offset);
        block->size = block->pattern.run;
        block->stored_size = block->size;
    }
}

/* One block from the first sent byte to the last. Its gaps may hold anything, so it has no dtype.
 */
static gw_status add_one_block(planner *plan, const region *group, size_t count) {
    plan->tables->blocks.count = plan->first_block;
    plan->origins->count = plan->first_block;
    for (size_t i = 0; i < count; i++) {
        if (!group[i].sent) {
            continue;
        }
        if (plan->tables->blocks.count == plan->first_block) {
            region whole = group[i];
            whole.pattern = (gw_pattern){.run = 1};
            GW_TRY(add_block(plan, &whole));
            plan->tables->blocks.items[plan->first_block].dtype = GW_UINT8;
        }
        absorb(plan, plan->first_block, &group[i]);
    }
    return GW_OK;
}

static gw_status add_blocks(planner *plan, const region *group, size_t count, uint64_t extent) {
    const gw_tables *tables = plan->tables;
    size_t run_block = 0;
    uint64_t run_end = 0;
    size_t gapped_block = 0;
    const region *gapped = NULL;
    for (size_t i = 0; i < count; i++) {
        const region *next = &group[i];
        const bool is_run = next->pattern.axis_count == 0;
        if (!next->sent) {
            continue;
        }
        if (is_run ? next->start < run_end : next->end <= run_end) {
            absorb(plan, run_block, next);
            run_end = gw_max(run_end, next->end);
        } else if (gapped != NULL && covers(tables, gapped, next)) {
            absorb(plan, gapped_block, next);
        } else if (is_run) {
            run_block = tables->blocks.count;
            run_end = next->end;
            GW_TRY(add_block(plan, next));
        } else {
            gapped_block = tables->blocks.count;
            gapped = next;
            GW_TRY(add_block(plan, next));
        }
    }
    uint64_t total = 0;
    for (size_t i = plan->first_block; i < tables->blocks.count; i++) {
        total = gw_min(total + tables->blocks.items[i].size, GW_MAX_SIZE);
    }
    /* Gapped tensors that overlap much would cost more apart than the memory that they span. */
    return total > extent ? add_one_block(plan, group, count) : GW_OK;
}

static gw_status add_storage(planner *plan, uint64_t size, uint32_t tensor) {
    gw_storage *storage = GW_PUSH(plan->tables->storages);
    if (storage == NULL) {
        return GW_OUT_OF_MEMORY(plan->error);
    }
    *storage = (gw_storage){size, plan->sources[tensor].device, plan->first_block,
                            (uint32_t)plan->tables->blocks.count - plan->first_block};
    plan->first_block = (uint32_t)plan->tables->blocks.count;
    return GW_OK;
}

/* Gives one storage to regions that overlap. */
static gw_status plan_group(planner *plan, region *group, size_t count) {
    const uint64_t storage_address = plan->sources[group->tensor].storage_address;
    const bool absolute = plan->keep_alignment || storage_address % WIDEST_ELEMENT != 0;
    plan->origin =
        group->start - ((group->start - (absolute ? 0 : storage_address)) % GW_ALIGNMENT);
    uint64_t end = 0;
    for (size_t i = 0; i < count; i++) {
        gw_tensor *tensor = &plan->tables->tensors.items[group[i].tensor];
        tensor->storage = (uint32_t)plan->tables->storages.count;
        tensor->offset = (group[i].start - plan->origin) / gw_dtype_size(tensor->dtype);
        end = gw_max(end, group[i].end);
    }
    anchor_to_names(plan, group, count);
    GW_TRY(add_blocks(plan, group, count, end - group->start));
    return add_storage(plan, end - plan->origin, group->tensor);
}

/* The regions of the tensors that have memory. Their number goes to `count`. */
static gw_status find_regions(planner *plan, region *regions, size_t *count) {
    gw_tables *tables = plan->tables;
    for (uint32_t i = 0; i < tables->tensors.count; i++) {
        const gw_source *source = &plan->sources[i];
        if (source->address == 0) {
            continue;
        }
        region *next = &regions[(*count)++];
        *next = (region){.device = (uintptr_t)source->device.data,
                         .start = source->address,
                         .tensor = i,
                         .named = source->named};
        GW_TRY(gw_pattern_of(tables, &tables->tensors.items[i], &next->pattern, plan->error));
        uint64_t extent = 0;
        if (!gw_pattern_measure(tables, &next->pattern, &next->size, &extent)) {
            return GW_FAIL(plan->error, GW_LIMIT, "a tensor has more than 2^60 bytes");
        }
        next->end = next->start + extent;
    }
    return GW_OK;
}

/* The regions that share a tensor's storage. */
typedef struct {
    region *first;
    size_t count;
} group_range;

static void find_groups(region *regions, size_t count, group_range *groups) {
    for (size_t first = 0, next = 0; first < count; first = next) {
        uint64_t end = regions[first].end;
        for (next = first + 1; next < count && regions[next].device == regions[first].device &&
                               regions[next].start < end;
             next++) {
            end = gw_max(end, regions[next].end);
        }
        for (size_t i = first; i < next; i++) {
            groups[regions[i].tensor] = (group_range){&regions[first], next - first};
        }
    }
}

/* Storages follow the order of the tensors, so that equal objects give equal bytes. */
static gw_status plan_storages(planner *plan, region *regions, group_range *groups) {
    gw_tables *tables = plan->tables;
    size_t count = 0;
    GW_TRY(find_regions(plan, regions, &count));
    qsort(regions, count, sizeof *regions, compare_regions);
    find_groups(regions, count, groups);
    for (uint32_t i = 0; i < tables->tensors.count; i++) {
        tables->tensors.items[i].storage = GW_NO_INDEX;
    }
    for (uint32_t i = 0; i < tables->tensors.count; i++) {
        gw_tensor *tensor = &tables->tensors.items[i];
        if (tensor->layout != GW_STRIDED || tensor->storage != GW_NO_INDEX) {
            continue;
        }
        if (groups[i].count > 0) {
            GW_TRY(plan_group(plan, groups[i].first, groups[i].count));
            continue;
        }
        uint64_t extent = 0;
        if (!gw_tensor_extent(tables, tensor, &extent)) {
            return GW_FAIL(plan->error, GW_LIMIT, "a tensor has more than 2^60 bytes");
        }
        tensor->storage = (uint32_t)tables->storages.count;
        GW_TRY(add_storage(plan, extent, i));
    }
    return GW_OK;
}

gw_status gw_plan_storages(gw_tables *tables, const gw_source *sources, bool keep_alignment,
                           gw_origins *origins, gw_error *error) {
    planner plan = {tables, sources, origins, error, keep_alignment, 0, 0};
    region *regions = calloc(tables->tensors.count + 1, sizeof *regions);
    group_range *groups = calloc(tables->tensors.count + 1, sizeof *groups);
    const gw_status status = regions == NULL || groups == NULL
                                 ? GW_OUT_OF_MEMORY(error)
                                 : plan_storages(&plan, regions, groups);
    free(regions);
    free(groups);
    return status;
}
