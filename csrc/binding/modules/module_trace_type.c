/* The ModuleTrace type and its methods. */
#include "binding/modules/module_trace.h"

#include <structmember.h>

static bool listens(const gw_module_trace *self) {
    return self->step_log != NULL && self->thread == PyThread_get_thread_ident();
}

static PyObject *module_trace_start(gw_module_trace *self, PyObject *arguments) {
    PyObject *log = NULL;
    PyObject *key = NULL;
    GW_RAISE_IF_OR_NULL(self->key != NULL, PyExc_RuntimeError, "a module trace starts only once");
    GW_REQUIRE_OR_NULL(
        PyArg_ParseTuple(arguments, "OOpp", &log, &key, &self->has_modules, &self->keeps_values));
    GW_CHECK_OR_NULL(gw_torch_load());
    self->key = Py_NewRef(key);
    GW_CHECK_OR_NULL(gw_next_sequence(&self->first_sequence));
    GW_REQUIRE_OR_NULL(self->ops = PyList_New(0));
    GW_REQUIRE_OR_NULL(self->traits = PyList_New(0));
    self->call = -1;
    self->thread = PyThread_get_thread_ident();
    self->step_log = Py_NewRef(log);
    Py_RETURN_NONE;
}

static void module_trace_dealloc(gw_module_trace *self) {
    Py_XDECREF(self->step_log);
    Py_XDECREF(self->key);
    Py_XDECREF(self->ops);
    Py_XDECREF(self->traits);
    for (size_t i = 0; i < self->values.count; i++) {
        Py_XDECREF(self->values.items[i].reference);
    }
    GW_RELEASE(self->values);
    GW_RELEASE(self->nodes);
    gw_map_release(&self->trait_indices);
    gw_map_release(&self->value_indices);
    gw_map_release(&self->geometry_indices);
    gw_map_release(&self->examined_kinds);
    gw_op_writer_release(&self->writer);
    gw_free_instance((PyObject *)self);
}

static int catch_up(gw_module_trace *self) {
    return gw_count_nodes(self) < 0 ? -1 : gw_settle_nodes(self);
}

static PyObject *module_trace_catch_up(gw_module_trace *self, PyObject *Py_UNUSED(none)) {
    GW_CHECK_OR_NULL(listens(self) ? catch_up(self) : 0);
    return PyBool_FromLong(listens(self));
}

/* Asking a view whose base has changed for its node makes it a new one. That would come sooner than
 * with no module trace, and so change the order in which gradients are summed. */
static int mark_unless_stale(gw_module_trace *self, uint32_t value) {
    GW_OWNED *tensor = gw_traced_tensor(self, value);
    GW_REQUIRE(tensor);
    int64_t version = 0;
    GW_CHECK(gw_version_of(tensor, &version));
    GW_OWNED *base = version > 0 ? GW_GET(tensor, _base) : Py_NewRef(Py_None);
    GW_REQUIRE(base);
    return base == Py_None ? gw_mark_tensor(self, tensor, value, 0) : 0;
}

static PyObject *module_trace_flush(gw_module_trace *self, PyObject *Py_UNUSED(none)) {
    GW_CHECK_OR_NULL(listens(self) ? catch_up(self) : 0);
    const bool marks = listens(self) && (self->keeps_values || self->has_modules);
    /* A custom Function's result that nothing has used yet. Only a tensor's latest value counts. */
    const gw_map *live = &self->value_indices;
    for (size_t i = 0; marks && i < live->capacity && self->marked < self->nodes.count; i++) {
        const gw_map_slot slot = live->slots[i];
        GW_CHECK_OR_NULL(slot.key == 0 ? 0 : mark_unless_stale(self, slot.index));
    }
    Py_RETURN_NONE;
}

static PyObject *module_trace_stop(gw_module_trace *self, PyObject *none) {
    PyObject *result = module_trace_flush(self, none);
    Py_CLEAR(self->step_log);
    return result;
}

/* Here and below, the casts turn GW_NO_INDEX into -1. */
static PyObject *module_trace_value_of(gw_module_trace *self, PyObject *tensor) {
    return PyLong_FromLong((int32_t)gw_find_traced_value(self, tensor));
}

static PyObject *module_trace_use(gw_module_trace *self, PyObject *tensor) {
    uint32_t value = GW_NO_INDEX;
    GW_CHECK_OR_NULL(listens(self) ? gw_current_value(self, tensor, &value) : 0);
    if (listens(self) && (self->keeps_values || self->marked < self->nodes.count)) {
        GW_CHECK_OR_NULL(gw_mark_tensor(self, tensor, value, 0));
    }
    return PyLong_FromLong((int32_t)value);
}

