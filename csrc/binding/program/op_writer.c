/* Builds an op record whose op names are Python strings. */
#include "binding/program/program.h"

#include "binding/program/program_object.h"

int gw_begin_op(gw_op_writer *writer, PyObject *name, uint32_t flags) {
    if (writer->name_indices == NULL) {
        writer->name_indices = PyDict_New();
        GW_REQUIRE(writer->name_indices);
    }
    GW_OWNED *index = Py_XNewRef(PyDict_GetItem(writer->name_indices, name));
    if (index == NULL) {
        gw_bytes text;
        GW_CHECK(gw_text_of(name, &text));
        index = PyLong_FromUnsignedLong(gw_builder_add_name(&writer->builder, text));
        GW_REQUIRE(index);
        GW_CHECK(PyDict_SetItem(writer->name_indices, name, index));
    }
    gw_builder_begin_op(&writer->builder, (uint32_t)PyLong_AsUnsignedLong(index), flags);
    return 0;
}

int gw_begin_named_op(gw_op_writer *writer, const char *name, uint32_t flags) {
    GW_OWNED *text = PyUnicode_FromString(name);
    return text == NULL ? -1 : gw_begin_op(writer, text, flags);
}

PyObject *gw_finish_program(gw_op_writer *writer, const gw_buffer *outputs,
                            PyObject *load_context) {
    gw_buffer encoded = {0};
    gw_builder_finish(&writer->builder, &encoded);
    gw_put_buffer(&encoded, outputs);
    PyObject *program = encoded.failed ? PyErr_NoMemory()
                                       : gw_program_from(gw_buffer_bytes(&encoded), load_context);
    gw_buffer_release(&encoded);
    return program;
}

void gw_op_writer_release(gw_op_writer *writer) {
    gw_builder_release(&writer->builder);
    Py_CLEAR(writer->name_indices);
}
