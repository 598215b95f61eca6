/* Reads and verifies the tables. A row costs more memory than bytes, so each table's count of rows
 * is held to a limit before any is allocated. */
#include "base/cursor.h"
#include "container/header.h"
#include "container/pattern.h"
#include "container/tables.h"

/* For a function that has a gw_error named `error`. */
#define MALFORMED_IF(condition, what, index, problem)                                              \
    GW_FAIL_IF(condition, error, GW_FORMAT, "malformed message: " what " %zu " problem,            \
               (size_t)(index))
#define UNREADABLE "is cut short or has a field out of range"

enum {
    MOST_USABLE_DIMENSIONS = 64
};

static gw_status check_end(const gw_cursor *cursor, const char *table, gw_error *error) {
    GW_FAIL_IF(cursor->failed || cursor->left > 0, error, GW_FORMAT,
               "malformed message: the table of %s does not fill its section", table);
    return GW_OK;
}

static gw_status take_numbers(gw_tables *tables, gw_cursor *cursor, uint64_t count, uint32_t *first,
                              gw_error *error) {
    *first = (uint32_t)tables->numbers.count;
    int64_t *numbers = GW_EXTEND(tables->numbers, count);
    GW_TRY_MEMORY(numbers, error);
    for (uint64_t i = 0; i < count; i++) {
        numbers[i] = (int64_t)gw_take_below(cursor, INT64_MAX);
    }
    return GW_OK;
}

static gw_status read_block(gw_tables *tables, gw_cursor *cursor, uint64_t storage_size,
                            gw_error *error) {
    const size_t index = tables->blocks.count;
    gw_block *block = GW_PUSH(tables->blocks);
    GW_TRY_MEMORY(block, error);
    block->role = (gw_role)gw_take_below(cursor, GW_ROLE_COUNT);
    block->dtype = (gw_dtype)gw_take_below(cursor, GW_DTYPE_COUNT);
    const uint64_t codec = gw_take_below(cursor, GW_NO_INDEX);
    block->stored_size = gw_take_below(cursor, GW_MAX_SIZE);
    block->offset = gw_take_below(cursor, GW_MAX_SIZE);
    block->pattern.run = gw_take_below(cursor, GW_MAX_SIZE);
    block->pattern.axis_count = (uint32_t)gw_take_below(cursor, GW_MAX_AXES + 1);
    GW_TRY(take_numbers(tables, cursor, 2 * (uint64_t)block->pattern.axis_count,
                        &block->pattern.axes, error));
    MALFORMED_IF(cursor->failed, "block", index, UNREADABLE);
    uint64_t extent = 0;
    MALFORMED_IF(!gw_pattern_measure(tables, &block->pattern, &block->size, &extent) ||
                     block->offset + extent > storage_size,
                 "block", index, "is empty or reaches outside its storage");
    MALFORMED_IF(codec >= GW_CODEC_COUNT, "block", index, "has an unknown codec");
    block->codec = (gw_codec)codec;
    MALFORMED_IF(codec == GW_CODEC_RAW ? block->stored_size != block->size
                                       : block->size % gw_dtype_size(block->dtype) != 0,
                 "block", index, "has the wrong size for its shape");
    return codec == GW_CODEC_RAW
               ? GW_OK
               : gw_check_coding(gw_block_coding(block), block->stored_size, error);
}

static gw_status read_storage(gw_tables *tables, gw_cursor *cursor, size_t index,
                              const gw_limits *limits, gw_error *error) {
    gw_storage *storage = &tables->storages.items[index];
    storage->size = gw_take_below(cursor, GW_MAX_SIZE);
    storage->device = gw_take_bytes(cursor);
    storage->first_block = (uint32_t)tables->blocks.count;
    storage->block_count = gw_take_count(cursor);
    MALFORMED_IF(cursor->failed, "storage", index, UNREADABLE);
    GW_TRY(GW_CHECK_LIMIT(limits, tensors, tables->blocks.count + storage->block_count, error));
    uint64_t filled = 0;
    for (uint32_t i = 0; i < storage->block_count; i++) {
        GW_TRY(read_block(tables, cursor, storage->size, error));
        filled += tables->blocks.items[storage->first_block + i].size;
        MALFORMED_IF(filled > storage->size, "storage", index, "is smaller than its blocks");
    }
    return GW_OK;
}

