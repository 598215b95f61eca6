/* Writes lifted nodes as ops. */
#include "binding/lifter/graph.h"

/* Turns `term` into a tensor with the same edge, and the memory of `values`. */
static int attach(gw_graph *graph, gw_token *term, gw_token values) {
    return gw_emit_builtin(graph, "gw::attach", term, &values);
}

/* Zeros with the shape, dtype and device that gradients on this edge have. */
static int zeros_term(gw_graph *graph, gw_edge edge, PyObject *strides, gw_token *term) {
    const gw_node *node = &graph->nodes.items[edge.node];
    GW_OWNED *all =
        node->metadata != NULL ? Py_NewRef(node->metadata) : GW_GET(node->object, _input_metadata);
    GW_REQUIRE(all);
    GW_OWNED *metadata = PySequence_GetItem(all, edge.output);
    GW_REQUIRE(metadata);
    GW_OWNED *sizes = GW_GET(metadata, shape);
    GW_OWNED *dtype = sizes == NULL ? NULL : GW_GET(metadata, dtype);
    GW_OWNED *device = dtype == NULL ? NULL : GW_GET(metadata, device);
    GW_REQUIRE(device);
    return gw_add_zeros(graph->encoder, sizes, strides, dtype, device, term);
}

static int output_term(gw_graph *graph, gw_edge edge, gw_token *term) {
    const gw_output *output = gw_edge_output(graph, edge);
    if (output->row != GW_NO_INDEX) {
        *term = gw_tensor_term(output->row);
        return 0;
    }
    if (output->values != NULL) {
        return gw_add_constant(graph->encoder, output->values, GW_ROLE_SAVED, term);
    }
    return zeros_term(graph, edge, output->strides != NULL ? output->strides : Py_None, term);
}

/* For a tensor that has no history and whose values no gradient uses. The op may ask for the size
 * of any of its first or last three dimensions. */
static int blank_term(gw_graph *graph, const gw_operand *operand, gw_token *term) {
    GW_OWNED *sizes =
        operand->sizes != Py_None ? Py_NewRef(operand->sizes) : Py_BuildValue("iii", 1, 1, 1);
    GW_REQUIRE(sizes);
    PyObject *dtype =
        operand->dtype != Py_None ? operand->dtype : gw_state.torch.dtypes[GW_FLOAT32];
    return gw_add_zeros(graph->encoder, sizes, Py_None, dtype, gw_state.torch.CPU, term);
}

/* The term for an edge whose node is not a lifted one that is still to be emitted. */
static int edge_term(gw_graph *graph, gw_edge edge, gw_token *term) {
    const gw_node *node = &graph->nodes.items[edge.node];
    if (node->kind == GW_NODE_LEAF) {
        *term = gw_tensor_term(node->row);
        return node->frozen ? gw_emit_builtin(graph, "gw::dead_end", term, NULL) : 0;
    }
    if (node->kind == GW_NODE_LIFTED) {
        *term = gw_value_term(gw_edge_output(graph, edge)->value);
        return 0;
    }
    const uint32_t index =
        gw_map_get(&graph->recorder->edge_indices, gw_edge_key(node->key, edge.output));
    const uint32_t value = gw_map_get(&graph->replayed_edges, (uint64_t)index + 1);
    GW_GIVE_UP_IF(value == GW_NO_INDEX, graph, "a node that it lacks lies between two that it has");
    *term = gw_value_term(value);
    return 0;
}

/* The tensor whose memory an edge's term has, or NULL if that is zeros or is recomputed. */
static PyObject *memory_of(const gw_graph *graph, gw_edge edge) {
    const gw_node *node = &graph->nodes.items[edge.node];
    if (node->kind == GW_NODE_LEAF) {
        return graph->encoder->entries.items[node->row].tensor;
    }
    return node->kind == GW_NODE_LIFTED ? gw_edge_output(graph, edge)->values : NULL;
}

