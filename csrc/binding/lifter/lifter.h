/* The lifter: writes the backward graph under a message's tensors as an op record.
 *
 * The real graph is always walked, with or without a recorder. Each node is then a leaf, or
 * recorded, which means that replaying the recorder's log makes it again, or lifted: read back
 * as the forward op that would make it, with that op's outputs given. write_graph.c runs these
 * passes over one gw_graph:
 *
 *   walk_graph.c       finds the nodes and edges, and checks the nodes for hooks
 *   lift_node.c        reads each lifted node as an op by its type's plan, or has Python trace it
 *   assign_values.c    decides what memory each output is given; one that nothing needs is zeros
 *   schedule_nodes.c   orders the nodes as they were made, which decides the order of sums
 *   emit_lifted.c      writes the lifted nodes as ops
 *   emit_recorded.c    with a recorder, writes the logged ops, and the lifted ones among them
 *
 * If the log turns out not to explain the graph, `write_graph` returns the reason, and Python
 * starts again with a new encoder and no recorder.
 *
 * The gw_graph lives for one call. It owns its nodes and the tensors that it read from them, and
 * borrows the encoder, the recorder and Python's callbacks. No other folder calls into this one. */
#pragma once

#include "binding/python/python.h"

/* For module.c. */
int gw_lifter_init(PyObject *module);
PyObject *gw_py_write_graph(PyObject *module, PyObject *arguments);
