/* The replay loop: runs an op record as real ATen ops, under autograd. */
#ifndef GW_BINDING_REPLAY_H
#define GW_BINDING_REPLAY_H

#include "binding/python/python.h"

#include "record/program.h"

/* Looks up all of a program's ops before any runs. Returns a tuple that has, for each name, a pair
 * of the function to call and the overload that the function dispatches. Where the overload
 * is None, the function takes any given results as the keyword `given`. */
PyObject *gw_resolve_ops(const gw_program *program, PyObject *context);

/* Returns the program's outputs. `parameters` is a tuple. `tensors` is the list of a message's
 * tensors, or NULL for a program that refers to none. Unless `ends` is NULL, it is a list that gets
 * autograd's next sequence number after each op. */
PyObject *gw_replay(const gw_program *program, PyObject *functions, PyObject *parameters,
                    PyObject *tensors, PyObject *context, PyObject *ends);

/* Appends the items of nested tuples and lists to `flat`, which borrows them. */
typedef GW_ARRAY(PyObject *) gw_objects;
int gw_flatten(PyObject *nested, gw_objects *flat);

#endif
