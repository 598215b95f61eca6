/* The ModuleTrace type, its module hooks, and its tables as Python data. */
#include "binding/modules/module_trace.h"

#include "binding/program/program.h"
#include "binding/torch/torch.h"

#include <structmember.h>

enum {
    ROOT_MODULE = 0,
    MAX_DEPTH = 8 /* Of the containers in which a module's tensors are looked for. */
};

static int module_trace_init(PyObject *object, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    gw_module_trace *self = (gw_module_trace *)object;
    PyObject *modules = NULL;
    PyObject *given[4] = {0};
    int keeps_values = 0;
    GW_REQUIRE(PyArg_ParseTuple(arguments, "O!pOOOO", &PyList_Type, &modules, &keeps_values,
                                &given[0], &given[1], &given[2], &given[3]));
    if (self->calls != NULL) {
        PyErr_SetString(PyExc_RuntimeError, "a module trace starts only once");
        return -1;
    }
    self->key = Py_NewRef(given[0]);
    self->detach = Py_NewRef(given[1]);
    self->in_task = Py_NewRef(given[2]);
    self->reduce = Py_NewRef(given[3]);
    GW_REQUIRE(self->calls = PyList_New(0));
    GW_REQUIRE(self->shapes = PyList_New(0));
    for (Py_ssize_t i = 0; i < PyList_Size(modules); i++) {
        GW_CHECK(
            gw_remember(&self->module_indices, (uintptr_t)PyList_GetItem(modules, i), (uint32_t)i));
    }
    GW_CHECK(gw_torch_load());
    GW_CHECK(
        gw_to_integer(PyObject_CallNoArgs(gw_state.torch.sequence_number), &self->first_sequence));
    self->keeps_values = keeps_values;
    self->call = GW_NO_CALL;
    self->thread = PyThread_get_thread_ident();
    self->running = true;
    return 0;
}

static void module_trace_dealloc(PyObject *object) {
    gw_module_trace *self = (gw_module_trace *)object;
    Py_XDECREF(self->key);
    Py_XDECREF(self->detach);
    Py_XDECREF(self->in_task);
    Py_XDECREF(self->reduce);
    Py_XDECREF(self->calls);
    Py_XDECREF(self->shapes);
    for (size_t i = 0; i < self->values.count; i++) {
        Py_XDECREF(self->values.items[i].reference);
    }
    for (size_t i = 0; i < self->ops.count; i++) {
        Py_DECREF(self->ops.items[i].overload);
    }
    GW_RELEASE(self->values);
    GW_RELEASE(self->ops);
    GW_RELEASE(self->kinds_examined);
    GW_RELEASE(self->nodes);
    GW_RELEASE(self->flat);
    gw_map_release(&self->module_indices);
    gw_map_release(&self->value_indices);
    gw_map_release(&self->shape_indices);
    gw_map_release(&self->kind_indices);
    gw_buffer_release(&self->terms);
    gw_free_instance(object);
}

/* A new list of what a container or a dataclass holds. It is empty for anything else. */
static PyObject *members_of(PyObject *object) {
    if (PyDict_Check(object)) {
        return PyDict_Values(object);
    }
    if (PyTuple_Check(object) || PyList_Check(object)) {
        return PySequence_List(object);
    }
    PyObject *type = (PyObject *)Py_TYPE(object);
    if (!PyType_HasFeature(Py_TYPE(object), Py_TPFLAGS_HEAPTYPE) ||
        !PyObject_HasAttr(type, gw_state.names.__dataclass_fields__)) {
        return PyList_New(0);
    }
    GW_OWNED *fields = GW_GET(type, __dataclass_fields__);
    GW_OWNED *members = fields == NULL ? NULL : PySequence_List(fields);
    for (Py_ssize_t i = 0; members != NULL && i < PyList_Size(members); i++) {
        PyObject *member = PyObject_GetAttr(object, PyList_GetItem(members, i));
        if (member == NULL) {
            PyErr_Clear(); /* A field need not be set. Its name stays, which is no tensor. */
        } else if (PyList_SetItem(members, i, member) < 0) {
            return NULL;
        }
    }
    return gw_steal(&members);
}

