/* The Program and Value types, and the writing of op records from the binding. */
#ifndef GW_BINDING_PROGRAM_H
#define GW_BINDING_PROGRAM_H

#include "binding/python/python.h"

#include "record/program.h"

extern PyTypeObject *gw_program_type;

int gw_program_init(PyObject *module);

/* Verifies a copy of `bytes`, and resolves its ops through `context`. */
PyObject *gw_program_from(gw_bytes bytes, PyObject *context);

/* The bytes object of a Program, borrowed. */
PyObject *gw_program_bytes(PyObject *program);

/* A builder that takes op names as str. Zeroed, it is empty. */
typedef struct {
    gw_builder builder;
    PyObject *name_indices;
} gw_op_writer;

int gw_begin_op(gw_op_writer *writer, PyObject *name, uint32_t flags);

/* The same, for the ops that gradwire adds of its own accord. */
int gw_begin_named_op(gw_op_writer *writer, const char *name, uint32_t flags);

/* Makes a Program of the ops written so far and an encoded term for its outputs. */
PyObject *gw_finish_program(gw_op_writer *writer, const gw_buffer *outputs, PyObject *context);

void gw_op_writer_release(gw_op_writer *writer);

#endif
