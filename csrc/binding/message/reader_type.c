#include "binding/message/reader.h"

#include "binding/program/listing.h"
#include "binding/message/plain_messages.h"
#include "binding/program/replay.h"
#include "binding/program/terms.h"
#include "binding/torch/torch.h"
#include "container/pages.h"

#include <string.h>

static bool is_buffer(const gw_message *self) {
    return self->buffer.obj != NULL;
}

/* `available` is the size of the source, or negative if that is not known. */
static gw_status read_header(gw_message *self, int64_t available, gw_error *error) {
    gw_bytes start = {self->buffer.buf, (size_t)self->buffer.len};
    uint8_t bytes[GW_HEADER_SIZE];
    if (!is_buffer(self)) {
        start.data = bytes;
        self->file.stream.size = GW_HEADER_SIZE;
        GW_TRY(gw_stream_read_some(&self->file.stream, bytes, GW_HEADER_SIZE, &start.size));
    }
    GW_TRY(gw_header_read(start, &self->header, error));
    self->file.stream.size = gw_message_size(&self->header);
    self->is_all_here = available >= 0;
    return available < 0 ? GW_OK : gw_header_check_size(&self->header, (uint64_t)available, error);
}

static gw_status read_metadata(gw_message *self, const gw_limits *limits, gw_error *error) {
    GW_TRY(GW_CHECK_LIMIT(limits, message_bytes, gw_message_size(&self->header), error));
    const uint64_t size = self->header.metadata_size;
    self->metadata_bytes = malloc(size + 1);
    self->trailer = malloc(2 * gw_trailer_size(&self->header));
    if (self->metadata_bytes == NULL || self->trailer == NULL) {
        return GW_FAIL(error, GW_LIMIT, "there is not enough memory for the message's metadata");
    }
    if (is_buffer(self)) {
        memcpy(self->metadata_bytes, (const uint8_t *)self->buffer.buf + GW_HEADER_SIZE, size);
    } else {
        GW_TRY(gw_stream_read(&self->file.stream, self->metadata_bytes, size, error));
    }
    PyThreadState *thread = gw_release_gil_for(size);
    const gw_status status =
        gw_metadata_read(&self->header, self->metadata_bytes, limits, &self->metadata, error);
    gw_restore_gil(thread);
    return status;
}

static int open_message(gw_message *self, PyObject *source, PyObject *limits_object,
                        int64_t available) {
    gw_limits limits;
    GW_CHECK(gw_limits_from(limits_object, &limits));
    self->source = Py_NewRef(source);
    self->limits = Py_NewRef(limits_object);
    GW_REQUIRE(self->kept = PyList_New(0));
    if (PyObject_CheckBuffer(source)) {
        GW_CHECK(PyObject_GetBuffer(source, &self->buffer, PyBUF_SIMPLE));
        available = self->buffer.len;
    } else {
        GW_CHECK(gw_file_open(&self->file, source, false, (PyObject *)self));
    }
    gw_error error;
    GW_CHECK(gw_raise(read_header(self, available, &error), &error));
    return gw_raise(read_metadata(self, &limits, &error), &error);
}

static PyObject *message_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    static char *names[] = {"source", "limits", "size", NULL};
    PyObject *source = NULL;
    PyObject *limits = NULL;
    long long size = -1;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "OO|L", names, &source, &limits, &size)) {
        return NULL;
    }
    GW_OWNED *self = PyType_GenericAlloc(type, 0);
    if (self == NULL || open_message((gw_message *)self, source, limits, size) < 0) {
        return NULL;
    }
    return gw_steal(&self);
}

static void message_dealloc(PyObject *object) {
    gw_message *self = (gw_message *)object;
    PyBuffer_Release(&self->buffer);
    gw_file_release(&self->file);
    gw_metadata_release(&self->metadata);
    free(self->metadata_bytes);
    free(self->trailer);
    Py_XDECREF(self->source);
    Py_XDECREF(self->limits);
    Py_XDECREF(self->kept);
    gw_free_instance(object);
}

const uint8_t *gw_message_region(const gw_message *self) {
    return is_buffer(self)
               ? (const uint8_t *)self->buffer.buf + GW_HEADER_SIZE + self->header.metadata_size
               : NULL;
}

static gw_status fetch(gw_message *self, gw_data *data, gw_error *error) {
    const uint64_t trailer_size = gw_trailer_size(&self->header);
    const uint8_t *region = gw_message_region(self);
    const gw_parallel_for parallel_for = gw_torch_is_loaded() ? gw_torch_parallel_for : NULL;
    PyThreadState *thread = gw_release_gil_to_move(data, region == NULL);
    data->is_cold = self->is_all_here && gw_prefer_huge_pages_under(data);
    const gw_status status = region != NULL ? gw_data_fetch(data, region, parallel_for, error)
                                            : gw_data_read(data, &self->file.stream, error);
    gw_restore_gil(thread);
    GW_TRY(status);
    if (region != NULL) {
        memcpy(self->trailer, region + data->size, trailer_size);
    } else {
        GW_TRY(gw_stream_read(&self->file.stream, self->trailer, trailer_size, error));
    }
    return gw_trailer_check(&self->header, self->trailer, data->checksums, error);
}

int gw_message_fetch(gw_message *self, const gw_span *spans, size_t span_count) {
    if (self->consumed) {
        PyErr_SetString(PyExc_RuntimeError, "the message's data has already been read");
        return -1;
    }
    self->consumed = true;
    gw_data data = {spans, span_count, self->header.data_size,
                    self->trailer + gw_trailer_size(&self->header), false};
    gw_error error;
    return gw_raise(fetch(self, &data, &error), &error);
}

