/* The HandleTable type: one session's tensors on a server, and the checks around each op on them.
 *
 * The table counts bytes without watching for frees. It keeps an upper bound, which grows with each
 * result. Only when that passes the limit does it count the storages that are really alive. */
#include "binding/remote/remote.h"

#include "binding/program/program.h"
#include "binding/torch/torch.h"

#include <structmember.h>

typedef struct {
    PyObject_HEAD
    PyObject *tensors; /* A dict, by handle. */
    unsigned long long memory_limit;
    unsigned long long handle_limit;
    uint64_t byte_bound;
} handle_table;

/* One run of a batch, or of a single op. */
typedef struct {
    gw_op_runner runner;
    handle_table *table;
    PyObject *callbacks; /* A TableCallbacks. */
    bool reports_writes;
    gw_objects items; /* Scratch space for an op's arguments or results. */
} table_run;

/* Stands for a handle that the table lacks, so that only an op that reads it fails. */
#define MISSING Py_Ellipsis

/* Counting bytes. */

/* 1 for a dense tensor in this process, or for a HeldValue that has one. `*tensor` then owns it. */
static int inspect(PyObject *value, PyObject **tensor, gw_tensor_info *info) {
    const bool is_held =
        !gw_is_tensor(value) && PyObject_HasAttr(value, GW_MEMBER(HeldValue, stored));
    *tensor = is_held ? PyObject_GetAttr(value, GW_MEMBER(HeldValue, stored)) : Py_NewRef(value);
    GW_REQUIRE(*tensor);
    if (!gw_is_plain_tensor(*tensor)) {
        return 0;
    }
    GW_CHECK(gw_inspect_pointwise_result(*tensor, info));
    return info->layout == GW_STRIDED;
}

/* Adds the size of a value's storage to the bound, unless `seen` is given and has that storage. */
static int count(handle_table *self, PyObject *value, gw_map *seen) {
    GW_OWNED *tensor = NULL;
    gw_tensor_info info;
    const int is_dense = inspect(value, &tensor, &info);
    if (is_dense <= 0 || info.storage_address == 0) {
        return is_dense < 0 ? -1 : 0;
    }
    if (seen != NULL) {
        if (gw_map_get(seen, info.storage_address) != GW_NO_INDEX) {
            return 0;
        }
        GW_CHECK(gw_remember(seen, info.storage_address, 0));
    }
    int64_t size = 0;
    (void)gw_state.libtorch.storage_size(gw_handle_of(tensor), &size);
    self->byte_bound += (uint64_t)size;
    return 0;
}

static int count_all(table_run *run, gw_map *seen) {
    handle_table *self = run->table;
    GW_OWNED *kept = PyDict_Values(self->tensors);
    GW_REQUIRE(kept);
    self->byte_bound = 0;
    for (Py_ssize_t i = 0; i < PyList_Size(kept); i++) {
        GW_CHECK(count(self, PyList_GetItem(kept, i), seen));
    }
    for (size_t i = 0; i < run->runner.value_count; i++) {
        GW_CHECK(run->runner.values[i] == NULL ? 0 : count(self, run->runner.values[i], seen));
    }
    for (size_t i = 0; i < run->items.count; i++) {
        GW_CHECK(count(self, run->items.items[i], seen));
    }
    return 0;
}

static int refuse_memory(table_run *run, unsigned long long size) {
    return gw_discard(GW_INVOKE_FORMAT(run->callbacks, TableCallbacks, refuse_memory, "(K)", size));
}

/* Counts the values in `run->items` as new memory, and raises if that is past the limit. */
static int charge(table_run *run) {
    handle_table *self = run->table;
    for (size_t i = 0; i < run->items.count; i++) {
        GW_CHECK(count(self, run->items.items[i], NULL));
    }
    if (self->byte_bound <= self->memory_limit) {
        return 0;
    }
    gw_map seen = {0};
    const int counted = count_all(run, &seen);
    gw_map_release(&seen);
    GW_CHECK(counted);
    return self->byte_bound <= self->memory_limit ? 0 : refuse_memory(run, self->byte_bound);
}

