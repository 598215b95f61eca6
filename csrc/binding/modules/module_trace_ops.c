/* How a module trace follows ops and their tensors. */
#include "binding/modules/module_trace.h"

#include "binding/program/program.h"
#include "binding/torch/torch.h"

typedef struct {
    gw_module_trace *module_trace;
    bool in_graph;
    uint64_t kind; /* A hash of the overload, and of which arguments require grad. */
    bool makes_node;
    uint32_t first;
} arguments_seen;

/* `known` is what the tensor is, or NULL. */
static int find_shape(gw_module_trace *self, PyObject *tensor, const gw_tensor_info *known,
                      uint32_t *shape) {
    gw_tensor_info info = known != NULL ? *known : (gw_tensor_info){0};
    const char *problem = NULL;
    const int readable = known != NULL ? 1 : gw_try_inspect_tensor(tensor, &info, &problem);
    GW_CHECK(readable);
    const uint32_t next = (uint32_t)PyList_Size(self->shapes);
    if (!readable || info.layout != GW_STRIDED) {
        *shape = next;
        return gw_append(self->shapes,
                         GW_INVOKE((PyObject *)self, ModuleTraceCallbacks, shape_of, tensor));
    }
    uint64_t key = gw_mix(info.dtype, info.rank);
    for (uint32_t i = 0; i < info.rank; i++) {
        key = gw_mix(key, (uint64_t)info.sizes[i]);
    }
    *shape = gw_map_get(&self->shape_indices, key);
    if (*shape != GW_NO_INDEX) {
        return 0;
    }
    *shape = next;
    GW_CHECK(gw_append(self->shapes,
                       GW_PACK(ValueShape, .dtype = PyUnicode_FromString(gw_dtype_name(info.dtype)),
                               .sizes = gw_tuple_of(info.sizes, info.rank))));
    return gw_remember(&self->shape_indices, key, next);
}

static uint32_t find_value(const gw_module_trace *self, PyObject *tensor) {
    const uint32_t value = gw_map_get(&self->value_indices, (uintptr_t)tensor);
    if (value == GW_NO_INDEX) {
        return value;
    }
    /* A dead tensor's address may have gone to this one. */
    GW_OWNED *known = PyObject_CallNoArgs(self->values.items[value].reference);
    return known == tensor ? value : GW_NO_INDEX;
}

static int add_value(gw_module_trace *self, PyObject *tensor, const gw_tensor_info *known) {
    uint32_t shape = 0;
    GW_CHECK(find_shape(self, tensor, known, &shape));
    GW_OWNED *reference = PyWeakref_NewRef(tensor, NULL);
    GW_REQUIRE(reference);
    GW_APPEND(value, self->values)
    *value = (gw_module_trace_value){gw_steal(&reference), shape};
    return gw_remember(&self->value_indices, (uintptr_t)tensor, (uint32_t)self->values.count - 1);
}

int gw_module_trace_use(gw_module_trace *self, PyObject *tensor, uint32_t *value) {
    *value = find_value(self, tensor);
    if (*value == GW_NO_INDEX) {
        *value = (uint32_t)self->values.count;
        GW_CHECK(add_value(self, tensor, NULL));
        GW_CHECK(self->keeps_values
                     ? gw_discard(GW_INVOKE_FORMAT((PyObject *)self, ModuleTraceCallbacks,
                                                   keep_input, "(I)", *value))
                     : 0);
    }
    return 0;
}

static int put_tensor(gw_term_writer *writer, PyObject *tensor) {
    if (!gw_is_tensor(tensor)) {
        return 0;
    }
    arguments_seen *seen = writer->context;
    uint32_t value = 0;
    GW_CHECK(gw_module_trace_use(seen->module_trace, tensor, &value));
    gw_put_tagged(writer->out, GW_TERM_VALUE, value);
    seen->first = seen->first == GW_NO_INDEX ? value : seen->first;
    const int requires_grad = seen->in_graph ? gw_requires_grad(tensor) : 0;
    GW_CHECK(requires_grad);
    seen->kind = gw_mix(seen->kind, (uint64_t)requires_grad);
    seen->makes_node |= requires_grad;
    /* A custom Function may have given it a node since the op that made it. */
    const bool watches = requires_grad && seen->module_trace->keeps_values;
    return watches && gw_module_trace_mark_value(seen->module_trace, value) < 0 ? -1 : 1;
}

