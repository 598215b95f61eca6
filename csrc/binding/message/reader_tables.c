/* A message's tables and sections as plain Python data, and the choice among the entries of its
 * dict. None of this needs torch. */
#include "binding/message/reader.h"

#include "binding/program/program.h"

static int row_index(PyObject *argument, size_t count, size_t *index) {
    *index = PyLong_AsSize_t(argument);
    GW_REQUIRE(!PyErr_Occurred());
    GW_RAISE_IF(*index >= count, PyExc_IndexError, "the table has no such row");
    return 0;
}

/* Python knows GW_NO_INDEX as NO_ROW, which is -1. */
static PyObject *link_to(uint32_t index) {
    return PyLong_FromLong(index == GW_NO_INDEX ? -1 : (long)index);
}

PyObject *gw_message_flagged(gw_message *self, PyObject *everything) {
    const gw_metadata *metadata = &self->metadata;
    const uint32_t done_in_c = GW_TENSOR_CONJUGATE | GW_TENSOR_NEGATIVE;
    GW_OWNED *rows = PyList_New(0);
    for (size_t i = 0; rows != NULL && i < metadata->tables.tensors.count; i++) {
        const gw_tensor *tensor = &metadata->tables.tensors.items[i];
        const bool is_sparse = tensor->layout != GW_STRIDED;
        if ((everything == Py_True || metadata->in_object[i]) && gw_subset_has(&self->subset, i) &&
            ((tensor->flags & ~done_in_c) || is_sparse)) {
            PyObject *row =
                GW_PACK(FlaggedRow, .row = PyLong_FromSize_t(i),
                        .flags = PyLong_FromUnsignedLong(tensor->flags),
                        .grad = link_to(tensor->grad), .base = link_to(tensor->base),
                        .anchor = link_to(tensor->anchor), .is_sparse = PyBool_FromLong(is_sparse));
            GW_CHECK_OR_NULL(gw_append(rows, row));
        }
    }
    return gw_steal(&rows);
}

PyObject *gw_message_tensor(gw_message *self, PyObject *argument) {
    const gw_metadata *metadata = &self->metadata;
    size_t index = 0;
    GW_CHECK_OR_NULL(row_index(argument, metadata->tables.tensors.count, &index));
    const gw_tensor *tensor = &metadata->tables.tensors.items[index];
    const bool strided = tensor->layout == GW_STRIDED;
    const int64_t *sizes = &metadata->tables.numbers.items[tensor->sizes];
    const int64_t parts[GW_MAX_PARTS] = {tensor->parts[0], tensor->parts[1], tensor->parts[2]};
    return GW_PACK(TensorRow, .flags = PyLong_FromUnsignedLong(tensor->flags),
                   .dtype = PyUnicode_FromString(gw_dtype_name(tensor->dtype)),
                   .layout = PyUnicode_FromString(gw_layout_name(tensor->layout)),
                   .sizes = gw_tuple_of(sizes, tensor->rank),
                   .strides = gw_tuple_of(sizes + tensor->rank, strided ? tensor->rank : 0),
                   .storage = link_to(strided ? tensor->storage : GW_NO_INDEX),
                   .offset = PyLong_FromUnsignedLongLong(tensor->offset),
                   .parts = gw_tuple_of(parts, gw_layout_parts(tensor->layout)),
                   .in_object = PyBool_FromLong(metadata->in_object[index]));
}

static PyObject *block_row(const gw_block *block) {
    static const char *const roles[GW_ROLE_COUNT] = {"weight", "value", "gradient",
                                                     "input",  "saved", "draw"};
    return GW_PACK(BlockRow, .role = PyUnicode_FromString(roles[block->role]),
                   .codec = PyLong_FromUnsignedLong(block->codec),
                   .size = PyLong_FromUnsignedLongLong(block->size),
                   .stored_size = PyLong_FromUnsignedLongLong(block->stored_size));
}

