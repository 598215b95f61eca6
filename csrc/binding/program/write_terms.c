/* Encodes Python values as terms. */
#include "binding/program/program_object.h"
#include "binding/torch/torch.h"

enum {
    /* Half of what a reader allows, which leaves room for the programs that a term may hold. */
    DEEPEST = GW_MAX_NESTING / 2,
    MOST_REPEATED_TERMS = 1 << 25,
};

static int check_depth(int depth) {
    GW_RAISE_IF(depth > DEEPEST, gw_state.errors.graph,
                "it contains itself, or is nested more than %d deep", DEEPEST);
    return 0;
}

static int put_bytes(gw_term_writer *writer, gw_tag tag, const void *data, size_t size) {
    gw_put_token(writer->out, (gw_token){.tag = tag, .bytes = {data, size}});
    return 0;
}

static int put_number(gw_term_writer *writer, gw_tag tag, uint64_t number) {
    gw_put_tagged(writer->out, tag, number);
    return 0;
}

/* Consumes `bytes`, which may be NULL with an exception set. */
static int put_bytes_object(gw_term_writer *writer, gw_tag tag, PyObject *bytes) {
    GW_OWNED *owned = bytes;
    GW_REQUIRE(owned);
    return put_bytes(writer, tag, PyBytes_AsString(owned), (size_t)PyBytes_Size(owned));
}

static int put_text(gw_term_writer *writer, gw_tag tag, PyObject *text) {
    gw_bytes bytes;
    if (gw_text_of(text, &bytes) == 0) {
        return put_bytes(writer, tag, bytes.data, bytes.size);
    }
    /* File names, for one, may hold lone surrogates. */
    PyErr_Clear();
    return put_bytes_object(writer, tag, PyUnicode_AsEncodedString(text, "utf-8", "surrogatepass"));
}

static int put_integer(gw_term_writer *writer, PyObject *value) {
    int overflow = 0;
    const int64_t integer = PyLong_AsLongLongAndOverflow(value, &overflow);
    if (overflow == 0) {
        return put_number(writer, GW_TERM_INTEGER, gw_zigzag(integer));
    }
    GW_OWNED *digits = PyNumber_ToBase(value, 16);
    GW_REQUIRE(digits);
    return put_text(writer, GW_TERM_BIG_INTEGER, digits);
}

/* Adds what Py_BuildValue makes of its arguments to the path of a failure, and returns -1. The
 * exception stays set. */
static int fail_under(gw_term_writer *writer, const char *format, ...) {
    PyObject *exception = gw_take_exception();
    va_list values;
    va_start(values, format);
    (void)(writer->path != NULL && gw_append(writer->path, Py_VaBuildValue(format, values)));
    va_end(values);
    return gw_raise_object(exception);
}

static int write_term(gw_term_writer *writer, PyObject *value, bool may_repeat);

static int put_items(gw_term_writer *writer, gw_tag tag, PyObject *iterable) {
    /* A copy, since the callbacks could change the container. */
    GW_OWNED *items = PySequence_Tuple(iterable);
    GW_REQUIRE(items);
    const Py_ssize_t count = PyTuple_Size(items);
    gw_put_tagged(writer->out, tag, (uint64_t)count);
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *item = PyTuple_GetItem(items, i);
        /* An item that only this list and its copy hold cannot appear anywhere else. */
        const bool is_unique = PyList_CheckExact(iterable) && Py_REFCNT(item) == 2;
        GW_RETURN_IF(write_term(writer, item, !is_unique) < 0, fail_under(writer, "n", i));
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
        GW_RETURN_IF(gw_write_term(writer, key) < 0 || gw_write_term(writer, value) < 0,
                     fail_under(writer, "O", key));
    }
    return 0;
}

