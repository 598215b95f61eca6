/* How a module trace marks each autograd node with the module call that made it.
 *
 * A thread numbers its nodes in order, so the numbers at which calls begin and end say which
 * call made a node, however late it is found. */
#include "binding/modules/module_trace.h"

#include "binding/torch/torch.h"

int gw_module_trace_count_nodes(gw_module_trace *self) {
    uint64_t sequence = 0;
    GW_CHECK(gw_next_sequence(&sequence));
    while ((uint64_t)self->first_sequence + self->nodes.count < sequence) {
        GW_APPEND(node, self->nodes)
        *node = (gw_module_trace_node){.call = self->call, .result = GW_NO_INDEX};
    }
    return 0;
}

/* The place of a node among those made while the module trace ran, or GW_NO_INDEX. */
static int find_node(gw_module_trace *self, PyObject *node, uint32_t *index) {
    uint64_t sequence = 0;
    GW_CHECK(gw_node_sequence(node, &sequence));
    const uint64_t offset = sequence - (uint64_t)self->first_sequence;
    if (offset >= self->nodes.count && sequence != UINT64_MAX) {
        GW_CHECK(gw_module_trace_count_nodes(self));
    }
    *index = offset < self->nodes.count ? (uint32_t)offset : GW_NO_INDEX;
    return 0;
}

PyObject *gw_module_trace_result_of(PyObject *object, PyObject *node) {
    const gw_module_trace *self = (gw_module_trace *)object;
    uint64_t sequence = 0;
    if (gw_node_sequence(node, &sequence) < 0) {
        return NULL;
    }
    const uint64_t index = sequence - (uint64_t)self->first_sequence;
    return PyLong_FromLong(index < self->nodes.count ? (int32_t)self->nodes.items[index].result
                                                     : -1);
}

/* 1 if the node is one of the module trace's, and had no mark of it. `value` has this node, or is
 * GW_NO_INDEX. */
static int mark(gw_module_trace *self, PyObject *node, uint32_t value) {
    uint32_t index = 0;
    GW_CHECK(find_node(self, node, &index));
    if (index != GW_NO_INDEX && self->nodes.items[index].result == GW_NO_INDEX) {
        self->nodes.items[index].result = value;
    }
    if (index == GW_NO_INDEX || self->nodes.items[index].marked) {
        return 0;
    }
    self->nodes.items[index].marked = true;
    self->marked++;
    GW_CHECK(gw_free_in_steps(node));
    if (!gw_module_trace_has_modules(self)) {
        return 1;
    }
    GW_OWNED *metadata = GW_GET(node, metadata);
    GW_REQUIRE(metadata);
    /* A graph that was loaded in the meantime keeps the marks that it came with. */
    if (PyDict_GetItem(metadata, self->key) != NULL) {
        return 1;
    }
    GW_OWNED *origin = GW_PACK(NodeOrigin, .tree = Py_NewRef((PyObject *)self),
                               .call = PyLong_FromLong(self->nodes.items[index].call));
    GW_REQUIRE(origin);
    return PyDict_SetItem(metadata, self->key, origin) < 0 ? -1 : 1;
}

/* Custom Functions, and in-place ops on views, make nodes that belong to no op's result. */
static int mark_under(gw_module_trace *self, PyObject *top) {
    GW_OWNED *found = Py_BuildValue("[O]", top);
    GW_REQUIRE(found);
    for (Py_ssize_t i = 0; i < PyList_Size(found); i++) {
        GW_OWNED *pairs = GW_GET(PyList_GetItem(found, i), next_functions);
        GW_REQUIRE(pairs);
        for (Py_ssize_t j = 0; j < PyTuple_Size(pairs); j++) {
            PyObject *next = NULL;
            uint32_t output = 0;
            GW_CHECK(gw_split_edge(PyTuple_GetItem(pairs, j), &next, &output));
            const int is_new = next == Py_None ? 0 : mark(self, next, GW_NO_INDEX);
            GW_CHECK(is_new > 0 ? PyList_Append(found, next) : is_new);
        }
    }
    return 0;
}

/* None if the value has no node, or its tensor is gone. */
static PyObject *node_of(const gw_module_trace *self, uint32_t value) {
    PyObject *reference = self->values.items[value].reference;
    GW_OWNED *tensor = reference == NULL ? Py_NewRef(Py_None) : PyObject_CallNoArgs(reference);
    if (tensor == NULL || tensor == Py_None) {
        return gw_steal(&tensor);
    }
    PyObject *node = GW_GET(tensor, grad_fn);
    if (node == NULL && PyErr_ExceptionMatches(PyExc_RuntimeError)) {
        /* Autograd refuses to give some views a history. It says so to whoever needs one. */
        PyErr_Clear();
        Py_RETURN_NONE;
    }
    return node;
}

/* `op` is the op that made the value just now, or NULL. */
static int mark_value(gw_module_trace *self, uint32_t value, const gw_module_trace_op *op) {
    const bool is_new_kind =
        op != NULL && op->kind != GW_NO_INDEX && !self->kinds_examined.items[op->kind];
    if (!is_new_kind && !self->keeps_values && !gw_module_trace_has_modules(self)) {
        return 0;
    }
    GW_OWNED *node = node_of(self, value);
    GW_REQUIRE(node);
    if (node == Py_None) {
        return 0;
    }
    const int is_new = mark(self, node, value);
    GW_CHECK(is_new);
    /* The newest node may be that of the op about to run, which nothing leads to yet. */
    if (is_new && gw_module_trace_has_modules(self) &&
        self->marked + !self->nodes.items[self->nodes.count - 1].marked < self->nodes.count) {
        GW_CHECK(mark_under(self, node));
    }
    if (is_new && is_new_kind) {
        const int examined = gw_to_truth(GW_INVOKE_FORMAT((PyObject *)self, ModuleTraceCallbacks,
                                                          examine_node, "(IO)", op->kind, node));
        GW_CHECK(examined);
        self->kinds_examined.items[op->kind] = examined;
    }
    return self->keeps_values ? gw_discard(GW_INVOKE_FORMAT((PyObject *)self, ModuleTraceCallbacks,
                                                            watch_gradient, "(IO)", value, node))
                              : 0;
}

int gw_module_trace_mark_value(gw_module_trace *self, uint32_t value) {
    return mark_value(self, value, NULL);
}

int gw_module_trace_settle(gw_module_trace *self) {
    while (self->settled < self->ops.count) {
        const gw_module_trace_op op = self->ops.items[self->settled++];
        /* Autograd may hold that view's lock just now. Its node is found from later ones. */
        for (uint32_t i = op.wrote_view ? 1 : 0; op.overload != self->detach && i < op.result_count;
             i++) {
            GW_CHECK(mark_value(self, op.first_result + i, &op));
        }
    }
    return 0;
}
