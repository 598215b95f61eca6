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

/* A Program: verifies a copy of `bytes`, and resolves its ops through `load_context`. */
PyObject *gw_program_from(gw_bytes bytes, PyObject *load_context);
