/* Builds an op record whose op names are Python strings. */
#include "binding/program/program_object.h"

int gw_begin_op(gw_op_writer *writer, PyObject *name, uint32_t flags) {
    writer->name_indices = writer->name_indices != NULL ? writer->name_indices : PyDict_New();
    GW_REQUIRE(writer->name_indices);
    GW_OWNED *index = Py_XNewRef(PyDict_GetItem(writer->name_indices, name));
    if (index == NULL) {
        gw_bytes text;
        GW_CHECK(gw_text_of(name, &text));
        gw_put_bytes(&writer->names, text);
        GW_REQUIRE(index = PyLong_FromSsize_t(PyDict_Size(writer->name_indices)));
        GW_CHECK(PyDict_SetItem(writer->name_indices, name, index));
    }
    gw_put_number(&writer->ops, PyLong_AsUnsignedLong(index));
    gw_put_number(&writer->ops, flags);
    return 0;
}

uint32_t gw_end_op(gw_op_writer *writer, uint32_t result_count) {
    gw_put_number(&writer->ops, result_count);
    writer->op_count++;
    writer->value_count += result_count;
    return writer->value_count - result_count;
}

void gw_put_program(const gw_op_writer *writer, gw_buffer *encoded) {
    gw_put_number(encoded, writer->parameter_count);
    gw_put_number(encoded, writer->name_indices == NULL ? 0 : PyDict_Size(writer->name_indices));
    gw_put_buffer(encoded, &writer->names);
    gw_put_number(encoded, writer->op_count);
    gw_put_buffer(encoded, &writer->ops);
}

int gw_write_op(gw_op_writer *writer, const char *name, uint32_t flags, gw_token *term,
                const gw_token *second) {
    GW_OWNED *text = PyUnicode_FromString(name);
    GW_REQUIRE(text);
    GW_CHECK(gw_begin_op(writer, text, flags));
    gw_put_tagged(&writer->ops, GW_TERM_TUPLE, second == NULL ? 1 : 2);
    gw_put_token(&writer->ops, *term);
    if (second != NULL) {
        gw_put_token(&writer->ops, *second);
    }
    *term = gw_value_term(gw_end_op(writer, 1));
    return 0;
}

PyObject *gw_finish_program(gw_op_writer *writer, const gw_buffer *outputs,
                            PyObject *load_context) {
    GW_TERMS encoded = {0};
    gw_put_program(writer, &encoded);
    gw_put_buffer(&encoded, outputs);
    return encoded.failed ? PyErr_NoMemory()
                          : gw_program_from(gw_buffer_bytes(&encoded), load_context);
}

void gw_op_writer_release(gw_op_writer *writer) {
    gw_buffer_release(&writer->names);
    gw_buffer_release(&writer->ops);
    Py_CLEAR(writer->name_indices);
}
