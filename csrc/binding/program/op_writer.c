/* Builds an op record whose op names are Python strings. */
#include "binding/program/program_object.h"

int gw_begin_op(gw_op_writer *writer, PyObject *name, uint32_t flags) {
    gw_builder *builder = &writer->builder;
    writer->name_indices = writer->name_indices != NULL ? writer->name_indices : PyDict_New();
    GW_REQUIRE(writer->name_indices);
    GW_OWNED *index = Py_XNewRef(PyDict_GetItem(writer->name_indices, name));
    if (index == NULL) {
        gw_bytes text;
        GW_CHECK(gw_text_of(name, &text));
        gw_put_bytes(&builder->names, text);
        GW_REQUIRE(index = PyLong_FromUnsignedLong(builder->name_count++));
        GW_CHECK(PyDict_SetItem(writer->name_indices, name, index));
    }
    gw_put_number(&builder->ops, PyLong_AsUnsignedLong(index));
    gw_put_number(&builder->ops, flags);
    return 0;
}

int gw_write_op(gw_op_writer *writer, const char *name, uint32_t flags, gw_token *term,
                const gw_token *second) {
    GW_OWNED *text = PyUnicode_FromString(name);
    GW_REQUIRE(text);
    GW_CHECK(gw_begin_op(writer, text, flags));
    gw_put_tagged(&writer->builder.ops, GW_TERM_TUPLE, second == NULL ? 1 : 2);
    gw_put_token(&writer->builder.ops, *term);
    if (second != NULL) {
        gw_put_token(&writer->builder.ops, *second);
    }
    *term = gw_value_term(gw_builder_end_op(&writer->builder, 1));
    return 0;
}

PyObject *gw_finish_program(gw_op_writer *writer, const gw_buffer *outputs,
                            PyObject *load_context) {
    GW_TERMS encoded = {0};
    gw_builder_finish(&writer->builder, &encoded);
    gw_put_buffer(&encoded, outputs);
    return encoded.failed ? PyErr_NoMemory()
                          : gw_program_from(gw_buffer_bytes(&encoded), load_context);
}

void gw_op_writer_release(gw_op_writer *writer) {
    gw_buffer_release(&writer->builder.names);
    gw_buffer_release(&writer->builder.ops);
    Py_CLEAR(writer->name_indices);
}
