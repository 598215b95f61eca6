/* How a module trace marks each autograd node with the module call that made it.
 *
 * A thread numbers its nodes in order, so the numbers at which calls begin and end say which
 * call made a node, however late it is found. */
#include "binding/modules/module_trace.h"

int gw_count_nodes(gw_module_trace *self) {
    uint64_t sequence = 0;
    GW_CHECK(gw_next_sequence(&sequence));
    while (self->first_sequence + self->nodes.count < sequence) {
        GW_APPEND(node, self->nodes)
        *node = (gw_traced_node){.call = self->call, .result = GW_NO_INDEX};
    }
    return 0;
}

/* Returns 1 if the node was made while the trace ran, and had not been marked. `value` has this
 * node, or is GW_NO_INDEX. */
static int mark(gw_module_trace *self, PyObject *node, uint32_t value) {
    uint64_t sequence = 0;
    GW_CHECK(gw_node_sequence(node, &sequence));
    const uint64_t index = sequence - self->first_sequence;
    GW_CHECK(index >= self->nodes.count && sequence != UINT64_MAX ? gw_count_nodes(self) : 0);
    if (index >= self->nodes.count) {
        return 0;
    }
    gw_traced_node *known = &self->nodes.items[index];
    known->result = known->result == GW_NO_INDEX ? value : known->result;
    if (known->marked) {
        return 0;
    }
    known->marked = true;
    self->marked++;
    const int32_t call = known->call;
    GW_CHECK(gw_free_in_steps(node));
    if (!self->has_modules) {
        return 1;
    }
    GW_OWNED *metadata = GW_GET(node, metadata);
    GW_REQUIRE(metadata);
    /* A graph that was loaded in the meantime keeps the marks that it came with. */
    if (PyDict_GetItem(metadata, self->key) != NULL) {
        return 1;
    }
    GW_OWNED *origin =
        GW_PACK(NodeOrigin, .tree = Py_NewRef((PyObject *)self), .call = PyLong_FromLong(call));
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

int gw_mark_tensor(gw_module_trace *self, PyObject *tensor, uint32_t value, uint64_t kind) {
    const bool is_new_kind = kind != 0 && gw_map_get(&self->examined_kinds, kind) == GW_NO_INDEX;
    if (tensor == Py_None || !(is_new_kind || self->keeps_values || self->has_modules)) {
        return 0;
    }
    GW_OWNED *node = GW_GET(tensor, grad_fn);
    if (node == NULL || node == Py_None) {
        /* Autograd refuses to give some views a history. It says so to whoever needs one. */
        return node == NULL ? gw_clear_error(PyExc_RuntimeError) : 0;
    }
    const int is_new = mark(self, node, value);
    GW_CHECK(is_new);
    /* The newest node may be that of the op about to run, which nothing leads to yet. */
    if (is_new && self->has_modules &&
        self->marked + !self->nodes.items[self->nodes.count - 1].marked < self->nodes.count) {
        GW_CHECK(mark_under(self, node));
    }
    if (is_new && is_new_kind) {
        const int examined =
            gw_to_truth(GW_INVOKE_FORMAT((PyObject *)self, ModuleTraceCallbacks, examine_node,
                                         "(KO)", (unsigned long long)kind, node));
        GW_CHECK(examined > 0 ? gw_remember(&self->examined_kinds, kind, 0) : examined);
    }
    return self->keeps_values
               ? gw_discard(GW_INVOKE_FORMAT((PyObject *)self, ModuleTraceCallbacks, watch_gradient,
                                             "(IOO)", value, tensor, node))
               : 0;
}

int gw_settle_nodes(gw_module_trace *self) {
    while (self->unsettled_start < self->unsettled_end) {
        const uint32_t value = self->unsettled_start++;
        GW_OWNED *tensor = gw_traced_tensor(self, value);
        GW_REQUIRE(tensor);
        GW_CHECK(gw_mark_tensor(self, tensor, value, self->unsettled_kind));
    }
    return 0;
}
