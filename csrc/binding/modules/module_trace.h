/* A module trace's tables, and what its files share. */
#pragma once

#include "binding/modules/modules.h"

#include "binding/program/program.h"
#include "binding/torch/torch.h"

/* One state of one tensor. An in-place op makes a new value of the same tensor. */
typedef struct {
    PyObject *reference; /* Weak. NULL for a result that is no tensor. */
    uint64_t signature;  /* 0 for a tensor that C cannot inspect, such as a subclass. */
    uint32_t geometry;
    uint32_t memory; /* The first value in its memory. */
    uint32_t write;  /* The latest write to its memory that it has seen, or `memory`. */
    /* Only in the first value of a memory: */
    uint32_t latest_write;
    bool is_unknown; /* The trace does not explain what it holds, so it is an input when read. */
} gw_traced_value;

/* The node with one sequence number. */
typedef struct {
    int32_t call;
    bool marked;
    uint32_t result; /* The first value that was seen to have this node, or GW_NO_INDEX. */
} gw_traced_node;

typedef struct {
    PyObject_HEAD
    PyObject *step_log; /* A StepCallbacks. NULL unless the trace is running. */
    unsigned long thread;
    int keeps_values;
    int has_modules; /* With no model, there is no module to mark a node with. */
    PyObject *key;   /* Under which a node's metadata has its NodeOrigin. */
    int32_t call;    /* The innermost module call that is running, or -1. */

    gw_op_writer writer;
    PyObject *ops;    /* A list with a row for each op. */
    PyObject *traits; /* A list with the StepTraits of each overload that has been seen. */
    gw_map trait_indices;
    GW_ARRAY(gw_traced_value) values;
    gw_map value_indices;
    gw_map geometry_indices;

    /* The results of the latest op whose nodes have yet to be looked at, and that op's kind. Ops of
     * one kind have the same overload, and the same arguments of theirs require grad. So they make
     * the same type of node, which saves the same fields. An op that makes no node has kind 0. */
    uint32_t unsettled_start;
    uint32_t unsettled_end;
    uint64_t unsettled_kind;
    gw_map examined_kinds;

    uint64_t first_sequence;
    GW_ARRAY(gw_traced_node) nodes;
    size_t marked;
} gw_module_trace;

/* A new reference to a value's tensor, or None if it has none or that is gone. */
static inline PyObject *gw_traced_tensor(const gw_module_trace *self, size_t value) {
    PyObject *reference = self->values.items[value].reference;
    return reference == NULL ? Py_NewRef(Py_None) : PyObject_CallNoArgs(reference);
}

/* From module_trace_nodes.c. */

/* Gives the current call all nodes that were made since the last time. */
int gw_count_nodes(gw_module_trace *self);

/* Looks at the nodes of the latest op, which autograd makes only after the mode has returned. */
int gw_settle_nodes(gw_module_trace *self);

/* Marks a tensor's node, and any under it that no op's result has shown. `value` is the tensor's,
 * or GW_NO_INDEX. `kind` is that of the op that made it just now, or 0. */
int gw_mark_tensor(gw_module_trace *self, PyObject *tensor, uint32_t value, uint64_t kind);

/* From module_trace_ops.c. */

/* The tensor's latest value, or GW_NO_INDEX. */
uint32_t gw_find_traced_value(const gw_module_trace *self, PyObject *tensor);

/* The same, but a tensor that has changed through another view gets a new value first. */
int gw_current_value(gw_module_trace *self, PyObject *tensor, uint32_t *value);
