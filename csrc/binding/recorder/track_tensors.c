/* How the recorder follows tensors and their memory. */
#include "binding/recorder/op_log.h"

#include "binding/torch/torch.h"
#include "kernels/kernels.h"

enum {
    CHEAP_TO_CHECK = 1 << 20
};

static int spoil(const char *problem) {
    PyErr_SetString(gw_graph_error, problem);
    return -1;
}

PyObject *gw_slot_tensor(const gw_slot *slot) {
    return PyObject_CallNoArgs(slot->reference);
}

uint32_t gw_find_slot(const gw_recorder *self, PyObject *tensor) {
    const uint32_t slot = gw_map_get(&self->slot_indices, (uintptr_t)tensor);
    if (slot == GW_NO_INDEX) {
        return slot;
    }
    /* A dead tensor's address may have gone to this one. */
    GW_OWNED *known = gw_slot_tensor(&self->slots.items[slot]);
    return known == tensor ? slot : GW_NO_INDEX;
}

int gw_new_slot(gw_recorder *self, PyObject *tensor, uint32_t *slot) {
    GW_OWNED *reference = PyWeakref_NewRef(tensor, NULL);
    GW_REQUIRE(reference);
    *slot = (uint32_t)self->slots.count;
    GW_APPEND(item, self->slots)
    *item = (gw_slot){.reference = gw_steal(&reference), .value = GW_NO_INDEX, .base = GW_NO_INDEX};
    return gw_remember(&self->slot_indices, (uintptr_t)tensor, *slot);
}

void gw_note_view(gw_slot *slot, const gw_view *view) {
    slot->signature = gw_view_signature(view);
    slot->dtype = view->dtype;
    slot->is_strided = view->layout == GW_STRIDED;
}

int gw_new_memory(gw_recorder *self, uint32_t *memory) {
    *memory = (uint32_t)self->memories.count;
    GW_APPEND(item, self->memories)
    item->input = GW_NO_INDEX;
    return 0;
}

int gw_new_value(gw_recorder *self, uint32_t memory, uint32_t *value) {
    *value = (uint32_t)self->values.count;
    GW_APPEND(item, self->values)
    item->memory = memory;
    return 0;
}

/* Version counters miss writes through `.data`, NumPy and fused optimizers. A copy would double the
 * weights, and a copy-on-write clone moves the original's memory under whoever points at it. */
static PyObject *fingerprint_of(PyObject *tensor) {
    gw_view view;
    if (gw_view_of(tensor, &view) < 0) {
        return NULL;
    }
    if (view.layout != GW_STRIDED || (view.address != 0 && !(view.on_cpu && view.dense))) {
        return GW_CALL(gw_torch.fingerprint, tensor);
    }
    uint32_t checksum = 0;
    if (view.address != 0) {
        PyThreadState *thread = gw_release_gil_for(view.extent);
        checksum = gw_crc32c(0, gw_memory_at(view.address), view.extent);
        gw_restore_gil(thread);
    }
    return PyLong_FromUnsignedLongLong(gw_mix(gw_view_signature(&view), checksum));
}

int gw_input_is_unchanged(const gw_value *input) {
    GW_OWNED *fingerprint = fingerprint_of(input->tensor);
    return fingerprint == NULL ? -1
                               : PyObject_RichCompareBool(fingerprint, input->fingerprint, Py_EQ);
}

/* torch marks a storage as not resizable when it shares the storage with NumPy. */
static int is_private(PyObject *storage) {
    GW_OWNED *owned = storage;
    return owned == NULL ? -1 : gw_to_truth(GW_CALL_METHOD(owned, resizable));
}

int gw_check_exposure(gw_recorder *self) {
    if (self->detached_storage != NULL) {
        const int private_storage = is_private(gw_steal(&self->detached_storage));
        GW_CHECK(private_storage);
        self->memories.items[self->detached_memory].exposed |= !private_storage;
    }
    return 0;
}

int gw_check_shared_input(const gw_recorder *self, uint32_t slot, bool finally) {
    const gw_value *value = &self->values.items[self->slots.items[slot].value];
    const gw_memory *memory = &self->memories.items[value->memory];
    if (self->tracing || memory->input == GW_NO_INDEX || memory->written) {
        return 0;
    }
    const gw_value *input = &self->values.items[memory->input];
    if (input->is_leaf || (finally && value != input)) {
        return 0;
    }
    gw_view view;
    GW_CHECK(gw_view_of(input->tensor, &view));
    if (view.address == 0 || (!finally && view.extent > CHEAP_TO_CHECK)) {
        return 0;
    }
    int unchanged = is_private(GW_CALL_METHOD(input->tensor, untyped_storage));
    unchanged = unchanged == 0 ? gw_input_is_unchanged(input) : unchanged;
    return unchanged == 0 ? spoil("an input was changed through NumPy") : unchanged;
}

