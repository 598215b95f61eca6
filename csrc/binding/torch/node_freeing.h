/* Keeps the freeing of a deep graph from overflowing the stack.
 *
 * torch frees a graph in a loop. But since 2.13 a node keeps its Python object once it has had one,
 * and such nodes are freed by recursion: a chain of some 30,000 ends the process. Looking at a node
 * is enough, so whatever looks at many must also break up that recursion. */
#ifndef GW_BINDING_FREEING_H
#define GW_BINDING_FREEING_H

#include "binding/python/python.h"

enum {
    /* A walk may leave this many nodes as they are. Freeing them takes about 200 KiB of stack. */
    GW_SHALLOW_GRAPH = 1024
};

int gw_freeing_init(PyObject *module);

/* To be called for each node that has been looked at, once or more. */
int gw_free_in_steps(PyObject *node);

#endif
