#include "binding/python/python.h"

struct gw_names gw_names;
PyObject *gw_format_error;
PyObject *gw_limit_error;
PyObject *gw_graph_error;
static PyObject *link_error;
static PyObject *link_timeout;

int gw_common_init(void) {
#define DESCRIBE_NAME(name) {&gw_names.name, #name},
    const struct {
        PyObject **place;
        const char *text;
    } names[] = {GW_NAMES(DESCRIBE_NAME)};
    for (size_t i = 0; i < sizeof names / sizeof names[0]; i++) {
        *names[i].place = PyUnicode_InternFromString(names[i].text);
        GW_REQUIRE(*names[i].place);
    }
    GW_OWNED *errors = PyImport_ImportModule("gradwire.errors");
    GW_REQUIRE(errors);
    gw_format_error = PyObject_GetAttrString(errors, "FormatError");
    GW_REQUIRE(gw_format_error);
    gw_limit_error = PyObject_GetAttrString(errors, "LimitError");
    GW_REQUIRE(gw_limit_error);
    gw_graph_error = PyObject_GetAttrString(errors, "GraphError");
    GW_REQUIRE(gw_graph_error);
    link_error = PyObject_GetAttrString(errors, "LinkError");
    GW_REQUIRE(link_error);
    link_timeout = PyObject_GetAttrString(errors, "LinkTimeout");
    GW_REQUIRE(link_timeout);
    return 0;
}

int gw_raise(gw_status status, const gw_error *error) {
    switch (status) {
    case GW_OK:
        return 0;
    case GW_FORMAT:
        PyErr_SetString(gw_format_error, error->message);
        break;
    case GW_LIMIT:
        PyErr_SetString(gw_limit_error, error->message);
        break;
    case GW_MEMORY:
        PyErr_NoMemory();
        break;
    case GW_DEVICE:
        PyErr_SetString(PyExc_RuntimeError, error->message);
        break;
    case GW_CLOSED:
        PyErr_SetString(link_error, error->message);
        break;
    case GW_TIMEOUT:
        PyErr_SetString(link_timeout, error->message);
        break;
    case GW_CALLBACK:
        break;
    }
    return -1;
}

PyObject *gw_take_exception(void) {
    GW_OWNED *type = NULL;
    PyObject *value = NULL;
    GW_OWNED *traceback = NULL;
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    if (traceback != NULL) {
        PyException_SetTraceback(value, traceback);
    }
    return value;
}

int gw_raise_object(PyObject *exception) {
    if (exception != NULL) {
        PyErr_Restore(Py_NewRef((PyObject *)Py_TYPE(exception)), exception,
                      PyException_GetTraceback(exception));
    }
    return -1;
}

int gw_to_truth(PyObject *object) {
    GW_OWNED *owned = object;
    return owned == NULL ? -1 : PyObject_IsTrue(owned);
}

int gw_to_integer(PyObject *object, int64_t *integer) {
    GW_OWNED *owned = object;
    GW_REQUIRE(owned);
    *integer = PyLong_AsLongLong(owned);
    return *integer == -1 && PyErr_Occurred() ? -1 : 0;
}

int gw_discard(PyObject *object) {
    GW_REQUIRE(object);
    Py_DECREF(object);
    return 0;
}

int gw_append(PyObject *list, PyObject *object) {
    GW_OWNED *owned = object;
    return owned == NULL ? -1 : PyList_Append(list, owned);
}

int gw_remember(gw_map *map, uint64_t key, uint32_t index) {
    return gw_map_put(map, key, index) ? 0 : gw_no_memory();
}

int gw_text_of(PyObject *text, gw_bytes *bytes) {
    Py_ssize_t size = 0;
    bytes->data = (const uint8_t *)PyUnicode_AsUTF8AndSize(text, &size);
    bytes->size = (size_t)size;
    return bytes->data == NULL ? -1 : 0;
}

PyObject *gw_text_from(gw_bytes bytes) {
    PyObject *text =
        PyUnicode_DecodeUTF8((const char *)bytes.data, (Py_ssize_t)bytes.size, "surrogatepass");
    if (text == NULL && PyErr_ExceptionMatches(PyExc_UnicodeDecodeError)) {
        PyErr_SetString(gw_format_error, "malformed message: a string is not UTF-8");
    }
    return text;
}

PyObject *gw_bytes_from(gw_bytes bytes) {
    return PyBytes_FromStringAndSize((const char *)bytes.data, (Py_ssize_t)bytes.size);
}

PyObject *gw_tuple_of(const int64_t *numbers, size_t count) {
    GW_OWNED *tuple = PyTuple_New((Py_ssize_t)count);
    for (size_t i = 0; tuple != NULL && i < count; i++) {
        PyObject *number = PyLong_FromLongLong(numbers[i]);
        if (number == NULL) {
            return NULL;
        }
        PyTuple_SetItem(tuple, (Py_ssize_t)i, number);
    }
    return gw_steal(&tuple);
}

int gw_limits_from(PyObject *object, gw_limits *limits) {
    uint64_t *const fields[] = {&limits->message_bytes, &limits->tensor_bytes, &limits->nesting,
                                &limits->tensors, &limits->ops};
    if (!PyTuple_Check(object)) {
        PyErr_SetString(PyExc_TypeError, "limits must be a gradwire.Limits");
        return -1;
    }
    for (size_t i = 0; i < sizeof fields / sizeof fields[0]; i++) {
        PyObject *field = PyTuple_GetItem(object, (Py_ssize_t)i);
        GW_REQUIRE(field);
        *fields[i] = PyLong_AsUnsignedLongLong(field);
        if (PyErr_Occurred()) {
            PyErr_Format(PyExc_ValueError, "a limit must be an integer from 0 to 2**64 - 1, not %R",
                         field);
            return -1;
        }
    }
    return 0;
}

void gw_free_instance(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF(type);
}

PyTypeObject *gw_add_type(PyObject *module, PyType_Spec *spec) {
    GW_OWNED *type = PyType_FromSpec(spec);
    if (type == NULL || PyModule_AddType(module, (PyTypeObject *)type) < 0) {
        return NULL;
    }
    return (PyTypeObject *)gw_steal(&type);
}
