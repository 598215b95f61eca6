/* Calls ops whose results are already known. A dispatch mode takes the kernel's place, so the
 * call makes the op's autograd node and computes nothing. */
#ifndef GW_BINDING_GIVEN_H
#define GW_BINDING_GIVEN_H

#include "binding/python/python.h"

typedef struct {
    PyObject *function;
    PyObject *overload; /* The op that the function dispatches. */
    PyObject *arguments;
    PyObject *keywords; /* May be NULL. */
    PyObject *results;  /* None for an in-place op, whose result is its first argument. */
    bool makes_views;
} gw_given_call;

int gw_given_init(PyObject *module);

PyObject *gw_call_given(const gw_given_call *call);

#endif
