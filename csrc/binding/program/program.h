/* Op records in Python's terms: writing them, running them and listing them.
 *
 * csrc/record defines the bytes. A term is an encoded value, such as a list of numbers, and a
 * program is a flat list of ops whose arguments are terms. This folder turns Python values into
 * terms and back. What a tensor becomes is left to the caller: a row of a message, or a numbered
 * value of a program.
 *
 * The recorder, the lifter and remote tensors all make programs with gw_op_writer, and one loop
 * runs them. It first has Python resolve every op's name, which is where the list of allowed ops
 * is applied. Then it calls each op under autograd. An op is either computed, or called with its
 * outputs given, so that it only makes its autograd node. Each value is dropped at its last use.
 *
 * Only verified bytes are read, so the readers check no tag, count or index. A writer or a
 * reader lives on its caller's stack, and borrows all that it points to. A Program owns a copy
 * of its bytes. */
#pragma once

#include "binding/python/python.h"

#include "record/program.h"

/* Terms. */

static inline gw_token gw_value_term(uint32_t value) {
    return (gw_token){.tag = GW_TERM_VALUE, .number = value};
}

static inline gw_token gw_tensor_term(uint32_t row) {
    return (gw_token){.tag = GW_TERM_TENSOR, .number = row};
}

typedef struct gw_term_writer gw_term_writer;

struct gw_term_writer {
    gw_buffer *out;
    /* Offered each value that has no tag of its own, tensors first of all. Returns 1 if it wrote
     * the value, and 0 if it does not know it. May be NULL. */
    int (*put_other)(gw_term_writer *writer, PyObject *value);
    void *context;
    /* Turns any other value into a ReducedObject, or into a value that takes its place. If NULL,
     * such values are errors. */
    PyObject *reduce;
    /* After a failure: the keys that lead to the culprit, the innermost first. May be NULL. */
    PyObject *path;
    int depth;
    /* For gw_write_object: the containers written so far, which it keeps alive, and from the
     * address of each to its position in `out`. */
    PyObject *containers;
    gw_map positions;
    gw_map repeated; /* The positions, plus one, of those that were met again. */
};

int gw_write_term(gw_term_writer *writer, PyObject *value);

/* Writes an op's arguments, and then its keywords unless those are NULL. */
static inline int gw_write_arguments(gw_term_writer *writer, PyObject *arguments,
                                     PyObject *keywords) {
    GW_CHECK(gw_write_term(writer, arguments));
    return keywords == NULL ? 0 : gw_write_term(writer, keywords);
}

/* Like gw_write_term, for a message's object, in which a container that appears twice stays one.
 * `out` must be empty. */
int gw_write_object(gw_term_writer *writer, PyObject *value);

typedef struct gw_term_reader {
    gw_cursor cursor;  /* Over terms that the verifier has accepted. */
    PyObject *tensors; /* A list, for GW_TERM_TENSOR. */
    PyObject *shared;  /* A dict, for GW_TERM_SHARED. If NULL, each such term is read by itself. */
    /* A LoadCallbacks, which rebuilds objects, places devices and resolves ops. */
    PyObject *load_context;
    /* Inside a running program: its values, each dropped at its last use. */
    const gw_program *program;
    PyObject **values;
    /* For a listing: this reads each term that is more than plain data, and torch is not needed. */
    PyObject *(*read_special)(struct gw_term_reader *reader, const gw_token *token);
    PyObject *make; /* For `read_special`. */
} gw_term_reader;

PyObject *gw_read_term(gw_term_reader *reader);

/* Writing programs. */

/* A program being written. Zero it, and then set `parameter_count` and `value_count` alike. */
typedef struct {
    uint32_t parameter_count;
    uint32_t value_count;
    uint32_t op_count;
    PyObject *name_indices; /* A dict from each op name, a str, to its place among `names`. */
    gw_buffer names;
    gw_buffer ops;
} gw_op_writer;

/* Between these two calls, the caller appends the op's terms to `ops`. The second returns the
 * number of the op's first result. */
int gw_begin_op(gw_op_writer *writer, PyObject *name, uint32_t flags);
uint32_t gw_end_op(gw_op_writer *writer, uint32_t result_count);

/* Writes the program up to its outputs, a term that the caller appends. */
void gw_put_program(const gw_op_writer *writer, gw_buffer *encoded);

/* Writes a whole op with one result. Its arguments are `term` and, unless that is NULL, `second`.
 * Sets `term` to the result. */
int gw_write_op(gw_op_writer *writer, const char *name, uint32_t flags, gw_token *term,
                const gw_token *second);

/* Makes a Program of the ops written so far and an encoded term for its outputs. */
PyObject *gw_finish_program(gw_op_writer *writer, const gw_buffer *outputs, PyObject *load_context);

void gw_op_writer_release(gw_op_writer *writer);

/* Locals that are released at the end of their scope. Both must start zeroed. */
#define GW_OP_WRITER GW_CLEANUP(gw_op_writer_release) gw_op_writer
#define GW_TERMS GW_CLEANUP(gw_buffer_release) gw_buffer

/* Running programs. */

/* Looks up all of a program's ops before any runs. Returns a ResolvedOp for each name, in a tuple.
 */
PyObject *gw_resolve_ops(const gw_program *program, PyObject *load_context);

/* Returns the program's outputs. `parameters` is a tuple. `tensors` is the list of a message's
 * tensors, or NULL for a program that refers to none. Unless `ends` is NULL, it is a list that gets
 * autograd's next sequence number after each op. */
PyObject *gw_replay(const gw_program *program, PyObject *functions, PyObject *parameters,
                    PyObject *tensors, PyObject *load_context, PyObject *ends);

/* Calls a program's ops in place of the replay loop, for a caller that has checks of its own. */
typedef struct gw_op_runner {
    /* `resolved` is whatever the program's context gave for the op's name. `keywords` may be NULL.
     */
    PyObject *(*run)(struct gw_op_runner *runner, PyObject *resolved, PyObject *arguments,
                     PyObject *keywords);
    /* The loop sets these: the program's values, with NULL for each that is not alive. */
    PyObject **values;
    size_t value_count;
} gw_op_runner;

/* Runs a Program object, and empties the list `parameters`, so that each can be freed at its last
 * use. Returns a pair: the outputs and None or, if an op fails, the outputs with None for each
 * that was not made and the op's exception. */
PyObject *gw_replay_until_failure(PyObject *program, PyObject *parameters, gw_op_runner *runner);

/* Listing, which needs no torch. What has no plain form is whatever `make(kind, details)` returns
 * for it: see `list_program` in python/gradwire/_C.pyi. */

/* A list of the terms in `terms`, which the verifier has accepted or the binding has written. */
PyObject *gw_list_terms(gw_bytes terms, PyObject *make);
PyObject *gw_list_program(const gw_program *program, PyObject *make);

/* For module.c. */
int gw_program_init(PyObject *module);
int gw_call_with_outputs_init(PyObject *module);
PyObject *gw_py_call_with_outputs(PyObject *module, PyObject *arguments);
PyObject *gw_py_list_program(PyObject *module, PyObject *arguments);