static int find_input_memory(gw_recorder *self, const gw_view *view, uint32_t *memory) {
    *memory =
        view->address == 0 ? GW_NO_INDEX : gw_map_get(&self->input_memories, view->storage_address);
    if (*memory == GW_NO_INDEX) {
        GW_CHECK(gw_new_memory(self, memory));
        return view->address == 0
                   ? 0
                   : gw_remember(&self->input_memories, view->storage_address, *memory);
    }
    self->memories.items[*memory].shared = true;
    if (self->memories.items[*memory].written) {
        return spoil("an op overwrote memory that it shares with another input");
    }
    return 0;
}

static int add_input(gw_recorder *self, uint32_t index, PyObject *tensor, const gw_view *view,
                     bool is_leaf) {
    uint32_t memory = 0;
    uint32_t value = 0;
    GW_CHECK(find_input_memory(self, view, &memory));
    GW_CHECK(gw_new_value(self, memory, &value));
    gw_slot *slot = &self->slots.items[index];
    if (slot->value != GW_NO_INDEX) {
        self->memories.items[self->values.items[slot->value].memory].has_leaf = true;
    }
    self->memories.items[memory].input = value;
    self->memories.items[memory].has_leaf |= is_leaf;
    slot->value = value;
    gw_note_view(slot, view);
    slot->edge = is_leaf ? gw_leaf_key(tensor) : GW_NO_EDGE;
    slot->base = GW_NO_INDEX;
    slot->generation++;
    gw_value *input = &self->values.items[value];
    input->tensor = Py_NewRef(tensor);
    input->is_leaf = is_leaf;
    input->role = slot->is_draw ? GW_ROLE_DRAW : GW_ROLE_INPUT;
    if (!self->tracing) {
        GW_REQUIRE(input->fingerprint = fingerprint_of(tensor));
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

static int give_value(gw_recorder *self, uint32_t index, PyObject *tensor, const gw_view *view,
                      const gw_observation *seen) {
    const gw_slot *slot = &self->slots.items[index];
    const bool is_leaf = seen->edge != GW_NO_EDGE && seen->node == NULL;
    if (slot->value != GW_NO_INDEX && slot->signature != gw_view_signature(view)) {
        return spoil("a tensor was given other memory, as by an assignment to .data");
    }
    if (slot->value == GW_NO_INDEX || (is_leaf && slot->edge != seen->edge) ||
        was_filled_unseen(self, slot, tensor)) {
        return add_input(self, index, tensor, view, is_leaf);
    }
    return self->stopped ? 0 : gw_check_shared_input(self, index, false);
}

static int note_argument(gw_recorder *self, uint32_t slot, const gw_view *view, gw_key edge) {
    GW_APPEND(memory, self->argument_memories)
    memory->storage_address = view->storage_address;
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
    gw_view view = {.dtype = known->dtype};
    GW_CHECK(known->is_strided ? gw_view_again(tensor, &view) : gw_view_of(tensor, &view));
    if (*slot == self->settled && known->signature == gw_view_signature(&view) &&
        !was_filled_unseen(self, known, tensor)) {
        return note_argument(self, *slot, &view, in_graph ? known->edge : GW_NO_EDGE);
    }
    gw_observation seen = {0};
    GW_CHECK(in_graph ? gw_observe(tensor, &seen) : 0);
    GW_OWNED *node = seen.node;
    GW_CHECK(give_value(self, *slot, tensor, &view, &seen));
    if (in_graph && self->slots.items[*slot].edge != seen.edge) {
        GW_CHECK(gw_reconcile(self, *slot, tensor, &seen));
    }
    return note_argument(self, *slot, &view, seen.edge);
}

int gw_prepare_write(gw_recorder *self, PyObject *tensor, bool in_graph) {
    uint32_t slot = 0;
    GW_CHECK(gw_use_tensor(self, tensor, in_graph, &slot));
    const uint32_t index = self->values.items[self->slots.items[slot].value].memory;
    gw_memory *memory = &self->memories.items[index];
    if (self->tracing && memory->input != GW_NO_INDEX) {
        return spoil("it writes to a tensor that it did not make");
    }
    memory->exposed |= self->slots.items[slot].detached;
    if (memory->has_leaf || memory->shared) {
        return spoil("an op overwrote a leaf, or memory that two inputs share");
    }
    if (memory->input != GW_NO_INDEX && !memory->written) {
        gw_value *input = &self->values.items[memory->input];
        GW_REQUIRE(input->snapshot = GW_CALL(gw_torch.snapshot, input->tensor));
    }
    if (memory->input != GW_NO_INDEX) {
        const int redone = gw_to_truth(PyObject_CallMethod(self->policy, "is_checkpointing", NULL));
        GW_CHECK(redone);
        memory->is_redone |= redone;
    }
    memory->written = true;
    GW_APPEND(write, self->writes)
    *write = index;
    return 0;
}
