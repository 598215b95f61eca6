/* The ops that wait to be sent to one server, and the handles of its tensors. The GIL guards both:
 * gw_queue_append runs no Python, so that an op is queued whole whatever other threads do. */
#pragma once

#include "binding/python/python.h"

#include "record/program.h"

typedef struct gw_op_queue gw_op_queue;

/* What the client knows of one storage on the server. The handles of its views share it. */
typedef struct {
    PyObject_HEAD
    gw_op_queue *queue;         /* Owned. It counts `size` for as long as this is alive. */
    unsigned long long size;    /* In bytes. */
    unsigned long long version; /* How many ops have written to it. */
    bool is_weight;             /* A module's parameter or buffer is stored in it. */
    bool has_local_alias;       /* Python must be asked before an op writes to it. */
    PyObject *weak_references;
} gw_remote_memory;

typedef struct {
    PyObject_HEAD
    gw_remote_memory *memory; /* Owned. */
    PyObject *proxy;          /* Owned: it stays connected while any of its tensors is alive. */
    unsigned long long number;
    unsigned long long made_by; /* One more than the number of the op that makes it, or 0. */
    unsigned flags; /* Python gives them their meaning. Here they are part of a plan's key. */
    bool is_stored; /* The server has been told to keep it. */
    /* While `batch` is the queue's, ops refer to this handle by `slot`. */
    uint64_t batch;
    uint32_t slot;
} gw_handle;

/* What Python sets on a queue, for the callbacks to read. _C.pyi describes each. */
typedef struct {
    bool catches_calls;
    bool keeps_fast_paths;
    bool sends_calls_whole;
    PyObject *sent_settings;
    PyObject *small_uploads;
} gw_queue_options;

const gw_queue_options *gw_options_of(const gw_op_queue *queue);

/* An op's tensor argument. Either `handle` or `upload` is set. */
typedef struct {
    PyObject *tensor;
    gw_handle *handle;
    PyObject *upload;
} gw_remote_operand;

/* An op on its way into a queue. Everything is borrowed. */
typedef struct {
    PyObject *name;
    PyObject *written; /* A tuple of indices into `operands`. */
    bool may_fail;
    bool has_keywords;
    gw_bytes terms; /* A GW_TERM_VALUE in them is an index into `operands`. */
    const gw_remote_operand *operands;
    gw_handle *const *results;
    uint32_t result_count;
} gw_remote_op;

/* A handle with a new number, for a result. It shares `memory`, or if that is NULL, it has new
 * memory of `size` bytes. */
gw_handle *gw_new_handle(gw_op_queue *queue, PyObject *proxy, unsigned flags,
                         gw_remote_memory *memory, uint64_t size);

/* Gives a new tensor its handle, and adds it to those that the queue can list. */
int gw_attach_handle(PyObject *tensor, gw_handle *handle);

/* Raises, and appends nothing, if a failure on the server has cancelled this thread's ops. */
int gw_queue_append(gw_op_queue *queue, const gw_remote_op *op);

/* Whether the server has room for so many more bytes. */
bool gw_queue_has_room(const gw_op_queue *queue, uint64_t size);

/* Whether the ops that wait are enough for the server to start on. */
bool gw_queue_is_due(const gw_op_queue *queue);

int gw_queue_init(PyObject *module);