PyObject *gw_message_storage(gw_message *self, PyObject *argument) {
    const gw_tables *tables = &self->metadata.tables;
    size_t index = 0;
    GW_CHECK_OR_NULL(row_index(argument, tables->storages.count, &index));
    const gw_storage *storage = &tables->storages.items[index];
    GW_OWNED *blocks = PyList_New(0);
    for (uint32_t i = 0; blocks != NULL && i < storage->block_count; i++) {
        const gw_block *block = &tables->blocks.items[storage->first_block + i];
        GW_CHECK_OR_NULL(gw_append(blocks, block_row(block)));
    }
    GW_OWNED *device = blocks == NULL ? NULL : gw_device_name(storage);
    return device == NULL ? NULL
                          : GW_PACK(StorageRow, .size = PyLong_FromUnsignedLongLong(storage->size),
                                    .device = gw_steal(&device), .blocks = gw_steal(&blocks));
}

PyObject *gw_message_names(gw_message *self, PyObject *Py_UNUSED(none)) {
    const gw_tables *tables = &self->metadata.tables;
    GW_OWNED *rows = PyList_New(0);
    for (size_t i = 0; rows != NULL && i < tables->names.count; i++) {
        const gw_name *name = &tables->names.items[i];
        if (!gw_subset_has(&self->subset, name->tensor)) {
            continue;
        }
        PyObject *row = GW_PACK(
            NameRow, .row = PyLong_FromUnsignedLong(name->tensor), .name = gw_text_from(name->name),
            .flags = PyLong_FromUnsignedLong(name->flags), .digest = gw_bytes_from(name->digest));
        GW_CHECK_OR_NULL(gw_append(rows, row));
    }
    return gw_steal(&rows);
}

PyObject *gw_device_name(const gw_storage *storage) {
    return storage->device.size == 0 ? Py_NewRef(gw_state.names.cpu)
                                     : gw_text_from(storage->device);
}

PyObject *gw_message_listing(gw_message *self, PyObject *arguments) {
    const gw_metadata *metadata = &self->metadata;
    int section = 0;
    PyObject *make = NULL;
    GW_REQUIRE_OR_NULL(PyArg_ParseTuple(arguments, "iO", &section, &make));
    const gw_sections *sections = &metadata->sections;
    if (section == GW_SECTION_GRAPH) {
        return sections->graph.size == 0 ? Py_NewRef(Py_None)
                                         : gw_list_program(&metadata->graph, make);
    }
    GW_OWNED *terms =
        gw_list_terms(section == GW_SECTION_OBJECT ? sections->object : sections->notes, make);
    GW_REQUIRE_OR_NULL(terms);
    return Py_NewRef(PyList_Size(terms) == 0 ? Py_None : PyList_GetItem(terms, 0));
}

static PyObject *key_of(const gw_entry *entry) {
    gw_term_reader reader = {.cursor = gw_cursor_over(entry->terms)};
    return entry->has_plain_key ? gw_read_term(&reader) : Py_NewRef(Py_Ellipsis);
}

PyObject *gw_message_select(gw_message *self, PyObject *arguments) {
    gw_subset *subset = &self->subset;
    PyObject *choose = NULL;
    int graph = 0;
    GW_REQUIRE_OR_NULL(PyArg_ParseTuple(arguments, "Opp", &choose, &graph, &self->can_seek));
    GW_RAISE_IF_OR_NULL(self->consumed || subset->object.size > 0, PyExc_ValueError,
                        "entries are selected once, before the data is read");
    GW_CHECK_OR_NULL(GW_RUN(gw_list_entries, &self->metadata, subset));
    GW_RAISE_IF_OR_NULL(!subset->is_dict, PyExc_TypeError,
                        "only= takes entries of a dict, and this file holds something else");
    GW_OWNED *keys = PyList_New(0);
    GW_REQUIRE_OR_NULL(keys);
    for (size_t i = 0; i < subset->entries.count; i++) {
        GW_CHECK_OR_NULL(gw_append(keys, key_of(&subset->entries.items[i])));
    }
    GW_OWNED *chosen = GW_CALL(choose, keys);
    GW_REQUIRE_OR_NULL(chosen);
    for (size_t i = 0; i < subset->entries.count; i++) {
        const int is_chosen = gw_to_truth(PySequence_GetItem(chosen, (Py_ssize_t)i));
        GW_CHECK_OR_NULL(is_chosen);
        subset->entries.items[i].is_chosen = is_chosen;
    }
    /* After a failure nothing may be read, since half a subset could leave a tensor's chunks out.
     */
    self->consumed = GW_RUN(gw_take_subset, &self->header, &self->metadata, graph, subset) < 0;
    return self->consumed ? NULL : PyBool_FromLong(subset->needs_graph);
}
