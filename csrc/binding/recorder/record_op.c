/* The recorder's callback: runs an op, and logs it. */
#include "binding/recorder/logging.h"

typedef struct {
    gw_recorder *recorder;
    gw_op_kind kind;
    PyObject *arguments; /* Owned. They differ from the op's own where snapshots stand in. */
    PyObject *keywords;
    bool in_graph;
    uint32_t first_write;
} call;

static int find_kind(gw_recorder *self, PyObject *overload, gw_op_kind *kind) {
    const uint32_t index = gw_map_get(&self->kind_indices, (uintptr_t)overload);
    if (index != GW_NO_INDEX) {
        *kind = self->kinds.items[index];
        return 0;
    }
    GW_OWNED *description = GW_INVOKE((PyObject *)self, RecorderCallbacks, traits, overload);
    GW_REQUIRE(description);
    gw_OpTraits traits;
    GW_CHECK(GW_UNPACK(OpTraits, description, &traits));
    GW_APPEND(item, self->kinds)
    *kind = *item = (gw_op_kind){
        .overload = Py_NewRef(overload),
        .description = gw_steal(&description),
        .fields = traits,
        .traits = (uint32_t)PyLong_AsUnsignedLongMask(traits.flags),
        .written = (uint32_t)PyLong_AsUnsignedLongMask(traits.written),
        .training = (int)PyLong_AsLong(traits.training),
    };
    GW_REQUIRE(!PyErr_Occurred());
    return gw_remember(&self->kind_indices, (uintptr_t)overload, (uint32_t)self->kinds.count - 1);
}

/* Leaves the tensors among `nested` in the recorder's `flat`. */
static int flatten_tensors(gw_recorder *self, PyObject *nested) {
    self->flat.count = 0;
    GW_CHECK(gw_flatten(nested, &self->flat));
    size_t count = 0;
    for (size_t i = 0; i < self->flat.count; i++) {
        if (gw_is_tensor(self->flat.items[i])) {
            self->flat.items[count++] = self->flat.items[i];
        }
    }
    self->flat.count = count;
    return 0;
}

int gw_uses_traced_tensor(gw_recorder *self, PyObject *arguments) {
    GW_CHECK(flatten_tensors(self, arguments));
    for (size_t i = 0; i < self->flat.count; i++) {
        const uint32_t slot = gw_find_slot(self, self->flat.items[i]);
        const uint32_t value = slot == GW_NO_INDEX ? slot : self->slots.items[slot].value;
        if (value != GW_NO_INDEX && self->memories.items[self->values.items[value].memory].traced) {
            return 1;
        }
    }
    return 0;
}

/* In a backward trace, only logged ops may touch what depends on the gradient. */
static int refuse_if_traced(const call *op, Py_ssize_t first_argument, const char *what) {
    if (!op->recorder->tracing) {
        return 0;
    }
    GW_OWNED *arguments = PyTuple_GetSlice(op->arguments, first_argument, PY_SSIZE_T_MAX);
    GW_REQUIRE(arguments);
    const int traced = gw_uses_traced_tensor(op->recorder, arguments);
    GW_RAISE_IF(traced > 0, gw_state.errors.graph, "it %s (%S)", what, op->kind.fields.name);
    return traced;
}

/* If no logged op has touched these running statistics, the op is logged as writing to a copy of
 * them. Otherwise the graph of each later batch would depend on this one. Returns 1 if so. */
