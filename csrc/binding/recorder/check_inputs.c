/* Notices when an input changes in a way that no op shows. */
#include "binding/recorder/logging.h"

#include "kernels/kernels.h"

enum {
    CHEAP_TO_CHECK = 1 << 20 /* The bytes of an input that is checksummed at each use. */
};

/* Version counters miss writes through `.data`, NumPy and fused optimizers. A copy would double the
 * weights, and a copy-on-write clone moves the original's memory under whoever points at it. */
PyObject *gw_fingerprint_of(PyObject *tensor) {
    gw_tensor_info info;
    GW_CHECK_OR_NULL(gw_inspect_tensor(tensor, &info));
    if (info.layout != GW_STRIDED || (info.address != 0 && !(info.on_cpu && info.dense))) {
        return GW_CALL(gw_state.torch.fingerprint, tensor);
    }
    uint32_t checksum = 0;
    if (info.address != 0) {
        PyThreadState *thread = gw_release_gil_for(info.extent);
        checksum = gw_crc32c(0, gw_memory_at(info.address), info.extent);
        gw_restore_gil(thread);
    }
    return PyLong_FromUnsignedLongLong(gw_mix(gw_tensor_signature(&info), checksum));
}

int gw_input_is_unchanged(const gw_value *input) {
    GW_OWNED *fingerprint = gw_fingerprint_of(input->tensor);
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
    gw_tensor_info info;
    GW_CHECK(gw_inspect_tensor(input->tensor, &info));
    if (info.address == 0 || (!finally && info.extent > CHEAP_TO_CHECK)) {
        return 0;
    }
    int unchanged = is_private(GW_CALL_METHOD(input->tensor, untyped_storage));
    unchanged = unchanged == 0 ? gw_input_is_unchanged(input) : unchanged;
    GW_RAISE_IF(unchanged == 0, gw_state.errors.graph, "an input was changed through NumPy");
    return unchanged;
}