static int put_object(gw_term_writer *writer, PyObject *value) {
    GW_RAISE_IF(writer->reduce == NULL, gw_state.errors.graph,
                "an op's argument of type %R cannot travel", Py_TYPE(value));
    GW_OWNED *reduced = GW_CALL(writer->reduce, value);
    GW_REQUIRE(reduced);
    if (Py_TYPE(reduced) != (PyTypeObject *)gw_state.tuples.ReducedObject) {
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
    /* In the path, an object goes in a list, which no key can be. */
    return failed ? fail_under(writer, "[O]", value) : 0;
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
        return put_bytes(writer, GW_TERM_COMPLEX, parts, sizeof parts);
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
        return put_number(writer, GW_TERM_NONE, 0);
    }
    if (type == &PyBool_Type) {
        return put_number(writer, value == Py_True ? GW_TERM_TRUE : GW_TERM_FALSE, 0);
    }
    if (type == &PyLong_Type) {
        return put_integer(writer, value);
    }
    if (type == &PyFloat_Type) {
        const double number = PyFloat_AsDouble(value);
        return put_bytes(writer, GW_TERM_FLOAT, &number, sizeof number);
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

static bool is_scalar(PyObject *value) {
    return value == Py_None || PyLong_CheckExact(value) || PyBool_Check(value) ||
           PyFloat_CheckExact(value) || PyUnicode_CheckExact(value);
}

/* Whether it is a tuple such as `(0.9, 0.999)`. Python shares those by itself, and nothing can be
 * changed through one, so its identity is not kept. */
static bool is_constant_tuple(PyObject *value) {
    bool is_constant = PyTuple_CheckExact(value);
    for (Py_ssize_t i = 0; is_constant && i < PyTuple_Size(value); i++) {
        is_constant = is_scalar(PyTuple_GetItem(value, i));
    }
    return is_constant;
}

/* A container that was written before becomes a GW_TERM_SHARED with that one's position, and for
 * now with no child. */
static int put_once(gw_term_writer *writer, PyObject *value) {
    const uint32_t known = gw_map_get(&writer->positions, (uintptr_t)value);
    if (known != GW_NO_INDEX) {
        gw_put_tagged(writer->out, GW_TERM_SHARED, known);
        return gw_remember(&writer->repeated, (uint64_t)known + 1, 0);
    }
    const size_t position = writer->out->size;
    GW_CHECK(put_value(writer, value));
    if (writer->out->failed || position >= GW_NO_INDEX ||
        writer->out->data[position] < GW_TERM_LIST || is_constant_tuple(value)) {
        return 0;
    }
    GW_CHECK(PyList_Append(writer->containers, value));
    return gw_remember(&writer->positions, (uintptr_t)value, (uint32_t)position);
}

static int write_term(gw_term_writer *writer, PyObject *value, bool may_repeat) {
    GW_CHECK(check_depth(writer->depth));
    writer->depth++;
    const bool keeps_identity = may_repeat && writer->containers != NULL && !is_scalar(value);
    const int result = (keeps_identity ? put_once : put_value)(writer, value);
    writer->depth--;
    return result == 0 && writer->out->failed ? gw_no_memory() : result;
}

int gw_write_term(gw_term_writer *writer, PyObject *value) {
    return write_term(writer, value, true);
}

/* Copies a term of the first pass, and writes each repeated container in full, under its mark. */
static int unfold(gw_term_writer *writer, gw_bytes folded, gw_cursor *cursor, int depth,
                  uint64_t *terms_left) {
    const uint64_t position = folded.size - cursor->left;
    const gw_token token = gw_take_token(cursor);
    if (token.tag == GW_TERM_SHARED) {
        gw_cursor first = gw_cursor_over(folded);
        (void)gw_take_raw(&first, token.number);
        return unfold(writer, folded, &first, depth, terms_left);
    }
    if (gw_map_get(&writer->repeated, position + 1) != GW_NO_INDEX) {
        gw_put_tagged(writer->out, GW_TERM_SHARED, position);
        depth++;
    }
    GW_CHECK(check_depth(depth));
    GW_RAISE_IF((*terms_left)-- == 0, gw_state.errors.graph,
                "its repeated containers hold more than %d values, when each is counted as "
                "often as it appears; send each once, and refer to it by a key",
                MOST_REPEATED_TERMS);
    gw_put_token(writer->out, token);
    for (uint64_t left = gw_token_children(&token); left > 0; left--) {
        GW_CHECK(unfold(writer, folded, cursor, depth + 1, terms_left));
    }
    return writer->out->failed ? gw_no_memory() : 0;
}

int gw_write_object(gw_term_writer *writer, PyObject *value) {
    GW_OWNED *containers = writer->containers = PyList_New(0);
    int result = containers == NULL ? -1 : gw_write_term(writer, value);
    if (result == 0 && writer->repeated.count > 0) {
        GW_TERMS folded = *writer->out;
        *writer->out = (gw_buffer){0};
        gw_cursor cursor = gw_cursor_over(gw_buffer_bytes(&folded));
        /* No term is shorter than a byte, so the first copies cannot use up the allowance. */
        uint64_t terms_left = folded.size + MOST_REPEATED_TERMS;
        result = unfold(writer, gw_buffer_bytes(&folded), &cursor, 0, &terms_left);
    }
    gw_map_release(&writer->positions);
    gw_map_release(&writer->repeated);
    return result;
}
