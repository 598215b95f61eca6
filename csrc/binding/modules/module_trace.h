/* A module trace's tables, and what its files share. */
#ifndef GW_BINDING_MODULES_MODULE_TRACE_H
#define GW_BINDING_MODULES_MODULE_TRACE_H

#include "binding/modules/modules.h"

enum {
    GW_NO_CALL = -1
};

/* One state of one tensor. An in-place op makes a new value of the same tensor. */
typedef struct {
    PyObject *reference; /* Weak. */
    uint32_t shape;      /* In `shapes`. */
} gw_module_trace_value;

/* The node with one sequence number. */
typedef struct {
    int32_t call;
    bool marked;
    uint32_t result; /* The first value that was seen to have this node, or GW_NO_INDEX. */
} gw_module_trace_node;

typedef struct {
    PyObject_HEAD
    unsigned long thread;
    bool running;
    bool keeps_values;
    PyObject *detach;  /* The overload. */
    PyObject *in_task; /* Returns -1 outside a backward. */
    PyObject *key;     /* In a node's metadata. */
    PyObject *reduce;  /* Makes plain any argument that has no tag. */

    gw_map module_indices;
    PyObject *calls; /* A list of ModuleCalls. */
    int32_t call;    /* The innermost one that is running. */

    GW_ARRAY(gw_module_trace_value) values;
    gw_map value_indices;
    PyObject *shapes; /* A list of ValueShapes. */
    gw_map shape_indices;
    GW_ARRAY(gw_module_trace_op) ops;
    gw_buffer terms;
    size_t settled; /* How many ops have had their nodes looked at. */
    GW_ARRAY(bool) kinds_examined;
    gw_map kind_indices;

    int64_t first_sequence;
    GW_ARRAY(gw_module_trace_node) nodes;
    size_t marked;
    gw_objects flat;
} gw_module_trace;

static inline bool gw_module_trace_listens(const gw_module_trace *self) {
    return self->running && self->thread == PyThread_get_thread_ident();
}

/* With no model, no node has a module to be marked with. */
static inline bool gw_module_trace_has_modules(const gw_module_trace *self) {
    return self->module_indices.count > 0;
}

/* From module_trace_ops.c. */

/* The value that a tensor has now. One that is new to the module trace becomes an input. */
int gw_module_trace_use(gw_module_trace *self, PyObject *tensor, uint32_t *value);

/* From module_trace_nodes.c. */

/* Gives the current call all nodes that were made since the last time. */
int gw_module_trace_count_nodes(gw_module_trace *self);

/* The method that gives a node's `result`, or -1. */
PyObject *gw_module_trace_result_of(PyObject *object, PyObject *node);

/* Looks at the nodes of the latest ops, which autograd makes only after the mode has returned. */
int gw_module_trace_settle(gw_module_trace *self);

/* Marks the node of a value's tensor, and any under it that no op's result has shown. */
int gw_module_trace_mark_value(gw_module_trace *self, uint32_t value);

#endif
