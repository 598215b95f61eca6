#include "message/subset.h"

/* The kinds of object that are whole with any of their items left out. */
static bool is_dict_kind(gw_bytes kind) {
    static const char *const kinds[] = {"ordered_dict", "default_dict", "counter",
                                        "subclass",     "user_dict",    "tensor_dict"};
    for (size_t i = 0; i < GW_COUNT_OF(kinds); i++) {
        if (kind.size == strlen(kinds[i]) && memcmp(kind.data, kinds[i], kind.size) == 0) {
            return true;
        }
    }
    return false;
}

static bool is_plain(gw_tag tag) {
    return tag <= GW_TERM_INTEGER || (tag >= GW_TERM_FLOAT && tag <= GW_TERM_BYTES) ||
           (tag >= GW_TERM_LIST && tag <= GW_TERM_DICT);
}

/* Returns whether all of the term was plain. */
static bool skip_term(gw_cursor *cursor) {
    bool plain = true;
    for (uint64_t left = 1; left > 0; left--) {
        const gw_token token = gw_take_token(cursor);
        plain = plain && is_plain(token.tag);
        left += gw_token_children(&token);
    }
    return plain;
}

gw_status gw_list_entries(const gw_metadata *metadata, gw_subset *subset, gw_error *error) {
    const gw_bytes object = metadata->sections.object;
    gw_cursor cursor = gw_cursor_over(object);
    gw_token token = gw_take_token(&cursor);
    subset->wrapper.data = object.data;
    subset->entries.count = 0;
    if (token.tag == GW_TERM_OBJECT && is_dict_kind(token.bytes)) {
        const gw_token payload = gw_take_token(&cursor);
        if (payload.tag != GW_TERM_TUPLE || payload.number != 2) {
            return GW_OK;
        }
        (void)skip_term(&cursor);
        subset->wrapper.size = object.size - cursor.left;
        token = gw_take_token(&cursor);
    }
    subset->is_dict = token.tag == GW_TERM_DICT;
    for (uint64_t i = 0; subset->is_dict && i < token.number; i++) {
        gw_entry *entry = GW_PUSH(subset->entries);
        GW_TRY_MEMORY(entry, error);
        *entry = (gw_entry){.terms.data = cursor.next};
        entry->has_plain_key = skip_term(&cursor);
        (void)skip_term(&cursor);
        entry->terms.size = (size_t)(cursor.next - entry->terms.data);
    }
    return GW_OK;
}

static void write_object(gw_subset *subset) {
    gw_buffer *object = &subset->object;
    uint64_t count = 0;
    for (size_t i = 0; i < subset->entries.count; i++) {
        count += subset->entries.items[i].is_chosen;
    }
    gw_put_raw(object, subset->wrapper.data, subset->wrapper.size);
    gw_put_tagged(object, GW_TERM_DICT, count);
    for (size_t i = 0; i < subset->entries.count; i++) {
        const gw_entry *entry = &subset->entries.items[i];
        if (entry->is_chosen) {
            gw_put_raw(object, entry->terms.data, entry->terms.size);
        }
    }
}

static void mark_tensors_in(gw_bytes terms, bool *marks) {
    for (gw_cursor cursor = gw_cursor_over(terms); cursor.left > 0;) {
        const gw_token token = gw_take_token(&cursor);
        if (token.tag == GW_TERM_TENSOR) {
            marks[token.number] = true;
        }
    }
}

/* Its outputs count too, since a replay is compared with their values. */
static void mark_tensors_of_graph(const gw_program *graph, bool *marks) {
    for (size_t i = 0; i < graph->ops.count; i++) {
        mark_tensors_in(graph->ops.items[i].terms, marks);
    }
    gw_cursor cursor = gw_cursor_over(graph->outputs);
    for (uint64_t left = gw_take_token(&cursor).number; left > 0; left--) {
        marks[gw_unzigzag(gw_take_token(&cursor).number)] = true;
        (void)skip_term(&cursor);
    }
    mark_tensors_in(graph->outputs, marks);
}

static bool any_has_history(const gw_tables *tables, const bool *marks) {
    for (size_t i = 0; i < tables->tensors.count; i++) {
        if (marks[i] && (tables->tensors.items[i].flags & GW_TENSOR_HISTORY)) {
            return true;
        }
    }
    return false;
}

/* Counts the links to each tensor from those that are marked. A base's counts as one, and any other
 * as many. */
static void count_links(const gw_tables *tables, const bool *marks, uint8_t *counts) {
    for (size_t i = 0; i < tables->tensors.count; i++) {
        const gw_tensor *tensor = &tables->tensors.items[i];
        if (marks[i] && tensor->base != GW_NO_INDEX) {
            counts[tensor->base] = counts[tensor->base] == 0 ? 1 : UINT8_MAX;
        }
        const uint32_t links[] = {tensor->grad, tensor->anchor, tensor->parts[0], tensor->parts[1],
                                  tensor->parts[2]};
        const size_t count = GW_COUNT_OF(links) - GW_MAX_PARTS + gw_layout_parts(tensor->layout);
        for (size_t link = 0; marks[i] && link < count; link++) {
            if (links[link] != GW_NO_INDEX) {
                counts[links[link]] = UINT8_MAX;
            }
        }
    }
}

/* Leaves out each base that has no autograd state and only one selected view. A base is loaded to
 * pass gradients on or to tie views together, and such a one does neither. `chosen` marks the
 * tensors of the entries themselves, which always stay. */