static int copy_statistics(call *op, Py_ssize_t position) {
    gw_recorder *self = op->recorder;
    PyObject *tensor = PyTuple_GetItem(op->arguments, position);
    if (!(op->kind.traits & GW_TRAIT_STATISTICS) || self->tracing || !gw_is_tensor(tensor) ||
        gw_find_slot(self, tensor) != GW_NO_INDEX) {
        return 0;
    }
    gw_tensor_info info;
    GW_CHECK(gw_inspect_tensor(tensor, &info));
    if (info.address != 0 &&
        gw_map_get(&self->input_memories, info.storage_address) != GW_NO_INDEX) {
        return 0;
    }
    GW_OWNED *items = PySequence_List(op->arguments);
    GW_REQUIRE(items);
    PyObject *copy = GW_CALL(gw_state.torch.snapshot, tensor);
    GW_REQUIRE(copy);
    GW_CHECK(PyList_SetItem(items, position, copy));
    PyObject *arguments = PyList_AsTuple(items);
    GW_REQUIRE(arguments);
    gw_replace(&op->arguments, arguments);
    return 1;
}

/* Applies `step` to each tensor that the op writes to. */
static int for_each_written(const call *op, int (*step)(const call *, PyObject *)) {
    gw_recorder *self = op->recorder;
    for (uint32_t left = op->kind.written; left != 0; left &= left - 1) {
        GW_CHECK(flatten_tensors(self, PyTuple_GetItem(op->arguments, __builtin_ctz(left))));
        for (size_t i = 0; i < self->flat.count; i++) {
            GW_CHECK(step(op, self->flat.items[i]));
        }
    }
    return 0;
}

static int prepare_write(const call *op, PyObject *tensor) {
    return gw_prepare_write(op->recorder, tensor, op->in_graph);
}

/* Leaves in `written` only the arguments that the logged op writes to in this call. */
static int prepare_writes(call *op) {
    const Py_ssize_t count = PyTuple_Size(op->arguments);
    const bool is_evaluating = op->kind.training >= 0 && op->kind.training < count &&
                               PyTuple_GetItem(op->arguments, op->kind.training) == Py_False;
    for (uint32_t left = op->kind.written; left != 0; left &= left - 1) {
        const int position = __builtin_ctz(left);
        const int skipped = is_evaluating || position >= count ? 1 : copy_statistics(op, position);
        GW_CHECK(skipped);
        op->kind.written &= ~((uint32_t)skipped << position);
    }
    return for_each_written(op, prepare_write);
}

/* An op such as `t_` changes a tensor's shape. */
static int refresh_signature(const call *op, PyObject *tensor) {
    gw_tensor_info info;
    GW_CHECK(gw_inspect_tensor(tensor, &info));
    gw_slot *known = &op->recorder->slots.items[gw_find_slot(op->recorder, tensor)];
    GW_RAISE_IF((op->kind.traits & GW_TRAIT_WRITES_OUT) &&
                    known->signature != gw_tensor_signature(&info),
                gw_state.errors.graph, "an op resized the tensor given as its out=");
    known->signature = gw_tensor_signature(&info);
    return 0;
}

static int await_edge(const call *op, uint32_t slot) {
    if (op->recorder->argument_edges.count > 0) {
        GW_APPEND(item, op->recorder->unsettled)
        *item = slot;
    }
    return 0;
}

/* An in-place op on a view rewrites the history of its base, so replay must have the same base. */
static int check_written_view(const call *op, PyObject *tensor) {
    const uint32_t slot = gw_find_slot(op->recorder, tensor);
    /* torch runs such an op on a plain copy, and the mode sees that being copied back. */
    const int lazy = gw_lazy_flags(tensor);
    GW_CHECK(lazy);
    GW_RAISE_IF(lazy, gw_state.errors.graph, "an op wrote to a conjugate or negative view");
    GW_OWNED *base = GW_GET(tensor, _base);
    GW_REQUIRE(base);
    if (base != Py_None) {
        const int replayed = gw_base_is_replayed(op->recorder, slot, tensor);
        GW_CHECK(replayed);
        /* The node under a CopySlices cannot be asked later what hooks packed its tensors. */
        const int packed =
            gw_to_truth(GW_INVOKE_NO_ARGS((PyObject *)op->recorder, RecorderCallbacks, is_packing));
        GW_CHECK(packed);
        GW_RAISE_IF(!replayed || packed, gw_state.errors.graph,
                    "an op wrote to a view whose history it cannot follow");
    }
    return await_edge(op, slot);
}

