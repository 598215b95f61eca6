/* Writes the recorded ops that a graph needs, with the lifted nodes in their places among them. */
#include "binding/lifter/graph.h"

typedef struct {
    gw_graph *graph;
    gw_recorder *recorder;
    gw_selection selection;
    GW_ARRAY(uint32_t) root_slots; /* For each root: its slot, if it is replayed. */
    gw_map replayed_storages;      /* Those that replay makes anew for a root. */
    bool *needs_edge;
} writer;

static PyObject *tensor_at(const writer *self, uint32_t row) {
    return self->graph->encoder->entries.items[row].tensor;
}

static uint32_t known_slot(const writer *self, PyObject *tensor) {
    const uint32_t slot = gw_find_slot(self->recorder, tensor);
    const bool known =
        slot != GW_NO_INDEX && self->recorder->slots.items[slot].value != GW_NO_INDEX;
    return known ? slot : GW_NO_INDEX;
}

/* A root counts as one more use of its tensor. */
static int add_root_slot(writer *self, const gw_root *root) {
    const uint32_t row = root->row;
    PyObject *tensor = tensor_at(self, row);
    GW_APPEND(slot, self->root_slots)
    *slot = known_slot(self, tensor);
    if (*slot == GW_NO_INDEX) {
        return 0;
    }
    /* A view's new node that lifted nodes lead to has its place among those, not in replay. */
    const gw_output *output = gw_edge_output(self->graph, root->edge);
    if (output != NULL && output->consumed) {
        self->recorder->slots.items[*slot].edge = GW_UNKNOWN_EDGE;
    }
    if (gw_use_tensor(self->recorder, tensor, true, slot) < 0) {
        GW_CHECK(gw_invalidate_log(self->recorder));
        return gw_give_up_record(self->graph, "a tensor was changed in a way that it did not see");
    }
    const gw_value *value = &self->recorder->values.items[self->recorder->slots.items[*slot].value];
    const gw_memory *memory = &self->recorder->memories.items[value->memory];
    const uint64_t address = self->graph->encoder->sources.items[row].storage_address;
    const bool is_new = address != 0 && (memory->input == GW_NO_INDEX || memory->written);
    return is_new ? gw_remember(&self->replayed_storages, address, 0) : 0;
}

static bool lies_in_replayed_storage(const writer *self, uint32_t row) {
    const uint64_t address = self->graph->encoder->sources.items[row].storage_address;
    return address != 0 && gw_map_get(&self->replayed_storages, address) != GW_NO_INDEX;
}

/* A tensor with no history that shares a replayed root's memory is replayed too. */
static int add_aliases(writer *self) {
    gw_graph *graph = self->graph;
    for (uint32_t row = 0; row < graph->encoder->entries.count; row++) {
        const uint32_t flags = graph->encoder->tables.tensors.items[row].flags;
        if (!graph->encoder->entries.items[row].is_root || (flags & GW_TENSOR_HISTORY) ||
            !lies_in_replayed_storage(self, row)) {
            continue;
        }
        GW_GIVE_UP_IF(flags & (GW_TENSOR_REQUIRES_GRAD | GW_TENSOR_PARAMETER), graph,
                      "a leaf shares its memory with a recorded result");
        GW_APPEND(root, graph->roots)
        *root = (gw_root){.row = row, .edge = {GW_NO_INDEX, 0}};
        GW_CHECK(add_root_slot(self, root));
    }
    return 0;
}

static int choose_roots(writer *self) {
    gw_graph *graph = self->graph;
    for (size_t i = 0; i < graph->roots.count; i++) {
        GW_CHECK(add_root_slot(self, &graph->roots.items[i]));
    }
    GW_CHECK(add_aliases(self));
    for (size_t i = 0; i < self->root_slots.count; i++) {
        const gw_root *root = &graph->roots.items[i];
        const uint32_t slot = self->root_slots.items[i];
        int holds = !root->needs_base;
        if (slot == GW_NO_INDEX) {
            holds = holds && !lies_in_replayed_storage(self, root->row);
        } else if (root->needs_base) {
            holds = gw_base_is_replayed(self->recorder, slot, tensor_at(self, root->row));
            GW_CHECK(holds);
        }
        GW_GIVE_UP_IF(!holds, graph, "it did not see how two of the tensors share memory");
    }
    return 0;
}

