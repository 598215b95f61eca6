/* The ModuleTrace type: every op of a recorded block as one flat program, with the module call
 * that ran each op. `describe`, `module_of`, `replay` and `diff` all read it.
 *
 * The recorder's own log is for rebuilding a graph, so it follows gradient edges and gives up at
 * an optimizer's step. A module trace logs whatever reaches the kernels, in the forward, the
 * backward and the update alike, from any thread that the mode is active in. It never stops early.
 *
 * A tensor that no logged op made enters the program through `gw::input`. An op that writes to a
 * tensor has that tensor among its results, so each state of a tensor is a value of its own. If a
 * tensor is read after a write through another view of its memory, `gw::updated` gives it a new
 * value too. While it runs, the trace reports to a step log in Python, which keeps the inputs and
 * results that a replay needs, and is told of anything that rules a replay out.
 *
 * Autograd gives an op's results their node only after the dispatch mode has returned. So the
 * trace looks at an op's nodes when the next op or module call begins, and then writes into each
 * node's metadata which call made it. A trace with no model marks nothing, and looks at only one
 * node of each kind. Only the thread that made the trace has its nodes marked.
 *
 * A trace that has stopped holds no tensor and no node, only weak references to tensors. Each
 * marked node holds the trace, which therefore lives as long as the graph. */
#pragma once

#include "binding/python/python.h"

/* The arguments of `__torch_dispatch__`, all borrowed. */
typedef struct {
    PyObject *overload;
    PyObject *arguments;
    PyObject *keywords; /* NULL if there are none. */
} gw_dispatch_call;

typedef PyObject *(*gw_dispatcher)(PyObject *mode, const gw_dispatch_call *call);

/* Returns `run(mode, call)`, and logs that op if `trace` is a running ModuleTrace. `number` is then
 * set to the op's number in the trace. */
PyObject *gw_trace_op(PyObject *trace, gw_dispatcher run, PyObject *mode,
                      const gw_dispatch_call *call, uint32_t *number);

/* For module.c. */
int gw_module_trace_init(PyObject *module);
