/* Keeps the freeing of a deep graph from overflowing the stack.
 *
 * torch frees a graph in a loop. But since 2.13 a node keeps its Python object once it has had
 * one, and such nodes are freed by recursion: a chain of some 30,000 ends the process. Looking
 * at a node is enough, so whatever looks at many must also break up that recursion.
 *
 * One node in 64 gets a second reference to its successors, in its metadata. They then outlive
 * its destructor, and are released from a loop. The nodes are picked by a hash, so that every
 * long path has some, whatever the shape of the graph. */
#include "binding/torch/torch.h"

enum {
    PICK_BITS = 6
};

static const char NAME[] = "gradwire.successors";

typedef struct successors {
    PyObject *edges;
    struct successors *next;
} successors;

/* The outermost call on a thread runs the loop. A call from inside it only adds to its list. */
static void release(PyObject *capsule) {
    successors *item = PyCapsule_GetPointer(capsule, NAME);
    successors **outer = pthread_getspecific(gw_state.pending_edges);
    if (outer != NULL) {
        item->next = *outer;
        *outer = item;
        return;
    }
    successors *pending = item;
    /* If this fails, the inner calls run loops of their own, which costs only stack. */
    (void)pthread_setspecific(gw_state.pending_edges, (void *)&pending);
    while (pending != NULL) {
        item = pending;
        pending = item->next;
        Py_XDECREF(item->edges);
        free(item);
    }
    (void)pthread_setspecific(gw_state.pending_edges, NULL);
}

int gw_free_in_steps(PyObject *node) {
    if (gw_mix((uintptr_t)node, 0) >> (64 - PICK_BITS) != 0) {
        return 0;
    }
    GW_OWNED *metadata = GW_GET(node, metadata);
    GW_REQUIRE(metadata);
    successors *item = calloc(1, sizeof *item);
    GW_REQUIRE_MEMORY(item);
    GW_OWNED *capsule = PyCapsule_New(item, NAME, release);
    if (capsule == NULL) {
        free(item);
        return -1;
    }
    GW_REQUIRE(item->edges = GW_GET(node, next_functions));
    return PyDict_SetItemString(metadata, NAME, capsule);
}

PyObject *gw_py_free_in_steps(PyObject *Py_UNUSED(module), PyObject *node) {
    return gw_free_in_steps(node) < 0 ? NULL : Py_NewRef(Py_None);
}
