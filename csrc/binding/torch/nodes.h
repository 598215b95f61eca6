/* Autograd's nodes and edges, as the binding tells them apart. */
#ifndef GW_BINDING_NODES_H
#define GW_BINDING_NODES_H

#include "binding/python/python.h"

/* Names a node or an edge without keeping it alive. A node's address may be reused, and its
 * sequence number recurs in other threads, so a key mixes both. */
typedef uint64_t gw_key;

enum {
    GW_NO_EDGE = 0,
    GW_UNKNOWN_EDGE = 1, /* Equal to the key of no edge. */
};

int gw_nodes_init(PyObject *module);

bool gw_is_accumulator(PyObject *node);

/* Whether a node is one that an ATen op makes, and not a custom Function's. */
bool gw_is_native(PyObject *node);

int gw_node_sequence(PyObject *node, uint64_t *sequence);

gw_key gw_node_key(PyObject *node, uint64_t sequence);
gw_key gw_edge_key(gw_key node, uint32_t output);

/* The key of the edge into a leaf's accumulator. */
gw_key gw_leaf_key(PyObject *leaf);

/* Splits an item of `next_functions`. `node` is borrowed, and None if there is no edge. */
int gw_split_edge(PyObject *pair, PyObject **node, uint32_t *output);

/* A tensor's grad_fn, which is None if it has none, and its place among that node's outputs. */
PyObject *gw_edge_of(PyObject *tensor, uint32_t *output);

/* False only if the node has never had a hook. */
bool gw_may_have_hooks(PyObject *node);

#endif
