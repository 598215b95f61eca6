/* The ops that wait to be sent to one server, and the handles of its tensors. The GIL guards both:
 * gw_queue_append runs no Python, so that an op is queued whole whatever other threads do. */
#ifndef GW_BINDING_REMOTE_QUEUE_H
#define GW_BINDING_REMOTE_QUEUE_H

#include "binding/python/python.h"

#include "record/program.h"

typedef struct gw_op_queue gw_op_queue;

typedef struct {
    PyObject_HEAD
    gw_op_queue *queue; /* Owned. */
    PyObject *server;   /* Owned: it stays connected while any of its tensors is alive. */
    unsigned long long number;
    unsigned access;    /* Python gives it its meaning. Here it is part of a plan's key. */
    bool is_weight;     /* The server has it whatever the client does, so it is never released. */
    bool is_stored;     /* The server has been told to keep it. */
    bool is_prefetched; /* A single number, which comes home with the next fetch. */
    /* While `batch` is the queue's, ops refer to this handle by `slot`. */
    uint64_t batch;
    uint32_t slot;
} gw_handle;

/* An op's tensor argument: one of the two is set. */
typedef struct {
    gw_handle *handle;
    PyObject *upload;
} gw_remote_operand;

/* An op on its way into a queue. Everything is borrowed. */
typedef struct {
    PyObject *name;
    bool writes;
    bool has_keywords;
    gw_bytes terms; /* A GW_TERM_VALUE in them is an index into `operands`. */
    const gw_remote_operand *operands;
    gw_handle *const *results;
    uint32_t result_count;
} gw_remote_op;

/* A handle with a new number, for a result. */
gw_handle *gw_new_handle(gw_op_queue *queue, PyObject *server, unsigned access);

int gw_queue_append(gw_op_queue *queue, const gw_remote_op *op);

/* Whether the ops that wait are enough for the server to start on. */
bool gw_queue_is_due(const gw_op_queue *queue);

int gw_queue_init(PyObject *module);

#endif
