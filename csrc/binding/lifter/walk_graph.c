/* Finds the nodes of a graph, without recursion. */
#include "binding/lifter/graph.h"

static const gw_edge no_edge = {GW_NO_INDEX, 0};

static int find_edge(gw_graph *graph, PyObject *object, uint32_t output, gw_edge *edge);

static uint64_t order_of(const gw_graph *graph, uint64_t sequence) {
    /* Splices are made one after another, so their ranges are in order. */
    const gw_splice *splices = graph->splices.items;
    const size_t next = GW_FIRST_WHERE(i, graph->splices.count, splices[i].end > sequence);
    const bool is_inside = next < graph->splices.count && splices[next].start <= sequence;
    return is_inside ? splices[next].order : sequence;
}

/* `pairs` is a tuple like `next_functions`. Following one may add the edges of a splice. */
static int add_edges(gw_graph *graph, uint32_t node, PyObject *pairs) {
    const Py_ssize_t count = PyTuple_Size(pairs);
    GW_CHECK(count);
    const uint32_t first = (uint32_t)graph->edges.count;
    GW_REQUIRE_MEMORY(GW_EXTEND(graph->edges, (size_t)count));
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *next = NULL;
        uint32_t output = 0;
        gw_edge edge;
        GW_CHECK(gw_split_edge(PyTuple_GetItem(pairs, i), &next, &output));
        GW_CHECK(find_edge(graph, next, output, &edge));
        graph->edges.items[first + i] = edge;
        gw_output *consumed = gw_edge_output(graph, edge);
        if (consumed != NULL) {
            consumed->consumed = true;
        }
    }
    graph->nodes.items[node].first_edge = first;
    graph->nodes.items[node].edge_count = (uint32_t)count;
    return 0;
}

/* Returns 1 if Python has another graph to take this custom node's place. */
static int splice(gw_graph *graph, uint32_t node) {
    gw_splice range = {.order = graph->nodes.items[node].order};
    GW_CHECK(gw_next_sequence(&range.start));
    GW_OWNED *pairs =
        GW_INVOKE(graph->callbacks, LifterCallbacks, splice, graph->nodes.items[node].object);
    GW_REQUIRE(pairs);
    if (pairs == Py_None) {
        return 0;
    }
    GW_CHECK(gw_next_sequence(&range.end));
    GW_APPEND(item, graph->splices)
    *item = range;
    graph->nodes.items[node].kind = GW_NODE_SPLICED;
    return add_edges(graph, node, pairs) < 0 ? -1 : 1;
}

static int add_leaf(gw_graph *graph, gw_node *node) {
    node->kind = GW_NODE_LEAF;
    GW_OWNED *leaf = GW_GET(node->object, variable);
    GW_REQUIRE(leaf);
    GW_CHECK(gw_add_leaf(graph->encoder, leaf, &node->row));
    const uint32_t flags = graph->encoder->tables.tensors.items[node->row].flags;
    GW_RAISE_IF(flags & GW_TENSOR_HISTORY, gw_state.errors.graph,
                "an in-place op has given its leaf a history");
    node->frozen = !(flags & GW_TENSOR_REQUIRES_GRAD);
    GW_GIVE_UP_IF(node->frozen && graph->recorder != NULL, graph,
                  "a leaf was frozen after its use");
    return 0;
}

static int add_outputs(gw_graph *graph, gw_node *node) {
    node->kind = GW_NODE_LIFTED;
    GW_REQUIRE(node->metadata = GW_GET(node->object, _input_metadata));
    const Py_ssize_t count = PySequence_Size(node->metadata);
    GW_CHECK(count);
    node->first_output = (uint32_t)graph->outputs.count;
    node->output_count = (uint32_t)count;
    for (Py_ssize_t i = 0; i < count; i++) {
        GW_APPEND(output, graph->outputs)
        *output = (gw_output){.row = GW_NO_INDEX, .root = GW_NO_INDEX, .value = GW_NO_INDEX};
    }
    return 0;
}