/* Appends the value of each tensor in `nested` to the list `found`. */
static int collect_values(gw_module_trace *self, PyObject *nested, PyObject *found, int depth) {
    if (gw_is_tensor(nested)) {
        uint32_t value = 0;
        GW_CHECK(gw_module_trace_use(self, nested, &value));
        const bool may_be_unseen = self->keeps_values || self->marked < self->nodes.count;
        GW_CHECK(may_be_unseen ? gw_module_trace_mark_value(self, value) : 0);
        return gw_append(found, PyLong_FromUnsignedLong(value));
    }
    if (depth == MAX_DEPTH) {
        return 0;
    }
    GW_OWNED *items = members_of(nested);
    GW_REQUIRE(items);
    for (Py_ssize_t i = 0; i < PyList_Size(items); i++) {
        GW_CHECK(collect_values(self, PyList_GetItem(items, i), found, depth + 1));
    }
    return 0;
}

static int catch_up(gw_module_trace *self) {
    return gw_module_trace_count_nodes(self) < 0 ? -1 : gw_module_trace_settle(self);
}

static int enter(gw_module_trace *self, uint32_t module, PyObject *arguments) {
    GW_CHECK(catch_up(self));
    GW_OWNED *inputs = PyList_New(0);
    GW_REQUIRE(inputs);
    GW_CHECK(collect_values(self, arguments, inputs, 0));
    PyObject *call =
        GW_PACK(ModuleCall, .module = PyLong_FromUnsignedLong(module),
                .parent = PyLong_FromLong(self->call), .inputs = gw_steal(&inputs),
                .outputs = PyList_New(0), .first_op = PyLong_FromSize_t(self->ops.count));
    GW_CHECK(gw_append(self->calls, call));
    self->call = (int32_t)PyList_Size(self->calls) - 1;
    return 0;
}

/* A call that was never entered is ignored: it began before the trace did, or an earlier hook
 * failed. */
static int leave(gw_module_trace *self, uint32_t module, PyObject *arguments, PyObject *keywords,
                 PyObject *output) {
    if (self->call == GW_NO_CALL) {
        return 0;
    }
    PyObject *row = PyList_GetItem(self->calls, self->call);
    GW_REQUIRE(row);
    gw_ModuleCall call;
    GW_CHECK(GW_UNPACK(ModuleCall, row, &call));
    if (PyLong_AsUnsignedLong(call.module) != module) {
        return 0;
    }
    GW_CHECK(catch_up(self));
    GW_CHECK(collect_values(self, keywords, call.inputs, 0));
    GW_CHECK(collect_values(self, output, call.outputs, 0));
    self->call = (int32_t)PyLong_AsLong(call.parent);
    /* After an exception, torch passes no keywords. */
    if (module != ROOT_MODULE || self->call != GW_NO_CALL || !PyDict_Check(keywords)) {
        return 0;
    }
    return gw_discard(GW_INVOKE((PyObject *)self, ModuleTraceCallbacks, note_arguments, call.inputs,
                                arguments, keywords));
}

/* Both hooks are global, so they hear of every module in every thread. */
static uint32_t module_index(const gw_module_trace *self, PyObject *module) {
    return gw_module_trace_listens(self) ? gw_map_get(&self->module_indices, (uintptr_t)module)
                                         : GW_NO_INDEX;
}