gw_status gw_read_storages(gw_tables *tables, gw_bytes section, const gw_limits *limits,
                           gw_error *error) {
    gw_cursor cursor = gw_cursor_over(section);
    const uint32_t count = gw_take_count(&cursor);
    GW_TRY(GW_CHECK_LIMIT(limits, tensors, count, error));
    GW_TRY_MEMORY(GW_EXTEND(tables->storages, count), error);
    uint64_t total = 0;
    for (size_t i = 0; i < count; i++) {
        GW_TRY(read_storage(tables, &cursor, i, limits, error));
        total = gw_min(total + tables->storages.items[i].size, GW_MAX_SIZE);
        GW_TRY(GW_CHECK_LIMIT(limits, tensor_bytes, total, error));
    }
    return check_end(&cursor, "storages", error);
}

static bool fits_its_storage(const gw_tables *tables, const gw_tensor *tensor) {
    uint64_t extent = 0;
    uint64_t start = 0;
    return gw_tensor_extent(tables, tensor, &extent) &&
           gw_multiply(tensor->offset, gw_dtype_size(tensor->dtype), &start) &&
           start + extent <= tables->storages.items[tensor->storage].size;
}

/* With strides of zero, a tensor fits its storage however many elements it has. */
static bool can_be_counted(const gw_tables *tables, const gw_tensor *tensor) {
    int64_t count = 1;
    for (uint32_t i = 0; i < tensor->rank; i++) {
        const int64_t size = tables->numbers.items[tensor->sizes + i];
        if (size > 0 && __builtin_mul_overflow(count, size, &count)) {
            return false;
        }
    }
    return true;
}

static bool flags_agree(const gw_tensor *tensor) {
    const uint32_t of_leaves = GW_TENSOR_REQUIRES_GRAD | GW_TENSOR_PARAMETER;
    const uint32_t of_history = GW_TENSOR_RETAINS_GRAD | GW_TENSOR_FROZEN;
    const uint32_t of_strided = GW_TENSOR_HAS_BASE | GW_TENSOR_HAS_ANCHOR | GW_TENSOR_FROZEN |
                                GW_TENSOR_CONJUGATE | GW_TENSOR_NEGATIVE;
    uint32_t forbidden = (tensor->flags & GW_TENSOR_HISTORY) ? of_leaves : of_history;
    forbidden |= tensor->layout == GW_STRIDED ? GW_TENSOR_COALESCED : of_strided;
    forbidden |= (tensor->flags & of_leaves) ? GW_TENSOR_HAS_BASE : 0;
    const bool is_complex = tensor->dtype >= GW_COMPLEX32 && tensor->dtype <= GW_COMPLEX128;
    forbidden |= is_complex ? 0 : GW_TENSOR_CONJUGATE;
    forbidden |= (tensor->flags & GW_TENSOR_HISTORY) ? GW_TENSOR_GRAD_DTYPE : 0;
    return (tensor->flags & forbidden) == 0;
}

static uint32_t take_link(gw_cursor *cursor, const gw_tensor *tensor, uint32_t flag,
                          size_t tensor_count) {
    return (tensor->flags & flag) ? (uint32_t)gw_take_below(cursor, tensor_count) : GW_NO_INDEX;
}

static gw_status read_tensor(gw_tables *tables, gw_cursor *cursor, size_t index, gw_error *error) {
    gw_tensor *tensor = &tables->tensors.items[index];
    tensor->flags = (uint32_t)gw_take_below(cursor, GW_TENSOR_FLAG_LIMIT);
    tensor->dtype = (gw_dtype)gw_take_below(cursor, GW_DTYPE_COUNT);
    tensor->layout = (gw_layout)gw_take_below(cursor, GW_LAYOUT_COUNT);
    tensor->rank = gw_take_count(cursor);
    const bool strided = tensor->layout == GW_STRIDED;
    GW_TRY(take_numbers(tables, cursor, (uint64_t)tensor->rank * (strided ? 2 : 1), &tensor->sizes,
                        error));
    if (strided) {
        tensor->storage = (uint32_t)gw_take_below(cursor, tables->storages.count);
        tensor->offset = gw_take_below(cursor, GW_MAX_SIZE);
    }
    for (unsigned i = 0; i < gw_layout_parts(tensor->layout); i++) {
        tensor->parts[i] = (uint32_t)gw_take_below(cursor, index);
    }
    tensor->grad = take_link(cursor, tensor, GW_TENSOR_HAS_GRAD, tables->tensors.count);
    tensor->base = take_link(cursor, tensor, GW_TENSOR_HAS_BASE, tables->tensors.count);
    tensor->anchor = take_link(cursor, tensor, GW_TENSOR_HAS_ANCHOR, tables->tensors.count);
    MALFORMED_IF(cursor->failed, "tensor", index, UNREADABLE);
    MALFORMED_IF(!flags_agree(tensor), "tensor", index, "has flags that contradict each other");
    MALFORMED_IF(strided && !fits_its_storage(tables, tensor), "tensor", index,
                 "reaches outside its storage");
    MALFORMED_IF(!can_be_counted(tables, tensor), "tensor", index, "has 2^63 elements or more");
    return GW_OK;
}

