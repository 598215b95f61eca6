/* Python values to terms and back. */
#ifndef GW_BINDING_TERMS_H
#define GW_BINDING_TERMS_H

#include "binding/python/python.h"

#include "base/dtype.h"
#include "record/program.h"

typedef struct gw_term_writer gw_term_writer;

struct gw_term_writer {
    gw_buffer *out;
    /* Offered each value that has no tag of its own, tensors first of all. Returns 1 if it wrote
     * the value, and 0 if it does not know it. May be NULL. */
    int (*put_other)(gw_term_writer *writer, PyObject *value);
    void *context;
    /* Turns any other value into a tuple (kind, details, contents), or into a value that is not a
     * tuple and takes its place. If NULL, such values are errors. */
    PyObject *reduce;
    /* After a failure: the keys that lead to the culprit, the innermost first. May be NULL. */
    PyObject *path;
    int depth;
};

int gw_write_term(gw_term_writer *writer, PyObject *value);

typedef struct gw_term_reader {
    gw_cursor cursor;  /* Over terms that the verifier has accepted. */
    PyObject *tensors; /* A list, for GW_TERM_TENSOR. */
    /* The gradwire.replay.Context that rebuilds objects, places devices and resolves ops. */
    PyObject *context;
    /* Inside a running program: its values, each dropped at its last use. */
    const gw_program *program;
    PyObject **values;
    /* If set, it reads each term that is more than plain data, and torch is not needed. */
    PyObject *(*read_special)(struct gw_term_reader *reader, const gw_token *token);
} gw_term_reader;

PyObject *gw_read_term(gw_term_reader *reader);

/* The torch.dtype with this number, or a GraphError if this torch has none. */
PyObject *gw_dtype_object(gw_dtype number);

#endif