static PyObject *module_trace_enter(PyObject *object, PyObject *packed) {
    gw_module_trace *self = (gw_module_trace *)object;
    PyObject *module = NULL;
    PyObject *arguments = NULL;
    if (!PyArg_UnpackTuple(packed, "enter", 2, 2, &module, &arguments)) {
        return NULL;
    }
    const uint32_t index = module_index(self, module);
    return index != GW_NO_INDEX && enter(self, index, arguments) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *module_trace_leave(PyObject *object, PyObject *packed) {
    gw_module_trace *self = (gw_module_trace *)object;
    PyObject *module = NULL;
    PyObject *arguments = NULL;
    PyObject *keywords = NULL;
    PyObject *output = Py_None; /* After an exception, torch passes one argument fewer. */
    if (!PyArg_UnpackTuple(packed, "leave", 3, 4, &module, &arguments, &keywords, &output)) {
        return NULL;
    }
    const uint32_t index = module_index(self, module);
    return index != GW_NO_INDEX && leave(self, index, arguments, keywords, output) < 0
               ? NULL
               : Py_NewRef(Py_None);
}

/* Asking a view whose base has changed for its node makes it a new one. That would come sooner than
 * with no module trace, and so change the order in which gradients are summed. */
static int may_be_stale(const gw_module_trace *self, uint32_t value) {
    GW_OWNED *tensor = PyObject_CallNoArgs(self->values.items[value].reference);
    GW_REQUIRE(tensor);
    int64_t version = 0;
    GW_CHECK(gw_version_of(tensor, &version));
    if (version <= 0) {
        return 0;
    }
    GW_OWNED *base = GW_GET(tensor, _base);
    return base == NULL ? -1 : base != Py_None;
}

static int flush(gw_module_trace *self) {
    GW_CHECK(catch_up(self));
    if (!self->keeps_values && !gw_module_trace_has_modules(self)) {
        return 0;
    }
    /* A custom Function's result that nothing has used yet. Only a tensor's latest value counts. */
    for (size_t i = 0; i < self->value_indices.capacity && self->marked < self->nodes.count; i++) {
        const gw_map_slot slot = self->value_indices.slots[i];
        const int skipped = slot.key == 0 ? 1 : may_be_stale(self, slot.index);
        GW_CHECK(skipped != 0 ? skipped : gw_module_trace_mark_value(self, slot.index));
    }
    return 0;
}

static PyObject *module_trace_flush(PyObject *object, PyObject *Py_UNUSED(none)) {
    gw_module_trace *self = (gw_module_trace *)object;
    return gw_module_trace_listens(self) && flush(self) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *module_trace_stop(PyObject *object, PyObject *none) {
    PyObject *result = module_trace_flush(object, none);
    ((gw_module_trace *)object)->running = false;
    return result;
}

static PyObject *module_trace_tensor(PyObject *object, PyObject *argument) {
    const gw_module_trace *self = (gw_module_trace *)object;
    const size_t value = PyLong_AsSize_t(argument);
    if (value >= self->values.count) {
        return PyErr_Format(PyExc_IndexError, "the module trace has no such value");
    }
    PyObject *reference = self->values.items[value].reference;
    return reference == NULL ? Py_NewRef(Py_None) : PyObject_CallNoArgs(reference);
}

static PyObject *module_trace_value_shapes(PyObject *object, PyObject *Py_UNUSED(none)) {
    const gw_module_trace *self = (gw_module_trace *)object;
    GW_OWNED *shapes = PyList_New(0);
    for (size_t i = 0; shapes != NULL && i < self->values.count; i++) {
        if (gw_append(shapes, PyLong_FromLong((int32_t)self->values.items[i].shape)) < 0) {
            return NULL;
        }
    }
    return gw_steal(&shapes);
}

/* The casts turn GW_NO_INDEX into -1. */
static PyObject *module_trace_ops(PyObject *object, PyObject *Py_UNUSED(none)) {
    const gw_module_trace *self = (gw_module_trace *)object;
    GW_OWNED *rows = PyList_New(0);
    for (size_t i = 0; rows != NULL && i < self->ops.count; i++) {
        const gw_module_trace_op *op = &self->ops.items[i];
        PyObject *row =
            GW_PACK(ModuleTraceOp, .overload = Py_NewRef(op->overload),
                    .call = PyLong_FromLong(op->call), .kind = PyLong_FromLong((int32_t)op->kind),
                    .first_result = PyLong_FromUnsignedLong(op->first_result),
                    .result_count = PyLong_FromUnsignedLong(op->result_count),
                    .written_base = PyLong_FromLong((int32_t)op->written_base));
        if (gw_append(rows, row) < 0) {
            return NULL;
        }
    }
    return gw_steal(&rows);
}

static PyObject *summarise(const gw_module_trace *self, const gw_module_trace_op *op) {
    GW_OWNED *shapes = PyList_New(0);
    for (uint32_t i = 0; shapes != NULL && i < op->result_count; i++) {
        const uint32_t shape = self->values.items[op->first_result + i].shape;
        if (gw_append(shapes, PyLong_FromLong((int32_t)shape)) < 0) {
            return NULL;
        }
    }
    return shapes == NULL ? NULL : Py_BuildValue("(iN)", op->call, PyList_AsTuple(shapes));
}

static int list_summaries(const gw_module_trace *self, gw_map *known, PyObject *summaries,
                          PyObject *indices) {
    for (size_t i = 0; i < self->ops.count; i++) {
        const gw_module_trace_op *op = &self->ops.items[i];
        uint64_t key = gw_mix(gw_mix(0, (uint32_t)op->call), op->result_count);
        for (uint32_t j = 0; j < op->result_count; j++) {
            key = gw_mix(key, self->values.items[op->first_result + j].shape);
        }
        uint32_t index = gw_map_get(known, key);
        if (index == GW_NO_INDEX) {
            index = (uint32_t)PyList_Size(summaries);
            GW_CHECK(gw_append(summaries, summarise(self, op)));
            GW_CHECK(gw_remember(known, key, index));
        }
        GW_CHECK(gw_append(indices, PyLong_FromUnsignedLong(index)));
    }
    return 0;
}

static PyObject *module_trace_summaries(PyObject *object, PyObject *Py_UNUSED(none)) {
    GW_OWNED *summaries = PyList_New(0);
    GW_OWNED *indices = summaries == NULL ? NULL : PyList_New(0);
    gw_map known = {0};
    const bool listed = indices != NULL &&
                        list_summaries((gw_module_trace *)object, &known, summaries, indices) == 0;
    gw_map_release(&known);
    return listed ? PyTuple_Pack(2, summaries, indices) : NULL;
}

static PyObject *module_trace_arguments(PyObject *object, PyObject *make) {
    const gw_module_trace *self = (gw_module_trace *)object;
    GW_OWNED *rows = PyList_New(0);
    for (size_t i = 0; rows != NULL && i < self->ops.count; i++) {
        const gw_module_trace_op op = self->ops.items[i];
        const gw_bytes terms = {self->terms.data + op.terms_start, op.terms_size};
        if (gw_append(rows, gw_list_terms(terms, make)) < 0) {
            return NULL;
        }
    }
    return gw_steal(&rows);
}

int gw_module_trace_init(PyObject *module) {
    static PyMethodDef methods[] = {
        {"enter", module_trace_enter, METH_VARARGS,
         "The hook that runs before the forward of any module."},
        {"leave", module_trace_leave, METH_VARARGS,
         "The hook that runs after the forward of any module."},
        {"flush", module_trace_flush, METH_NOARGS,
         "Marks the nodes that have been made since the latest op began."},
        {"stop", module_trace_stop, METH_NOARGS, "Flushes, and hears nothing more."},
        {"tensor", module_trace_tensor, METH_O,
         "Returns a value's tensor, or None once that is gone."},
        {"result_of", gw_module_trace_result_of, METH_O,
         "Returns a value that a node made, or -1."},
        {"value_shapes", module_trace_value_shapes, METH_NOARGS,
         "Returns each value's index in `shapes`, or -1 for a result that is no "
         "tensor."},
        {"ops", module_trace_ops, METH_NOARGS, "Returns a row for each op."},
        {"summaries", module_trace_summaries, METH_NOARGS,
         "Returns the distinct pairs of a call and result shapes, and each op's index in those."},
        {"arguments", module_trace_arguments, METH_O, "Returns each op's arguments as plain data."},
        {0},
    };
    static PyMemberDef members[] = {
        {"calls", T_OBJECT_EX, offsetof(gw_module_trace, calls), READONLY,
         "The module calls, in the order in which they began."},
        {"call", T_INT, offsetof(gw_module_trace, call), READONLY,
         "The innermost call that is running, or NO_CALL."},
        {"shapes", T_OBJECT_EX, offsetof(gw_module_trace, shapes), READONLY,
         "The dtypes and sizes that its values have."},
        {0},
    };
    static PyType_Slot slots[] = {
        {Py_tp_doc, "Every op of a pass, with its shapes and the module call that ran it."},
        {Py_tp_new, PyType_GenericNew},
        {Py_tp_init, module_trace_init},
        {Py_tp_dealloc, module_trace_dealloc},
        {Py_tp_methods, methods},
        {Py_tp_members, members},
        {0},
    };
    static PyType_Spec spec = {"gradwire._C.ModuleTrace", sizeof(gw_module_trace), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
    GW_CHECK(PyModule_AddIntConstant(module, "NO_CALL", GW_NO_CALL));
    gw_state.types.module_trace = gw_add_type(module, &spec);
    return gw_state.types.module_trace == NULL ? -1 : 0;
}