static int mark_traced(const call *op, PyObject *tensor) {
    gw_recorder *self = op->recorder;
    const uint32_t slot = gw_find_slot(self, tensor);
    self->memories.items[self->values.items[self->slots.items[slot].value].memory].traced = true;
    return 0;
}

static int put_tensor(gw_term_writer *writer, PyObject *value) {
    if (!gw_is_tensor(value)) {
        return 0;
    }
    const call *op = writer->context;
    uint32_t slot = 0;
    GW_CHECK(gw_use_tensor(op->recorder, value, op->in_graph, &slot));
    gw_put_tagged(writer->out, GW_TERM_VALUE, op->recorder->slots.items[slot].value);
    return 1;
}

int gw_log_terms(gw_recorder *self, bool in_graph, PyObject *arguments, PyObject *keywords) {
    call op = {.recorder = self, .in_graph = in_graph};
    gw_term_writer writer = {.out = &self->scratch, .put_other = put_tensor, .context = &op};
    self->scratch.size = 0;
    return gw_write_arguments(&writer, arguments, keywords);
}

static int choose_memory(const call *op, const gw_tensor_info *info, uint32_t *memory) {
    gw_recorder *self = op->recorder;
    for (size_t i = 0; i < self->argument_memories.count; i++) {
        const gw_argument_memory *argument = &self->argument_memories.items[i];
        if ((op->kind.traits & GW_TRAIT_VIEW) ||
            (info->address != 0 && argument->storage_address == info->storage_address)) {
            *memory = argument->memory;
            return 0;
        }
    }
    return gw_new_memory(self, memory);
}

static void link_view(const call *op, gw_slot *slot) {
    const gw_recorder *self = op->recorder;
    const uint32_t index = gw_find_slot(self, PyTuple_GetItem(op->arguments, 0));
    if (index == GW_NO_INDEX) {
        return;
    }
    const gw_slot *parent = &self->slots.items[index];
    slot->detached = parent->detached || (op->kind.traits & GW_TRAIT_DETACH);
    if (op->in_graph) {
        const bool parent_is_view = parent->base != GW_NO_INDEX;
        slot->base = parent_is_view ? parent->base : index;
        slot->base_generation = parent_is_view ? parent->base_generation : parent->generation;
    }
}

static int add_result(const call *op, PyObject *result, bool traced, bool saves) {
    gw_recorder *self = op->recorder;
    uint32_t value = 0;
    if (!gw_is_tensor(result)) {
        uint32_t memory = 0;
        GW_CHECK(gw_new_memory(self, &memory));
        return gw_new_value(self, memory, GW_NOT_A_TENSOR, &value);
    }
    uint32_t index = gw_find_slot(self, result);
    if (index != GW_NO_INDEX && self->slots.items[index].value != GW_NO_INDEX) {
        self->slots.items[index].awaits_saving = saves && self->argument_edges.count > 0;
        return gw_renew_value(self, &self->slots.items[index].value);
    }
    gw_tensor_info info;
    uint32_t memory = 0;
    GW_CHECK((op->kind.traits & GW_TRAIT_POINTWISE) ? gw_inspect_pointwise_result(result, &info)
                                                    : gw_inspect_tensor(result, &info));
    GW_CHECK(choose_memory(op, &info, &memory));
    GW_CHECK(gw_new_value(self, memory, gw_count_elements(&info), &value));
    GW_CHECK(gw_new_slot(self, result, &index));
    self->memories.items[memory].traced |= traced;
    self->memories.items[memory].blank |= (op->kind.traits & GW_TRAIT_ALLOCATES) != 0;
    if ((op->kind.traits & GW_TRAIT_DETACH) && info.address != 0 && !self->tracing) {
        GW_REQUIRE(self->detached_storage = GW_CALL_METHOD(result, untyped_storage));
        self->detached_memory = memory;
    }
    gw_slot *slot = &self->slots.items[index];
    slot->value = value;
    slot->signature = gw_tensor_signature(&info);
    slot->awaits_saving = saves && self->argument_edges.count > 0;
    if (op->kind.traits & GW_TRAIT_VIEW) {
        link_view(op, slot);
    }
    return await_edge(op, index);
}