/* A base or an anchor lies in the same storage, and ends the chain. */
static bool link_holds(const gw_tables *tables, const gw_tensor *tensor, uint32_t flag,
                       uint32_t target) {
    if (!(tensor->flags & flag)) {
        return true;
    }
    const gw_tensor *other = &tables->tensors.items[target];
    return other->layout == GW_STRIDED && other->storage == tensor->storage &&
           !(other->flags & flag);
}

static gw_status check_links(const gw_tables *tables, size_t index, gw_error *error) {
    const gw_tensor *tensor = &tables->tensors.items[index];
    MALFORMED_IF(!link_holds(tables, tensor, GW_TENSOR_HAS_BASE, tensor->base) ||
                     !link_holds(tables, tensor, GW_TENSOR_HAS_ANCHOR, tensor->anchor),
                 "tensor", index, "has a base or anchor that is not its own");
    for (unsigned i = 0; i < gw_layout_parts(tensor->layout); i++) {
        MALFORMED_IF(tables->tensors.items[tensor->parts[i]].layout != GW_STRIDED, "tensor", index,
                     "has a sparse part");
    }
    return GW_OK;
}

/* Restoring a view copies its base's sizes and strides. Without this check, many short rows could
 * each cause a huge copy. */
static gw_status check_base_ranks(const gw_tables *tables, gw_bytes section, gw_error *error) {
    uint64_t total = 0;
    for (size_t i = 0; i < tables->tensors.count; i++) {
        const gw_tensor *tensor = &tables->tensors.items[i];
        total += tensor->flags & GW_TENSOR_HAS_BASE ? tables->tensors.items[tensor->base].rank : 0;
    }
    GW_FAIL_IF(total > MOST_USABLE_DIMENSIONS * (uint64_t)section.size, error, GW_LIMIT,
               "the message has many views of a tensor with far more dimensions than "
               "torch's ops take");
    return GW_OK;
}

gw_status gw_read_tensors(gw_tables *tables, gw_bytes section, const gw_limits *limits,
                          gw_error *error) {
    gw_cursor cursor = gw_cursor_over(section);
    const uint32_t count = gw_take_count(&cursor);
    GW_TRY(GW_CHECK_LIMIT(limits, tensors, count, error));
    GW_TRY_MEMORY(GW_EXTEND(tables->tensors, count), error);
    for (size_t i = 0; i < count; i++) {
        GW_TRY(read_tensor(tables, &cursor, i, error));
    }
    for (size_t i = 0; i < count; i++) {
        GW_TRY(check_links(tables, i, error));
    }
    GW_TRY(check_base_ranks(tables, section, error));
    return check_end(&cursor, "tensors", error);
}

gw_status gw_read_names(gw_tables *tables, gw_bytes section, const gw_limits *limits,
                        gw_error *error) {
    gw_cursor cursor = gw_cursor_over(section);
    const uint32_t count = gw_take_count(&cursor);
    GW_TRY(GW_CHECK_LIMIT(limits, tensors, count, error));
    GW_TRY_MEMORY(GW_EXTEND(tables->names, count), error);
    for (size_t i = 0; i < count; i++) {
        gw_name *name = &tables->names.items[i];
        name->tensor = (uint32_t)gw_take_below(&cursor, tables->tensors.count);
        name->flags = (uint32_t)gw_take_below(&cursor, GW_NAME_FLAG_LIMIT);
        name->name = gw_take_bytes(&cursor);
        name->digest = gw_take_bytes(&cursor);
        MALFORMED_IF(cursor.failed, "name", i, UNREADABLE);
        MALFORMED_IF(tables->tensors.items[name->tensor].flags & GW_TENSOR_HISTORY, "name", i,
                     "is not that of a leaf");
    }
    return check_end(&cursor, "names", error);
}

gw_status gw_read_skews(gw_tables *tables, gw_bytes section, gw_error *error) {
    gw_cursor cursor = gw_cursor_over(section);
    while (cursor.left > 0 && !cursor.failed) {
        const uint64_t row = gw_take_below(&cursor, tables->storages.count);
        const uint64_t skew = gw_take_below(&cursor, GW_ALIGNMENT);
        if (!cursor.failed) {
            tables->storages.items[row].skew = (uint32_t)skew;
        }
    }
    return check_end(&cursor, "skews", error);
}
