/* The Encoder type. python/gradwire/_C.pyi describes each method in full. */
#include "binding/message/encoder.h"

#include "binding/program/program.h"

static PyObject *encoder_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    static char *names[] = {"grads", "keeps_gaps", NULL};
    int grads = 0;
    int keeps_gaps = 0;
    GW_REQUIRE_OR_NULL(
        PyArg_ParseTupleAndKeywords(arguments, keywords, "p|p", names, &grads, &keeps_gaps));
    GW_CHECK_OR_NULL(gw_torch_load());
    GW_OWNED *object = PyType_GenericAlloc(type, 0);
    gw_encoder *self = (gw_encoder *)object;
    GW_REQUIRE_OR_NULL(self);
    self->sends_grads = grads;
    self->keeps_gaps = keeps_gaps;
    GW_REQUIRE_OR_NULL(self->kept = PyList_New(0));
    GW_REQUIRE_OR_NULL(self->cache = PyDict_New());
    GW_REQUIRE_OR_NULL(self->note_values = PyDict_New());
    GW_REQUIRE_OR_NULL(self->with_attributes = PyDict_New());
    return gw_steal(&object);
}

static void encoder_dealloc(gw_encoder *self) {
    for (size_t i = 0; i < self->entries.count; i++) {
        Py_XDECREF(self->entries.items[i].tensor);
    }
    gw_tables_release(&self->tables);
    GW_RELEASE(self->entries);
    GW_RELEASE(self->sources);
    GW_RELEASE(self->spans);
    for (size_t i = 0; i < self->relay_contexts.count; i++) {
        gw_coder_release(&self->relay_contexts.items[i].coder);
    }
    GW_RELEASE(self->relay_contexts);
    gw_map_release(&self->identities);
    gw_map_release(&self->constants);
    gw_map_release(&self->memories);
    gw_map_release(&self->gradless);
    Py_XDECREF(self->cache);
    Py_XDECREF(self->kept);
    Py_XDECREF(self->note_values);
    Py_XDECREF(self->with_attributes);
    gw_buffer_release(&self->object);
    gw_buffer_release(&self->graph);
    gw_buffer_release(&self->notes);
    gw_buffer_release(&self->head);
    free(self->trailer);
    gw_file_release(&self->file);
    gw_free_instance((PyObject *)self);
}

static PyObject *encoder_add_object(gw_encoder *self, PyObject *arguments) {
    PyObject *value = NULL;
    PyObject *reduce = NULL;
    PyObject *path = NULL;
    GW_REQUIRE_OR_NULL(PyArg_ParseTuple(arguments, "OOO!", &value, &reduce, &PyList_Type, &path));
    GW_CHECK_OR_NULL(gw_add_object(self, value, reduce, path));
    Py_RETURN_NONE;
}

