/* The StepLog type: every op of a block as one flat program, for `replay` and `diff`.
 *
 * The recorder's own log is for rebuilding a graph, so it follows gradient edges and gives up at
 * an optimizer's step. A step log knows nothing of autograd. It logs what reaches the kernels, in
 * the forward, the backward and the update alike, from any thread that the mode is active in.
 *
 * A tensor that no logged op made enters the program through `gw::input`. An op that writes to a
 * tensor has that tensor among its results, so each state of a tensor is a value of its own. If a
 * tensor is read after a write through another view of its memory, `gw::updated` gives it a new
 * value too. The log holds no tensor: its Python subclass keeps the inputs and the results.
 *
 * Whatever the log cannot follow ends it, and is kept as its `problem`. The user's op still runs.
 */
#include "binding/recorder/steps.h"

#include <structmember.h>

typedef struct {
    PyObject *reference; /* Weak. NULL for a result that is no tensor. */
    uint64_t signature;
    uint32_t geometry;
    uint32_t memory; /* The first value in its memory. */
    uint32_t write;  /* The latest write to its memory that it has seen, or `memory`. */
    /* Only in the first value of a memory: */
    uint32_t latest_write;
    bool is_unknown; /* The log does not explain what it holds, so it is an input when read. */
} step_value;

typedef struct {
    PyObject_HEAD
    PyObject *problem;
    PyObject *places; /* For each op, what `place` returned. */
    PyObject *traits; /* The StepTraits of each overload that has been seen. */
    gw_map trait_indices;
    gw_map geometry_indices;
    gw_op_writer writer;
    GW_ARRAY(step_value) values;
    gw_map value_indices;
    bool is_running;
} step_log;

/* An op between its two halves. Several threads may each be in one. */
typedef struct {
    step_log *log;
    gw_StepTraits traits;
    PyObject *overload;
    PyObject *arguments;
    PyObject *keywords; /* NULL if it has none. */
    PyObject *written;  /* Owned: a list of tensors, or NULL. */
    PyObject *place;    /* Owned. */
    const PyObject *unread;
    gw_buffer terms;
    uint64_t first_storage; /* Of its first tensor, which its results may be views of. */
    uint32_t first_memory;
} step_op;

static uint32_t find_value(const step_log *self, PyObject *tensor) {
    const uint32_t value = gw_map_get(&self->value_indices, (uintptr_t)tensor);
    if (value == GW_NO_INDEX) {
        return value;
    }
    /* A dead tensor's address may have gone to this one. */
    GW_OWNED *known = PyObject_CallNoArgs(self->values.items[value].reference);
    return known == tensor ? value : GW_NO_INDEX;
}

static int find_geometry(step_log *self, PyObject *tensor, const gw_tensor_info *info,
                         uint32_t *geometry) {
    gw_tensor_info placeless = *info;
    placeless.address = info->on_cpu;
    const uint64_t key = gw_tensor_signature(&placeless);
    *geometry = info->layout == GW_STRIDED ? gw_map_get(&self->geometry_indices, key) : GW_NO_INDEX;
    if (*geometry != GW_NO_INDEX) {
        return 0;
    }
    int64_t index = 0;
    GW_CHECK(
        gw_to_integer(GW_INVOKE((PyObject *)self, StepCallbacks, add_geometry, tensor), &index));
    *geometry = (uint32_t)index;
    return info->layout == GW_STRIDED ? gw_remember(&self->geometry_indices, key, *geometry) : 0;
}

/* Appends an op whose results the caller has yet to fill in, and gives the first of them. It calls
 * no Python code, so no other thread can come between an op and its values. */
static int add_op(step_log *self, PyObject *name, const step_op *op, uint32_t result_count,
                  uint32_t *first) {
    GW_CHECK(gw_begin_op(&self->writer, name, op->keywords != NULL ? GW_OP_KEYWORDS : 0));
    gw_put_buffer(&self->writer.builder.ops, &op->terms);
    *first = gw_builder_end_op(&self->writer.builder, result_count);
    for (uint32_t index = *first; index < *first + result_count; index++) {
        GW_APPEND(value, self->values)
        *value = (step_value){
            .geometry = GW_NO_INDEX, .memory = index, .write = index, .latest_write = index};
    }
    return PyList_Append(self->places, op->place);
}