static PyObject *module_trace_tensor(gw_module_trace *self, PyObject *argument) {
    const size_t value = PyLong_AsSize_t(argument);
    return value < self->values.count
               ? gw_traced_tensor(self, value)
               : PyErr_Format(PyExc_IndexError, "the module trace has no such value");
}

static PyObject *module_trace_result_of(gw_module_trace *self, PyObject *node) {
    uint64_t sequence = 0;
    GW_CHECK_OR_NULL(gw_node_sequence(node, &sequence));
    const uint64_t index = sequence - self->first_sequence;
    return PyLong_FromLong(index < self->nodes.count ? (int32_t)self->nodes.items[index].result
                                                     : -1);
}

static PyObject *module_trace_forget(gw_module_trace *self, PyObject *arguments) {
    unsigned value = 0;
    PyObject *tensor = NULL;
    GW_REQUIRE_OR_NULL(PyArg_ParseTuple(arguments, "IO", &value, &tensor));
    const uint32_t written = gw_find_traced_value(self, tensor);
    GW_RAISE_IF_OR_NULL(value >= self->values.count || written == GW_NO_INDEX, PyExc_IndexError,
                        "the module trace has no such value");
    const uint32_t memory = self->values.items[value].memory;
    self->values.items[memory].is_unknown |= memory != self->values.items[written].memory;
    Py_RETURN_NONE;
}

static PyObject *module_trace_values(gw_module_trace *self, PyObject *Py_UNUSED(none)) {
    GW_OWNED *rows = PyList_New(0);
    for (size_t i = 0; rows != NULL && i < self->values.count; i++) {
        const gw_traced_value value = self->values.items[i];
        GW_OWNED *tensor = gw_traced_tensor(self, i);
        PyObject *is_written = value.write == i && value.memory != i ? Py_True : Py_False;
        PyObject *is_alive = tensor != Py_None ? Py_True : Py_False;
        GW_CHECK_OR_NULL(gw_append(rows, Py_BuildValue("(iIOO)", (int32_t)value.geometry,
                                                       value.memory, is_written, is_alive)));
    }
    return gw_steal(&rows);
}

static PyObject *module_trace_to_program(gw_module_trace *self, PyObject *resolver) {
    GW_TERMS outputs = {0};
    gw_put_tagged(&outputs, GW_TERM_NONE, 0);
    return gw_finish_program(&self->writer, &outputs, resolver);
}

int gw_module_trace_init(PyObject *module) {
    static PyMethodDef methods[] = {
        GW_METHOD(module_trace, start, METH_VARARGS, "Begins to log ops."),
        GW_METHOD(module_trace, stop, METH_NOARGS, "Flushes, and logs nothing more."),
        GW_METHOD(module_trace, catch_up, METH_NOARGS, "Gives new nodes to the current call."),
        GW_METHOD(module_trace, flush, METH_NOARGS, "Marks all nodes that live tensors have."),
        GW_METHOD(module_trace, value_of, METH_O, "Returns a tensor's latest value, or -1."),
        GW_METHOD(module_trace, use, METH_O, "Marks a tensor's node, and returns its value or -1."),
        GW_METHOD(module_trace, tensor, METH_O, "Returns a value's tensor, or None if it is gone."),
        GW_METHOD(module_trace, result_of, METH_O, "Returns a value that a node made, or -1."),
        GW_METHOD(module_trace, forget, METH_VARARGS, "Notes that a write changes an input."),
        GW_METHOD(module_trace, values, METH_NOARGS, "Returns a row for each value."),
        GW_METHOD(module_trace, to_program, METH_O, "Returns the ops as a program."),
        {0},
    };
    static PyMemberDef members[] = {
        {"ops", T_OBJECT_EX, offsetof(gw_module_trace, ops), READONLY, "A row for each op."},
        {"call", T_INT, offsetof(gw_module_trace, call), 0, "The innermost running module call."},
        {0},
    };
    static PyType_Slot slots[] = {
        {Py_tp_doc, "Every op of a block, with the module call that ran it."},
        {Py_tp_new, PyType_GenericNew},
        {Py_tp_dealloc, module_trace_dealloc},
        {Py_tp_methods, methods},
        {Py_tp_members, members},
        {0},
    };
    GW_CHECK(PyModule_AddIntConstant(module, "NO_CALL", -1));
    return GW_ADD_TYPE(module, module_trace, "ModuleTrace", gw_module_trace, Py_TPFLAGS_BASETYPE,
                       slots);
}