static void select_edge(writer *self, gw_edge edge) {
    const gw_node *node = edge.node == GW_NO_INDEX ? NULL : &self->graph->nodes.items[edge.node];
    if (node != NULL && node->kind == GW_NODE_RECORDED) {
        const uint32_t index =
            gw_map_get(&self->recorder->edge_indices, gw_edge_key(node->key, edge.output));
        if (index != GW_NO_INDEX) {
            self->needs_edge[index] = true;
        }
    }
}

/* Replay must ask for a view's new node where the sender did, even if that was for an op that is
 * dropped. Until then, a view that had no history passes for a leaf, and no op may write to it. */
static bool is_needed_renewal(const writer *self, const gw_replayed_edge *edge) {
    return edge->renewed != GW_NO_EDGE &&
           (self->selection.needs_value[edge->value] ||
            gw_known_edge(self->graph, edge->renewed, 0).node != GW_NO_INDEX);
}

static void select_ops(void *context) {
    writer *self = context;
    const gw_graph *graph = self->graph;
    const gw_recorder *recorder = self->recorder;
    memset(self->needs_edge, 0, recorder->edges.count * sizeof(bool));
    for (size_t i = 0; i < graph->roots.count; i++) {
        const uint32_t slot = self->root_slots.items[i];
        if (slot == GW_NO_INDEX) {
            select_edge(self, graph->roots.items[i].edge);
        } else {
            gw_select_value(&self->selection, recorder->slots.items[slot].value);
        }
    }
    for (size_t i = 0; i < graph->schedule.count; i++) {
        const gw_node *node = graph->schedule.items[i];
        for (uint32_t j = 0; j < node->edge_count; j++) {
            select_edge(self, graph->edges.items[node->first_edge + j]);
        }
    }
    size_t edge = recorder->edges.count;
    for (size_t position = recorder->ops.count; position > 0; position--) {
        for (; edge > 0 && recorder->edges.items[edge - 1].position == position; edge--) {
            const gw_replayed_edge *replayed = &recorder->edges.items[edge - 1];
            self->needs_edge[edge - 1] |= is_needed_renewal(self, replayed);
            if (self->needs_edge[edge - 1]) {
                gw_select_value(&self->selection, replayed->value);
            }
        }
        const gw_logged_op *op = &recorder->ops.items[position - 1];
        if (gw_select_op(&self->selection, position - 1) && op->name == NULL) {
            select_edge(self, gw_known_edge(graph, op->node, op->output));
        }
    }
}

/* Gives up the record if memory that the selected ops use was later overwritten in a way that
 * replay will not repeat. A node may have saved that memory, and only lifting sends what it holds
 * now. */
static int check_later_writes(writer *self) {
    const gw_recorder *recorder = self->recorder;
    bool overwritten = false;
    for (size_t i = 0; i < recorder->ops.count; i++) {
        overwritten |= !self->selection.needs_op[i] &&
                       gw_writes_needed_memory(&self->selection, &recorder->ops.items[i]);
    }
    for (size_t i = 0; i < recorder->memories.count; i++) {
        const gw_memory *memory = &recorder->memories.items[i];
        GW_GIVE_UP_IF(self->selection.needs_memory[i] && memory->is_recomputed, self->graph,
                      "a checkpoint changed the state that it reads");
        /* An input that no op wrote to has a fingerprint to vouch for it. */
        overwritten |= self->selection.needs_memory[i] && memory->exposed &&
                       (memory->input == GW_NO_INDEX || memory->written);
    }
    for (size_t i = 0; recorder->stopped && i < recorder->slots.count; i++) {
        const gw_slot *slot = &recorder->slots.items[i];
        if (slot->value == GW_NO_INDEX) {
            continue;
        }
        const uint32_t memory = recorder->values.items[slot->value].memory;
        const bool is_input = recorder->memories.items[memory].input != GW_NO_INDEX;
        if (self->selection.needs_memory[memory] &&
            (!is_input || recorder->memories.items[memory].written)) {
            int64_t version = 0;
            GW_CHECK(gw_slot_version(slot, &version));
            overwritten |= version >= 0 && version != slot->version;
        }
    }
    GW_GIVE_UP_IF(overwritten, self->graph,
                  "a tensor was overwritten after its use or through .data, or shared with NumPy");
    return 0;
}

