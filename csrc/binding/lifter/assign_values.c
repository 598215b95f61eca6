/* Decides what memory each output of a lifted node is given. An output needs real values only if
 * some node saved it or it is a root, and those almost always agree. */
#include "binding/lifter/graph.h"

int gw_visit_operands(gw_graph *graph, uint32_t node, PyObject *nested, gw_operand_visitor visit) {
    if (Py_TYPE(nested) == gw_state.types.operand) {
        return visit(graph, node, (gw_operand *)nested);
    }
    if (PyDict_Check(nested)) {
        PyObject *value = NULL;
        for (Py_ssize_t position = 0; PyDict_Next(nested, &position, NULL, &value);) {
            GW_CHECK(gw_visit_operands(graph, node, value, visit));
        }
        return 0;
    }
    const bool is_list = PyList_Check(nested);
    if (!is_list && !PyTuple_Check(nested)) {
        return 0;
    }
    const Py_ssize_t count = is_list ? PyList_Size(nested) : PyTuple_Size(nested);
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *item = is_list ? PyList_GetItem(nested, i) : PyTuple_GetItem(nested, i);
        GW_CHECK(gw_visit_operands(graph, node, item, visit));
    }
    return 0;
}

static int visit_all(gw_graph *graph, gw_operand_visitor visit) {
    for (uint32_t i = 0; i < graph->nodes.count; i++) {
        const gw_node *node = &graph->nodes.items[i];
        const bool is_lifted = node->kind == GW_NODE_LIFTED;
        GW_CHECK_NODE(graph, i, is_lifted ? gw_visit_operands(graph, i, node->lifted, visit) : 0);
    }
    return 0;
}

/* A node saves the very result that it is given, so its own need comes first. */
static int claim_for_node(gw_graph *graph, uint32_t index, gw_operand *operand) {
    const gw_node *node = &graph->nodes.items[index];
    GW_RAISE_IF(
        operand->output >= (int)node->output_count || operand->edge >= (int)node->edge_count ||
            (operand->edge >= 0 && gw_node_edge(graph, index, operand->edge).node == GW_NO_INDEX) ||
            (operand->value != Py_None && !gw_is_tensor(operand->value)),
        gw_state.errors.graph, "its op does not match its edges and outputs");
    if (operand->output >= 0 && operand->value != Py_None) {
        gw_output *output = gw_edge_output(graph, (gw_edge){index, (uint32_t)operand->output});
        gw_replace(&output->values, Py_NewRef(operand->value));
    }
    return 0;
}

/* Returns 1 if the edge's output will be the tensor in this row. */
static int claim_for_row(gw_graph *graph, gw_edge edge, uint32_t row) {
    gw_output *output = gw_edge_output(graph, edge);
    if (output == NULL || output->root != GW_NO_INDEX) {
        return output != NULL && output->root == row;
    }
    output->root = row;
    PyObject *tensor = graph->encoder->entries.items[row].tensor;
    const bool hollow = graph->encoder->sources.items[row].hollow;
    const int same = output->values == NULL || hollow ? output->values == NULL
                                                      : gw_same_memory(output->values, tensor);
    if (same > 0) {
        gw_replace(&output->values, Py_NewRef(tensor));
        output->row = row;
    }
    return same < 0 ? -1 : 1;
}

static int claim_for_consumer(gw_graph *graph, uint32_t node, gw_operand *operand) {
    gw_output *output =
        operand->edge < 0 ? NULL : gw_edge_output(graph, gw_node_edge(graph, node, operand->edge));
    if (output == NULL) {
        return 0;
    }
    if (operand->value == Py_None) {
        if (output->strides == NULL && operand->strides != Py_None) {
            output->strides = Py_NewRef(operand->strides);
        }
        return 0;
    }
    const bool hollow =
        output->row != GW_NO_INDEX && graph->encoder->sources.items[output->row].hollow;
    const int takes =
        hollow ? gw_same_memory(output->values, operand->value) : output->values == NULL;
    if (takes > 0) {
        gw_replace(&output->values, Py_NewRef(operand->value));
        output->row = GW_NO_INDEX;
    }
    return takes;
}

static bool is_base(const gw_graph *graph, gw_edge edge, PyObject *base, gw_edge base_edge) {
    const gw_node *node = &graph->nodes.items[edge.node];
    if (node->kind == GW_NODE_LEAF) {
        return graph->encoder->entries.items[node->row].tensor == base;
    }
    return edge.node == base_edge.node && edge.output == base_edge.output;
}

/* Whether only view ops lie between a root and its base. With `mark`, they are to make views. */
static bool follow_views(gw_graph *graph, gw_edge edge, PyObject *base, gw_edge base_edge,
                         bool mark) {
    while (edge.node != GW_NO_INDEX && !is_base(graph, edge, base, base_edge)) {
        gw_node *node = &graph->nodes.items[edge.node];
        if (node->kind != GW_NODE_LIFTED || !(node->op_flags & GW_LIFTED_VIEW)) {
            return false;
        }
        node->makes_views |= mark;
        edge = gw_node_edge(graph, edge.node, 0);
    }
    return edge.node != GW_NO_INDEX;
}

/* A root that shares memory with another root or with a leaf has to be a view of its base again. */
static int link_to_base(gw_graph *graph, gw_root *root) {
    const gw_tensor *tensor = &graph->encoder->tables.tensors.items[root->row];
    GW_OWNED *base = GW_GET(graph->encoder->entries.items[root->row].tensor, _base);
    GW_REQUIRE(base);
    gw_observed_edge seen = {0};
    GW_CHECK(base == Py_None ? 0 : gw_observe_edge(base, &seen));
    const bool base_is_leaf = seen.edge != GW_NO_EDGE && seen.node == NULL;
    Py_XDECREF(seen.node);
    root->needs_base = base_is_leaf || (tensor->flags & (GW_TENSOR_HAS_BASE | GW_TENSOR_FROZEN));
    if (!root->needs_base || graph->recorder != NULL) {
        return 0;
    }
    const gw_edge base_edge = gw_known_edge(graph, seen.node_key, seen.output);
    int linked = (base_is_leaf || (tensor->flags & GW_TENSOR_HAS_BASE)) &&
                 follow_views(graph, root->edge, base, base_edge, false);
    if (linked && !base_is_leaf) {
        linked = claim_for_row(graph, base_edge, tensor->base);
        GW_CHECK(linked);
    }
    root->freezes = !linked || !follow_views(graph, root->edge, base, base_edge, true);
    return 0;
}

int gw_assign_values(gw_graph *graph) {
    GW_CHECK(visit_all(graph, claim_for_node));
    for (size_t i = 0; i < graph->roots.count; i++) {
        GW_CHECK(link_to_base(graph, &graph->roots.items[i]));
    }
    for (size_t i = 0; i < graph->roots.count; i++) {
        GW_CHECK(claim_for_row(graph, graph->roots.items[i].edge, graph->roots.items[i].row));
    }
    return visit_all(graph, claim_for_consumer);
}