static PyObject *message_verify(PyObject *self, PyObject *Py_UNUSED(none)) {
    return gw_message_fetch((gw_message *)self, NULL, 0) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *decode(gw_bytes term, PyObject *tensors, PyObject *context) {
    if (term.size == 0) {
        Py_RETURN_NONE;
    }
    gw_term_reader reader = {
        .cursor = gw_cursor_over(term), .tensors = tensors, .context = context};
    return gw_read_term(&reader);
}

PyObject *gw_decode_object(const gw_message *self, PyObject *tensors, PyObject *context) {
    return decode(self->metadata.sections.object, tensors, context);
}

static PyObject *message_decode_object(PyObject *object, PyObject *arguments) {
    PyObject *tensors = NULL;
    PyObject *context = NULL;
    if (!PyArg_ParseTuple(arguments, "O!O", &PyList_Type, &tensors, &context)) {
        return NULL;
    }
    return gw_decode_object((gw_message *)object, tensors, context);
}

static PyObject *message_replay(PyObject *object, PyObject *arguments) {
    const gw_metadata *metadata = &((gw_message *)object)->metadata;
    PyObject *tensors = NULL;
    PyObject *context = NULL;
    PyObject *ends = Py_None;
    if (!PyArg_ParseTuple(arguments, "O!O|O", &PyList_Type, &tensors, &context, &ends) ||
        gw_torch_load() < 0) {
        return NULL;
    }
    if (metadata->sections.graph.size == 0) {
        return PyDict_New();
    }
    GW_OWNED *functions = gw_resolve_ops(&metadata->graph, context);
    GW_OWNED *parameters = functions == NULL ? NULL : PyTuple_New(0);
    if (parameters == NULL) {
        return NULL;
    }
    return gw_replay(&metadata->graph, functions, parameters, tensors, context,
                     ends == Py_None ? NULL : ends);
}

static PyObject *message_limits(PyObject *object, void *Py_UNUSED(closure)) {
    return Py_NewRef(((gw_message *)object)->limits);
}

static PyObject *message_id(PyObject *object, void *Py_UNUSED(closure)) {
    return gw_bytes_from((gw_bytes){((gw_message *)object)->header.id, GW_ID_SIZE});
}

static PyObject *message_route(PyObject *object, void *Py_UNUSED(closure)) {
    const gw_metadata *metadata = &((gw_message *)object)->metadata;
    if (metadata->sections.graph.size == 0) {
        Py_RETURN_NONE;
    }
    return PyUnicode_FromString(metadata->route == GW_ROUTE_LIFTED ? "lifted" : "recorded");
}

static PyObject *message_counts(PyObject *object, void *Py_UNUSED(closure)) {
    const gw_metadata *metadata = &((gw_message *)object)->metadata;
    return Py_BuildValue("nnn", (Py_ssize_t)metadata->tables.storages.count,
                         (Py_ssize_t)metadata->tables.tensors.count,
                         (Py_ssize_t)metadata->graph.ops.count);
}

static PyObject *read_header_fields(PyObject *Py_UNUSED(module), PyObject *argument) {
    Py_buffer buffer;
    if (PyObject_GetBuffer(argument, &buffer, PyBUF_SIMPLE) < 0) {
        return NULL;
    }
    gw_header header;
    gw_error error;
    const gw_status status =
        gw_header_read((gw_bytes){buffer.buf, (size_t)buffer.len}, &header, &error);
    PyBuffer_Release(&buffer);
    if (gw_raise(status, &error) < 0) {
        return NULL;
    }
    return Py_BuildValue("KO(ii)", (unsigned long long)gw_message_size(&header),
                         header.is_signed ? Py_True : Py_False, GW_FORMAT_MAJOR, header.minor);
}

int gw_message_init(PyObject *module) {
    static PyMethodDef functions[] = {{"read_header", read_header_fields, METH_O, NULL}, {0}};
    static PyMethodDef methods[] = {
        {"verify", message_verify, METH_NOARGS, NULL},
        {"read_tensors", gw_message_read_tensors, METH_VARARGS, NULL},
        {"read_plain_cut", gw_message_read_plain_cut, METH_VARARGS, NULL},
        {"flagged", gw_message_flagged, METH_O, NULL},
        {"tensor", gw_message_tensor, METH_O, NULL},
        {"storage", gw_message_storage, METH_O, NULL},
        {"names", gw_message_names, METH_NOARGS, NULL},
        {"replay", message_replay, METH_VARARGS, NULL},
        {"decode_object", message_decode_object, METH_VARARGS, NULL},
        {"listing", gw_message_listing, METH_VARARGS, NULL},
        {0},
    };
    static PyGetSetDef properties[] = {
        {"limits", message_limits, NULL, NULL, NULL},
        {"id", message_id, NULL, NULL, NULL},
        {"route", message_route, NULL, NULL, NULL},
        {"counts", message_counts, NULL, NULL, NULL},
        {0},
    };
    static PyType_Slot slots[] = {
        {Py_tp_new, message_new},
        {Py_tp_dealloc, message_dealloc},
        {Py_tp_methods, methods},
        {Py_tp_getset, properties},
        {0},
    };
    static PyType_Spec spec = {"gradwire._C.Message", sizeof(gw_message), 0, Py_TPFLAGS_DEFAULT,
                               slots};
    GW_REQUIRE(gw_add_type(module, &spec));
    return PyModule_AddFunctions(module, functions);
}