static int set_value(step_log *self, uint32_t index, PyObject *tensor, const gw_tensor_info *info,
                     uint32_t memory) {
    uint32_t geometry = 0;
    GW_CHECK(find_geometry(self, tensor, info, &geometry));
    PyObject *reference = PyWeakref_NewRef(tensor, NULL);
    GW_REQUIRE(reference);
    step_value *value = &self->values.items[index];
    value->reference = reference;
    value->signature = gw_tensor_signature(info);
    value->geometry = geometry;
    value->memory = memory;
    value->write = self->values.items[memory].latest_write;
    return gw_remember(&self->value_indices, (uintptr_t)tensor, index);
}

/* Logs `gw::input()` or, for a known `value`, `gw::updated(value, write)`. Sets it to the result.
 */
static int renew(const step_op *user, PyObject *tensor, const gw_tensor_info *info,
                 uint32_t *value) {
    step_log *self = user->log;
    const bool is_input = *value == GW_NO_INDEX;
    const uint32_t memory = is_input ? *value : self->values.items[*value].memory;
    GW_OWNED *name = PyUnicode_FromString(is_input ? "gw::input" : "gw::updated");
    GW_REQUIRE(name);
    step_op op = {.place = user->place};
    gw_put_tagged(&op.terms, GW_TERM_TUPLE, is_input ? 0 : 2);
    if (!is_input) {
        gw_put_tagged(&op.terms, GW_TERM_VALUE, *value);
        gw_put_tagged(&op.terms, GW_TERM_VALUE, self->values.items[memory].latest_write);
    }
    const int added = add_op(self, name, &op, 1, value);
    gw_buffer_release(&op.terms);
    GW_CHECK(added);
    GW_CHECK(set_value(self, *value, tensor, info, is_input ? *value : memory));
    return is_input ? gw_discard(GW_INVOKE_FORMAT((PyObject *)self, StepCallbacks, add_input,
                                                  "(OI)", tensor, *value))
                    : 0;
}

static int put_tensor(gw_term_writer *writer, PyObject *tensor) {
    if (!gw_is_tensor(tensor)) {
        /* The draws are stored, so the generator is not needed. */
        const bool is_generator =
            PyObject_TypeCheck(tensor, (PyTypeObject *)gw_state.torch.Generator);
        if (is_generator) {
            gw_put_tagged(writer->out, GW_TERM_NONE, 0);
        }
        return is_generator;
    }
    step_op *op = writer->context;
    const step_log *self = op->log;
    gw_tensor_info info;
    uint32_t value = find_value(self, tensor);
    GW_CHECK(value == GW_NO_INDEX ? gw_inspect_tensor(tensor, &info)
                                  : gw_inspect_pointwise_result(tensor, &info));
    bool is_current = false;
    if (value != GW_NO_INDEX) {
        const step_value *known = &self->values.items[value];
        const step_value *memory = &self->values.items[known->memory];
        /* An assignment to `.data` changes the signature. */
        const bool is_input =
            known->signature != gw_tensor_signature(&info) ||
            (memory->is_unknown && tensor != op->unread && op->traits.fills_lists != Py_True);
        is_current = !is_input && known->write == memory->latest_write;
        value = is_input ? GW_NO_INDEX : value;
    }
    GW_CHECK(is_current ? 0 : renew(op, tensor, &info, &value));
    gw_put_tagged(writer->out, GW_TERM_VALUE, value);
    if (op->first_memory == GW_NO_INDEX) {
        op->first_memory = self->values.items[value].memory;
        op->first_storage = info.storage_address;
    }
    return 1;
}

static int find_traits(step_op *op) {
    step_log *self = op->log;
    uint32_t index = gw_map_get(&self->trait_indices, (uintptr_t)op->overload);
    if (index == GW_NO_INDEX) {
        GW_CHECK(gw_append(self->traits,
                           GW_INVOKE((PyObject *)self, StepCallbacks, traits_of, op->overload)));
        index = (uint32_t)PyList_Size(self->traits) - 1;
        GW_CHECK(gw_remember(&self->trait_indices, (uintptr_t)op->overload, index));
    }
    return GW_UNPACK(StepTraits, PyList_GetItem(self->traits, index), &op->traits);
}

