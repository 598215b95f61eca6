/* Calls ops whose results are already known. A dispatch mode takes the kernel's place, so the
 * call makes the op's autograd node and computes nothing. */
#pragma once

#include "binding/program/program.h"

typedef struct {
    PyObject *function;
    PyObject *overload; /* The op that the function dispatches. */
    PyObject *arguments;
    PyObject *keywords; /* May be NULL. */
    PyObject *results;  /* None for an in-place op, whose result is its first argument. */
    bool makes_views;
} gw_op_call;

PyObject *gw_call_with_outputs(const gw_op_call *call);
