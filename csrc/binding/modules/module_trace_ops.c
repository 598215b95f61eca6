/* How a module trace logs ops and follows their tensors. */
#include "binding/modules/module_trace.h"

/* An op that is being logged. Several threads may each be in one. */
typedef struct {
    gw_module_trace *trace;
    PyObject *log; /* Owned, since another thread may stop the trace meanwhile. */
    gw_dispatch_call call;
    gw_StepTraits traits;
    PyObject *written; /* Owned: a list of the tensors that it writes to, or NULL. */
    PyObject *place;   /* Owned. */
    const PyObject *unread;
    gw_buffer terms;
    uint64_t first_storage; /* Of its first tensor, which its results may be views of. */
    uint32_t first_memory;
    bool is_described; /* It runs in the trace's own thread, and computes no gradient. */
    bool in_graph;
    bool makes_node;
    uint64_t kind;
} traced_op;

uint32_t gw_find_traced_value(const gw_module_trace *self, PyObject *tensor) {
    const uint32_t value = gw_map_get(&self->value_indices, (uintptr_t)tensor);
    /* A dead tensor's address may have gone to this one. */
    GW_OWNED *known = value == GW_NO_INDEX ? NULL : gw_traced_tensor(self, value);
    return known == tensor ? value : GW_NO_INDEX;
}

/* Passes the exception that is set to the step log. The user's op must still run. */
static int rule_out_replay(const traced_op *op) {
    GW_OWNED *exception = gw_take_exception();
    return gw_discard(GW_INVOKE(op->log, StepCallbacks, give_up, exception));
}

/* Consumes the result of a callback that only a replay depends on. */
static int tolerate(const traced_op *op, PyObject *result) {
    return gw_discard(result) < 0 ? rule_out_replay(op) : 0;
}

/* `is_plain` says that the tensor has been inspected with success before. */
static int inspect(const traced_op *op, PyObject *tensor, bool is_plain, gw_tensor_info *info) {
    if ((is_plain ? gw_inspect_pointwise_result : gw_inspect_tensor)(tensor, info) == 0) {
        return 0;
    }
    *info = (gw_tensor_info){.layout = GW_LAYOUT_COUNT};
    return rule_out_replay(op);
}

static uint64_t signature_of(const gw_tensor_info *info) {
    return info->layout == GW_LAYOUT_COUNT ? 0 : gw_tensor_signature(info);
}

static int find_geometry(gw_module_trace *self, PyObject *tensor, const gw_tensor_info *info,
                         uint32_t *geometry) {
    gw_tensor_info placeless = *info;
    placeless.address = info->on_cpu;
    const uint64_t key = gw_tensor_signature(&placeless);
    *geometry = info->layout == GW_STRIDED ? gw_map_get(&self->geometry_indices, key) : GW_NO_INDEX;
    if (*geometry != GW_NO_INDEX) {
        return 0;
    }
    int64_t index = 0;
    GW_CHECK(gw_to_integer(GW_INVOKE((PyObject *)self, ModuleTraceCallbacks, add_geometry, tensor),
                           &index));
    *geometry = (uint32_t)index;
    return info->layout == GW_STRIDED ? gw_remember(&self->geometry_indices, key, *geometry) : 0;
}

/* Appends an op whose results the caller has yet to fill in, and gives the first of them. No other
 * thread can come between an op and its values, since no Python code runs. `described` is the
 * number of its results that a description shows, or -1 if that leaves the op out. */
static int add_op(const traced_op *op, PyObject *name, uint32_t count, int described,
                  uint32_t *first) {
    gw_module_trace *self = op->trace;
    GW_CHECK(gw_begin_op(&self->writer, name, op->call.keywords != NULL ? GW_OP_KEYWORDS : 0));
    gw_put_buffer(&self->writer.ops, &op->terms);
    *first = gw_end_op(&self->writer, count);
    for (uint32_t index = *first; index < *first + count; index++) {
        GW_APPEND(value, self->values)
        *value = (gw_traced_value){
            .geometry = GW_NO_INDEX, .memory = index, .write = index, .latest_write = index};
    }
    /* Making a tuple may run the collector, and so the row's place is taken first. */
    const Py_ssize_t number = PyList_Size(self->ops);
    GW_CHECK(PyList_Append(self->ops, Py_None));
    const unsigned long long kind = op->makes_node ? op->kind : 0;
    PyObject *row = Py_BuildValue("(iKIiO)", self->call, kind, *first, described, op->place);
    return row == NULL ? -1 : PyList_SetItem(self->ops, number, row);
}