/* Returns 1 if the op is to be logged once it has run. */
static int begin_op(step_op *op) {
    PyObject *log = (PyObject *)op->log;
    GW_CHECK(find_traits(op));
    if (op->traits.name == Py_None) {
        return 0;
    }
    GW_REQUIRE(op->place = GW_INVOKE_NO_ARGS(log, StepCallbacks, place));
    if (op->traits.ignores_first == Py_True) {
        GW_REQUIRE(op->unread = PyTuple_GetItem(op->arguments, 0));
    } else if (op->keywords != NULL) {
        op->unread = PyDict_GetItemString(op->keywords, "out");
    }
    gw_term_writer writer = {.out = &op->terms, .put_other = put_tensor, .context = op};
    GW_CHECK(gw_write_term(&writer, op->arguments));
    GW_CHECK(op->keywords == NULL ? 0 : gw_write_term(&writer, op->keywords));
    if (op->traits.needs_preparing == Py_True) {
        op->written = GW_INVOKE(log, StepCallbacks, prepare, op->overload, op->arguments,
                                op->keywords == NULL ? Py_None : op->keywords);
        GW_REQUIRE(op->written);
    }
    return 1;
}

/* What the op returned, and then the tensors that it wrote to and did not return. */
static int list_results(const step_op *op, PyObject *result, gw_objects *results) {
    GW_CHECK(result == Py_None ? 0 : gw_flatten(result, results));
    const size_t returned = results->count;
    for (Py_ssize_t i = 0; op->written != NULL && i < PyList_Size(op->written); i++) {
        PyObject *tensor = PyList_GetItem(op->written, i);
        GW_REQUIRE(tensor);
        const bool is_returned = gw_position_in(results->items, (int)returned, tensor) >= 0;
        GW_CHECK(is_returned ? 0 : gw_flatten(tensor, results));
    }
    return 0;
}

