/* Decodes verified terms as Python values. */
#include "binding/program/program_object.h"
#include "binding/torch/torch.h"

static PyObject *malformed(const char *problem) {
    return PyErr_Format(gw_state.errors.format, "malformed message: %s", problem);
}

/* For failures that only a wrongly written message causes. */
static PyObject *malformed_if(PyObject *kind, const char *problem) {
    return PyErr_ExceptionMatches(kind) ? malformed(problem) : NULL;
}

static PyObject *read_sequence(gw_term_reader *reader, const gw_token *token) {
    const bool is_list = token->tag == GW_TERM_LIST;
    const Py_ssize_t count = (Py_ssize_t)token->number;
    GW_OWNED *sequence = is_list ? PyList_New(count) : PyTuple_New(count);
    for (Py_ssize_t i = 0; sequence != NULL && i < count; i++) {
        PyObject *item = gw_read_term(reader);
        GW_REQUIRE_OR_NULL(item);
        GW_CHECK_OR_NULL((is_list ? PyList_SetItem : PyTuple_SetItem)(sequence, i, item));
    }
    return gw_steal(&sequence);
}

static PyObject *read_set(gw_term_reader *reader, const gw_token *token) {
    GW_OWNED *items = read_sequence(reader, token);
    GW_REQUIRE_OR_NULL(items);
    PyObject *set = token->tag == GW_TERM_SET ? PySet_New(items) : PyFrozenSet_New(items);
    return set != NULL ? set : malformed_if(PyExc_TypeError, "a set has an unhashable item");
}

static PyObject *read_dict(gw_term_reader *reader, const gw_token *token) {
    GW_OWNED *dict = PyDict_New();
    for (uint64_t i = 0; dict != NULL && i < token->number; i++) {
        GW_OWNED *key = gw_read_term(reader);
        GW_OWNED *value = key == NULL ? NULL : gw_read_term(reader);
        GW_REQUIRE_OR_NULL(value);
        if (PyDict_SetItem(dict, key, value) < 0) {
            return malformed_if(PyExc_TypeError, "a dict has an unhashable key");
        }
    }
    return gw_steal(&dict);
}

static PyObject *read_big_integer(const gw_token *token) {
    GW_OWNED *digits = gw_text_from(token->bytes);
    GW_REQUIRE_OR_NULL(digits);
    PyObject *integer = PyObject_CallFunction((PyObject *)&PyLong_Type, "Oi", digits, 16);
    return integer != NULL ? integer : malformed_if(PyExc_ValueError, "an integer has bad digits");
}

static PyObject *read_double(const gw_token *token) {
    double parts[2] = {0, 0};
    memcpy(parts, token->bytes.data, token->bytes.size);
    return token->tag == GW_TERM_FLOAT ? PyFloat_FromDouble(parts[0])
                                       : PyComplex_FromDoubles(parts[0], parts[1]);
}

static PyObject *read_value(gw_term_reader *reader, const gw_token *token) {
    PyObject **value = &reader->values[token->number];
    const bool is_last = reader->program->last_uses.items[token->number] == reader->cursor.next;
    return is_last ? gw_steal(value) : Py_NewRef(*value);
}

/* An op's device follows map_location. A device in the object is only a value. */
static PyObject *read_device(gw_term_reader *reader, const gw_token *token) {
    GW_OWNED *text = gw_text_from(token->bytes);
    GW_REQUIRE_OR_NULL(text);
    if (reader->program != NULL) {
        return GW_INVOKE(reader->load_context, LoadCallbacks, device, text);
    }
    PyObject *device = GW_CALL(gw_state.torch.Device, text);
    return device != NULL ? device : malformed_if(PyExc_RuntimeError, "a device is unknown");
}

static PyObject *read_object(gw_term_reader *reader, const gw_token *token) {
    GW_OWNED *kind = gw_text_from(token->bytes);
    GW_OWNED *payload = kind == NULL ? NULL : gw_read_term(reader);
    GW_REQUIRE_OR_NULL(payload);
    return GW_INVOKE(reader->load_context, LoadCallbacks, rebuild, kind, payload);
}