static gw_status drop_idle_bases(gw_tables *tables, const bool *chosen, bool *marks,
                                 gw_error *error) {
    GW_SCOPED uint8_t *counts = gw_allocate(tables->tensors.count, sizeof *counts);
    GW_TRY_MEMORY(counts, error);
    count_links(tables, marks, counts);
    for (size_t i = 0; i < tables->tensors.count; i++) {
        gw_tensor *view = &tables->tensors.items[i];
        if (marks[i] && view->flags == GW_TENSOR_HAS_BASE && view->base < tables->tensors.count &&
            !chosen[view->base] && counts[view->base] == 1 &&
            tables->tensors.items[view->base].flags == 0) {
            marks[view->base] = false;
            view->flags = 0;
            view->base = GW_NO_INDEX;
        }
    }
    return GW_OK;
}

/* The bytes of a storage from the first to the last that a selected tensor has. */
typedef struct {
    bool is_used;
    uint64_t start;
    uint64_t end;
    uint64_t dropped; /* From its front. */
} used_part;

static void find_used_parts(const gw_tables *tables, const bool *marks, used_part *parts) {
    for (size_t i = 0; i < tables->tensors.count; i++) {
        const gw_tensor *tensor = &tables->tensors.items[i];
        uint64_t extent = 0;
        if (marks[i] && tensor->layout == GW_STRIDED) {
            used_part *part = &parts[tensor->storage];
            const bool has_bytes = gw_tensor_extent(tables, tensor, &extent) && extent > 0;
            const uint64_t start = has_bytes ? tensor->offset * gw_dtype_size(tensor->dtype) : 0;
            part->start = part->is_used ? gw_min(part->start, start) : start;
            part->end = gw_max(part->end, start + extent);
            part->is_used = true;
        }
    }
}

/* Narrows a storage to the bytes that selected tensors use, so that loading one row of a table does
 * not read the whole table. Addresses keep their alignment. */
static void trim_storage(gw_tables *tables, gw_storage *storage, used_part *part) {
    if (storage->block_count != 1) {
        return;
    }
    gw_block *block = &tables->blocks.items[storage->first_block];
    const uint64_t dropped = part->start - (part->start % GW_ALIGNMENT);
    const uint64_t start = gw_max(dropped, block->offset);
    const uint64_t end = gw_min(part->end, block->offset + block->size);
    if (gw_block_is_plain(block) && start < end) {
        block->position += start - block->offset;
        block->offset = start - dropped;
        block->size = block->stored_size = block->pattern.run = end - start;
        storage->size = part->end - dropped;
        part->dropped = dropped;
    }
}

static void mark_chunks(const gw_tables *tables, const gw_storage *storage, bool *chunks) {
    for (uint32_t i = 0; i < storage->block_count; i++) {
        const gw_block *block = &tables->blocks.items[storage->first_block + i];
        for (uint64_t chunk = block->position / GW_CHUNK_SIZE;
             chunk * GW_CHUNK_SIZE < block->position + block->stored_size; chunk++) {
            chunks[chunk] = true;
        }
    }
}

static gw_status select_data(gw_tables *tables, gw_subset *subset, gw_error *error) {
    GW_SCOPED used_part *parts = gw_allocate(tables->storages.count, sizeof *parts);
    GW_TRY_MEMORY(parts, error);
    find_used_parts(tables, subset->tensors, parts);
    for (size_t i = 0; i < tables->storages.count; i++) {
        /* A graph's ops may name places in a storage. */
        if (parts[i].is_used && !subset->needs_graph) {
            trim_storage(tables, &tables->storages.items[i], &parts[i]);
        }
        if (parts[i].is_used) {
            mark_chunks(tables, &tables->storages.items[i], subset->chunks);
        }
    }
    for (size_t i = 0; i < tables->tensors.count; i++) {
        gw_tensor *tensor = &tables->tensors.items[i];
        if (subset->tensors[i] && tensor->layout == GW_STRIDED) {
            tensor->offset -= parts[tensor->storage].dropped / gw_dtype_size(tensor->dtype);
        }
    }
    return GW_OK;
}

gw_status gw_take_subset(const gw_header *header, gw_metadata *metadata, bool graph,
                         gw_subset *subset, gw_error *error) {
    gw_tables *tables = &metadata->tables;
    const size_t count = tables->tensors.count;
    write_object(subset);
    subset->tensors = gw_allocate(count, sizeof(bool));
    subset->chunks = gw_allocate(gw_chunk_count(header), sizeof(bool));
    GW_TRY_MEMORY(!subset->object.failed && subset->tensors && subset->chunks, error);
    metadata->sections.object = gw_buffer_bytes(&subset->object);
    mark_tensors_in(metadata->sections.object, subset->tensors);
    memcpy(metadata->in_object, subset->tensors, count * sizeof(bool));
    GW_TRY(gw_mark_dependencies(tables, subset->tensors, error));
    subset->needs_graph =
        graph && metadata->sections.graph.size > 0 && any_has_history(tables, subset->tensors);
    if (!subset->needs_graph) {
        GW_TRY(drop_idle_bases(tables, metadata->in_object, subset->tensors, error));
    }
    memcpy(metadata->in_object, subset->tensors, count * sizeof(bool));
    if (subset->needs_graph) {
        mark_tensors_of_graph(&metadata->graph, subset->tensors);
        GW_TRY(gw_mark_dependencies(tables, subset->tensors, error));
    }
    return select_data(tables, subset, error);
}

void gw_subset_release(gw_subset *subset) {
    GW_RELEASE(subset->entries);
    gw_buffer_release(&subset->object);
    free(subset->tensors);
    free(subset->chunks);
}