static int set_value(gw_module_trace *self, uint32_t index, PyObject *tensor,
                     const gw_tensor_info *info, uint32_t memory) {
    uint32_t geometry = 0;
    GW_CHECK(find_geometry(self, tensor, info, &geometry));
    gw_traced_value *value = &self->values.items[index];
    GW_REQUIRE(value->reference = PyWeakref_NewRef(tensor, NULL));
    value->signature = signature_of(info);
    value->geometry = geometry;
    value->memory = memory;
    value->write = self->values.items[memory].latest_write;
    return gw_remember(&self->value_indices, (uintptr_t)tensor, index);
}

/* Gives a tensor a new `value`. If it has none, that is the result of `gw::input()`, and otherwise
 * of `gw::updated(value, write)`. */
static int renew(const traced_op *user, PyObject *tensor, const gw_tensor_info *info,
                 uint32_t write, bool is_described, uint32_t *value) {
    gw_module_trace *self = user->trace;
    const uint32_t previous = *value;
    const bool is_input = previous == GW_NO_INDEX;
    GW_OWNED *name = PyUnicode_FromString(is_input ? "gw::input" : "gw::updated");
    GW_REQUIRE(name);
    traced_op op = {.trace = self, .place = user->place};
    gw_put_tagged(&op.terms, GW_TERM_TUPLE, is_input ? 0 : 2);
    if (!is_input) {
        gw_put_tagged(&op.terms, GW_TERM_VALUE, previous);
        gw_put_tagged(&op.terms, GW_TERM_VALUE, write);
    }
    const int added = add_op(&op, name, 1, is_described && !is_input ? 1 : -1, value);
    gw_buffer_release(&op.terms);
    GW_CHECK(added);
    const uint32_t memory = is_input ? *value : self->values.items[previous].memory;
    GW_CHECK(set_value(self, *value, tensor, info, memory));
    return tolerate(user, GW_INVOKE_FORMAT(user->log, StepCallbacks, add_value, "(OIii)", tensor,
                                           *value, (int32_t)previous, is_described));
}

static uint32_t latest_write(const gw_module_trace *self, uint32_t value) {
    return self->values.items[self->values.items[value].memory].latest_write;
}

int gw_current_value(gw_module_trace *self, PyObject *tensor, uint32_t *value) {
    *value = gw_find_traced_value(self, tensor);
    if (*value == GW_NO_INDEX || self->values.items[*value].write == latest_write(self, *value)) {
        return 0;
    }
    GW_OWNED *log = Py_NewRef(self->step_log);
    GW_OWNED *place = GW_INVOKE_NO_ARGS(log, StepCallbacks, place);
    GW_REQUIRE(place);
    const traced_op user = {.trace = self, .log = log, .place = place};
    gw_tensor_info info;
    GW_CHECK(inspect(&user, tensor, false, &info));
    return renew(&user, tensor, &info, latest_write(self, *value), false, value);
}

/* Gives the value that an op reads of a tensor. */
static int read_tensor(const traced_op *op, PyObject *tensor, gw_tensor_info *info,
                       uint32_t *value) {
    const gw_module_trace *self = op->trace;
    *value = gw_find_traced_value(self, tensor);
    const bool is_known = *value != GW_NO_INDEX;
    GW_CHECK(inspect(op, tensor, is_known && self->values.items[*value].signature != 0, info));
    if (is_known) {
        const gw_traced_value known = self->values.items[*value];
        const bool is_unknown = self->values.items[known.memory].is_unknown &&
                                tensor != op->unread && op->traits.fills_lists != Py_True;
        /* An assignment to `.data` changes the signature. */
        if (known.signature == signature_of(info) && !is_unknown) {
            const uint32_t write = latest_write(self, *value);
            return known.write == write ? 0 : renew(op, tensor, info, write, false, value);
        }
    }
    *value = GW_NO_INDEX;
    return renew(op, tensor, info, GW_NO_INDEX, op->is_described, value);
}

