/* Tells autograd's nodes and edges apart, and sees whether a node has hooks. */
#include "binding/torch/torch.h"

PyObject *gw_py_set_node_layout(PyObject *Py_UNUSED(module), PyObject *arguments) {
    gw_node_layout layout;
    GW_REQUIRE_OR_NULL(PyArg_ParseTuple(arguments, "nnO!nO", &layout.node_in_native,
                                        &layout.node_in_python, &PyTuple_Type, &layout.hook_places,
                                        &layout.sequence, &layout.custom_cpp_type));
    Py_INCREF(arguments); /* The layout borrows from them for the life of the process. */
    gw_state.node_layout = layout;
    Py_RETURN_NONE;
}

static bool is_python_node(PyObject *node) {
    return PyObject_TypeCheck(node, (PyTypeObject *)gw_state.torch.PythonNode);
}

bool gw_is_accumulator(PyObject *node) {
    return (PyObject *)Py_TYPE(node) == gw_state.torch.AccumulateGrad;
}

bool gw_is_native(PyObject *node) {
    return (PyObject *)Py_TYPE(node) != gw_state.node_layout.custom_cpp_type &&
           !is_python_node(node);
}

static const char *pointer_at(const void *object, Py_ssize_t offset) {
    const char *pointer = NULL;
    memcpy((void *)&pointer, (const char *)object + offset, sizeof pointer);
    return pointer;
}

static const char *address_of(PyObject *node) {
    if (gw_state.node_layout.hook_places == NULL) {
        return NULL;
    }
    return pointer_at(node, is_python_node(node) ? gw_state.node_layout.node_in_python
                                                 : gw_state.node_layout.node_in_native);
}

int gw_node_has_any(PyObject *node, PyObject *places) {
    const char *address = address_of(node);
    const Py_ssize_t count = address == NULL ? 0 : PyTuple_Size(places);
    GW_CHECK(count);
    for (Py_ssize_t i = 0; i < count; i++) {
        const Py_ssize_t offset = PyLong_AsSsize_t(PyTuple_GetItem(places, i));
        GW_CHECK(offset);
        if (pointer_at(address, offset) != NULL) {
            return 1;
        }
    }
    return address == NULL;
}

int gw_node_sequence(PyObject *node, uint64_t *sequence) {
    GW_OWNED *number = GW_CALL_METHOD(node, _sequence_nr);
    GW_REQUIRE(number);
    *sequence = PyLong_AsUnsignedLongLongMask(number);
    return PyErr_Occurred() ? -1 : 0;
}

int gw_next_sequence(uint64_t *sequence) {
    if (gw_state.shortcuts.found) {
        *sequence = gw_state.shortcuts.sequence_number();
        return 0;
    }
    int64_t number = 0;
    GW_CHECK(gw_to_integer(PyObject_CallNoArgs(gw_state.torch.sequence_number), &number));
    *sequence = (uint64_t)number;
    return 0;
}

gw_key gw_node_key(PyObject *node, uint64_t sequence) {
    return gw_mix((uintptr_t)address_of(node), sequence);
}

gw_key gw_edge_key(gw_key node, uint32_t output) {
    return gw_mix(node, output);
}

gw_key gw_leaf_key(PyObject *leaf) {
    return gw_mix((uintptr_t)leaf, UINT64_MAX);
}

int gw_split_edge(PyObject *pair, PyObject **node, uint32_t *output) {
    PyObject *number = PyTuple_GetItem(pair, 1);
    GW_REQUIRE(number);
    *node = PyTuple_GetItem(pair, 0);
    *output = (uint32_t)PyLong_AsUnsignedLong(number);
    return PyErr_Occurred() ? -1 : 0;
}

PyObject *gw_edge_of(PyObject *tensor, uint32_t *output) {
    GW_OWNED *node = GW_GET(tensor, grad_fn);
    GW_REQUIRE_OR_NULL(node);
    int64_t number = 0;
    GW_CHECK_OR_NULL(node == Py_None ? 0 : gw_to_integer(GW_GET(tensor, output_nr), &number));
    *output = (uint32_t)number;
    return gw_steal(&node);
}

int gw_find_edge_keys(PyObject *node, gw_observed_edge *seen) {
    if (gw_is_accumulator(node)) {
        GW_OWNED *leaf = GW_GET(node, variable);
        GW_REQUIRE(leaf);
        seen->edge = gw_leaf_key(leaf);
        return 0;
    }
    GW_CHECK(gw_node_sequence(node, &seen->sequence));
    seen->node_key = gw_node_key(node, seen->sequence);
    seen->edge = gw_edge_key(seen->node_key, seen->output);
    return 0;
}

int gw_observe_edge(PyObject *tensor, gw_observed_edge *seen) {
    *seen = (gw_observed_edge){0};
    const int requires_grad = gw_requires_grad(tensor);
    if (requires_grad <= 0) {
        return requires_grad;
    }
    GW_OWNED *node = gw_edge_of(tensor, &seen->output);
    if (node == NULL && PyErr_ExceptionMatches(PyExc_RuntimeError)) {
        PyErr_SetString(gw_state.errors.graph, "autograd refuses to say what a view's history is");
    }
    GW_REQUIRE(node);
    if (node == Py_None) {
        seen->edge = gw_leaf_key(tensor);
        return 0;
    }
    GW_CHECK(gw_find_edge_keys(node, seen));
    GW_CHECK(gw_free_in_steps(node));
    seen->node = gw_steal(&node);
    return 0;
}

bool gw_peek_edge(PyObject *tensor, gw_observed_edge *seen, uint64_t *node_class) {
    void *handle = gw_handle_of(tensor);
    if (!gw_state.shortcuts.found || gw_state.node_layout.sequence == 0 ||
        !gw_is_plain_tensor(tensor) || gw_state.shortcuts.is_view(handle)) {
        return false;
    }
    *seen = (gw_observed_edge){0};
    const char *node = *gw_state.shortcuts.grad_fn(handle);
    /* A C++ object begins with the address of its class's virtual functions. */
    *node_class = node == NULL ? 0 : (uintptr_t)pointer_at(node, 0);
    if (node == NULL) {
        seen->edge = gw_requires_grad(tensor) ? gw_leaf_key(tensor) : GW_NO_EDGE;
        return true;
    }
    memcpy(&seen->sequence, node + gw_state.node_layout.sequence, sizeof seen->sequence);
    seen->output = (uint32_t)gw_state.shortcuts.output_nr(handle);
    seen->node_key = gw_mix((uintptr_t)node, seen->sequence);
    seen->edge = gw_edge_key(seen->node_key, seen->output);
    return true;
}
