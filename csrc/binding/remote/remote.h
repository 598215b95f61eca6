/* Remote tensors: the client's per-op callback and queue, and the server's table of handles.
 *
 * A remote tensor has a shape and a handle, which is the number of a tensor on a server. An op on
 * remote tensors does not run. A callback (callbacks.c) catches it, and op_call.c looks up its
 * plan, which says what its results will be like, appends the op to the server's queue (queue.c),
 * and returns new remote tensors. The queue is later taken as an op record. Its parameters are
 * handles and uploaded tensors, and its outputs are the results whose handles are still alive, so
 * the server frees a temporary at its last use. On the server, a session's HandleTable
 * (handle_table.c) replays that record, and checks each op as it does so.
 *
 * Where no gradient is needed, a function of torch's Python API is caught before autograd and the
 * dispatcher, and is queued as one op. So are `linear` and a few others with gradients.
 * Everything else arrives below autograd, as ATen ops.
 *
 * Python makes a plan for each new pair of op and geometry, and decides where an op runs that has
 * none or has local arguments. See gradwire/_remote_tensors.
 *
 * A tensor owns its handle. A handle owns its Memory, its queue and its proxy. A queue owns the
 * tensors that wait to be uploaded, and only borrows handles, so that it learns when one dies. No
 * other folder calls into this one. */
#pragma once

#include "binding/python/python.h"

/* For module.c. */
int gw_remote_init(PyObject *module);
int gw_handle_table_init(PyObject *module);