static int check_unchanged(const writer *self, const gw_value *input) {
    const int same = gw_input_is_unchanged(input);
    if (same != 0) {
        return same;
    }
    /* A batch that was refilled in place has a new version, so lifting will find out whether a node
     * saved it. Any other change is an error: autograd cannot see a write that moved no version,
     * and the reader of a weight expects the values that the pass used. */
    int64_t version = 0;
    GW_CHECK(gw_version_of(input->tensor, &version));
    const bool is_weight =
        input->is_leaf || (PyObject *)Py_TYPE(input->tensor) == gw_state.torch.Parameter;
    GW_GIVE_UP_IF(version != input->version && !is_weight, self->graph,
                  "an input was overwritten after the recording");
    return gw_raise_object(
        GW_INVOKE(self->graph->callbacks, LifterCallbacks, explain_change, input->tensor));
}

static int add_input(writer *self, const gw_value *input, gw_token *term) {
    gw_encoder *encoder = self->graph->encoder;
    /* A leaf that no gradient reaches is not in the graph, and travels as a constant. */
    const uint32_t row =
        input->is_leaf ? gw_map_get(&encoder->identities, (uintptr_t)input->tensor) : GW_NO_INDEX;
    *term = gw_tensor_term(row);
    PyObject *values = input->snapshot != NULL ? input->snapshot : input->tensor;
    return row == GW_NO_INDEX ? gw_add_constant(encoder, values, input->role, term) : 0;
}

/* Checks that the needed inputs still have their values. Also tells folding where gradients go, and
 * which inputs cost nothing more to send. */
static int check_and_mark_inputs(writer *self) {
    const gw_recorder *recorder = self->recorder;
    const gw_encoder *encoder = self->graph->encoder;
    for (size_t i = 0; i < recorder->values.count; i++) {
        const gw_value *input = &recorder->values.items[i];
        if (!self->selection.needs_value[i] || input->tensor == NULL || input->snapshot != NULL) {
            continue;
        }
        GW_CHECK(check_unchanged(self, input));
        const uintptr_t key = (uintptr_t)input->tensor;
        if (gw_map_get(&encoder->identities, key) != GW_NO_INDEX) {
            self->selection.marks[i] = input->is_leaf ? GW_MARK_GRADIENT : GW_MARK_TRAVELS;
        } else if (gw_map_get(&encoder->gradless, key) != GW_NO_INDEX) {
            /* These are the weights that are sent by reference. */
            self->selection.marks[i] = GW_MARK_TRAVELS;
        } else {
            const int named = gw_to_truth(
                GW_INVOKE(self->graph->callbacks, LifterCallbacks, is_named, input->tensor));
            GW_CHECK(named);
            self->selection.marks[i] = named ? GW_MARK_NAMED : 0;
        }
    }
    for (size_t i = 0; i < recorder->ops.count; i++) {
        const gw_logged_op *op = &recorder->ops.items[i];
        if (op->name == NULL &&
            gw_known_edge(self->graph, op->node, op->output).node != GW_NO_INDEX) {
            self->selection.marks[op->first_result] = GW_MARK_GRADIENT;
        }
    }
    return 0;
}

/* Selects the ops again, with results in place of the inputs that hold more. */
static int add_folded_values(writer *self) {
    gw_selection *selection = &self->selection;
    gw_encoder *encoder = self->graph->encoder;
    const int folds = gw_choose_folds(selection, select_ops, self);
    GW_CHECK(folds);
    GW_GIVE_UP_IF(gw_has_stuck_fold(selection), self->graph,
                  "an op wrote to a part of its input's data");
    if (folds == 0) {
        return 0;
    }
    GW_OWNED *folded = gw_compute_folds(selection);
    GW_REQUIRE(folded);
    Py_ssize_t next = 0;
    for (uint32_t i = 0; i < self->recorder->values.count; i++) {
        if (gw_needs_fold(selection, i)) {
            PyObject *tensor = PyTuple_GetItem(folded, next++);
            GW_REQUIRE(tensor);
            GW_CHECK(gw_add_constant(encoder, tensor, GW_ROLE_INPUT, &selection->terms[i]));
        }
    }
    return 0;
}

static int emit_rebinding(writer *self, const gw_logged_op *op) {
    gw_cursor cursor = gw_cursor_over(gw_terms_of(self->recorder, op));
    const gw_token values = self->selection.terms[gw_take_token(&cursor).number];
    gw_token *result = &self->selection.terms[op->first_result];
    const gw_edge edge = gw_known_edge(self->graph, op->node, op->output);
    if (edge.node == GW_NO_INDEX) {
        *result = values;
        return gw_emit_builtin(self->graph, "aten::detach", result, NULL);
    }
    GW_CHECK(gw_emit_edge(self->graph, edge, result));
    return gw_emit_builtin(self->graph, "gw::attach", result, &values);
}