static int classify(gw_graph *graph, uint32_t index) {
    gw_node *node = &graph->nodes.items[index];
    const int may_have_hooks = gw_node_has_any(node->object, gw_state.node_layout.hook_places);
    GW_CHECK(may_have_hooks);
    if (may_have_hooks) {
        GW_CHECK(
            gw_discard(GW_INVOKE(graph->callbacks, LifterCallbacks, check_hooks, node->object)));
    }
    if (gw_is_accumulator(node->object)) {
        return add_leaf(graph, node);
    }
    if (graph->recorder != NULL && gw_map_get(&graph->recorder->nodes, node->key) != GW_NO_INDEX) {
        node->kind = GW_NODE_RECORDED;
        return 0;
    }
    const int spliced = gw_is_native(node->object) ? 0 : splice(graph, index);
    return spliced != 0 ? spliced : add_outputs(graph, &graph->nodes.items[index]);
}

static gw_edge edge_at(const gw_graph *graph, uint32_t index, uint32_t output) {
    if (index == GW_NO_INDEX) {
        return no_edge;
    }
    const gw_node *node = &graph->nodes.items[index];
    if (node->kind == GW_NODE_SPLICED) {
        return output < node->edge_count ? gw_node_edge(graph, index, output) : no_edge;
    }
    const bool exists = node->kind != GW_NODE_LIFTED || output < node->output_count;
    return exists ? (gw_edge){index, output} : no_edge;
}

static int find_edge(gw_graph *graph, PyObject *object, uint32_t output, gw_edge *edge) {
    *edge = no_edge;
    if (object == Py_None) {
        return 0;
    }
    uint64_t sequence = 0;
    GW_CHECK(gw_node_sequence(object, &sequence));
    const gw_key key = gw_node_key(object, sequence);
    uint32_t index = gw_map_get(&graph->node_indices, key);
    if (index == GW_NO_INDEX) {
        index = (uint32_t)graph->nodes.count;
        GW_APPEND(node, graph->nodes)
        *node = (gw_node){.object = Py_NewRef(object),
                          .key = key,
                          .order = order_of(graph, sequence),
                          .sequence = sequence};
        GW_CHECK(gw_remember(&graph->node_indices, key, index));
        GW_CHECK(index < GW_SHALLOW_GRAPH ? 0 : gw_free_in_steps(object));
        GW_CHECK_NODE(graph, index, classify(graph, index));
    }
    *edge = edge_at(graph, index, output);
    if (edge->node == GW_NO_INDEX) {
        PyErr_SetString(gw_state.errors.graph, "it lacks an output that another node uses");
        return gw_raise_for_node(graph, index);
    }
    gw_output *used = gw_edge_output(graph, *edge);
    if (used != NULL) {
        used->used = true;
    }
    return 0;
}

gw_edge gw_known_edge(const gw_graph *graph, gw_key node, uint32_t output) {
    const uint32_t index =
        node == GW_NO_EDGE ? GW_NO_INDEX : gw_map_get(&graph->node_indices, node);
    const gw_edge edge = edge_at(graph, index, output);
    const gw_output *lifted = gw_edge_output(graph, edge);
    return lifted == NULL || lifted->used ? edge : no_edge;
}

static int add_root(gw_graph *graph, uint32_t row) {
    uint32_t output = 0;
    gw_edge edge;
    GW_OWNED *node = gw_edge_of(graph->encoder->entries.items[row].tensor, &output);
    GW_REQUIRE(node);
    GW_CHECK(find_edge(graph, node, output, &edge));
    GW_APPEND(root, graph->roots)
    *root = (gw_root){.row = row, .edge = edge};
    return 0;
}

int gw_walk_graph(gw_graph *graph) {
    const gw_encoder *encoder = graph->encoder;
    const size_t row_count = encoder->entries.count;
    for (uint32_t row = 0; row < row_count; row++) {
        if (encoder->entries.items[row].is_root &&
            (encoder->tables.tensors.items[row].flags & GW_TENSOR_HISTORY)) {
            GW_CHECK(add_root(graph, row));
        }
    }
    for (uint32_t i = 0; i < graph->nodes.count; i++) {
        const gw_node *node = &graph->nodes.items[i];
        if (node->kind == GW_NODE_LIFTED || node->kind == GW_NODE_RECORDED) {
            GW_OWNED *pairs = GW_GET(node->object, next_functions);
            GW_REQUIRE(pairs);
            GW_CHECK(add_edges(graph, i, pairs));
        }
    }
    return 0;
}
