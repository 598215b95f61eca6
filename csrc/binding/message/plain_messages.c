/* A short way through the encoder and the reader, for the messages that a link sends at every
 * step.
 *
 * Most of those are plain: they have no graph and no names, and their tensors share no memory
 * and have no attributes and no autograd state but a history. This is no second encoder. It calls
 * the same C functions as Python's `encode` and `decode`, in one call each, and leaves out the
 * Python between them, which is most of a small message's cost. Any other message is left to
 * Python. */
#include "binding/message/encoder.h"
#include "binding/message/reader.h"

/* Returns 1 and fills `targets` if the message is plain. */
static int find_targets(const gw_encoder *encoder, PyObject *targets) {
    for (size_t i = 0; i < encoder->entries.count; i++) {
        const uint32_t flags = encoder->tables.tensors.items[i].flags;
        if (flags & GW_TENSOR_REQUIRES_GRAD) {
            return 0;
        }
        if (flags & GW_TENSOR_HISTORY) {
            GW_CHECK(gw_set_row(targets, i, encoder->entries.items[i].tensor));
        }
    }
    return !encoder->roots_share && PyDict_Size(encoder->with_attributes) == 0;
}

PyObject *gw_py_write_plain_message(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *value = NULL;
    PyObject *reduce = NULL;
    unsigned long long most_bytes = 0;
    GW_REQUIRE_OR_NULL(PyArg_ParseTuple(arguments, "OOK", &value, &reduce, &most_bytes));
    GW_OWNED *object = GW_CALL((PyObject *)gw_state.types.encoder, Py_False, Py_True);
    GW_OWNED *path = object == NULL ? NULL : PyList_New(0);
    GW_OWNED *targets = path == NULL ? NULL : PyDict_New();
    gw_encoder *encoder = (gw_encoder *)object;
    GW_REQUIRE_OR_NULL(targets);
    if (gw_add_object(encoder, value, reduce, path) < 0) {
        /* Python's `encode` will meet the same refusal, and say where in the object it is. Any
         * subclass is the failure of a remote op, which is raised only once. */
        GW_REQUIRE_OR_NULL(PyErr_Occurred() == gw_state.errors.graph);
        PyErr_Clear();
        Py_RETURN_NONE;
    }
    const int is_plain = find_targets(encoder, targets);
    if (is_plain <= 0) {
        return is_plain < 0 ? NULL : Py_NewRef(Py_None);
    }
    GW_CHECK_OR_NULL(gw_seal(encoder, GW_CODEC_RAW));
    const uint64_t size = gw_message_size(&encoder->header);
    PyObject *body = size <= most_bytes ? gw_encoder_to_bytes(encoder, Py_None) : Py_NewRef(object);
    return GW_PACK(PlainMessage, .body = body, .size = PyLong_FromUnsignedLongLong(size),
                   .targets = gw_steal(&targets));
}

static bool is_plain(const gw_metadata *metadata) {
    const uint32_t plain_flags =
        GW_TENSOR_HISTORY | GW_TENSOR_REQUIRES_GRAD | GW_TENSOR_CONJUGATE | GW_TENSOR_NEGATIVE;
    for (size_t i = 0; i < metadata->tables.tensors.count; i++) {
        const gw_tensor *tensor = &metadata->tables.tensors.items[i];
        if ((tensor->flags & ~plain_flags) || tensor->layout != GW_STRIDED ||
            !metadata->in_object[i]) {
            return false;
        }
    }
    return metadata->sections.graph.size == 0 && metadata->sections.notes.size == 0 &&
           metadata->tables.names.count == 0;
}

static int join_tensors(const gw_tables *tables, PyObject *tensors, PyObject *join) {
    GW_OWNED *rows = PyDict_New();
    GW_REQUIRE(rows);
    for (size_t i = 0; i < tables->tensors.count; i++) {
        if (tables->tensors.items[i].flags & (GW_TENSOR_HISTORY | GW_TENSOR_REQUIRES_GRAD)) {
            GW_CHECK(gw_set_row(rows, i, PyList_GetItem(tensors, (Py_ssize_t)i)));
        }
    }
    GW_OWNED *joined = PyDict_Size(rows) == 0 ? Py_NewRef(rows) : GW_CALL(join, rows);
    GW_REQUIRE(joined);
    PyObject *row = NULL;
    for (Py_ssize_t position = 0; PyDict_Next(rows, &position, &row, NULL);) {
        PyObject *tensor = PyObject_GetItem(joined, row);
        GW_REQUIRE(tensor);
        GW_CHECK(PyList_SetItem(tensors, PyLong_AsSsize_t(row), tensor));
    }
    return 0;
}

PyObject *gw_message_read_plain_message(gw_message *self, PyObject *arguments) {
    PyObject *load_context = NULL;
    PyObject *join = NULL;
    GW_REQUIRE_OR_NULL(PyArg_ParseTuple(arguments, "OO", &load_context, &join));
    GW_CHECK_OR_NULL(gw_torch_load());
    if (!is_plain(&self->metadata) || (join != Py_None && !gw_grad_is_enabled())) {
        Py_RETURN_NONE;
    }
    GW_OWNED *options = PyTuple_Pack(3, Py_False, load_context, Py_False);
    GW_OWNED *tensors = options == NULL ? NULL : gw_message_read_tensors(self, options);
    GW_REQUIRE_OR_NULL(tensors);
    GW_CHECK_OR_NULL(join == Py_None ? 0 : join_tensors(&self->metadata.tables, tensors, join));
    return Py_BuildValue("(N)", gw_decode_object(self, tensors, load_context));
}