/* Logs what replay will run: the op itself, or a substitute with the same results. */
static int log_op(const call *op, PyObject *name, PyObject *arguments, PyObject *keywords,
                  PyObject *result) {
    gw_recorder *self = op->recorder;
    const bool has_keywords = keywords != NULL && PyDict_Size(keywords) > 0;
    /* Writing an argument may log a rebinding, which has to come first. */
    GW_CHECK(gw_log_terms(self, op->in_graph, arguments, has_keywords ? keywords : NULL));
    bool traced = false;
    for (size_t i = 0; self->tracing && i < self->argument_memories.count; i++) {
        traced |= self->memories.items[self->argument_memories.items[i].memory].traced;
    }
    GW_CHECK(traced ? for_each_written(op, mark_traced) : 0);
    self->writes_in_place = op->kind.written != 0 && !(op->kind.traits & GW_TRAIT_STATISTICS);
    if (self->writes_in_place && self->argument_edges.count > 0) {
        GW_CHECK(for_each_written(op, check_written_view));
    }

    uint64_t sequence = 0;
    GW_CHECK(gw_next_sequence(&sequence));
    const uint32_t first_result = (uint32_t)self->values.count;
    self->flat.count = 0;
    GW_CHECK(result == Py_None ? 0 : gw_flatten(result, &self->flat));
    for (size_t i = 0; i < self->flat.count; i++) {
        const bool saves = i == 0 && (op->kind.traits & GW_TRAIT_SAVES_RESULT);
        GW_CHECK(add_result(op, self->flat.items[i], traced, saves));
    }
    const uint32_t grad_mode = gw_grad_is_enabled() ? GW_OP_GRAD_ON : GW_OP_GRAD_OFF;
    GW_APPEND(logged, self->ops)
    *logged = (gw_logged_op){
        .name = Py_NewRef(name),
        .flags = (self->tracing ? 0 : grad_mode) | (has_keywords ? GW_OP_KEYWORDS : 0),
        .traits = op->kind.traits,
        .has_edges = self->tracing || self->argument_edges.count > 0,
        .terms_start = self->terms.size,
        .terms_size = self->scratch.size,
        .first_result = first_result,
        .result_count = (uint32_t)self->values.count - first_result,
        .first_write = op->first_write,
        .write_count = (uint32_t)self->writes.count - op->first_write,
        .sequence = sequence,
    };
    gw_put_buffer(&self->terms, &self->scratch);
    return self->terms.failed ? gw_no_memory() : 0;
}

/* The tensors that are new to the recorder were drawn at random. */
static int mark_draws(gw_recorder *self, PyObject *nested) {
    GW_CHECK(flatten_tensors(self, nested));
    for (size_t i = 0; i < self->flat.count; i++) {
        uint32_t slot = gw_find_slot(self, self->flat.items[i]);
        if (slot == GW_NO_INDEX) {
            GW_CHECK(gw_new_slot(self, self->flat.items[i], &slot));
            self->slots.items[slot].is_draw = true;
        }
    }
    return 0;
}

static int log_substitute(const call *op, PyObject *result) {
    GW_OWNED *keywords = op->keywords != NULL ? Py_NewRef(op->keywords) : PyDict_New();
    GW_REQUIRE(keywords);
    GW_OWNED *substitute = GW_CALL(op->kind.fields.substitute, op->arguments, keywords, result);
    GW_REQUIRE(substitute);
    if (substitute == Py_None) {
        return mark_draws(op->recorder, result);
    }
    gw_SubstituteOp logged;
    GW_CHECK(GW_UNPACK(SubstituteOp, substitute, &logged));
    GW_CHECK(mark_draws(op->recorder, logged.draws));
    return log_op(op, logged.name, logged.args, logged.kwargs, result);
}