static int find_kind(gw_module_trace *self, uint64_t key, uint32_t *kind) {
    *kind = gw_map_get(&self->kind_indices, key);
    if (*kind != GW_NO_INDEX) {
        return 0;
    }
    *kind = (uint32_t)self->kinds_examined.count;
    GW_APPEND(examined, self->kinds_examined)
    return gw_remember(&self->kind_indices, key, *kind);
}

int gw_module_trace_begin_op(PyObject *trace, gw_module_trace_op *op, PyObject *overload,
                             PyObject *arguments, PyObject *keywords) {
    gw_module_trace *self = (gw_module_trace *)trace;
    *op = (gw_module_trace_op){.overload = overload};
    /* Autograd detaches a result to save it, and has then not yet finished that result's node. */
    const bool is_detach = op->overload == self->detach;
    arguments_seen seen = {self, gw_grad_is_enabled() && !is_detach, (uintptr_t)op->overload, false,
                           GW_NO_INDEX};
    if (!gw_module_trace_listens(self)) {
        return 0;
    }
    GW_CHECK(is_detach ? 0 : gw_module_trace_settle(self));
    if (!seen.in_graph) {
        int64_t task = 0;
        GW_CHECK(gw_to_integer(PyObject_CallNoArgs(self->in_task), &task));
        if (task >= 0) {
            return 0;
        }
    }
    gw_term_writer writer = {
        .out = &self->terms, .put_other = put_tensor, .context = &seen, .reduce = self->reduce};
    op->call = self->call;
    op->kind = GW_NO_INDEX;
    op->written_base = GW_NO_INDEX;
    op->terms_start = self->terms.size;
    GW_CHECK(gw_write_term(&writer, arguments));
    GW_CHECK(keywords != NULL && PyDict_Size(keywords) > 0 ? gw_write_term(&writer, keywords) : 0);
    op->first_argument = seen.first;
    op->terms_size = self->terms.size - op->terms_start;
    return seen.makes_node && find_kind(self, seen.kind, &op->kind) < 0 ? -1 : 1;
}

/* After an op wrote to a view, whatever uses the base depends on that op. */
static int renew_base(gw_module_trace *self, gw_module_trace_op *op, PyObject *tensor) {
    GW_OWNED *base = GW_GET(tensor, _base);
    GW_REQUIRE(base);
    op->wrote_view = base != Py_None;
    op->written_base = base == Py_None ? GW_NO_INDEX : find_value(self, base);
    return op->written_base == GW_NO_INDEX ? 0 : add_value(self, base, NULL);
}

int gw_module_trace_end_op(PyObject *trace, gw_module_trace_op *op, PyObject *result,
                           const gw_tensor_info *known, uint32_t *index) {
    gw_module_trace *self = (gw_module_trace *)trace;
    op->first_result = (uint32_t)self->values.count;
    const bool in_place = find_value(self, result) != GW_NO_INDEX;
    self->flat.count = 0;
    GW_CHECK(gw_flatten(result, &self->flat));
    for (size_t i = 0; i < self->flat.count; i++) {
        if (gw_is_tensor(self->flat.items[i])) {
            GW_CHECK(add_value(self, self->flat.items[i], known));
        } else if (self->flat.items[i] != result) {
            /* It keeps its place, so that results stay in the order of the schema. */
            GW_APPEND(absent, self->values)
            absent->shape = GW_NO_INDEX;
        }
    }
    GW_CHECK(in_place ? renew_base(self, op, result) : 0);
    op->result_count = (uint32_t)self->values.count - op->first_result;
    *index = (uint32_t)self->ops.count;
    GW_APPEND(item, self->ops)
    *item = *op;
    Py_INCREF(op->overload);
    if (self->keeps_values) {
        return gw_discard(GW_INVOKE_FORMAT((PyObject *)self, ModuleTraceCallbacks, keep_results,
                                           "(OIII)", op->overload, op->first_argument,
                                           op->first_result, op->result_count));
    }
    return 0;
}
