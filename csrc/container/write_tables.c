#include "container/tables.h"

static void put_numbers(const gw_tables *tables, uint32_t first, uint32_t count,
                        gw_buffer *section) {
    for (uint32_t i = 0; i < count; i++) {
        gw_put_number(section, (uint64_t)tables->numbers.items[first + i]);
    }
}

static void write_block(const gw_tables *tables, const gw_block *block, gw_buffer *section) {
    gw_put_number(section, block->role);
    gw_put_number(section, block->dtype);
    gw_put_number(section, block->codec);
    gw_put_number(section, block->stored_size);
    gw_put_number(section, block->offset);
    gw_put_number(section, block->pattern.run);
    gw_put_number(section, block->pattern.axis_count);
    put_numbers(tables, block->pattern.axes, 2 * block->pattern.axis_count, section);
}

void gw_write_storages(const gw_tables *tables, gw_buffer *section) {
    gw_put_number(section, tables->storages.count);
    for (size_t i = 0; i < tables->storages.count; i++) {
        const gw_storage *storage = &tables->storages.items[i];
        gw_put_number(section, storage->size);
        gw_put_bytes(section, storage->device);
        gw_put_number(section, storage->block_count);
        for (uint32_t j = 0; j < storage->block_count; j++) {
            write_block(tables, &tables->blocks.items[storage->first_block + j], section);
        }
    }
}

static void write_tensor(const gw_tables *tables, const gw_tensor *tensor, gw_buffer *section) {
    gw_put_number(section, tensor->flags);
    gw_put_number(section, tensor->dtype);
    gw_put_number(section, tensor->layout);
    gw_put_number(section, tensor->rank);
    put_numbers(tables, tensor->sizes, tensor->rank, section);
    if (tensor->layout == GW_STRIDED) {
        put_numbers(tables, tensor->sizes + tensor->rank, tensor->rank, section);
        gw_put_number(section, tensor->storage);
        gw_put_number(section, tensor->offset);
    }
    for (unsigned i = 0; i < gw_layout_parts(tensor->layout); i++) {
        gw_put_number(section, tensor->parts[i]);
    }
    if (tensor->flags & GW_TENSOR_HAS_GRAD) {
        gw_put_number(section, tensor->grad);
    }
    if (tensor->flags & GW_TENSOR_HAS_BASE) {
        gw_put_number(section, tensor->base);
    }
    if (tensor->flags & GW_TENSOR_HAS_ANCHOR) {
        gw_put_number(section, tensor->anchor);
    }
}

void gw_write_tensors(const gw_tables *tables, gw_buffer *section) {
    gw_put_number(section, tables->tensors.count);
    for (size_t i = 0; i < tables->tensors.count; i++) {
        write_tensor(tables, &tables->tensors.items[i], section);
    }
}

void gw_write_names(const gw_tables *tables, gw_buffer *section) {
    gw_put_number(section, tables->names.count);
    for (size_t i = 0; i < tables->names.count; i++) {
        const gw_name *name = &tables->names.items[i];
        gw_put_number(section, name->tensor);
        gw_put_number(section, name->flags);
        gw_put_bytes(section, name->name);
        gw_put_bytes(section, name->digest);
    }
}

void gw_write_skews(const gw_tables *tables, gw_buffer *section) {
    for (size_t i = 0; i < tables->storages.count; i++) {
        if (tables->storages.items[i].skew != 0) {
            gw_put_number(section, i);
            gw_put_number(section, tables->storages.items[i].skew);
        }
    }
}
