#include "container/tables.h"

#include "container/header.h"

bool gw_tensor_extent(const gw_tables *tables, const gw_tensor *tensor, uint64_t *extent) {
    const int64_t *sizes = &tables->numbers.items[tensor->sizes];
    const int64_t *strides = sizes + tensor->rank;
    uint64_t elements = 1;
    bool fits = true;
    for (uint32_t i = 0; i < tensor->rank; i++) {
        if (sizes[i] == 0) {
            *extent = 0;
            return true;
        }
        uint64_t reach = 0;
        fits = fits && gw_multiply((uint64_t)sizes[i] - 1, (uint64_t)strides[i], &reach) &&
               gw_add(elements, reach, &elements);
    }
    return fits && gw_multiply(elements, gw_dtype_size(tensor->dtype), extent);
}

bool gw_place_blocks(gw_tables *tables, uint64_t *data_size) {
    *data_size = 0;
    for (size_t i = 0; i < tables->blocks.count; i++) {
        gw_block *block = &tables->blocks.items[i];
        /* A plain block keeps its storage's alignment, so that the file can be mapped. */
        const uint64_t lead = gw_block_is_plain(block) ? block->offset % GW_ALIGNMENT : 0;
        block->position = gw_round_up(*data_size, GW_ALIGNMENT) + lead;
        if (!gw_add(block->position, block->stored_size, data_size)) {
            return false;
        }
    }
    return true;
}

void gw_tables_release(gw_tables *tables) {
    GW_RELEASE(tables->storages);
    GW_RELEASE(tables->blocks);
    GW_RELEASE(tables->tensors);
    GW_RELEASE(tables->names);
    GW_RELEASE(tables->numbers);
}