static int has_strides(const gw_graph *graph, gw_edge edge, PyObject *strides) {
    PyObject *tensor = memory_of(graph, edge);
    const gw_output *output = gw_edge_output(graph, edge);
    if (tensor == NULL) {
        return output == NULL || output->strides == NULL
                   ? 0
                   : PyObject_RichCompareBool(output->strides, strides, Py_EQ);
    }
    gw_tensor_info info;
    GW_CHECK(gw_inspect_tensor(tensor, &info));
    if (info.layout != GW_STRIDED) {
        return 1;
    }
    GW_OWNED *actual = gw_tuple_of(info.strides, info.rank);
    return actual == NULL ? -1 : PyObject_RichCompareBool(actual, strides, Py_EQ);
}

static int has_values(const gw_graph *graph, gw_edge edge, PyObject *values) {
    const gw_output *output = gw_edge_output(graph, edge);
    PyObject *tensor = memory_of(graph, edge);
    const bool hollow = output != NULL && output->row != GW_NO_INDEX &&
                        graph->encoder->sources.items[output->row].hollow;
    return tensor == NULL || hollow ? 0 : gw_same_memory(tensor, values);
}

static int resolve_input(gw_graph *graph, uint32_t index, gw_operand *operand) {
    const gw_node *node = &graph->nodes.items[index];
    const gw_edge edge = gw_node_edge(graph, index, operand->edge);
    gw_token values;
    GW_CHECK(edge_term(graph, edge, &operand->term));
    if ((node->op_flags & GW_LIFTED_IN_PLACE) && operand->edge == 0) {
        GW_CHECK(output_term(graph, (gw_edge){index, 0}, &values));
    } else if (operand->value != Py_None) {
        const int fits = has_values(graph, edge, operand->value);
        if (fits != 0) {
            return fits;
        }
        GW_CHECK(gw_add_constant(graph->encoder, operand->value, GW_ROLE_SAVED, &values));
    } else {
        const int fits =
            operand->strides == Py_None ? 1 : has_strides(graph, edge, operand->strides);
        if (fits != 0) {
            return fits;
        }
        GW_CHECK(zeros_term(graph, edge, operand->strides, &values));
    }
    return attach(graph, &operand->term, values);
}

static int resolve_operand(gw_graph *graph, uint32_t node, gw_operand *operand) {
    if (operand->edge >= 0) {
        return resolve_input(graph, node, operand);
    }
    if (operand->output >= 0) {
        const gw_edge own = {node, (uint32_t)operand->output};
        return operand->strides != Py_None
                   ? zeros_term(graph, own, operand->strides, &operand->term)
                   : output_term(graph, own, &operand->term);
    }
    const gw_node *owner = &graph->nodes.items[node];
    PyObject *arguments = owner->op.args;
    if ((owner->op_flags & GW_LIFTED_IN_PLACE) &&
        PyTuple_GetItem(arguments, 0) == (PyObject *)operand) {
        /* It becomes the op's result, so it has to be a tensor of its own. */
        GW_CHECK(output_term(graph, (gw_edge){node, 0}, &operand->term));
        return gw_emit_builtin(graph, "aten::detach", &operand->term, NULL);
    }
    return blank_term(graph, operand, &operand->term);
}

static int put_operand(gw_term_writer *writer, PyObject *value) {
    gw_token term;
    if (Py_TYPE(value) == gw_state.types.operand) {
        term = ((gw_operand *)value)->term;
    } else if (gw_is_tensor(value)) {
        GW_CHECK(gw_add_constant(writer->context, value, GW_ROLE_SAVED, &term));
    } else {
        return 0;
    }
    gw_put_token(writer->out, term);
    return 1;
}

/* Ends the op, and gives each output the value at its place among the results. */
static int number_results(gw_graph *graph, const gw_node *node) {
    GW_SCOPED gw_objects results = {0};
    GW_CHECK(gw_flatten(node->op.results, &results));
    const uint32_t first = gw_end_op(&graph->ops, (uint32_t)results.count);
    for (uint32_t i = 0; i < results.count; i++) {
        const gw_operand *result = (gw_operand *)results.items[i];
        if (Py_TYPE(results.items[i]) == gw_state.types.operand && result->output >= 0) {
            graph->outputs.items[node->first_output + result->output].value = first + i;
        }
    }
    return 0;
}

