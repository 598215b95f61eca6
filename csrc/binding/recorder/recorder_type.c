/* The Recorder type. */
#include "binding/recorder/logging.h"

#include <structmember.h>

static int recorder_init(gw_recorder *self, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    PyObject *own_ops = NULL;
    GW_REQUIRE(PyArg_ParseTuple(arguments, "Op", &own_ops, &self->tracing));
    gw_replace(&self->own_ops, Py_NewRef(own_ops));
    self->settled = GW_NO_INDEX;
    return gw_torch_load();
}

static int recorder_traverse(gw_recorder *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE((PyObject *)self));
    Py_VISIT(self->problem);
    for (size_t i = 0; i < self->values.count; i++) {
        Py_VISIT(self->values.items[i].tensor);
    }
    return 0;
}

static int recorder_clear(gw_recorder *self) {
    self->stopped = true;
    gw_release_inputs(self);
    Py_CLEAR(self->problem);
    return 0;
}

static void recorder_dealloc(gw_recorder *self) {
    PyObject_GC_UnTrack((PyObject *)self);
    recorder_clear(self);
    Py_XDECREF(self->own_ops);
    Py_XDECREF(self->module_trace);
    for (size_t i = 0; i < self->kinds.count; i++) {
        Py_DECREF(self->kinds.items[i].overload);
        Py_DECREF(self->kinds.items[i].description);
    }
    for (size_t i = 0; i < self->slots.count; i++) {
        Py_DECREF(self->slots.items[i].reference);
    }
    for (size_t i = 0; i < self->ops.count; i++) {
        Py_XDECREF(self->ops.items[i].name);
    }
    GW_RELEASE(self->kinds);
    GW_RELEASE(self->slots);
    GW_RELEASE(self->memories);
    GW_RELEASE(self->values);
    GW_RELEASE(self->ops);
    GW_RELEASE(self->writes);
    GW_RELEASE(self->edges);
    GW_RELEASE(self->argument_edges);
    GW_RELEASE(self->argument_memories);
    GW_RELEASE(self->unsettled);
    GW_RELEASE(self->flat);
    gw_map_release(&self->kind_indices);
    gw_map_release(&self->slot_indices);
    gw_map_release(&self->input_memories);
    gw_map_release(&self->edge_indices);
    gw_map_release(&self->nodes);
    gw_map_release(&self->native_classes);
    gw_buffer_release(&self->terms);
    gw_buffer_release(&self->scratch);
    gw_free_instance((PyObject *)self);
}

static int stop(gw_recorder *self) {
    GW_CHECK(gw_settle(self, false));
    for (size_t i = 0; i < self->slots.count; i++) {
        GW_CHECK(gw_slot_version(&self->slots.items[i], &self->slots.items[i].version));
        if (self->slots.items[i].value != GW_NO_INDEX) {
            GW_CHECK(gw_check_shared_input(self, (uint32_t)i, true));
        }
    }
    return 0;
}

static PyObject *recorder_stop(gw_recorder *self, PyObject *Py_UNUSED(none)) {
    const bool is_running = !self->stopped && self->problem == NULL;
    self->stopped = true;
    GW_CHECK_OR_NULL(is_running && stop(self) < 0 ? gw_invalidate_log(self) : 0);
    Py_RETURN_NONE;
}

static PyObject *recorder_add_parameter(gw_recorder *self, PyObject *tensor) {
    GW_RAISE_IF_OR_NULL(!gw_is_tensor(tensor) || self->values.count != self->parameter_count,
                        PyExc_ValueError, "parameters are tensors, and come before any op");
    gw_tensor_info info;
    uint32_t slot = 0;
    uint32_t memory = 0;
    GW_CHECK_OR_NULL(gw_inspect_tensor(tensor, &info));
    GW_CHECK_OR_NULL(gw_new_slot(self, tensor, &slot));
    GW_CHECK_OR_NULL(gw_new_memory(self, &memory));
    GW_CHECK_OR_NULL(
        gw_new_value(self, memory, gw_count_elements(&info), &self->slots.items[slot].value));
    self->slots.items[slot].signature = gw_tensor_signature(&info);
    self->memories.items[memory].traced = true;
    self->parameter_count++;
    Py_RETURN_NONE;
}