/* Each occurrence holds the container in full, so no small message unfolds into a huge value for
 * code that walks over it. The later ones are only compared with the first. */
static PyObject *read_shared(gw_term_reader *reader, const gw_token *token) {
    if (reader->shared == NULL) {
        return gw_read_term(reader);
    }
    GW_OWNED *number = PyLong_FromUnsignedLongLong(token->number);
    PyObject *known = number == NULL ? NULL : PyDict_GetItem(reader->shared, number);
    if (known != NULL) {
        const size_t size = PyLong_AsSize_t(PyTuple_GetItem(known, 2));
        const gw_bytes copy = gw_take_raw(&reader->cursor, size);
        const bool is_same =
            copy.size == size &&
            memcmp(copy.data, PyLong_AsVoidPtr(PyTuple_GetItem(known, 1)), size) == 0;
        return is_same ? Py_NewRef(PyTuple_GetItem(known, 0))
                       : malformed("the copies of a container differ");
    }
    const uint8_t *start = reader->cursor.next;
    GW_OWNED *value = number == NULL ? NULL : gw_read_term(reader);
    GW_OWNED *entry = value == NULL ? NULL
                                    : Py_BuildValue("ONn", value, PyLong_FromVoidPtr((void *)start),
                                                    reader->cursor.next - start);
    return entry == NULL || PyDict_SetItem(reader->shared, number, entry) < 0 ? NULL
                                                                              : gw_steal(&value);
}

static bool needs_torch(gw_tag tag) {
    return tag == GW_TERM_DTYPE || tag == GW_TERM_LAYOUT || tag == GW_TERM_MEMORY_FORMAT ||
           tag == GW_TERM_DEVICE || tag == GW_TERM_PROGRAM;
}

PyObject *gw_read_term(gw_term_reader *reader) {
    const gw_token token = gw_take_token(&reader->cursor);
    if (reader->read_special != NULL &&
        (needs_torch(token.tag) || token.tag == GW_TERM_TENSOR || token.tag == GW_TERM_VALUE ||
         token.tag == GW_TERM_OBJECT)) {
        return reader->read_special(reader, &token);
    }
    GW_CHECK_OR_NULL(needs_torch(token.tag) ? gw_torch_load() : 0);
    switch (token.tag) {
    case GW_TERM_NONE:
        Py_RETURN_NONE;
    case GW_TERM_FALSE:
    case GW_TERM_TRUE:
        return PyBool_FromLong(token.tag == GW_TERM_TRUE);
    case GW_TERM_INTEGER:
        return PyLong_FromLongLong(gw_unzigzag(token.number));
    case GW_TERM_TENSOR:
        return Py_XNewRef(PyList_GetItem(reader->tensors, (Py_ssize_t)token.number));
    case GW_TERM_VALUE:
        return read_value(reader, &token);
    case GW_TERM_DTYPE:
        return gw_dtype_object((gw_dtype)token.number);
    case GW_TERM_LAYOUT:
        return Py_NewRef(gw_state.torch.layouts[token.number]);
    case GW_TERM_MEMORY_FORMAT:
        return Py_NewRef(gw_state.torch.memory_formats[token.number]);
    case GW_TERM_FLOAT:
    case GW_TERM_COMPLEX:
        return read_double(&token);
    case GW_TERM_BIG_INTEGER:
        return read_big_integer(&token);
    case GW_TERM_STRING:
        return gw_text_from(token.bytes);
    case GW_TERM_BYTES:
        return gw_bytes_from(token.bytes);
    case GW_TERM_DEVICE:
        return read_device(reader, &token);
    case GW_TERM_PROGRAM:
        return gw_program_from(token.bytes, reader->load_context);
    case GW_TERM_LIST:
    case GW_TERM_TUPLE:
        return read_sequence(reader, &token);
    case GW_TERM_SET:
    case GW_TERM_FROZENSET:
        return read_set(reader, &token);
    case GW_TERM_DICT:
        return read_dict(reader, &token);
    case GW_TERM_OBJECT:
        return read_object(reader, &token);
    case GW_TERM_SHARED:
        return read_shared(reader, &token);
    case GW_TERM_TAG_COUNT:
        break;
    }
    return malformed("a term has an unknown tag");
}