static int put_tensor(gw_term_writer *writer, PyObject *tensor) {
    if (!gw_is_tensor(tensor)) {
        return 0;
    }
    traced_op *op = writer->context;
    gw_tensor_info info;
    uint32_t value = 0;
    GW_CHECK(read_tensor(op, tensor, &info, &value));
    gw_put_tagged(writer->out, GW_TERM_VALUE, value);
    if (op->first_memory == GW_NO_INDEX) {
        op->first_memory = op->trace->values.items[value].memory;
        op->first_storage = info.storage_address;
    }
    const int requires_grad = op->in_graph ? gw_requires_grad(tensor) : 0;
    GW_CHECK(requires_grad);
    op->kind = gw_mix(op->kind, (uint64_t)requires_grad);
    op->makes_node |= requires_grad;
    /* A custom Function may have given it a node since the op that made it. */
    const bool watches = requires_grad && op->trace->keeps_values;
    return watches && gw_mark_tensor(op->trace, tensor, value, 0) < 0 ? -1 : 1;
}

static int find_traits(traced_op *op) {
    gw_module_trace *self = op->trace;
    PyObject *overload = op->call.overload;
    uint32_t index = gw_map_get(&self->trait_indices, (uintptr_t)overload);
    if (index == GW_NO_INDEX) {
        GW_CHECK(gw_append(self->traits, GW_INVOKE(op->log, StepCallbacks, traits_of, overload)));
        index = (uint32_t)PyList_Size(self->traits) - 1;
        GW_CHECK(gw_remember(&self->trait_indices, (uintptr_t)overload, index));
    }
    return GW_UNPACK(StepTraits, PyList_GetItem(self->traits, index), &op->traits);
}

static int note_whether_described(traced_op *op) {
    if (op->trace->thread != PyThread_get_thread_ident()) {
        return 0;
    }
    /* Autograd detaches a result to save it, and has then not yet finished that result's node. */
    const bool is_detach = op->call.overload == gw_state.torch.DETACH;
    GW_CHECK(is_detach ? 0 : gw_settle_nodes(op->trace));
    op->in_graph = gw_grad_is_enabled() && !is_detach;
    int64_t task = -1;
    GW_CHECK(op->in_graph ? 0
                          : gw_to_integer(PyObject_CallNoArgs(gw_state.torch.current_task), &task));
    op->is_described = task < 0;
    return 0;
}

/* Returns 1 if the op is to be logged once it has run. */
static int begin_op(traced_op *op) {
    const gw_dispatch_call call = op->call;
    GW_CHECK(find_traits(op));
    if (op->traits.name == Py_None) {
        return 0;
    }
    GW_CHECK(note_whether_described(op));
    GW_REQUIRE(op->place = GW_INVOKE_NO_ARGS(op->log, StepCallbacks, place));
    if (op->traits.ignores_first == Py_True) {
        GW_REQUIRE(op->unread = PyTuple_GetItem(call.arguments, 0));
    } else if (call.keywords != NULL) {
        op->unread = PyDict_GetItemString(call.keywords, "out");
    }
    GW_OWNED *reduce = PyObject_GetAttr(op->log, GW_MEMBER(StepCallbacks, stand_in_for));
    GW_REQUIRE(reduce);
    gw_term_writer writer = {
        .out = &op->terms, .put_other = put_tensor, .context = op, .reduce = reduce};
    GW_CHECK(gw_write_arguments(&writer, call.arguments, call.keywords));
    if (op->traits.needs_preparing == Py_True) {
        op->written = GW_INVOKE(op->log, StepCallbacks, prepare, call.overload, call.arguments,
                                call.keywords == NULL ? Py_None : call.keywords);
        GW_CHECK(op->written == NULL ? rule_out_replay(op) : 0);
    }
    return 1;
}

static int add_result(const traced_op *op, uint32_t index, PyObject *tensor) {
    gw_module_trace *self = op->trace;
    gw_tensor_info info;
    GW_CHECK(inspect(op, tensor, false, &info));
    const uint32_t known = gw_find_traced_value(self, tensor);
    uint32_t memory =
        info.address != 0 && info.storage_address == op->first_storage ? op->first_memory : index;
    if (known != GW_NO_INDEX) {
        memory = self->values.items[known].memory;
    }
    if (known != GW_NO_INDEX && op->written != NULL && PyList_Size(op->written) > 0) {
        self->values.items[memory].latest_write = index;
        self->values.items[memory].is_unknown = false;
    }
    /* Whatever is read from memory that no op has filled was put there through a raw pointer. */
    self->values.items[index].is_unknown = op->traits.allocates == Py_True;
    return set_value(self, index, tensor, &info, memory);
}

