/* A message's tables and sections as plain Python data. None of this needs torch. */
#include "binding/message/reader.h"

#include "binding/program/program.h"

static int row_index(PyObject *argument, size_t count, size_t *index) {
    *index = PyLong_AsSize_t(argument);
    GW_REQUIRE(!PyErr_Occurred());
    if (*index >= count) {
        PyErr_SetString(PyExc_IndexError, "the table has no such row");
        return -1;
    }
    return 0;
}

static long link_of(uint32_t index) {
    return index == GW_NO_INDEX ? -1 : (long)index;
}

PyObject *gw_message_flagged(PyObject *object, PyObject *everything) {
    const gw_metadata *metadata = &((gw_message *)object)->metadata;
    const uint32_t done_in_c = GW_TENSOR_CONJUGATE | GW_TENSOR_NEGATIVE;
    GW_OWNED *rows = PyList_New(0);
    for (size_t i = 0; rows != NULL && i < metadata->tables.tensors.count; i++) {
        const gw_tensor *tensor = &metadata->tables.tensors.items[i];
        const bool is_sparse = tensor->layout != GW_STRIDED;
        if ((everything == Py_True || metadata->in_object[i]) &&
            ((tensor->flags & ~done_in_c) || is_sparse) &&
            gw_append(rows,
                      Py_BuildValue("nIlllO", (Py_ssize_t)i, tensor->flags, link_of(tensor->grad),
                                    link_of(tensor->base), link_of(tensor->anchor),
                                    is_sparse ? Py_True : Py_False)) < 0) {
            return NULL;
        }
    }
    return gw_steal(&rows);
}

PyObject *gw_message_tensor(PyObject *object, PyObject *argument) {
    const gw_metadata *metadata = &((gw_message *)object)->metadata;
    size_t index = 0;
    if (row_index(argument, metadata->tables.tensors.count, &index) < 0) {
        return NULL;
    }
    const gw_tensor *tensor = &metadata->tables.tensors.items[index];
    const bool strided = tensor->layout == GW_STRIDED;
    const int64_t *sizes = &metadata->tables.numbers.items[tensor->sizes];
    const int64_t parts[GW_MAX_PARTS] = {tensor->parts[0], tensor->parts[1], tensor->parts[2]};
    return Py_BuildValue("IssNNlKNO", tensor->flags, gw_dtype_name(tensor->dtype),
                         gw_layout_name(tensor->layout), gw_tuple_of(sizes, tensor->rank),
                         gw_tuple_of(sizes + tensor->rank, strided ? tensor->rank : 0),
                         strided ? (long)tensor->storage : -1L, (unsigned long long)tensor->offset,
                         gw_tuple_of(parts, gw_layout_parts(tensor->layout)),
                         metadata->in_object[index] ? Py_True : Py_False);
}

PyObject *gw_message_storage(PyObject *object, PyObject *argument) {
    static const char *const roles[GW_ROLE_COUNT] = {"weight", "value", "gradient",
                                                     "input",  "saved", "draw"};
    const gw_tables *tables = &((gw_message *)object)->metadata.tables;
    size_t index = 0;
    if (row_index(argument, tables->storages.count, &index) < 0) {
        return NULL;
    }
    const gw_storage *storage = &tables->storages.items[index];
    GW_OWNED *blocks = PyList_New(0);
    for (uint32_t i = 0; blocks != NULL && i < storage->block_count; i++) {
        const gw_block *block = &tables->blocks.items[storage->first_block + i];
        if (gw_append(blocks, Py_BuildValue("sIKK", roles[block->role], block->codec,
                                            (unsigned long long)block->size,
                                            (unsigned long long)block->stored_size)) < 0) {
            return NULL;
        }
    }
    GW_OWNED *device = blocks == NULL ? NULL : gw_device_name(storage);
    return device == NULL ? NULL
                          : Py_BuildValue("KOO", (unsigned long long)storage->size, device, blocks);
}

PyObject *gw_message_names(PyObject *object, PyObject *Py_UNUSED(none)) {
    const gw_tables *tables = &((gw_message *)object)->metadata.tables;
    GW_OWNED *rows = PyList_New(0);
    for (size_t i = 0; rows != NULL && i < tables->names.count; i++) {
        const gw_name *name = &tables->names.items[i];
        GW_OWNED *text = gw_text_from(name->name);
        if (text == NULL || gw_append(rows, Py_BuildValue("IOIN", name->tensor, text, name->flags,
                                                          gw_bytes_from(name->digest))) < 0) {
            return NULL;
        }
    }
    return gw_steal(&rows);
}

PyObject *gw_device_name(const gw_storage *storage) {
    return storage->device.size == 0 ? Py_NewRef(gw_state.names.cpu)
                                     : gw_text_from(storage->device);
}

PyObject *gw_message_listing(PyObject *object, PyObject *arguments) {
    const gw_metadata *metadata = &((gw_message *)object)->metadata;
    int section = 0;
    PyObject *make = NULL;
    if (!PyArg_ParseTuple(arguments, "iO", &section, &make)) {
        return NULL;
    }
    const gw_sections *sections = &metadata->sections;
    if (section == GW_SECTION_GRAPH) {
        return sections->graph.size == 0 ? Py_NewRef(Py_None)
                                         : gw_list_program(&metadata->graph, make);
    }
    GW_OWNED *terms =
        gw_list_terms(section == GW_SECTION_OBJECT ? sections->object : sections->notes, make);
    if (terms == NULL) {
        return NULL;
    }
    return Py_NewRef(PyList_Size(terms) == 0 ? Py_None : PyList_GetItem(terms, 0));
}
