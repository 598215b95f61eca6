#include "binding/torch/nodes.h"

#include "base/map.h"
#include "binding/torch/torch.h"

#include <string.h>

enum {
    HOOK_KINDS = 3
};

/* Python can see neither a node's address nor the hooks of the tensors that it made. These offsets
 * are found by experiment in gradwire._torch.node_layout, which also says why they are safe. */
static struct {
    bool known;
    Py_ssize_t node_in_native;
    Py_ssize_t node_in_python;
    Py_ssize_t hook_vectors[HOOK_KINDS];
    PyObject *custom_cpp_type;
} layout;

static PyObject *set_node_layout(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *custom_cpp_type = NULL;
    if (!PyArg_ParseTuple(arguments, "nn(nnn)O", &layout.node_in_native, &layout.node_in_python,
                          &layout.hook_vectors[0], &layout.hook_vectors[1], &layout.hook_vectors[2],
                          &custom_cpp_type)) {
        return NULL;
    }
    gw_replace(&layout.custom_cpp_type, Py_NewRef(custom_cpp_type));
    layout.known = true;
    Py_RETURN_NONE;
}

int gw_nodes_init(PyObject *module) {
    static PyMethodDef functions[] = {{"set_node_layout", set_node_layout, METH_VARARGS, NULL},
                                      {0}};
    return PyModule_AddFunctions(module, functions);
}

static bool is_python_node(PyObject *node) {
    return PyObject_TypeCheck(node, (PyTypeObject *)gw_torch.PythonNode);
}

bool gw_is_accumulator(PyObject *node) {
    return (PyObject *)Py_TYPE(node) == gw_torch.AccumulateGrad;
}

bool gw_is_native(PyObject *node) {
    return (PyObject *)Py_TYPE(node) != layout.custom_cpp_type && !is_python_node(node);
}

static const char *pointer_at(const void *object, Py_ssize_t offset) {
    const char *pointer = NULL;
    memcpy((void *)&pointer, (const char *)object + offset, sizeof pointer);
    return pointer;
}

static const char *address_of(PyObject *node) {
    if (!layout.known) {
        return NULL;
    }
    return pointer_at(node, is_python_node(node) ? layout.node_in_python : layout.node_in_native);
}

bool gw_may_have_hooks(PyObject *node) {
    const char *address = address_of(node);
    for (int i = 0; address != NULL && i < HOOK_KINDS; i++) {
        if (pointer_at(address, layout.hook_vectors[i]) != NULL) {
            return true;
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
    int64_t number = 0;
    if (node == NULL ||
        (node != Py_None && gw_to_integer(GW_GET(tensor, output_nr), &number) < 0)) {
        return NULL;
    }
    *output = (uint32_t)number;
    return gw_steal(&node);
}
