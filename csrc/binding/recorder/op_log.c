/* Adds to a recorder's tables, looks things up in them, and invalidates them. */
#include "binding/recorder/logging.h"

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

int gw_new_memory(gw_recorder *self, uint32_t *memory) {
    *memory = (uint32_t)self->memories.count;
    GW_APPEND(item, self->memories)
    item->input = GW_NO_INDEX;
    return 0;
}

int gw_new_value(gw_recorder *self, uint32_t memory, uint64_t elements, uint32_t *value) {
    *value = (uint32_t)self->values.count;
    GW_APPEND(item, self->values)
    item->memory = memory;
    item->previous = GW_NO_INDEX;
    item->elements = elements;
    return 0;
}

int gw_renew_value(gw_recorder *self, uint32_t *value) {
    const uint32_t previous = *value;
    const gw_value *old = &self->values.items[previous];
    GW_CHECK(gw_new_value(self, old->memory, old->elements, value));
    self->values.items[*value].previous = previous;
    return 0;
}

uint64_t gw_count_elements(const gw_tensor_info *info) {
    /* A sparse tensor counts as small: it gives way to a lookup in it, but not to a dense copy. */
    if (info->layout != GW_STRIDED) {
        return 1;
    }
    const uint64_t spanned = info->extent / gw_dtype_size(info->dtype);
    uint64_t count = info->address != 0;
    for (uint32_t i = 0; i < info->rank && count < spanned; i++) {
        count *= info->strides[i] == 0 ? 1 : (uint64_t)info->sizes[i];
    }
    return count < spanned ? count : spanned;
}

int gw_slot_version(const gw_slot *slot, int64_t *version) {
    GW_OWNED *tensor = gw_slot_tensor(slot);
    return tensor == NULL ? -1 : gw_version_of(tensor, version);
}

void gw_release_inputs(gw_recorder *self) {
    Py_CLEAR(self->detached_storage);
    for (size_t i = 0; i < self->values.count; i++) {
        Py_CLEAR(self->values.items[i].tensor);
        Py_CLEAR(self->values.items[i].fingerprint);
        Py_CLEAR(self->values.items[i].snapshot);
    }
}

int gw_invalidate_log(gw_recorder *self) {
    GW_OWNED *exception = gw_take_exception();
    /* Whatever failed, the tables may now be missing an op. */
    gw_replace(&self->problem, Py_NewRef(exception));
    gw_release_inputs(self);
    if (!PyErr_GivenExceptionMatches(exception, gw_state.errors.graph)) {
        return gw_raise_object(gw_steal(&exception));
    }
    /* Its traceback would keep the tensors of the op's frames alive. */
    return PyException_SetTraceback(exception, Py_None);
}
