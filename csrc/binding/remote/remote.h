/* The client's side of remote tensors: their per-op callback, and the queue that it fills.
 *
 * A remote tensor has a shape and a handle, which is the number of a tensor on a server. An op on
 * remote tensors does not run. The callback looks up its plan, which says what its results will be
 * like, appends the op to the server's queue, and returns new remote tensors. The queue is later
 * taken as an op record. Its parameters are handles and uploaded tensors, and its outputs are the
 * results whose handles are still alive, so the server frees a temporary at its last use. A
 * worker's queue is taken each time that it has grown long enough, so both sides work at once.
 *
 * Python makes a plan for each new pair of op and geometry, and decides where an op runs that has
 * none or has arguments at home. See gradwire/_link/tensors and gradwire/_link/offload.
 *
 * A tensor owns its handle, and a handle owns its queue and its server. A queue owns the tensors
 * that wait to be uploaded, and only borrows handles, so that it learns when one dies. No other
 * folder calls into this one. */
#ifndef GW_BINDING_REMOTE_REMOTE_H
#define GW_BINDING_REMOTE_REMOTE_H

#include "binding/python/python.h"

/* For module.c. */
int gw_remote_init(PyObject *module);

#endif
