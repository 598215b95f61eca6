/* One node in 64 gets a second reference to its successors, in its metadata. They then outlive its
 * destructor, and are released from a loop. The nodes are picked by a hash, so that every long path
 * has some, whatever the shape of the graph. */
#include "binding/torch/node_freeing.h"

#include <stdlib.h>

enum {
    PICK_BITS = 6
};

static const char NAME[] = "gradwire.successors";

typedef struct successors {
    PyObject *edges;
    struct successors *next;
} successors;

static _Thread_local successors *waiting;
static _Thread_local bool is_releasing;

static void release(PyObject *capsule) {
    successors *item = PyCapsule_GetPointer(capsule, NAME);
    item->next = waiting;
    waiting = item;
    if (is_releasing) {
        return;
    }
    is_releasing = true;
    while (waiting != NULL) {
        item = waiting;
        waiting = item->next;
        Py_XDECREF(item->edges);
        free(item);
    }
    is_releasing = false;
}

int gw_free_in_steps(PyObject *node) {
    if (gw_mix((uintptr_t)node, 0) >> (64 - PICK_BITS) != 0) {
        return 0;
    }
    GW_OWNED *metadata = GW_GET(node, metadata);
    GW_REQUIRE(metadata);
    successors *item = calloc(1, sizeof *item);
    if (item == NULL) {
        return gw_no_memory();
    }
    GW_OWNED *capsule = PyCapsule_New(item, NAME, release);
    if (capsule == NULL) {
        free(item);
        return -1;
    }
    GW_REQUIRE(item->edges = GW_GET(node, next_functions));
    return PyDict_SetItemString(metadata, NAME, capsule);
}

static PyObject *free_in_steps(PyObject *Py_UNUSED(module), PyObject *node) {
    return gw_free_in_steps(node) < 0 ? NULL : Py_NewRef(Py_None);
}

int gw_freeing_init(PyObject *module) {
    static PyMethodDef functions[] = {{"free_in_steps", free_in_steps, METH_O, NULL}, {0}};
    GW_CHECK(PyModule_AddIntConstant(module, "SHALLOW_GRAPH", GW_SHALLOW_GRAPH));
    return PyModule_AddFunctions(module, functions);
}
