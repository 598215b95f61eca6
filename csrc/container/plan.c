#include "container/plan.h"

#include "container/header.h"
#include "container/pattern.h"

enum {
    WIDEST_ELEMENT = 16
};

typedef struct {
    gw_tables *tables;
    const gw_source *sources;
    gw_origins *origins;
    gw_error *error;
    gw_plan_options options;
    /* The storage being filled, which is the last of the tables. */
    uint64_t origin;
    uint32_t first_block;
} planner;

/* Whether `outer`, which does not begin after it, surely touches every byte of `inner`. */
static bool covers(const gw_tables *tables, const gw_region *outer, const gw_region *inner) {
    if (outer->pattern.axis_count == 0) {
        return inner->end <= outer->end;
    }
    return outer->start == inner->start &&
           gw_patterns_equal(tables, &outer->pattern, &inner->pattern);
}

static void anchor_to_names(planner *plan, gw_region *group, size_t count) {
    const gw_region *named = NULL;
    for (size_t i = 0; i < count; i++) {
        gw_region *next = &group[i];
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

static gw_status add_block(planner *plan, const gw_region *from) {
    gw_block *block = GW_PUSH(plan->tables->blocks);
    gw_origin *origin = GW_PUSH(plan->origins->blocks);
    GW_TRY_MEMORY(block, plan->error);
    GW_TRY_MEMORY(origin, plan->error);
    *block = (gw_block){
        .role = plan->sources[from->tensor].role,
        .dtype = plan->tables->tensors.items[from->tensor].dtype,
        .offset = from->start - plan->origin,
        .pattern = from->pattern,
        .size = from->size,
        .stored_size = from->size,
    };
    *origin = (gw_origin){.address = from->start, .tensor = from->tensor};
    return GW_OK;
}

/* Makes a block carry `other` too. A block with a run that ends too soon is lengthened. */
static void absorb(planner *plan, size_t index, const gw_region *other) {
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

static gw_status add_piece(planner *plan, gw_origin *origin, const gw_region *from) {
    gw_piece *piece = GW_PUSH(plan->origins->pieces);
    GW_TRY_MEMORY(piece, plan->error);
    *piece = (gw_piece){from->start - origin->address, from->pattern};
    origin->piece_count++;
    origin->first_piece = plan->origins->pieces.count - origin->piece_count;
    return GW_OK;
}

/* One block from the first sent byte to the last, with each sent region as a piece. */
static gw_status add_one_block(planner *plan, const gw_region *group, size_t count) {
    plan->tables->blocks.count = plan->first_block;
    plan->origins->blocks.count = plan->first_block;
    for (size_t i = 0; i < count; i++) {
        if (!group[i].sent) {
            continue;
        }
        if (plan->tables->blocks.count == plan->first_block) {
            gw_region whole = group[i];
            whole.pattern = (gw_pattern){.run = 1};
            GW_TRY(add_block(plan, &whole));
            plan->tables->blocks.items[plan->first_block].dtype = GW_UINT8;
        }
        absorb(plan, plan->first_block, &group[i]);
        GW_TRY(add_piece(plan, &plan->origins->blocks.items[plan->first_block], &group[i]));
    }
    return GW_OK;
}

static gw_status add_blocks(planner *plan, const gw_region *group, size_t count, uint64_t extent) {
    const gw_tables *tables = plan->tables;
    size_t run_block = 0;
    uint64_t run_end = 0;
    size_t gapped_block = 0;
    const gw_region *gapped = NULL;
    for (size_t i = 0; i < count; i++) {
        const gw_region *next = &group[i];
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
    /* If tensors with gaps overlap much, their separate blocks are larger than the memory that they
     * span, so one block replaces them. */
    return total > extent ? add_one_block(plan, group, count) : GW_OK;
}

static gw_status add_storage(planner *plan, uint64_t size, uint32_t tensor) {
    gw_storage *storage = GW_PUSH(plan->tables->storages);
    GW_TRY_MEMORY(storage, plan->error);
    *storage =
        (gw_storage){.size = size,
                     .device = plan->sources[tensor].device,
                     .first_block = plan->first_block,
                     .block_count = (uint32_t)plan->tables->blocks.count - plan->first_block};
    for (; plan->first_block < plan->tables->blocks.count; plan->first_block++) {
        plan->origins->blocks.items[plan->first_block].pattern =
            plan->tables->blocks.items[plan->first_block].pattern;
    }
    return GW_OK;
}

/* The address that a group's storage begins at. Tensors lie a whole number of elements after it,
 * also those that are unaligned here, as in a mapped file. */
static uint64_t origin_of(const planner *plan, const gw_region *group, size_t count) {
    const gw_region *widest = gw_widest_region(group, count);
    const uint64_t storage_address = plan->sources[widest->tensor].storage_address;
    const bool is_aligned = widest->start % widest->element_size == 0;
    const bool absolute =
        is_aligned && (plan->options.keeps_alignment || storage_address % WIDEST_ELEMENT != 0);
    return group->start - ((group->start - (absolute ? 0 : storage_address)) % GW_ALIGNMENT);
}

/* Gives one storage to regions that overlap. */
static gw_status plan_group(planner *plan, gw_region *group, size_t count, uint64_t origin) {
    plan->origin = origin;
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

/* Gives a storage to a region with wide gaps, as if it had none, or only narrow ones. */
static gw_status plan_compact(planner *plan, gw_region *region) {
    gw_tables *tables = plan->tables;
    const gw_tensor *tensor = &tables->tensors.items[region->tensor];
    const bool keeps_gaps = plan->options.keeps_gaps || (tensor->flags & GW_TENSOR_IN_AUTOGRAD);
    const gw_pattern spread = region->pattern;
    GW_TRY(gw_pattern_compact(tables, tensor, keeps_gaps, &region->pattern, plan->error));
    uint64_t extent = 0;
    GW_FAIL_IF(!gw_tensor_extent(tables, tensor, &extent), plan->error, GW_LIMIT,
               "a tensor has more than 2^60 bytes");
    region->end = region->start + extent;
    GW_TRY(plan_group(plan, region, 1, keeps_gaps ? origin_of(plan, region, 1) : region->start));
    if (region->sent) {
        plan->origins->blocks.items[plan->origins->blocks.count - 1].pattern = spread;
    }
    return GW_OK;
}

/* The regions that share a tensor's storage. */
typedef struct {
    gw_region *first;
    size_t count;
} group_range;

static void find_groups(const gw_regions *regions, group_range *groups) {
    for (size_t first = 0, count = 0; first < regions->count; first += count) {
        count = gw_group_size(regions, first);
        for (size_t i = first; i < first + count; i++) {
            groups[regions->items[i].tensor] = (group_range){&regions->items[first], count};
        }
    }
}

static gw_status plan_range(planner *plan, group_range group) {
    gw_region *first = group.first;
    if (first->loose && gw_has_wide_gaps(first->size, first->end - first->start)) {
        return plan_compact(plan, first);
    }
    GW_TRY(plan_group(plan, first, group.count, origin_of(plan, first, group.count)));
    if (plan->options.keeps_alignment &&
        plan->origin % gw_widest_region(first, group.count)->element_size != 0) {
        plan->tables->storages.items[plan->tables->storages.count - 1].skew =
            plan->origin % GW_ALIGNMENT;
    }
    return GW_OK;
}

/* Storages follow the order of the tensors, so that equal objects give equal bytes. */
gw_status gw_plan_storages(gw_tables *tables, const gw_source *sources, gw_plan_options options,
                           gw_origins *origins, gw_error *error) {
    planner plan = {tables, sources, origins, error, options, 0, 0};
    GW_SCOPED gw_regions regions = {0};
    GW_SCOPED group_range *groups = gw_allocate(tables->tensors.count, sizeof *groups);
    GW_TRY_MEMORY(groups, error);
    GW_TRY(gw_find_regions(tables, sources, &regions, error));
    find_groups(&regions, groups);
    for (uint32_t i = 0; i < tables->tensors.count; i++) {
        tables->tensors.items[i].storage = GW_NO_INDEX;
    }
    for (uint32_t i = 0; i < tables->tensors.count; i++) {
        gw_tensor *tensor = &tables->tensors.items[i];
        if (tensor->layout != GW_STRIDED || tensor->storage != GW_NO_INDEX) {
            continue;
        }
        if (groups[i].count > 0) {
            GW_TRY(plan_range(&plan, groups[i]));
            continue;
        }
        uint64_t extent = 0;
        GW_FAIL_IF(!gw_tensor_extent(tables, tensor, &extent), error, GW_LIMIT,
                   "a tensor has more than 2^60 bytes");
        tensor->storage = (uint32_t)tables->storages.count;
        GW_TRY(add_storage(&plan, extent, i));
    }
    return GW_OK;
}