/* After an in-place op on a view, autograd gives the new node to the view's base. The view's own
 * node is found from later ones, since autograd may hold that view's lock when the next op runs. */
static int settle_base_instead(const traced_op *op, PyObject *view, uint32_t write) {
    gw_module_trace *self = op->trace;
    GW_OWNED *base = GW_GET(view, _base);
    GW_REQUIRE(base);
    uint32_t value = base == Py_None ? GW_NO_INDEX : gw_find_traced_value(self, base);
    if (value != GW_NO_INDEX) {
        gw_tensor_info info;
        GW_CHECK(inspect(op, base, false, &info));
        GW_CHECK(renew(op, base, &info, write, true, &value));
        self->unsettled_end = value + 1;
    }
    self->unsettled_start += base != Py_None;
    return 0;
}

/* An op's results are what it returned, and then the other tensors that it wrote to. */
static int end_op(const traced_op *op, PyObject *result, uint32_t *number) {
    gw_module_trace *self = op->trace;
    GW_SCOPED gw_objects results = {0};
    const bool is_in_place =
        op->written != NULL && gw_find_traced_value(self, result) != GW_NO_INDEX;
    GW_CHECK(result == Py_None ? 0 : gw_flatten(result, &results));
    const int returned = (int)results.count;
    for (Py_ssize_t i = 0; op->written != NULL && i < PyList_Size(op->written); i++) {
        PyObject *tensor = PyList_GetItem(op->written, i);
        const bool is_returned = gw_position_in(results.items, returned, tensor) >= 0;
        GW_CHECK(is_returned ? 0 : gw_flatten(tensor, &results));
    }
    const int described = op->is_described ? returned : -1;
    uint32_t first = 0;
    *number = self->writer.op_count;
    GW_CHECK(add_op(op, op->traits.name, (uint32_t)results.count, described, &first));
    for (uint32_t i = 0; i < results.count; i++) {
        PyObject *item = results.items[i];
        GW_CHECK(gw_is_tensor(item) ? add_result(op, first + i, item) : 0);
    }
    if (op->traits.needs_keeping == Py_True) {
        GW_OWNED *listed = PyList_New(0);
        GW_REQUIRE(listed);
        for (size_t i = 0; i < results.count; i++) {
            GW_CHECK(PyList_Append(listed, results.items[i]));
        }
        PyObject *keywords = op->call.keywords == NULL ? Py_None : op->call.keywords;
        GW_CHECK(tolerate(op, GW_INVOKE_FORMAT(op->log, StepCallbacks, keep, "(OOOOIi)",
                                               op->call.overload, op->call.arguments, keywords,
                                               listed, first, described)));
    }
    if (!op->is_described || op->call.overload == gw_state.torch.DETACH) {
        return 0;
    }
    self->unsettled_start = first;
    self->unsettled_end = first + (uint32_t)returned;
    self->unsettled_kind = op->makes_node ? op->kind : 0;
    return is_in_place ? settle_base_instead(op, result, first) : 0;
}

PyObject *gw_trace_op(PyObject *trace, gw_dispatcher run, PyObject *mode,
                      const gw_dispatch_call *call, uint32_t *number) {
    gw_module_trace *self = (gw_module_trace *)trace;
    if (trace == NULL || !PyObject_TypeCheck(trace, gw_state.types.module_trace) ||
        self->step_log == NULL) {
        return run(mode, call);
    }
    GW_OWNED *log = Py_NewRef(self->step_log);
    traced_op op = {.trace = self,
                    .log = log,
                    .call = *call,
                    .first_memory = GW_NO_INDEX,
                    .kind = (uintptr_t)call->overload};
    const int begun = begin_op(&op);
    GW_OWNED *result = begun < 0 ? NULL : run(mode, call);
    const bool failed = result != NULL && begun > 0 && end_op(&op, result, number) < 0;
    gw_buffer_release(&op.terms);
    Py_XDECREF(op.written);
    Py_XDECREF(op.place);
    return failed ? NULL : gw_steal(&result);
}
