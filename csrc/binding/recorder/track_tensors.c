/* How the recorder follows the tensors that ops read and write. */
#include "binding/recorder/logging.h"

static int find_input_memory(gw_recorder *self, const gw_tensor_info *info, uint32_t *memory) {
    *memory =
        info->address == 0 ? GW_NO_INDEX : gw_map_get(&self->input_memories, info->storage_address);
    if (*memory == GW_NO_INDEX) {
        GW_CHECK(gw_new_memory(self, memory));
        return info->address == 0
                   ? 0
                   : gw_remember(&self->input_memories, info->storage_address, *memory);
    }
    self->memories.items[*memory].shared = true;
    GW_RAISE_IF(self->memories.items[*memory].written, gw_state.errors.graph,
                "an op overwrote memory that it shares with another input");
    return 0;
}

static int add_input(gw_recorder *self, uint32_t index, PyObject *tensor,
                     const gw_tensor_info *info, bool is_leaf) {
    uint32_t memory = 0;
    uint32_t value = 0;
    GW_CHECK(find_input_memory(self, info, &memory));
    GW_CHECK(gw_new_value(self, memory, gw_count_elements(info), &value));
    gw_slot *slot = &self->slots.items[index];
    if (slot->value != GW_NO_INDEX) {
        self->memories.items[self->values.items[slot->value].memory].has_leaf = true;
    }
    self->memories.items[memory].input = value;
    self->memories.items[memory].has_leaf |= is_leaf;
    slot->value = value;
    slot->signature = gw_tensor_signature(info);
    slot->edge = is_leaf ? gw_leaf_key(tensor) : GW_NO_EDGE;
    slot->base = GW_NO_INDEX;
    slot->generation++;
    gw_value *input = &self->values.items[value];
    input->tensor = Py_NewRef(tensor);
    input->is_leaf = is_leaf;
    input->role = slot->is_draw ? GW_ROLE_DRAW : GW_ROLE_INPUT;
    if (!self->tracing) {
        GW_REQUIRE(input->fingerprint = gw_fingerprint_of(tensor));
        GW_CHECK(gw_version_of(tensor, &input->version));
    }
    return 0;
}

/* Whatever is read from memory that no op has filled was put there through a raw pointer. ATen does
 * so with lists of integers, and extensions with their results. */
static bool was_filled_unseen(const gw_recorder *self, const gw_slot *slot, PyObject *tensor) {
    const gw_memory *memory = &self->memories.items[self->values.items[slot->value].memory];
    return memory->blank && !memory->written && tensor != self->unread;
}

static int give_value(gw_recorder *self, uint32_t index, PyObject *tensor,
                      const gw_tensor_info *info, const gw_observed_edge *seen) {
    const gw_slot *slot = &self->slots.items[index];
    const bool is_leaf = seen->edge != GW_NO_EDGE && seen->node == NULL;
    GW_RAISE_IF(slot->value != GW_NO_INDEX && slot->signature != gw_tensor_signature(info),
                gw_state.errors.graph,
                "a tensor was given other memory, as by an assignment to .data");
    if (slot->value == GW_NO_INDEX || (is_leaf && slot->edge != seen->edge) ||
        was_filled_unseen(self, slot, tensor)) {
        return add_input(self, index, tensor, info, is_leaf);
    }
    return self->stopped ? 0 : gw_check_shared_input(self, index, false);
}

static int note_argument(gw_recorder *self, uint32_t slot, const gw_tensor_info *info,
                         gw_key edge) {
    GW_APPEND(memory, self->argument_memories)
    memory->storage_address = info->storage_address;
    memory->memory = self->values.items[self->slots.items[slot].value].memory;
    if (edge != GW_NO_EDGE) {
        GW_APPEND(argument_edge, self->argument_edges)
        *argument_edge = edge;
    }
    return 0;
}

int gw_use_tensor(gw_recorder *self, PyObject *tensor, bool in_graph, uint32_t *slot) {
    *slot = gw_find_slot(self, tensor);
    GW_CHECK(*slot == GW_NO_INDEX ? gw_new_slot(self, tensor, slot) : 0);
    const gw_slot *known = &self->slots.items[*slot];
    gw_tensor_info info;
    GW_CHECK(known->value != GW_NO_INDEX ? gw_inspect_pointwise_result(tensor, &info)
                                         : gw_inspect_tensor(tensor, &info));
    const bool is_as_known = known->value != GW_NO_INDEX &&
                             known->signature == gw_tensor_signature(&info) &&
                             !was_filled_unseen(self, known, tensor);
    if (is_as_known && *slot == self->settled) {
        return note_argument(self, *slot, &info, in_graph ? known->edge : GW_NO_EDGE);
    }
    gw_observed_edge seen = {0};
    uint64_t node_class = 0;
    if (in_graph && is_as_known && gw_peek_edge(tensor, &seen, &node_class) &&
        seen.edge == known->edge) {
        GW_CHECK(self->stopped ? 0 : gw_check_shared_input(self, *slot, false));
        return note_argument(self, *slot, &info, seen.edge);
    }
    GW_CHECK(in_graph ? gw_observe_edge(tensor, &seen) : 0);
    GW_OWNED *node = seen.node;
    GW_CHECK(give_value(self, *slot, tensor, &info, &seen));
    if (in_graph && self->slots.items[*slot].edge != seen.edge) {
        GW_CHECK(gw_reconcile(self, *slot, tensor, &seen));
    }
    return note_argument(self, *slot, &info, seen.edge);
}

int gw_prepare_write(gw_recorder *self, PyObject *tensor, bool in_graph) {
    uint32_t slot = 0;
    GW_CHECK(gw_use_tensor(self, tensor, in_graph, &slot));
    const uint32_t index = self->values.items[self->slots.items[slot].value].memory;
    gw_memory *memory = &self->memories.items[index];
    GW_RAISE_IF(self->tracing && memory->input != GW_NO_INDEX, gw_state.errors.graph,
                "it writes to a tensor that it did not make");
    memory->exposed |= self->slots.items[slot].detached;
    GW_RAISE_IF(memory->has_leaf || memory->shared, gw_state.errors.graph,
                "an op overwrote a leaf, or memory that two inputs share");
    if (memory->input != GW_NO_INDEX && !memory->written) {
        gw_value *input = &self->values.items[memory->input];
        GW_REQUIRE(input->snapshot = GW_CALL(gw_state.torch.snapshot, input->tensor));
    }
    if (memory->input != GW_NO_INDEX) {
        const int recomputed = gw_to_truth(
            GW_INVOKE_NO_ARGS((PyObject *)self, RecorderCallbacks, in_activation_checkpoint));
        GW_CHECK(recomputed);
        memory->is_recomputed |= recomputed;
    }
    memory->written = true;
    GW_APPEND(write, self->writes)
    *write = index;
    return 0;
}