/* Autograd's own copy of a result that it saves is of no interest until a backward unpacks it. */
static bool is_saving(const call *op) {
    gw_recorder *self = op->recorder;
    if (!(op->kind.traits & GW_TRAIT_DETACH) || self->unsettled.count == 0) {
        return false;
    }
    const uint32_t index = self->unsettled.items[0];
    const bool saving = self->slots.items[index].awaits_saving &&
                        gw_find_slot(self, PyTuple_GetItem(op->arguments, 0)) == index;
    self->slots.items[index].awaits_saving = false;
    return saving;
}

/* Returns 1 if the op is to be logged once it has run. */
static int before_op(call *op) {
    gw_recorder *self = op->recorder;
    if (is_saving(op)) {
        return 0;
    }
    GW_CHECK(gw_settle(self, op->kind.traits & GW_TRAIT_VIEW));
    self->rebound = false;
    self->argument_edges.count = 0;
    self->argument_memories.count = 0;
    /* In a backward, grad mode is on only while an activation checkpoint recomputes. */
    if (self->tracing && gw_grad_is_enabled()) {
        return refuse_if_traced(op, 0, "builds a graph on the gradient");
    }
    GW_RAISE_IF(op->kind.traits & GW_TRAIT_INVALIDATES, gw_state.errors.graph,
                "it runs %S, which cannot be replayed", op->kind.fields.name);
    if (op->kind.traits & GW_TRAIT_READS_DATA) {
        const Py_ssize_t first = (op->kind.traits & GW_TRAIT_SELECTS) ? 1 : 0;
        GW_CHECK(refuse_if_traced(op, first, "depends on the gradient's values"));
    }
    if (op->kind.traits & GW_TRAIT_OPAQUE) {
        return 0;
    }
    if (op->kind.traits & GW_TRAIT_WRITES_OUT) {
        GW_OWNED *out = PyMapping_GetItemString(op->keywords, "out");
        GW_REQUIRE(out);
        gw_replace(&op->arguments, PyTuple_Pack(1, out));
        GW_REQUIRE(op->arguments);
    }
    if (op->kind.traits & GW_TRAIT_IGNORES_VALUES) {
        self->unread = PyTuple_GetItem(op->arguments, 0);
    }
    op->in_graph = gw_grad_is_enabled() && !(op->kind.traits & GW_TRAIT_DETACH);
    op->first_write = (uint32_t)self->writes.count;
    return prepare_writes(op) < 0 ? -1 : 1;
}

static int after_op(const call *op, PyObject *result) {
    GW_CHECK(for_each_written(op, refresh_signature));
    if (op->kind.fields.substitute != Py_None) {
        return log_substitute(op, result);
    }
    return log_op(op, op->kind.fields.name, op->arguments, op->keywords, result);
}

PyObject *gw_recorder_dispatch(PyObject *object, const gw_dispatch_call *given) {
    gw_recorder *self = (gw_recorder *)object;
    PyObject *arguments = given->arguments;
    call op = {.recorder = self, .keywords = given->keywords};
    GW_CHECK_OR_NULL(find_kind(self, given->overload, &op.kind));
    if (self->problem != NULL || self->stopped) {
        return PyObject_Call(op.kind.fields.function, arguments, op.keywords);
    }
    op.arguments = Py_NewRef(arguments);
    const int logs = before_op(&op);
    GW_OWNED *logged_arguments = op.arguments;
    GW_CHECK_OR_NULL(logs < 0 ? gw_invalidate_log(self) : 0);
    GW_OWNED *result = PyObject_Call(op.kind.fields.function, arguments, op.keywords);
    const bool failed = result != NULL && logs > 0 && after_op(&op, result) < 0;
    self->unread = NULL;
    return failed && gw_invalidate_log(self) < 0 ? NULL : gw_steal(&result);
}
