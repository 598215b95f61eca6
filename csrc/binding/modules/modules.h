/* The ModuleTrace type: what a recorded pass looked like, for `describe` and `module_of`.
 *
 * The recorder keeps what replay needs, and gives up at what it cannot follow. A module trace
 * keeps every op, with its shapes and the module call that ran it, and never gives up. It learns
 * of module calls through torch's global forward hooks, and of ops from the recorder, which
 * calls the two functions below around each one.
 *
 * Autograd gives an op's results their node only after the dispatch mode has returned. So the
 * trace looks at an op's nodes when the next op or module call begins, and then writes into each
 * node's metadata which call made it. A trace with no model marks nothing, and looks at only one
 * node of each kind.
 *
 * A trace holds no tensor and no node, only weak references to tensors. Each marked node holds
 * the trace, which therefore lives as long as the graph. It hears only the thread that made it. */
#ifndef GW_BINDING_MODULES_MODULES_H
#define GW_BINDING_MODULES_MODULES_H

#include "binding/python/python.h"

#include "binding/torch/torch.h"

/* One op of a trace. Callers only provide the room for it. */
typedef struct {
    PyObject *overload;
    int32_t call;
    /* Ops of one kind have the same overload, and the same arguments of theirs require grad. So
     * they make the same type of node, and it saves the same fields. GW_NO_INDEX with no node. */
    uint32_t kind;
    size_t terms_start; /* Its arguments and keywords, in `terms`. */
    size_t terms_size;
    uint32_t first_argument; /* The value of its first tensor, or GW_NO_INDEX. */
    uint32_t first_result;
    uint32_t result_count;
    uint32_t written_base; /* The value of the base whose view it wrote to, or GW_NO_INDEX. */
    bool wrote_view;
} gw_module_trace_op;

static inline bool gw_is_module_trace(PyObject *object) {
    return PyObject_TypeCheck(object, gw_state.types.module_trace);
}

/* Before an op runs. Returns 1 if it is to be ended once it has. `keywords` may be NULL. */
int gw_module_trace_begin_op(PyObject *trace, gw_module_trace_op *op, PyObject *overload,
                             PyObject *arguments, PyObject *keywords);

/* After the op has succeeded. Gives its index in the trace. `known` is NULL, or what the result
 * is, if that is one tensor and has just been inspected. */
int gw_module_trace_end_op(PyObject *trace, gw_module_trace_op *op, PyObject *result,
                           const gw_tensor_info *known, uint32_t *index);

/* For module.c. */
int gw_module_trace_init(PyObject *module);

#endif