/* Checks before an op. */

static int flatten(table_run *run, PyObject *value) {
    run->items.count = 0;
    return gw_flatten(value, &run->items);
}

/* An expanded tensor takes no memory, but a kernel must walk all of it. */
static int check_operand(table_run *run, PyObject *value, bool is_view) {
    if (value == MISSING) {
        return gw_discard(GW_INVOKE_NO_ARGS(run->callbacks, TableCallbacks, refuse_missing));
    }
    if (is_view || !gw_is_plain_tensor(value)) {
        return 0;
    }
    gw_tensor_info info;
    GW_CHECK(gw_inspect_pointwise_result(value, &info));
    double size = gw_dtype_size(info.dtype);
    for (uint32_t i = 0; i < info.rank; i++) {
        size *= (double)info.sizes[i];
    }
    const double largest = (double)INT64_MAX;
    return size <= (double)run->table->memory_limit
               ? 0
               : refuse_memory(run, (unsigned long long)(size < largest ? size : largest));
}

static int check_operands(table_run *run, PyObject *arguments, PyObject *keywords, bool is_view) {
    GW_OWNED *values = keywords == NULL ? PyTuple_New(0) : PyDict_Values(keywords);
    GW_REQUIRE(values);
    GW_CHECK(flatten(run, arguments));
    GW_CHECK(gw_flatten(values, &run->items));
    for (size_t i = 0; i < run->items.count; i++) {
        GW_CHECK(check_operand(run, run->items.items[i], is_view));
    }
    return 0;
}

/* Tells Python of a write to a served weight or to a view of one, until before_write returns False.
 */
static int report_write(table_run *run, PyObject *tensor) {
    GW_OWNED *base = GW_GET(tensor, _base);
    GW_REQUIRE(base);
    PyObject *weight = base == Py_None ? tensor : base;
    if (!PyObject_HasAttr(weight, GW_MEMBER(ServedWeight, _served_place))) {
        return 0;
    }
    const int wants_more =
        gw_to_truth(GW_INVOKE(run->callbacks, TableCallbacks, before_write, weight));
    run->reports_writes = wants_more > 0;
    return wants_more < 0 ? -1 : 0;
}

static int report_writes(table_run *run, PyObject *written, PyObject *arguments,
                         PyObject *keywords) {
    PyObject *position = NULL;
    PyObject *name = NULL;
    for (Py_ssize_t next = 0;
         run->reports_writes && PyDict_Next(written, &next, &position, &name);) {
        const Py_ssize_t index = PyLong_AsSsize_t(position);
        PyObject *by_name = keywords == NULL ? NULL : PyDict_GetItem(keywords, name);
        PyObject *value =
            index < PyTuple_Size(arguments) ? PyTuple_GetItem(arguments, index) : by_name;
        GW_CHECK(flatten(run, value == NULL ? Py_None : value));
        for (size_t i = 0; run->reports_writes && i < run->items.count; i++) {
            GW_CHECK(gw_is_tensor(run->items.items[i]) ? report_write(run, run->items.items[i])
                                                       : 0);
        }
    }
    return 0;
}

/* Checks after an op. */

/* 1 if a result has the strides that the client has given it. An `order` lists its dimensions
 * from the outermost in memory, and is empty for a contiguous one. */
static int has_order(PyObject *result, PyObject *order) {
    gw_tensor_info info;
    if (order == Py_None || !gw_is_plain_tensor(result)) {
        return 0;
    }
    GW_CHECK(gw_inspect_pointwise_result(result, &info));
    const Py_ssize_t length = PyTuple_Size(order);
    bool fits = info.address == info.storage_address && (length == 0 || length == info.rank);
    int64_t stride = 1;
    for (Py_ssize_t i = (Py_ssize_t)info.rank - 1; fits && i >= 0; i--) {
        const size_t axis = length == 0 ? (size_t)i : PyLong_AsSize_t(PyTuple_GetItem(order, i));
        /* Kernels tell channels-last by every stride, even that of a dimension of one element. */
        fits = axis < info.rank &&
               (info.strides[axis] == stride || (length == 0 && info.sizes[axis] == 1));
        stride *= fits ? info.sizes[axis] : 1;
    }
    return PyErr_Occurred() ? -1 : fits;
}

