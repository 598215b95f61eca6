/* One call on remote tensors, on its way into a queue. */
#pragma once

#include "binding/remote/queue.h"

typedef enum {
    GW_CAUGHT,     /* A function of torch's Python API, which was caught above autograd. */
    GW_DISPATCHED, /* An ATen op, below autograd. */
    GW_PLACED,     /* Python has chosen the server, and has copied the local tensors. */
} gw_call_level;

/* Everything is borrowed. */
typedef struct {
    gw_call_level level;
    PyObject *function; /* Or the RemoteOpPlan itself. */
    PyObject *arguments;
    PyObject *keywords; /* A dict, or None. */
    /* Unless the call is placed, these are NULL, and are taken from its first remote tensor. */
    gw_op_queue *queue;
    PyObject *proxy;
} gw_remote_request;

/* Returns the call's result, or NotImplemented if it has no plan and has not been queued. */
PyObject *gw_queue_call(gw_remote_request request);

/* A new reference to a remote tensor's handle. */
gw_handle *gw_remote_handle(PyObject *tensor);
