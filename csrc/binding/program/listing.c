/* Terms and programs as plain Python data, to be looked at and not run. None of this needs
 * torch. */
#include "binding/program/program_object.h"

static PyObject *list_encoded_program(gw_bytes bytes, PyObject *make) {
    GW_CLEANUP(gw_program_release) gw_program program = {0};
    return gw_read_program(bytes, &program) < 0 ? NULL : gw_list_program(&program, make);
}

static PyObject *make_object(gw_term_reader *reader, const gw_token *token) {
    GW_OWNED *kind = gw_text_from(token->bytes);
    GW_OWNED *payload = kind == NULL ? NULL : gw_read_term(reader);
    GW_REQUIRE_OR_NULL(payload);
    PyObject *object =
        GW_PACK(ListedObject, .kind = gw_steal(&kind), .payload = gw_steal(&payload));
    return PyObject_CallFunction(reader->make, "sN", "object", object);
}

static PyObject *read_special(gw_term_reader *reader, const gw_token *token) {

    PyObject *make = reader->make;
    switch (token->tag) {
    case GW_TERM_TENSOR:
    case GW_TERM_VALUE:
        return PyObject_CallFunction(make, "sK", token->tag == GW_TERM_VALUE ? "value" : "tensor",
                                     (unsigned long long)token->number);
    case GW_TERM_DTYPE:
        return PyUnicode_FromString(gw_dtype_name((gw_dtype)token->number));
    case GW_TERM_LAYOUT:
        return PyUnicode_FromString(gw_layout_name((gw_layout)token->number));
    case GW_TERM_MEMORY_FORMAT:
        return PyUnicode_FromString(gw_memory_format_name(token->number));
    case GW_TERM_PROGRAM:
        return PyObject_CallFunction(make, "sN", "program",
                                     list_encoded_program(token->bytes, make));
    case GW_TERM_OBJECT:
        return make_object(reader, token);
    default:
        return gw_text_from(token->bytes);
    }
}

PyObject *gw_list_terms(gw_bytes terms, PyObject *make) {
    gw_term_reader reader = {
        .cursor = gw_cursor_over(terms), .make = make, .read_special = read_special};
    GW_OWNED *items = PyList_New(0);
    while (items != NULL && reader.cursor.left > 0) {
        GW_CHECK_OR_NULL(gw_append(items, gw_read_term(&reader)));
    }
    return gw_steal(&items);
}

static PyObject *list_op(const gw_program *program, const gw_op *op, PyObject *make) {
    GW_OWNED *name = gw_text_from(program->names.items[op->name]);
    PyObject *terms = name == NULL ? NULL : gw_list_terms(op->terms, make);
    GW_REQUIRE_OR_NULL(terms);
    return GW_PACK(ListedOp, .name = gw_steal(&name), .flags = PyLong_FromUnsignedLong(op->flags),
                   .result_count = PyLong_FromUnsignedLong(op->result_count), .terms = terms);
}

PyObject *gw_list_program(const gw_program *program, PyObject *make) {
    GW_OWNED *ops = PyList_New(0);
    for (size_t i = 0; ops != NULL && i < program->ops.count; i++) {
        GW_CHECK_OR_NULL(gw_append(ops, list_op(program, &program->ops.items[i], make)));
    }
    PyObject *outputs = ops == NULL ? NULL : gw_list_terms(program->outputs, make);
    GW_REQUIRE_OR_NULL(outputs);
    return GW_PACK(ListedProgram,
                   .parameter_count = PyLong_FromUnsignedLong(program->parameter_count),
                   .ops = gw_steal(&ops), .outputs = outputs);
}

PyObject *gw_py_list_program(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *encoded = NULL;
    PyObject *make = NULL;
    GW_REQUIRE_OR_NULL(PyArg_ParseTuple(arguments, "SO", &encoded, &make));
    return list_encoded_program(gw_bytes_in(encoded), make);
}