static int add_result(const step_op *op, uint32_t index, PyObject *tensor) {
    step_log *self = op->log;
    gw_tensor_info info;
    GW_CHECK(gw_inspect_tensor(tensor, &info));
    const uint32_t known = find_value(self, tensor);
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

static int end_op(const step_op *op, const gw_objects *results) {
    uint32_t first = 0;
    GW_CHECK(add_op(op->log, op->traits.name, op, (uint32_t)results->count, &first));
    for (uint32_t i = 0; i < results->count; i++) {
        GW_CHECK(gw_is_tensor(results->items[i]) ? add_result(op, first + i, results->items[i])
                                                 : 0);
    }
    if (op->traits.needs_keeping != Py_True) {
        return 0;
    }
    GW_OWNED *listed = PyList_New(0);
    GW_REQUIRE(listed);
    for (size_t i = 0; i < results->count; i++) {
        GW_CHECK(PyList_Append(listed, results->items[i]));
    }
    return gw_discard(GW_INVOKE_FORMAT(
        (PyObject *)op->log, StepCallbacks, keep, "(OOOOI)", op->overload, op->arguments,
        op->keywords == NULL ? Py_None : op->keywords, listed, first));
}

/* Ends the log, with the exception that is set as its problem. An interrupt is raised again. */
static int give_up(step_log *self) {
    GW_OWNED *exception = gw_take_exception();
    self->is_running = false;
    gw_replace(&self->problem, PyObject_Str(exception));
    GW_REQUIRE(self->problem);
    return PyErr_GivenExceptionMatches(exception, PyExc_Exception)
               ? 0
               : gw_raise_object(gw_steal(&exception));
}

PyObject *gw_log_step_op(PyObject *log, binaryfunc run, PyObject *recorder, PyObject *packed) {
    step_log *self = (step_log *)log;
    if (!PyObject_TypeCheck(log, gw_state.types.step_log) || !self->is_running) {
        return run(recorder, packed);
    }
    step_op op = {.log = self, .first_memory = GW_NO_INDEX};
    if (gw_unpack_call(packed, &op.overload, &op.arguments, &op.keywords) < 0) {
        return NULL;
    }
    op.keywords = op.keywords != NULL && PyDict_Size(op.keywords) > 0 ? op.keywords : NULL;
    const int begun = begin_op(&op);
    GW_OWNED *result = begun < 0 && give_up(self) < 0 ? NULL : run(recorder, packed);
    gw_objects results = {0};
    if (result != NULL && begun > 0 && self->is_running &&
        (list_results(&op, result, &results) < 0 || end_op(&op, &results) < 0) &&
        give_up(self) < 0) {
        Py_CLEAR(result);
    }
    GW_RELEASE(results);
    gw_buffer_release(&op.terms);
    Py_XDECREF(op.written);
    Py_XDECREF(op.place);
    return gw_steal(&result);
}

static int step_log_init(PyObject *object, PyObject *Py_UNUSED(arguments),
                         PyObject *Py_UNUSED(keywords)) {
    step_log *self = (step_log *)object;
    if (self->places != NULL) {
        PyErr_SetString(PyExc_RuntimeError, "a step log starts only once");
        return -1;
    }
    GW_CHECK(gw_torch_load());
    GW_REQUIRE(self->places = PyList_New(0));
    GW_REQUIRE(self->traits = PyList_New(0));
    self->is_running = true;
    return 0;
}

static void step_log_dealloc(PyObject *object) {
    step_log *self = (step_log *)object;
    Py_XDECREF(self->problem);
    Py_XDECREF(self->places);
    Py_XDECREF(self->traits);
    for (size_t i = 0; i < self->values.count; i++) {
        Py_XDECREF(self->values.items[i].reference);
    }
    GW_RELEASE(self->values);
    gw_map_release(&self->trait_indices);
    gw_map_release(&self->geometry_indices);
    gw_map_release(&self->value_indices);
    gw_op_writer_release(&self->writer);
    gw_free_instance(object);
}

static PyObject *step_log_value_of(PyObject *self, PyObject *tensor) {
    return PyLong_FromLong((int32_t)find_value((step_log *)self, tensor));
}

static PyObject *step_log_forget(PyObject *object, PyObject *arguments) {
    const step_log *self = (step_log *)object;
    unsigned value = 0;
    PyObject *tensor = NULL;
    if (!PyArg_ParseTuple(arguments, "IO", &value, &tensor)) {
        return NULL;
    }
    const uint32_t written = find_value(self, tensor);
    if (value >= self->values.count || written == GW_NO_INDEX) {
        return PyErr_Format(PyExc_IndexError, "the step log has no such value");
    }
    const uint32_t memory = self->values.items[value].memory;
    self->values.items[memory].is_unknown |= memory != self->values.items[written].memory;
    Py_RETURN_NONE;
}

static PyObject *step_log_stop(PyObject *object, PyObject *Py_UNUSED(none)) {
    step_log *self = (step_log *)object;
    self->is_running = false;
    GW_OWNED *rows = PyList_New(0);
    for (size_t i = 0; rows != NULL && i < self->values.count; i++) {
        const step_value *value = &self->values.items[i];
        GW_OWNED *tensor =
            value->reference == NULL ? Py_NewRef(Py_None) : PyObject_CallNoArgs(value->reference);
        const bool is_written = value->write == i && value->memory != i;
        if (gw_append(rows, Py_BuildValue("(iIOO)", (int32_t)value->geometry, value->memory,
                                          is_written ? Py_True : Py_False,
                                          tensor != Py_None ? Py_True : Py_False)) < 0) {
            return NULL;
        }
    }
    return gw_steal(&rows);
}

static PyObject *step_log_to_program(PyObject *object, PyObject *resolver) {
    step_log *self = (step_log *)object;
    gw_buffer outputs = {0};
    gw_put_tagged(&outputs, GW_TERM_NONE, 0);
    PyObject *program = gw_finish_program(&self->writer, &outputs, resolver);
    gw_buffer_release(&outputs);
    return program;
}

int gw_step_log_init(PyObject *module) {
    static PyMethodDef methods[] = {
        {"value_of", step_log_value_of, METH_O, "Returns a tensor's latest value, or -1."},
        {"forget", step_log_forget, METH_VARARGS,
         "Makes an input a new one when it is next read, unless the tensor is a view of it."},
        {"stop", step_log_stop, METH_NOARGS, "Ends the log, and returns a row for each value."},
        {"to_program", step_log_to_program, METH_O, "Returns the ops as a program."},
        {0},
    };
    static PyMemberDef members[] = {
        {"places", T_OBJECT_EX, offsetof(step_log, places), READONLY,
         "For each op, what `place` returned."},
        {"problem", T_OBJECT, offsetof(step_log, problem), READONLY,
         "Why the log ended early, or None."},
        {0},
    };
    static PyType_Slot slots[] = {
        {Py_tp_doc, "Every op of a block: its forward, its backward and its update."},
        {Py_tp_new, PyType_GenericNew},
        {Py_tp_init, step_log_init},
        {Py_tp_dealloc, step_log_dealloc},
        {Py_tp_methods, methods},
        {Py_tp_members, members},
        {0},
    };
    static PyType_Spec spec = {"gradwire._C.StepLog", sizeof(step_log), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
    gw_state.types.step_log = gw_add_type(module, &spec);
    return gw_state.types.step_log == NULL ? -1 : 0;
}
