/* The data of a Program. Terms can hold programs, so this stands below the code that reads and
 * runs terms. */
#pragma once

#include "binding/program/program.h"

typedef struct {
    PyObject_HEAD
    PyObject *bytes;
    PyObject *load_context;
    PyObject *functions; /* From gw_resolve_ops. */
    gw_program program;  /* It borrows from `bytes`. */
} gw_program_object;

/* Borrows the contents of a bytes object. */
static inline gw_bytes gw_bytes_in(PyObject *bytes) {
    return (gw_bytes){(const uint8_t *)PyBytes_AsString(bytes), (size_t)PyBytes_Size(bytes)};
}

/* `program` starts zeroed, and must be released even if this fails. */
int gw_read_program(gw_bytes bytes, gw_program *program);

/* A Program: verifies a copy of `bytes`, and resolves its ops through `load_context`. */
PyObject *gw_program_from(gw_bytes bytes, PyObject *load_context);