/* The node saved other memory than a root has, as when an activation checkpoint recomputes. */
static int attach_roots(gw_graph *graph, const gw_node *node) {
    for (uint32_t i = 0; i < node->output_count; i++) {
        gw_output *output = &graph->outputs.items[node->first_output + i];
        if (output->root == GW_NO_INDEX || output->root == output->row) {
            continue;
        }
        PyObject *tensor = graph->encoder->entries.items[output->root].tensor;
        const int same = gw_same_memory(output->values, tensor);
        GW_CHECK(same);
        if (!same) {
            gw_token term = gw_value_term(output->value);
            GW_CHECK(attach(graph, &term, gw_tensor_term(output->root)));
            output->value = (uint32_t)term.number;
            output->row = output->root;
            gw_replace(&output->values, Py_NewRef(tensor));
        }
    }
    return 0;
}

static int emit_op(gw_graph *graph, uint32_t index) {
    const gw_node *node = &graph->nodes.items[index];
    GW_CHECK(gw_visit_operands(graph, index, node->lifted, resolve_operand));
    PyObject *keywords = node->op.kwargs;
    const bool given = node->op_flags & GW_LIFTED_GIVEN;
    const uint32_t flags = GW_OP_GRAD_ON | (given ? GW_OP_GIVEN : 0) |
                           (node->makes_views ? GW_OP_VIEW : 0) |
                           (keywords != Py_None ? GW_OP_KEYWORDS : 0);
    GW_CHECK(gw_note_source(graph, Py_NewRef(node->object)));
    GW_CHECK(gw_begin_op(&graph->ops, node->op.name, flags));
    gw_term_writer writer = {
        .out = &graph->ops.ops, .put_other = put_operand, .context = graph->encoder};
    GW_CHECK(gw_write_arguments(&writer, node->op.args, keywords != Py_None ? keywords : NULL));
    if (given) {
        const bool in_place = node->op_flags & GW_LIFTED_IN_PLACE;
        GW_CHECK(gw_write_term(&writer, in_place ? Py_None : node->op.results));
    }
    GW_CHECK(number_results(graph, node));
    return attach_roots(graph, node);
}

static int push_if_pending(gw_graph *graph, uint32_t index) {
    if (index != GW_NO_INDEX && graph->nodes.items[index].kind == GW_NODE_LIFTED &&
        !graph->nodes.items[index].started) {
        GW_APPEND(item, graph->stack)
        *item = index;
    }
    return 0;
}

/* Emits a node after those that it depends on. They are older, except for regenerated views and
 * nodes of other threads. */
static int emit_node(gw_graph *graph, uint32_t first) {
    GW_CHECK(push_if_pending(graph, first));
    while (graph->stack.count > 0) {
        const uint32_t index = graph->stack.items[graph->stack.count - 1];
        gw_node *node = &graph->nodes.items[index];
        if (!node->started) {
            node->started = true;
            for (uint32_t i = node->edge_count; i-- > 0;) {
                GW_CHECK(push_if_pending(graph, gw_node_edge(graph, index, i).node));
            }
            continue;
        }
        graph->stack.count--;
        GW_CHECK_NODE(graph, index, node->emitted ? 0 : emit_op(graph, index));
        node->emitted = true;
    }
    return 0;
}

int gw_emit_edge(gw_graph *graph, gw_edge edge, gw_token *term) {
    return emit_node(graph, edge.node) < 0 ? -1 : edge_term(graph, edge, term);
}

int gw_emit_nodes_before(gw_graph *graph, uint64_t sequence) {
    for (; graph->scheduled < graph->schedule.count; graph->scheduled++) {
        const gw_node *next = graph->schedule.items[graph->scheduled];
        /* Nodes that only report an error have the highest number there is. */
        if (next->order >= sequence && sequence != UINT64_MAX) {
            break;
        }
        GW_CHECK(emit_node(graph, (uint32_t)(next - graph->nodes.items)));
    }
    return 0;
}

int gw_emit_lifted_root(gw_graph *graph, gw_root *root) {
    const gw_output *output = gw_edge_output(graph, root->edge);
    GW_CHECK(gw_emit_edge(graph, root->edge, &root->term));
    if (output == NULL || output->root != root->row) {
        GW_CHECK(attach(graph, &root->term, gw_tensor_term(root->row)));
        root->freezes = root->needs_base;
    }
    return root->freezes ? gw_emit_builtin(graph, "gw::freeze", &root->term, NULL) : 0;
}
