/* What all passes over a graph share: failing, and noting where ops came from. */
#include "binding/lifter/graph.h"

int gw_give_up_record(gw_graph *graph, const char *problem) {
    graph->problem = problem;
    PyErr_SetString(gw_state.errors.graph, problem);
    return -1;
}

int gw_raise_for_node(const gw_graph *graph, uint32_t node) {
    GW_REQUIRE(graph->problem == NULL);
    GW_OWNED *cause = gw_take_exception();
    return gw_raise_object(GW_INVOKE(graph->callbacks, LifterCallbacks, explain,
                                     graph->nodes.items[node].object, cause));
}

int gw_note_source(gw_graph *graph, PyObject *source) {
    GW_OWNED *owned = source;
    GW_REQUIRE(owned);
    return graph->sources == Py_None ? 0 : gw_set_row(graph->sources, graph->ops.op_count, owned);
}

void gw_graph_release(gw_graph *graph) {
    for (size_t i = 0; i < graph->nodes.count; i++) {
        Py_XDECREF(graph->nodes.items[i].object);
        Py_XDECREF(graph->nodes.items[i].metadata);
        Py_XDECREF(graph->nodes.items[i].lifted);
    }
    for (size_t i = 0; i < graph->outputs.count; i++) {
        Py_XDECREF(graph->outputs.items[i].values);
        Py_XDECREF(graph->outputs.items[i].strides);
    }
    Py_XDECREF(graph->node_types);
    Py_XDECREF(graph->hook_places);
    GW_RELEASE(graph->nodes);
    GW_RELEASE(graph->edges);
    GW_RELEASE(graph->outputs);
    GW_RELEASE(graph->roots);
    GW_RELEASE(graph->splices);
    GW_RELEASE(graph->schedule);
    GW_RELEASE(graph->stack);
    gw_map_release(&graph->node_indices);
    gw_map_release(&graph->replayed_edges);
    gw_op_writer_release(&graph->ops);
}
