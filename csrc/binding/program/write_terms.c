/* Encodes Python values as terms. */
#include "binding/program/program.h"

#include "binding/program/program_object.h"
#include "binding/torch/torch.h"

static void put_bytes(gw_term_writer *writer, gw_tag tag, const void *data, size_t size) {
    gw_put_token(writer->out, (gw_token){.tag = tag, .bytes = {data, size}});
}

/* Consumes `bytes`, which may be NULL with an exception set. */
static int put_bytes_object(gw_term_writer *writer, gw_tag tag, PyObject *bytes) {
    GW_OWNED *owned = bytes;
    GW_REQUIRE(owned);
    put_bytes(writer, tag, PyBytes_AsString(owned), (size_t)PyBytes_Size(owned));
    return 0;
}

static int put_text(gw_term_writer *writer, gw_tag tag, PyObject *text) {
    gw_bytes bytes;
    if (gw_text_of(text, &bytes) == 0) {
        put_bytes(writer, tag, bytes.data, bytes.size);
        return 0;
    }
    /* File names, for one, may hold lone surrogates. */
    PyErr_Clear();
    return put_bytes_object(writer, tag, PyUnicode_AsEncodedString(text, "utf-8", "surrogatepass"));
}

static int put_integer(gw_term_writer *writer, PyObject *value) {
    int overflow = 0;
    const int64_t integer = PyLong_AsLongLongAndOverflow(value, &overflow);
    if (overflow == 0) {
        gw_put_tagged(writer->out, GW_TERM_INTEGER, gw_zigzag(integer));
        return 0;
    }
    GW_OWNED *digits = PyNumber_ToBase(value, 16);
    GW_REQUIRE(digits);
    return put_text(writer, GW_TERM_BIG_INTEGER, digits);
}

/* Notes the way to a failure. The exception stays set. */
static int fail_under(gw_term_writer *writer, PyObject *key, Py_ssize_t index) {
    if (writer->path == NULL) {
        return -1;
    }
    PyObject *exception = gw_take_exception();
    (void)gw_append(writer->path, key != NULL ? Py_NewRef(key) : PyLong_FromSsize_t(index));
    return gw_raise_object(exception);
}

/* The same for an object that was taken apart. It goes in a list, which no key can be. */
static int fail_inside(gw_term_writer *writer, PyObject *object) {
    if (writer->path == NULL) {
        return -1;
    }
    PyObject *exception = gw_take_exception();
    (void)gw_append(writer->path, Py_BuildValue("[O]", object));
    return gw_raise_object(exception);
}

static int put_items(gw_term_writer *writer, gw_tag tag, PyObject *iterable) {
    /* A copy, since the callbacks could change the container. */
    GW_OWNED *items = PySequence_Tuple(iterable);
    GW_REQUIRE(items);
    const Py_ssize_t count = PyTuple_Size(items);
    gw_put_tagged(writer->out, tag, (uint64_t)count);
    for (Py_ssize_t i = 0; i < count; i++) {
        if (gw_write_term(writer, PyTuple_GetItem(items, i)) < 0) {
            return fail_under(writer, NULL, i);
        }
    }
    return 0;
}

static int put_dict(gw_term_writer *writer, PyObject *dict) {
    GW_OWNED *copy = PyDict_Copy(dict);
    GW_REQUIRE(copy);
    gw_put_tagged(writer->out, GW_TERM_DICT, (uint64_t)PyDict_Size(copy));
    PyObject *key = NULL;
    PyObject *value = NULL;
    for (Py_ssize_t position = 0; PyDict_Next(copy, &position, &key, &value);) {
        if (gw_write_term(writer, key) < 0 || gw_write_term(writer, value) < 0) {
            return fail_under(writer, key, 0);
        }
    }
    return 0;
}

static int put_object(gw_term_writer *writer, PyObject *value) {
    if (writer->reduce == NULL) {
        PyErr_Format(gw_state.errors.graph, "an op's argument of type %R cannot travel",
                     Py_TYPE(value));
        return -1;
    }
    GW_OWNED *reduced = GW_CALL(writer->reduce, value);
    GW_REQUIRE(reduced);
    if (Py_TYPE(reduced) != gw_state.tuples.ReducedObject.type) {
        return gw_write_term(writer, reduced);
    }
    gw_ReducedObject object;
    GW_CHECK(GW_UNPACK(ReducedObject, reduced, &object));
    GW_CHECK(put_text(writer, GW_TERM_OBJECT, object.kind));
    gw_put_tagged(writer->out, GW_TERM_TUPLE, 2);
    writer->depth++;
    const bool failed =
        gw_write_term(writer, object.details) < 0 || gw_write_term(writer, object.contents) < 0;
    writer->depth--;
    return failed ? fail_inside(writer, value) : 0;
}