static PyObject *recorder_is_traced(gw_recorder *self, PyObject *tensors) {
    const int traced = gw_uses_traced_tensor(self, tensors);
    return traced < 0 ? NULL : PyBool_FromLong(traced);
}

/* Lets the module trace, if there is one, log the op too. */
static PyObject *dispatch(PyObject *object, PyObject *packed) {
    gw_recorder *self = (gw_recorder *)object;
    gw_dispatch_call call = {0};
    PyObject *types = NULL;
    /* PyArg_ParseTuple would take twice as long. */
    GW_REQUIRE_OR_NULL(PyArg_UnpackTuple(packed, "__torch_dispatch__", 3, 4, &call.overload, &types,
                                         &call.arguments, &call.keywords));
    GW_RAISE_IF_OR_NULL(!PyTuple_Check(call.arguments) ||
                            (call.keywords != NULL && !PyDict_Check(call.keywords)),
                        PyExc_TypeError, "an op's arguments are a tuple and a dict");
    call.keywords = call.keywords != NULL && PyDict_Size(call.keywords) > 0 ? call.keywords : NULL;
    GW_OWNED *trace = Py_XNewRef(self->module_trace);
    const size_t logged = self->ops.count;
    uint32_t number = GW_NO_INDEX;
    PyObject *result = gw_trace_op(trace, gw_recorder_dispatch, object, &call, &number);
    /* Any ops before the last are rebindings of its arguments. */
    if (self->ops.count > logged) {
        self->ops.items[self->ops.count - 1].module_trace_op = number + 1;
    }
    return result;
}

/* Inside a compiled function, torch would compile the Python that the recorder calls. */
static PyObject *dispatch_uncompiled(PyObject *self, PyObject *packed) {
    GW_OWNED *hook = GW_CALL(gw_state.torch.set_frame_hook, Py_None);
    GW_OWNED *result = hook == NULL ? NULL : dispatch(self, packed);
    if (hook == NULL || hook == Py_None) {
        return gw_steal(&result);
    }
    PyObject *exception = result == NULL ? gw_take_exception() : NULL;
    const bool restored = gw_discard(GW_CALL(gw_state.torch.set_frame_hook, hook)) == 0;
    gw_raise_object(exception);
    return restored ? gw_steal(&result) : NULL;
}

static PyObject *recorder_invalidate(gw_recorder *self, PyObject *reason) {
    PyErr_SetObject(gw_state.errors.graph, reason);
    return gw_invalidate_log(self) < 0 ? NULL : Py_NewRef(Py_None);
}

int gw_recorder_init(PyObject *module) {
    static PyMethodDef methods[] = {
        {"__torch_dispatch__", (PyCFunction)dispatch_uncompiled, METH_VARARGS,
         "Runs an op, and logs it."},
        GW_METHOD(recorder, invalidate, METH_O, "Makes the log unusable, for this reason."),
        GW_METHOD(recorder, stop, METH_NOARGS, "Ends the logging."),
        GW_METHOD(recorder, add_parameter, METH_O, "Adds a backward trace's parameter."),
        GW_METHOD(recorder, is_traced, METH_O, "Whether tensors depend on a parameter."),
        GW_METHOD(gw_recorder, to_program, METH_O, "Returns a backward trace."),
        {0},
    };
    static PyMemberDef members[] = {
        {"module_trace", T_OBJECT, offsetof(gw_recorder, module_trace), 0,
         "The module trace that hears of each op too, or None."},
        {"problem", T_OBJECT, offsetof(gw_recorder, problem), READONLY, "What invalidated it."},
        {0},
    };
    static PyType_Slot slots[] = {
        {Py_tp_doc, "A dispatch mode that logs ops."},
        {Py_tp_new, PyType_GenericNew},
        {Py_tp_init, recorder_init},
        {Py_tp_traverse, recorder_traverse},
        {Py_tp_clear, recorder_clear},
        {Py_tp_dealloc, recorder_dealloc},
        {Py_tp_methods, methods},
        {Py_tp_members, members},
        {0},
    };
#define EXPORT_TRAIT(name, bit) GW_EXPORT(TRAIT_##name);
    GW_TRAITS(EXPORT_TRAIT)
    const unsigned flags = Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC;
    return GW_ADD_TYPE(module, recorder, "Recorder", gw_recorder, flags, slots);
}
