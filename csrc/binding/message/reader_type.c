/* The Message type. */
#include "binding/message/reader.h"

#include "binding/program/program.h"

static void message_dealloc(gw_message *self) {
    PyBuffer_Release(&self->buffer);
    gw_file_release(&self->file);
    gw_metadata_release(&self->metadata);
    gw_subset_release(&self->subset);
    for (size_t i = 0; i < self->pieces.count; i++) {
        GW_RELEASE(self->pieces.items[i]);
    }
    GW_RELEASE(self->pieces);
    GW_RELEASE(self->verified);
    free(self->metadata_bytes);
    free(self->trailer);
    Py_XDECREF(self->source);
    Py_XDECREF(self->limits);
    Py_XDECREF(self->kept);
    gw_free_instance((PyObject *)self);
}

static PyObject *message_verify(gw_message *self, PyObject *Py_UNUSED(none)) {
    return gw_message_fetch(self, NULL, 0) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *message_trust_data(gw_message *self, PyObject *Py_UNUSED(none)) {
    self->is_trusted = gw_message_region(self) != NULL;
    Py_RETURN_NONE;
}

static PyObject *message_decode_object(gw_message *self, PyObject *arguments) {
    PyObject *tensors = NULL;
    PyObject *load_context = NULL;
    GW_REQUIRE_OR_NULL(PyArg_ParseTuple(arguments, "O!O", &PyList_Type, &tensors, &load_context));
    return gw_decode_object(self, tensors, load_context);
}

static PyObject *message_replay(gw_message *self, PyObject *arguments) {
    const gw_metadata *metadata = &self->metadata;
    PyObject *tensors = NULL;
    PyObject *load_context = NULL;
    PyObject *ends = Py_None;
    GW_REQUIRE_OR_NULL(
        PyArg_ParseTuple(arguments, "O!O|O", &PyList_Type, &tensors, &load_context, &ends));
    GW_CHECK_OR_NULL(gw_torch_load());
    if (metadata->sections.graph.size == 0) {
        return PyDict_New();
    }
    GW_OWNED *functions = gw_resolve_ops(&metadata->graph, load_context);
    GW_OWNED *parameters = functions == NULL ? NULL : PyTuple_New(0);
    GW_REQUIRE_OR_NULL(parameters);
    return gw_replay(&metadata->graph, functions, parameters, tensors, load_context,
                     ends == Py_None ? NULL : ends);
}

static PyObject *message_limits(gw_message *self, void *Py_UNUSED(closure)) {
    return Py_NewRef(self->limits);
}

static PyObject *message_id(gw_message *self, void *Py_UNUSED(closure)) {
    return gw_bytes_from((gw_bytes){self->header.id, GW_ID_SIZE});
}

static PyObject *message_has_notes(gw_message *self, void *Py_UNUSED(closure)) {
    return PyBool_FromLong(self->metadata.sections.notes.size > 0);
}

static PyObject *message_capture_method(gw_message *self, void *Py_UNUSED(closure)) {
    const gw_metadata *metadata = &self->metadata;
    if (metadata->sections.graph.size == 0) {
        Py_RETURN_NONE;
    }
    return PyUnicode_FromString(metadata->capture_method == GW_CAPTURE_LIFTED ? "lifted"
                                                                              : "recorded");
}

static PyObject *message_counts(gw_message *self, void *Py_UNUSED(closure)) {
    const gw_metadata *metadata = &self->metadata;
    return GW_PACK(Counts, .storages = PyLong_FromSize_t(metadata->tables.storages.count),
                   .tensors = PyLong_FromSize_t(metadata->tables.tensors.count),
                   .ops = PyLong_FromSize_t(metadata->graph.ops.count));
}

PyObject *gw_py_read_header(PyObject *Py_UNUSED(module), PyObject *argument) {
    GW_BUFFER buffer = {0};
    GW_CHECK_OR_NULL(PyObject_GetBuffer(argument, &buffer, PyBUF_SIMPLE));
    gw_header header;
    const gw_bytes bytes = {buffer.buf, (size_t)buffer.len};
    GW_CHECK_OR_NULL(GW_RUN(gw_header_read, bytes, &header));
    return GW_PACK(Header, .size = PyLong_FromUnsignedLongLong(gw_message_size(&header)),
                   .is_signed = PyBool_FromLong(header.is_signed),
                   .version = Py_BuildValue("ii", GW_FORMAT_MAJOR, header.minor));
}

int gw_message_init(PyObject *module) {
    static PyMethodDef methods[] = {
        GW_METHOD(message, verify, METH_NOARGS, "Checks the data, and keeps none of it."),
        GW_METHOD(
            message, trust_data, METH_NOARGS,
            "Spares a buffer's data its check, for a caller that has verified the same bytes."),
        GW_METHOD(
            gw_message, locate, METH_VARARGS,
            "Prepares it to be read by a Column, and returns the checksums of its metadata and "
            "trailer."),
        GW_METHOD(gw_message, select, METH_VARARGS,
                  "Narrows the message to some entries of its dict."),
        GW_METHOD(gw_message, read_tensors, METH_VARARGS,
                  "Reads the data, and returns tensors with no autograd state by row."),
        GW_METHOD(gw_message, read_plain_message, METH_VARARGS,
                  "Returns the object in a tuple, or None with nothing read if the message is not "
                  "plain."),
        GW_METHOD(gw_message, flagged, METH_O,
                  "Returns the rows of the tensors that are more than strided values."),
        GW_METHOD(gw_message, tensor, METH_O, "Returns one row of the table of tensors."),
        GW_METHOD(gw_message, storage, METH_O,
                  "Returns one row of the table of storages, with its blocks."),
        GW_METHOD(gw_message, names, METH_NOARGS, "Returns the table of names."),
        GW_METHOD(message, replay, METH_VARARGS,
                  "Runs the graph, and returns what takes the place of each root."),
        GW_METHOD(message, decode_object, METH_VARARGS,
                  "Returns the message's object, with these tensors in it."),
        GW_METHOD(gw_message, listing, METH_VARARGS,
                  "Returns the object, the notes or the graph as plain data, or None."),
        {0},
    };
    static PyGetSetDef properties[] = {
        {"limits", (getter)message_limits, NULL, "The limits that it was opened with.", NULL},
        {"id", (getter)message_id, NULL,
         "The id under which its sender awaits gradients, or zeros.", NULL},
        {"capture_method", (getter)message_capture_method, NULL,
         "How its graph was captured: 'lifted' or 'recorded'. None without a graph.", NULL},
        {"has_notes", (getter)message_has_notes, NULL, "Whether it has a section of notes.", NULL},
        {"counts", (getter)message_counts, NULL, "How many storages, tensors and ops it has.",
         NULL},
        {0},
    };
    static PyType_Slot slots[] = {
        {Py_tp_doc, "A message whose header and metadata are verified. Its data can be read once."},
        {Py_tp_new, gw_message_new},
        {Py_tp_dealloc, message_dealloc},
        {Py_tp_methods, methods},
        {Py_tp_getset, properties},
        {0},
    };
    return GW_ADD_TYPE(module, message, "Message", gw_message, 0, slots);
}