static int has_orders(table_run *run, PyObject *result, PyObject *orders) {
    GW_CHECK(flatten(run, result));
    const size_t order_count = (size_t)PyTuple_Size(orders);
    int fits = order_count == 0 || order_count == run->items.count;
    for (size_t i = 0; fits > 0 && i < order_count; i++) {
        fits = has_order(run->items.items[i], PyTuple_GetItem(orders, (Py_ssize_t)i));
    }
    return fits;
}

static PyObject *run_op(gw_op_runner *runner, PyObject *resolved, PyObject *arguments,
                        PyObject *keywords) {
    table_run *run = (table_run *)runner;
    gw_HandleOp op;
    if (GW_UNPACK(HandleOp, resolved, &op) < 0 ||
        check_operands(run, arguments, keywords, op.is_view == Py_True) < 0 ||
        (op.check != Py_None &&
         gw_discard(GW_CALL(op.check, arguments, keywords ? keywords : Py_None, Py_None)) < 0) ||
        report_writes(run, op.written, arguments, keywords) < 0) {
        return NULL;
    }
    GW_OWNED *result = PyObject_Call(op.function, arguments, keywords);
    const bool is_in_place = PyDict_Size(op.written) > 0 && PyTuple_Size(op.orders) == 0;
    if (result == NULL || op.is_view == Py_True || is_in_place) {
        return gw_steal(&result);
    }
    const int fits = has_orders(run, result, op.orders);
    if (fits == 0) {
        gw_replace(&result, GW_INVOKE(run->callbacks, TableCallbacks, arrange, result, op.orders));
    }
    const bool failed = fits < 0 || result == NULL || flatten(run, result) < 0 || charge(run) < 0;
    return failed ? NULL : gw_steal(&result);
}

/* The methods. */

static int store(handle_table *self, PyObject *number, PyObject *value) {
    GW_RAISE_IF((unsigned long long)PyDict_Size(self->tensors) >= self->handle_limit,
                gw_state.errors.limit, "this client has %zd tensors, all that limits= allow",
                PyDict_Size(self->tensors));
    return PyDict_SetItem(self->tensors, number, value);
}

/* Replaces each handle in the list by its value. Then it releases the handles that have died. */
static int look_up(handle_table *self, PyObject *inputs, PyObject *released) {
    for (Py_ssize_t i = 0; i < PyList_Size(inputs); i++) {
        if (PyLong_Check(PyList_GetItem(inputs, i))) {
            PyObject *found = PyDict_GetItem(self->tensors, PyList_GetItem(inputs, i));
            GW_CHECK(PyList_SetItem(inputs, i, Py_NewRef(found == NULL ? MISSING : found)));
        }
    }
    for (Py_ssize_t i = 0; i < PyTuple_Size(released); i++) {
        PyObject *number = PyTuple_GetItem(released, i);
        const int is_present = PyDict_Contains(self->tensors, number);
        GW_CHECK(is_present > 0 ? PyDict_DelItem(self->tensors, number) : is_present);
    }
    return 0;
}

static int store_outputs(handle_table *self, PyObject *kept, PyObject *outputs) {
    GW_RAISE_IF(!PyList_Check(outputs) || PyList_Size(outputs) != PyList_Size(kept),
                gw_state.errors.format, "a batch of ops lacks a handle for each output");
    for (Py_ssize_t i = 0; i < PyList_Size(kept); i++) {
        PyObject *output = PyList_GetItem(outputs, i);
        GW_CHECK(output == Py_None ? 0 : store(self, PyList_GetItem(kept, i), output));
    }
    return 0;
}

