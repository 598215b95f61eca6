/* Conversions between Python objects and C values. */
#include "binding/python/python.h"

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

int gw_set_row(PyObject *dict, size_t row, PyObject *value) {
    GW_OWNED *key = PyLong_FromSize_t(row);
    return key == NULL ? -1 : PyDict_SetItem(dict, key, value);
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
        PyErr_SetString(gw_state.errors.format, "malformed message: a string is not UTF-8");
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
        GW_REQUIRE_OR_NULL(number);
        PyTuple_SetItem(tuple, (Py_ssize_t)i, number);
    }
    return gw_steal(&tuple);
}

int gw_limits_from(PyObject *object, gw_limits *limits) {
    gw_Limits fields;
    GW_CHECK(GW_UNPACK(Limits, object, &fields));
#define READ_LIMIT(name)                                                                           \
    limits->name = PyLong_AsUnsignedLongLong(fields.name);                                         \
    GW_RAISE_IF(PyErr_Occurred(), PyExc_ValueError,                                                \
                "a limit must be an integer from 0 to 2**64 - 1, not %R", fields.name);
    GW_FIELDS_Limits(READ_LIMIT);
    return 0;
}

PyObject *gw_call_method(PyObject *object, PyObject *name, PyObject *arguments) {
    GW_OWNED *owned = arguments;
    GW_OWNED *method = owned == NULL ? NULL : PyObject_GetAttr(object, name);
    return method == NULL ? NULL : PyObject_Call(method, owned, NULL);
}

int gw_flatten(PyObject *nested, gw_objects *flat) {
    const bool is_list = PyList_Check(nested);
    if (!is_list && !PyTuple_Check(nested)) {
        PyObject **item = GW_PUSH(*flat);
        GW_REQUIRE_MEMORY(item);
        *item = nested;
        return 0;
    }
    const Py_ssize_t count = is_list ? PyList_Size(nested) : PyTuple_Size(nested);
    for (Py_ssize_t i = 0; i < count; i++) {
        GW_CHECK(
            gw_flatten(is_list ? PyList_GetItem(nested, i) : PyTuple_GetItem(nested, i), flat));
    }
    return 0;
}