static bool put_constant(gw_term_writer *writer, gw_tag tag, PyObject *const *table, int count,
                         PyObject *value) {
    const int position = gw_position_in(table, count, value);
    if (position >= 0) {
        gw_put_tagged(writer->out, tag, (uint64_t)position);
    }
    return position >= 0;
}

static int put_rare(gw_term_writer *writer, PyObject *value) {
    PyTypeObject *type = Py_TYPE(value);
    if (type == &PyComplex_Type) {
        const double parts[] = {PyComplex_RealAsDouble(value), PyComplex_ImagAsDouble(value)};
        put_bytes(writer, GW_TERM_COMPLEX, parts, sizeof parts);
        return 0;
    }
    if (type == &PyBytes_Type) {
        return put_bytes_object(writer, GW_TERM_BYTES, Py_NewRef(value));
    }
    if (type == &PySet_Type || type == &PyFrozenSet_Type) {
        return put_items(writer, type == &PySet_Type ? GW_TERM_SET : GW_TERM_FROZENSET, value);
    }
    if ((PyObject *)type == gw_state.torch.Size && writer->reduce == NULL) {
        return put_items(writer, GW_TERM_LIST, value);
    }
    if ((PyObject *)type == gw_state.torch.Device) {
        GW_OWNED *text = PyObject_Str(value);
        return text == NULL ? -1 : put_text(writer, GW_TERM_DEVICE, text);
    }
    if (type == gw_state.types.program) {
        return put_bytes_object(writer, GW_TERM_PROGRAM,
                                Py_NewRef(((gw_program_object *)value)->bytes));
    }
    if (put_constant(writer, GW_TERM_DTYPE, gw_state.torch.dtypes, GW_DTYPE_COUNT, value) ||
        put_constant(writer, GW_TERM_LAYOUT, gw_state.torch.layouts, GW_LAYOUT_COUNT, value) ||
        put_constant(writer, GW_TERM_MEMORY_FORMAT, gw_state.torch.memory_formats,
                     GW_MEMORY_FORMAT_COUNT, value)) {
        return 0;
    }
    return put_object(writer, value);
}

/* Only exact types have tags: a subclass must say for itself what it is. */
static int put_value(gw_term_writer *writer, PyObject *value) {
    PyTypeObject *type = Py_TYPE(value);
    if (value == Py_None) {
        gw_put_tagged(writer->out, GW_TERM_NONE, 0);
        return 0;
    }
    if (type == &PyBool_Type) {
        gw_put_tagged(writer->out, value == Py_True ? GW_TERM_TRUE : GW_TERM_FALSE, 0);
        return 0;
    }
    if (type == &PyLong_Type) {
        return put_integer(writer, value);
    }
    if (type == &PyFloat_Type) {
        const double number = PyFloat_AsDouble(value);
        put_bytes(writer, GW_TERM_FLOAT, &number, sizeof number);
        return 0;
    }
    if (type == &PyUnicode_Type) {
        return put_text(writer, GW_TERM_STRING, value);
    }
    if (type == &PyTuple_Type || type == &PyList_Type) {
        return put_items(writer, type == &PyList_Type ? GW_TERM_LIST : GW_TERM_TUPLE, value);
    }
    if (type == &PyDict_Type) {
        return put_dict(writer, value);
    }
    const int written = writer->put_other == NULL ? 0 : writer->put_other(writer, value);
    GW_CHECK(written);
    return written ? 0 : put_rare(writer, value);
}

int gw_write_term(gw_term_writer *writer, PyObject *value) {
    /* Half of what a reader allows, which leaves room for the programs that a term may hold. */
    if (writer->depth > GW_MAX_NESTING / 2) {
        PyErr_Format(gw_state.errors.graph, "it contains itself, or is nested more than %d deep",
                     GW_MAX_NESTING / 2);
        return -1;
    }
    writer->depth++;
    const int result = put_value(writer, value);
    writer->depth--;
    return result == 0 && writer->out->failed ? gw_no_memory() : result;
}