static PyObject *encoder_add_notes(gw_encoder *self, PyObject *notes) {
    GW_CHECK_OR_NULL(PyDict_Update(self->note_values, notes));
    gw_term_writer writer = {.out = &self->notes};
    writer.out->size = 0;
    return gw_write_term(&writer, self->note_values) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *encoder_tensors(gw_encoder *self, PyObject *argument) {
    const unsigned long flags = PyLong_AsUnsignedLong(argument);
    GW_OWNED *found = PyErr_Occurred() ? NULL : PyDict_New();
    for (size_t i = 0; found != NULL && i < self->entries.count; i++) {
        const bool is_wanted = flags == 0 ? self->entries.items[i].is_root
                                          : (self->tables.tensors.items[i].flags & flags) != 0;
        GW_CHECK_OR_NULL(is_wanted ? gw_set_row(found, i, self->entries.items[i].tensor) : 0);
    }
    return gw_steal(&found);
}

static PyObject *encoder_tensors_with_attributes(gw_encoder *self, PyObject *Py_UNUSED(none)) {
    return PyDict_Copy(self->with_attributes);
}

static PyObject *encoder_roots_share(gw_encoder *self, PyObject *Py_UNUSED(none)) {
    return PyBool_FromLong(self->roots_share);
}

static PyObject *encoder_loose_rows(gw_encoder *self, PyObject *Py_UNUSED(none)) {
    GW_SCOPED gw_regions regions = {0};
    GW_CHECK_OR_NULL(GW_RUN(gw_find_regions, &self->tables, self->sources.items, &regions));
    GW_OWNED *rows = PyList_New(0);
    for (size_t i = 0; rows != NULL && i < regions.count; i++) {
        const gw_region *region = &regions.items[i];
        GW_CHECK_OR_NULL(region->loose ? gw_append(rows, PyLong_FromLong(region->tensor)) : 0);
    }
    return gw_steal(&rows);
}

/* For each method that changes a row. */
static int check_row(const gw_encoder *self, unsigned row) {
    GW_RAISE_IF(self->head.size > 0, PyExc_RuntimeError, "the encoder is already sealed");
    GW_RAISE_IF(row >= self->entries.count, PyExc_IndexError, "the encoder has no row %u", row);
    return 0;
}

static PyObject *encoder_add_grad(gw_encoder *self, PyObject *arguments) {
    unsigned row = 0;
    PyObject *grad = NULL;
    GW_REQUIRE_OR_NULL(PyArg_ParseTuple(arguments, "IO", &row, &grad));
    GW_CHECK_OR_NULL(check_row(self, row));
    GW_CHECK_OR_NULL(gw_set_grad(self, row, grad));
    Py_RETURN_NONE;
}

static PyObject *encoder_leave_out(gw_encoder *self, PyObject *arguments) {
    unsigned row = 0;
    GW_REQUIRE_OR_NULL(PyArg_ParseTuple(arguments, "I", &row));
    GW_CHECK_OR_NULL(check_row(self, row));
    self->sources.items[row].hollow = true;
    Py_RETURN_NONE;
}

static PyObject *encoder_add_flags(gw_encoder *self, PyObject *arguments) {
    unsigned row = 0;
    unsigned flags = 0;
    GW_REQUIRE_OR_NULL(PyArg_ParseTuple(arguments, "II", &row, &flags));
    GW_CHECK_OR_NULL(check_row(self, row));
    self->tables.tensors.items[row].flags |= flags;
    Py_RETURN_NONE;
}

static PyObject *encoder_link_view(gw_encoder *self, PyObject *arguments) {
    unsigned row = 0;
    unsigned base = 0;
    GW_REQUIRE_OR_NULL(PyArg_ParseTuple(arguments, "II", &row, &base));
    GW_CHECK_OR_NULL(check_row(self, gw_max(row, base)));
    self->tables.tensors.items[row].flags |= GW_TENSOR_HAS_BASE;
    self->tables.tensors.items[row].base = base;
    self->sources.items[row].keeps_strides = true;
    self->sources.items[base].keeps_strides = true;
    Py_RETURN_NONE;
}

/* Finds a leaf's row. A weight that requires no grad is not among the graph's leaves, but if the
 * graph holds its memory, it gets a row here. */
static PyObject *encoder_find_leaf(gw_encoder *self, PyObject *tensor) {
    uint32_t row = gw_map_get(&self->identities, (uintptr_t)tensor);
    if (row == GW_NO_INDEX && self->graph.size > 0) {
        gw_tensor_info info;
        GW_CHECK_OR_NULL(gw_try_inspect_tensor(tensor, &info));
        const bool is_held =
            info.address != 0 && gw_map_get(&self->memories, info.storage_address) != GW_NO_INDEX;
        const int is_leaf = is_held ? gw_to_truth(GW_GET(tensor, is_leaf)) : 0;
        GW_CHECK_OR_NULL(is_leaf > 0 ? gw_add_leaf(self, tensor, &row) : is_leaf);
    }
    const bool is_found =
        row != GW_NO_INDEX && !(self->tables.tensors.items[row].flags & GW_TENSOR_HISTORY);
    return is_found ? PyLong_FromLong(row) : Py_NewRef(Py_None);
}

static PyObject *encoder_add_name(gw_encoder *self, PyObject *arguments) {
    gw_name name = {0};
    Py_ssize_t name_size = 0;
    Py_ssize_t digest_size = 0;
    GW_REQUIRE_OR_NULL(PyArg_ParseTuple(arguments, "Is#Iy#", &name.tensor, &name.name.data,
                                        &name_size, &name.flags, &name.digest.data, &digest_size));
    GW_CHECK_OR_NULL(check_row(self, name.tensor));
    /* The table borrows the name and the digest from the arguments. */
    GW_CHECK_OR_NULL(PyList_Append(self->kept, arguments));
    name.name.size = (size_t)name_size;
    name.digest.size = (size_t)digest_size;
    gw_name *place = GW_PUSH(self->tables.names);
    GW_RETURN_IF(place == NULL, PyErr_NoMemory());
    *place = name;
    self->sources.items[name.tensor].named = true;
    self->sources.items[name.tensor].by_reference |= digest_size > 0;
    const gw_tensor *tensor = &self->tables.tensors.items[name.tensor];
    for (unsigned i = 0; digest_size > 0 && i < gw_layout_parts(tensor->layout); i++) {
        self->sources.items[tensor->parts[i]].hollow = true;
    }
    Py_RETURN_NONE;
}

static PyObject *encoder_omit_grads(gw_encoder *self, PyObject *tensors) {
    GW_OWNED *items = PySequence_Tuple(tensors);
    GW_REQUIRE_OR_NULL(items);
    /* The tensors are known by their addresses, so they must stay alive. */
    GW_CHECK_OR_NULL(PyList_Append(self->kept, items));
    for (Py_ssize_t i = 0; i < PyTuple_Size(items); i++) {
        GW_CHECK_OR_NULL(gw_remember(&self->gradless, (uintptr_t)PyTuple_GetItem(items, i), 0));
    }
    Py_RETURN_NONE;
}

int gw_encoder_init(PyObject *module) {
    static PyMethodDef methods[] = {
        GW_METHOD(encoder, omit_grads, METH_O,
                  "Leaves the .grad of these tensors out of the message."),
        GW_METHOD(encoder, add_object, METH_VARARGS,
                  "Adds the message's object, and a row for each tensor in it."),
        GW_METHOD(encoder, add_notes, METH_O,
                  "Adds a dict of plain values to the optional section that readers may skip."),
        GW_METHOD(
            encoder, tensors, METH_O,
            "Returns the tensors with any of these flags by row, or with 0, the object's own."),
        GW_METHOD(encoder, tensors_with_attributes, METH_NOARGS,
                  "Returns the roots and leaves that have Python attributes, by row."),
        GW_METHOD(encoder, add_flags, METH_VARARGS, "Sets flags that need no other field."),
        GW_METHOD(encoder, roots_share, METH_NOARGS,
                  "Returns False if no two tensors of the object share a storage."),
        GW_METHOD(encoder, loose_rows, METH_NOARGS,
                  "Returns the rows that lie among wide gaps, and share no byte with another."),
        GW_METHOD(gw_encoder, add_base, METH_O,
                  "Adds the base of views in the object, and returns its row."),
        GW_METHOD(encoder, add_grad, METH_VARARGS, "Gives a row a .grad that its tensor lacks."),
        GW_METHOD(encoder, leave_out, METH_VARARGS,
                  "Sends the place of a strided tensor, and not its values."),
        GW_METHOD(encoder, link_view, METH_VARARGS,
                  "Says that a row is an autograd view of another."),
        GW_METHOD(encoder, find_leaf, METH_O,
                  "Returns a leaf's row, if the object holds it or the graph uses its memory."),
        GW_METHOD(encoder, add_name, METH_VARARGS,
                  "Names a row. With a digest, its values are not sent."),
        GW_METHOD(gw_encoder, seal, METH_VARARGS,
                  "Ends the adding, and returns the message's size."),
        GW_METHOD(gw_encoder, to_bytes, METH_O, "Returns the sealed message."),
        GW_METHOD(gw_encoder, write, METH_VARARGS, "Writes the sealed message to a file."),
        {0},
    };
    static PyType_Slot slots[] = {
        {Py_tp_doc, "One message on its way out. Tensors are known by their rows in its table."},
        {Py_tp_new, encoder_new},
        {Py_tp_dealloc, encoder_dealloc},
        {Py_tp_methods, methods},
        {0},
    };
    return GW_ADD_TYPE(module, encoder, "Encoder", gw_encoder, 0, slots);
}
