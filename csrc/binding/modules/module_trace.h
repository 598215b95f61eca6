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
} gw_journal_value;

/* The node with one sequence number. */
typedef struct {
    int32_t call;
    bool claimed;
} gw_journal_node;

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
    PyObject *calls; /* A list of (module, parent, input values, output values, ops before). */
    int32_t call;

    GW_ARRAY(gw_journal_value) values;
    gw_map value_indices;
    PyObject *shapes; /* A list of (dtype, sizes). */
    gw_map shape_indices;
    GW_ARRAY(gw_journal_op) ops;
    gw_buffer terms;
    size_t settled; /* How many ops have had their nodes looked at. */
    GW_ARRAY(bool) kinds_examined;
    gw_map kind_indices;

    int64_t first_sequence;
    GW_ARRAY(gw_journal_node) nodes;
    size_t claimed;
    gw_objects flat;
} gw_journal;

static inline bool gw_journal_listens(const gw_journal *self) {
    return self->running && self->thread == PyThread_get_thread_ident();
}

/* From journal_ops.c. */

/* The value that a tensor has now. One that is new to the journal becomes an input. */
int gw_journal_use(gw_journal *self, PyObject *tensor, uint32_t *value);

/* From journal_nodes.c. */

/* Gives the current call all nodes that were made since the last time. */
int gw_journal_count_nodes(gw_journal *self);

/* Looks at the nodes of the latest ops, which autograd makes only after the mode has returned. */
int gw_journal_settle(gw_journal *self);

/* Marks the node of a value's tensor, and any under it that no op's result has shown. */
int gw_journal_claim(gw_journal *self, uint32_t value);

#endif