/* A later in-place op may give the value another edge, so this one gets a tensor of its own. */
static int keep_edge(writer *self, size_t index) {
    const gw_replayed_edge *edge = &self->recorder->edges.items[index];
    GW_CHECK(edge->renewed != GW_NO_EDGE ? gw_emit_nodes_before(self->graph, edge->sequence) : 0);
    gw_token kept = self->selection.terms[edge->value];
    GW_CHECK(gw_emit_builtin(self->graph, "gw::attach", &kept, &kept));
    return gw_remember(&self->graph->replayed_edges, index + 1, (uint32_t)kept.number);
}

static int emit_ops(writer *self) {
    const gw_recorder *recorder = self->recorder;
    size_t edge = 0;
    for (size_t i = 0; i < recorder->ops.count; i++) {
        const gw_logged_op *op = &recorder->ops.items[i];
        if (self->selection.needs_op[i]) {
            GW_CHECK(gw_emit_nodes_before(self->graph, op->sequence));
            if (op->name != NULL && op->module_trace_op > 0) {
                GW_CHECK(
                    gw_note_source(self->graph, PyLong_FromUnsignedLong(op->module_trace_op - 1)));
            }
            GW_CHECK(op->name == NULL ? emit_rebinding(self, op)
                                      : gw_copy_op(&self->selection, op, &self->graph->ops));
        }
        for (; edge < recorder->edges.count && recorder->edges.items[edge].position == i + 1;
             edge++) {
            GW_CHECK(self->needs_edge[edge] ? keep_edge(self, edge) : 0);
        }
    }
    return gw_emit_nodes_before(self->graph, UINT64_MAX);
}

/* A view that was made under no_grad requires grad and has no edge. So an op on it makes a node
 * that leads to no leaf, and in replay, where the view is a constant, makes none. The walk found
 * most nodes before those that they lead to, so few passes are needed. */
static void find_dead_ends(gw_graph *graph) {
    for (bool found = true; found;) {
        found = false;
        for (uint32_t i = (uint32_t)graph->nodes.count; i-- > 0;) {
            gw_node *node = &graph->nodes.items[i];
            bool is_new = node->kind != GW_NODE_LEAF && !node->is_dead_end;
            for (uint32_t j = 0; is_new && j < node->edge_count; j++) {
                const uint32_t next = gw_node_edge(graph, i, j).node;
                is_new = next == GW_NO_INDEX || graph->nodes.items[next].is_dead_end;
            }
            node->is_dead_end |= is_new;
            found |= is_new;
        }
    }
}

static int emit_roots(writer *self) {
    gw_graph *graph = self->graph;
    find_dead_ends(graph);
    for (size_t i = 0; i < graph->roots.count; i++) {
        gw_root *root = &graph->roots.items[i];
        const uint32_t slot = self->root_slots.items[i];
        if (slot == GW_NO_INDEX) {
            GW_CHECK(gw_emit_lifted_root(graph, root));
        } else {
            root->term = self->selection.terms[self->recorder->slots.items[slot].value];
        }
        if (root->edge.node != GW_NO_INDEX && graph->nodes.items[root->edge.node].is_dead_end) {
            GW_CHECK(gw_emit_builtin(graph, "gw::dead_end", &root->term, NULL));
        }
    }
    return 0;
}

static void release_writer(writer *self) {
    gw_selection_release(&self->selection);
    GW_RELEASE(self->root_slots);
    gw_map_release(&self->replayed_storages);
    free(self->needs_edge);
}

int gw_emit_record(gw_graph *graph) {
    gw_recorder *recorder = graph->recorder;
    GW_CLEANUP(release_writer) writer self = {.graph = graph, .recorder = recorder};
    GW_CHECK(choose_roots(&self));
    GW_CHECK(gw_selection_init(&self.selection, recorder));
    GW_REQUIRE_MEMORY(self.needs_edge = gw_allocate(recorder->edges.count, sizeof(bool)));
    select_ops(&self);
    GW_CHECK(check_later_writes(&self));
    GW_CHECK(check_and_mark_inputs(&self));
    GW_CHECK(add_folded_values(&self));
    for (size_t i = 0; i < recorder->values.count; i++) {
        if (self.selection.needs_value[i] && recorder->values.items[i].tensor != NULL) {
            GW_CHECK(add_input(&self, &recorder->values.items[i], &self.selection.terms[i]));
        }
    }
    GW_CHECK(emit_ops(&self));
    return emit_roots(&self);
}
