/* The dispatch mode that answers one op with the outputs that it was given. */
#include "binding/program/call_with_outputs.h"

#include "binding/torch/torch.h"

typedef struct {
    PyObject_HEAD
    /* Both are borrowed during one call. `overload` is NULL once it has been answered. */
    PyObject *overload;
    PyObject *results;
} mode_object;

static PyObject *mode_dispatch(mode_object *self, PyObject *packed) {
    PyObject *overload = NULL;
    PyObject *types = NULL;
    PyObject *arguments = NULL;
    PyObject *keywords = NULL;
    GW_REQUIRE_OR_NULL(PyArg_ParseTuple(packed, "OOO!|O!", &overload, &types, &PyTuple_Type,
                                        &arguments, &PyDict_Type, &keywords));
    /* Autograd itself detaches and clones what it saves. */
    if (overload != self->overload) {
        GW_OWNED *function = overload == gw_state.torch.DETACH
                                 ? GW_GET(gw_state.torch.Tensor, detach)
                                 : GW_GET(overload, _op);
        return function == NULL ? NULL : PyObject_Call(function, arguments, keywords);
    }
    self->overload = NULL;
    return Py_XNewRef(self->results == Py_None ? PyTuple_GetItem(arguments, 0) : self->results);
}

/* Each result needs a tensor of its own to take the new node. A detached one shares its source's
 * version counter, so an in-place op on either is noticed by whatever saved the other. */
static PyObject *fresh_results(PyObject *results) {
    if (gw_is_tensor(results)) {
        return GW_CALL_METHOD(results, detach);
    }
    if (!PyTuple_Check(results) && !PyList_Check(results)) {
        return Py_NewRef(results);
    }
    GW_OWNED *items = PySequence_List(results);
    for (Py_ssize_t i = 0; items != NULL && i < PyList_Size(items); i++) {
        PyObject *item = fresh_results(PyList_GetItem(items, i));
        GW_REQUIRE_OR_NULL(item);
        GW_CHECK_OR_NULL(PyList_SetItem(items, i, item));
    }
    return items != NULL && PyTuple_Check(results) ? PyList_AsTuple(items) : gw_steal(&items);
}

/* Without this key, a view op gives a node and no view, and an in-place op moves no version. */
static int exclude_views(const gw_op_call *call, PyObject *excluded) {
    return call->makes_views
               ? 0
               : gw_discard(GW_CALL(gw_state.torch.exclude_key, gw_state.torch.VIEW_KEY, excluded));
}

static PyObject *call_under(PyObject *mode, const gw_op_call *call) {
    GW_CHECK_OR_NULL(gw_discard(GW_CALL(gw_state.torch.push_mode, mode)));
    GW_OWNED *result = exclude_views(call, Py_True) < 0
                           ? NULL
                           : PyObject_Call(call->function, call->arguments, call->keywords);
    PyObject *exception = result == NULL ? gw_take_exception() : NULL;
    const bool restored = gw_discard(GW_CALL(gw_state.torch.pop_mode, Py_None)) == 0 &&
                          exclude_views(call, Py_False) == 0;
    gw_raise_object(exception);
    return restored ? gw_steal(&result) : NULL;
}

PyObject *gw_call_with_outputs(const gw_op_call *call) {
    GW_OWNED *results = fresh_results(call->results);
    GW_OWNED *object = results == NULL ? NULL : PyType_GenericAlloc(gw_state.types.outputs_mode, 0);
    mode_object *mode = (mode_object *)object;
    GW_REQUIRE_OR_NULL(mode);
    mode->overload = call->overload;
    mode->results = results;
    GW_OWNED *result = call_under(object, call);
    const bool answered = mode->overload == NULL;
    mode->overload = NULL;
    GW_RAISE_IF_OR_NULL(result != NULL && !answered, gw_state.errors.graph,
                        "%S is not a single op in this version of torch, so its node cannot "
                        "be rebuilt; send the graph with record()",
                        call->overload);
    return gw_steal(&result);
}

PyObject *gw_py_call_with_outputs(PyObject *Py_UNUSED(module), PyObject *arguments) {
    gw_op_call call = {0};
    GW_REQUIRE_OR_NULL(PyArg_ParseTuple(arguments, "OO!O|O!", &call.overload, &PyTuple_Type,
                                        &call.arguments, &call.results, &PyDict_Type,
                                        &call.keywords));
    GW_CHECK_OR_NULL(gw_torch_load());
    GW_OWNED *function = GW_GET(call.overload, _op);
    call.function = function;
    return function == NULL ? NULL : gw_call_with_outputs(&call);
}

int gw_call_with_outputs_init(PyObject *module) {
    static PyMethodDef methods[] = {
        {"__torch_dispatch__", (PyCFunction)mode_dispatch, METH_VARARGS, "Answers or runs an op."},
        {0},
    };
    static PyType_Slot slots[] = {
        {Py_tp_doc, "A dispatch mode that answers one op with outputs that are already known."},
        {Py_tp_methods, methods},
        {0},
    };
    return GW_ADD_TYPE(module, outputs_mode, "_OutputsMode", mode_object,
                       Py_TPFLAGS_DISALLOW_INSTANTIATION, slots);
}