static table_run start_run(handle_table *self) {
    return (table_run){.runner = {.run = run_op}, .table = self, .reports_writes = true};
}

static PyObject *table_run_batch(handle_table *self, PyObject *arguments) {
    table_run run = start_run(self);
    PyObject *program = NULL;
    PyObject *inputs = NULL;
    PyObject *kept = NULL;
    PyObject *released = NULL;
    GW_REQUIRE_OR_NULL(PyArg_ParseTuple(arguments, "OO!O!O!O!", &run.callbacks,
                                        gw_state.types.program, &program, &PyList_Type, &inputs,
                                        &PyList_Type, &kept, &PyTuple_Type, &released));
    GW_CHECK_OR_NULL(look_up(self, inputs, released));
    GW_OWNED *outcome = gw_replay_until_failure(program, inputs, &run.runner);
    GW_RELEASE(run.items);
    GW_REQUIRE_OR_NULL(outcome);
    GW_CHECK_OR_NULL(store_outputs(self, kept, PyTuple_GetItem(outcome, 0)));
    return Py_NewRef(PyTuple_GetItem(outcome, 1));
}

static PyObject *table_run_op(handle_table *self, PyObject *arguments) {
    table_run run = start_run(self);
    PyObject *op = NULL;
    PyObject *positional = NULL;
    PyObject *keywords = NULL;
    GW_REQUIRE_OR_NULL(PyArg_ParseTuple(arguments, "OOO!O!", &run.callbacks, &op, &PyTuple_Type,
                                        &positional, &PyDict_Type, &keywords));
    PyObject *result = run_op(&run.runner, op, positional, keywords);
    GW_RELEASE(run.items);
    return result;
}

static PyObject *table_keep(handle_table *self, PyObject *arguments) {
    table_run run = start_run(self);
    PyObject *number = NULL;
    PyObject *value = NULL;
    const bool failed =
        !PyArg_ParseTuple(arguments, "OO!O", &run.callbacks, &PyLong_Type, &number, &value) ||
        flatten(&run, value) < 0 || charge(&run) < 0 || store(self, number, value) < 0;
    GW_RELEASE(run.items);
    return failed ? NULL : Py_NewRef(Py_None);
}

static PyObject *table_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    GW_OWNED *object = PyType_GenericAlloc(type, 0);
    handle_table *self = (handle_table *)object;
    const bool failed =
        self == NULL ||
        !PyArg_ParseTuple(arguments, "KK", &self->memory_limit, &self->handle_limit) ||
        gw_torch_load() < 0 || (self->tensors = PyDict_New()) == NULL;
    return failed ? NULL : gw_steal(&object);
}

static void table_dealloc(handle_table *self) {
    Py_XDECREF(self->tensors);
    gw_free_instance((PyObject *)self);
}

/* python/gradwire/_C.pyi describes the members and the methods. */
int gw_handle_table_init(PyObject *module) {
    static PyMethodDef methods[] = {
        GW_METHOD(table, run_batch, METH_VARARGS, "Runs an op record."),
        GW_METHOD(table, run_op, METH_VARARGS, "Runs one op."),
        GW_METHOD(table, keep, METH_VARARGS, "Stores a value under a handle."),
        {0},
    };
    static PyMemberDef members[] = {
        {"tensors", T_OBJECT_EX, offsetof(handle_table, tensors), READONLY,
         "The tensors that it knows."},
        {"memory_limit", T_ULONGLONG, offsetof(handle_table, memory_limit), 0, "In bytes."},
        {0},
    };
    static PyType_Slot slots[] = {
        {Py_tp_doc, "The tensors behind one client's handles."},
        {Py_tp_new, table_new},
        {Py_tp_dealloc, table_dealloc},
        {Py_tp_methods, methods},
        {Py_tp_members, members},
        {0},
    };
    static PyType_Spec spec = {"gradwire._C.HandleTable", sizeof(handle_table), 0,
                               Py_TPFLAGS_DEFAULT, slots};
    return gw_add_type(module, &spec, NULL);
}
