/* The per-op callback of remote tensors. */
#include "binding/remote/remote.h"

#include "binding/program/program.h"
#include "binding/remote/queue.h"
#include "binding/torch/torch.h"

#include <math.h>
#include <string.h>

enum {
    /* Sizes and integers are part of a plan's key, so each generated token makes some. */
    MOST_PLANS = 2048
};

/* One call of an op. */
typedef struct {
    PyObject *overload;
    PyObject *arguments;
    PyObject *keywords;
    gw_op_queue *queue;
    PyObject *proxy;
    bool is_placed; /* Python has chosen the server, and has copied the local tensors. */
    bool needs_placement;
    bool has_unplaced; /* It has a plain local tensor, which Python has not copied. */
    gw_buffer terms;
    gw_buffer key;
    GW_ARRAY(gw_remote_operand) operands; /* Owned. */
    GW_ARRAY(gw_handle *) results;        /* Owned. */
} op_call;

static void release_call(op_call *call) {
    for (size_t i = 0; i < call->operands.count; i++) {
        Py_XDECREF((PyObject *)call->operands.items[i].handle);
        Py_XDECREF(call->operands.items[i].upload);
    }
    for (size_t i = 0; i < call->results.count; i++) {
        Py_XDECREF((PyObject *)call->results.items[i]);
    }
    GW_RELEASE(call->operands);
    GW_RELEASE(call->results);
    gw_buffer_release(&call->terms);
    gw_buffer_release(&call->key);
}

/* Reading the arguments. */

static bool is_remote(PyObject *tensor) {
    return PyObject_TypeCheck(tensor, (PyTypeObject *)gw_state.remote.tensor_class);
}

static gw_handle *handle_of(PyObject *tensor) {
    GW_OWNED *found = PyObject_GetAttr(tensor, GW_MEMBER(TensorOnServer, _handle));
    if (found != NULL && Py_TYPE(found) != gw_state.types.handle) {
        PyErr_SetString(PyExc_TypeError, "a remote tensor's _handle has been replaced");
        return NULL;
    }
    return (gw_handle *)gw_steal(&found);
}

static int note_remote(op_call *call, PyObject *tensor, gw_remote_operand *operand) {
    const gw_handle *handle = operand->handle = handle_of(tensor);
    GW_REQUIRE(handle);
    if (call->queue == NULL) {
        call->queue = handle->memory->queue;
        call->proxy = handle->proxy;
    }
    call->needs_placement |= handle->memory->queue != call->queue;
    if (!call->is_placed) {
        GW_OWNED *copy = PyObject_GetAttr(tensor, GW_MEMBER(TensorOnServer, _local_copy));
        GW_REQUIRE(copy);
        call->needs_placement |= copy != Py_None;
    }
    /* In a key, 0 stands for a local tensor. */
    gw_put_number(&call->key, handle->flags + 1);
    return 0;
}

static int put_tensor(gw_term_writer *writer, PyObject *value) {
    op_call *call = writer->context;
    if (!gw_is_tensor(value)) {
        return 0;
    }
    gw_put_tagged(writer->out, GW_TERM_VALUE, call->operands.count);
    GW_APPEND(operand, call->operands);
    if (is_remote(value)) {
        GW_CHECK(note_remote(call, value, operand));
    } else {
        operand->upload = Py_NewRef(value);
        if (!call->is_placed) {
            const int is_nested = gw_to_truth(GW_GET(value, is_nested));
            GW_CHECK(is_nested);
            call->has_unplaced = true;
            call->needs_placement |=
                is_nested || (PyObject *)Py_TYPE(value) != gw_state.torch.Tensor;
        }
        gw_put_number(&call->key, 0);
    }
    return call->needs_placement || gw_put_geometry(&call->key, value) == 0 ? 1 : -1;
}

/* No result's geometry depends on a float, and a learning rate is new at each step. */
static int finish_key(op_call *call) {
    /* All three live for ever. */
    GW_OWNED *default_dtype = PyObject_CallNoArgs(gw_state.remote.default_dtype);
    GW_REQUIRE(default_dtype);
    gw_put_number(&call->key, (uintptr_t)default_dtype);
    gw_put_number(&call->key, (uintptr_t)call->overload);
    gw_put_number(&call->key, (uintptr_t)Py_TYPE(call->proxy));
    for (gw_cursor cursor = gw_cursor_over(gw_buffer_bytes(&call->terms)); cursor.left > 0;) {
        const gw_token token = gw_take_token(&cursor);
        if (token.tag == GW_TERM_FLOAT) {
            double number = 0;
            memcpy(&number, token.bytes.data, sizeof number);
            gw_put_number(&call->key, token.tag);
            gw_put_number(&call->key, isinf(number) != 0);
        } else {
            gw_put_token(&call->key, token);
        }
    }
    return call->key.failed ? gw_no_memory() : 0;
}

static bool has_keywords(const op_call *call) {
    return call->keywords != Py_None && PyDict_Size(call->keywords) > 0;
}

static int read_arguments(op_call *call) {
    gw_term_writer writer = {.out = &call->terms, .put_other = put_tensor, .context = call};
    if (gw_write_term(&writer, call->arguments) < 0 ||
        (has_keywords(call) && gw_write_term(&writer, call->keywords) < 0)) {
        /* An argument that cannot travel, such as a generator. */
        GW_REQUIRE(PyErr_ExceptionMatches(gw_state.errors.graph));
        PyErr_Clear();
        call->needs_placement = true;
        return 0;
    }
    call->needs_placement |= call->queue == NULL;
    return call->needs_placement ? 0 : finish_key(call);
}

/* A RemoteOpPlan, a function to call in the op's place, or None if the op cannot be queued. */
static PyObject *find_plan(const op_call *call) {
    GW_OWNED *key = gw_bytes_from(gw_buffer_bytes(&call->key));
    if (key == NULL) {
        return NULL;
    }
    GW_OWNED *found = Py_XNewRef(PyDict_GetItem(gw_state.remote.plans, key));
    if (found == NULL) {
        if (PyDict_Size(gw_state.remote.plans) >= MOST_PLANS) {
            PyDict_Clear(gw_state.remote.plans);
        }
        found = GW_INVOKE(call->proxy, TensorProxy, make_plan, call->overload, call->arguments,
                          call->keywords);
        if (found == NULL || PyDict_SetItem(gw_state.remote.plans, key, found) < 0) {
            return NULL;
        }
    }
    return gw_steal(&found);
}

/* Making the results. */

static gw_handle *make_handle(op_call *call, const gw_RemoteResultPlan *result) {
    int64_t flags = 0;
    int64_t size = 0;
    if (gw_to_integer(Py_NewRef(result->flags), &flags) < 0 ||
        gw_to_integer(Py_NewRef(result->size), &size) < 0) {
        return NULL;
    }
    const gw_handle *base = result->view_of == Py_None
                                ? NULL
                                : call->operands.items[PyLong_AsLong(result->view_of)].handle;
    return gw_new_handle(call->queue, call->proxy, (unsigned)flags,
                         base == NULL ? NULL : base->memory, (uint64_t)size);
}

static PyObject *make_result(op_call *call, const gw_RemoteOpPlan *plan, PyObject *result_plan) {
    gw_RemoteResultPlan result;
    if (GW_UNPACK(RemoteResultPlan, result_plan, &result) < 0) {
        return NULL;
    }
    gw_handle **handle = GW_PUSH(call->results);
    if (handle == NULL) {
        return PyErr_NoMemory();
    }
    *handle = plan->name == Py_None
                  ? (gw_handle *)Py_NewRef((PyObject *)call->operands.items[0].handle)
                  : make_handle(call, &result);
    GW_OWNED *tensor =
        *handle == NULL ? NULL : PyObject_CallObject(gw_state.remote.make_tensor, result.geometry);
    if (tensor == NULL || gw_discard(GW_CALL(gw_state.remote.forbid_pointer, tensor)) < 0 ||
        gw_attach_handle(tensor, *handle) < 0) {
        return NULL;
    }
    return gw_steal(&tensor);
}

/* Raises here, at the op, if its results would not fit in the session's memory. */
static int check_room(const op_call *call, const gw_RemoteOpPlan *plan) {
    int64_t size = 0;
    GW_CHECK(gw_to_integer(Py_NewRef(plan->size), &size));
    if (size == 0 || gw_queue_has_room(call->queue, (uint64_t)size)) {
        return 0;
    }
    return gw_discard(GW_INVOKE(call->proxy, TensorProxy, make_room, call->overload, plan->size));
}

static int check_writes(const op_call *call, const gw_RemoteOpPlan *plan) {
    for (Py_ssize_t i = 0; i < PyTuple_Size(plan->written); i++) {
        const long index = PyLong_AsLong(PyTuple_GetItem(plan->written, i));
        const gw_handle *handle = call->operands.items[index].handle;
        if (handle != NULL && handle->memory->has_local_alias) {
            GW_CHECK(gw_discard(
                GW_INVOKE(call->proxy, TensorProxy, check_write, (PyObject *)handle->memory)));
        }
    }
    return 0;
}

static PyObject *returned_by(const op_call *call, const gw_RemoteOpPlan *plan, PyObject *tensors) {
    if (PyLong_Check(plan->returns)) {
        return PyObject_GetItem(call->arguments, plan->returns);
    }
    if (PyUnicode_Check(plan->returns)) {
        return PyObject_GetItem(call->keywords, plan->returns);
    }
    return plan->returns == Py_None ? Py_NewRef(Py_None) : GW_CALL(plan->returns, tensors);
}

static PyObject *follow_plan(op_call *call, const gw_RemoteOpPlan *plan) {
    if (check_room(call, plan) < 0 || check_writes(call, plan) < 0) {
        return NULL;
    }
    GW_OWNED *tensors = PyList_New(0);
    for (Py_ssize_t i = 0; tensors != NULL && i < PyTuple_Size(plan->results); i++) {
        if (gw_append(tensors, make_result(call, plan, PyTuple_GetItem(plan->results, i))) < 0) {
            return NULL;
        }
    }
    const gw_remote_op op = {
        .name = plan->name,
        .written = plan->written,
        .may_fail = plan->may_fail == Py_True,
        .has_keywords = has_keywords(call),
        .terms = gw_buffer_bytes(&call->terms),
        .operands = call->operands.items,
        .results = call->results.items,
        .result_count = (uint32_t)call->results.count,
    };
    if (tensors == NULL || (plan->name != Py_None && gw_queue_append(call->queue, &op) < 0)) {
        return NULL;
    }
    if (plan->name != Py_None && gw_queue_is_due(call->queue) &&
        gw_discard(GW_INVOKE_NO_ARGS(call->proxy, TensorProxy, stream)) < 0) {
        return NULL;
    }
    return returned_by(call, plan, tensors);
}

/* A view must be an inference tensor only if its base is one. `place_and_run` sees to that. */
static int must_leave_inference_mode(const op_call *call, const gw_RemoteOpPlan *plan) {
    if (plan->makes_views != Py_True || call->is_placed) {
        return 0;
    }
    const int in_inference = gw_to_truth(PyObject_CallNoArgs(gw_state.remote.in_inference_mode));
    if (in_inference <= 0) {
        return in_inference;
    }
    PyObject *base = PyTuple_GetItem(call->arguments, 0);
    GW_REQUIRE(base);
    const int is_inference = gw_to_truth(GW_CALL_METHOD(base, is_inference));
    return is_inference < 0 ? -1 : !is_inference;
}

/* Has the proxy give a copy of each local tensor. Returns whether it had one for all. */
static int copy_local_operands(op_call *call) {
    for (size_t i = 0; i < call->operands.count; i++) {
        gw_remote_operand *operand = &call->operands.items[i];
        if (operand->upload == NULL) {
            continue;
        }
        GW_OWNED *copy = GW_INVOKE(call->proxy, TensorProxy, copy_for_reading, operand->upload);
        GW_REQUIRE(copy);
        if (copy == Py_None) {
            return 0;
        }
        if (is_remote(copy)) {
            GW_REQUIRE(operand->handle = handle_of(copy));
        }
        gw_replace(&operand->upload, operand->handle == NULL ? gw_steal(&copy) : NULL);
    }
    return 1;
}

/* Returns whether the op can be queued as its plan says. */
static int prepare(op_call *call, const gw_RemoteOpPlan *plan) {
    if (call->has_unplaced) {
        return plan->reads_local == Py_True ? copy_local_operands(call) : 0;
    }
    const int must_leave = must_leave_inference_mode(call, plan);
    return must_leave < 0 ? -1 : !must_leave;
}

/* Returns the op's result, or NotImplemented if it has not been queued. */
static PyObject *try_to_queue(op_call *call) {
    if (read_arguments(call) < 0) {
        return NULL;
    }
    GW_OWNED *found = call->needs_placement ? Py_NewRef(Py_None) : find_plan(call);
    if (found == NULL || found == Py_None) {
        return found == NULL ? NULL : Py_NewRef(Py_NotImplemented);
    }
    if (!PyTuple_Check(found)) {
        return PyObject_Call(found, call->arguments, has_keywords(call) ? call->keywords : NULL);
    }
    gw_RemoteOpPlan plan;
    if (GW_UNPACK(RemoteOpPlan, found, &plan) < 0) {
        return NULL;
    }
    const int is_ready = prepare(call, &plan);
    if (is_ready <= 0) {
        return is_ready < 0 ? NULL : Py_NewRef(Py_NotImplemented);
    }
    return follow_plan(call, &plan);
}

static PyObject *queue_call(op_call call) {
    if (gw_state.remote.plans == NULL ||
        (call.keywords != Py_None && !PyDict_Check(call.keywords))) {
        PyErr_SetString(PyExc_TypeError, "no callbacks are set, or the keywords are not a dict");
        return NULL;
    }
    PyObject *result = try_to_queue(&call);
    release_call(&call);
    return result;
}

static PyObject *dispatch_remote(PyObject *Py_UNUSED(module), PyObject *arguments) {
    op_call call = {.keywords = Py_None};
    PyObject *types = NULL;
    if (!PyArg_ParseTuple(arguments, "OOO!|O", &call.overload, &types, &PyTuple_Type,
                          &call.arguments, &call.keywords)) {
        return NULL;
    }
    GW_OWNED *result = queue_call(call);
    return result != Py_NotImplemented ? gw_steal(&result)
                                       : GW_CALL(gw_state.remote.place_and_run, call.overload,
                                                 call.arguments, call.keywords);
}

static PyObject *queue_op(PyObject *Py_UNUSED(module), PyObject *arguments) {
    op_call call = {.is_placed = true};
    PyObject *queue = NULL;
    if (!PyArg_ParseTuple(arguments, "O!OOO!O", gw_state.types.op_queue, &queue, &call.proxy,
                          &call.overload, &PyTuple_Type, &call.arguments, &call.keywords)) {
        return NULL;
    }
    call.queue = (gw_op_queue *)queue;
    return queue_call(call);
}

static PyObject *set_remote_callbacks(PyObject *Py_UNUSED(module), PyObject *arguments,
                                      PyObject *keywords) {
    static char *names[] = {
        "tensor_class",  "make_tensor", "forbid_pointer", "place_and_run", "in_inference_mode",
        "default_dtype", NULL};
    __typeof__(gw_state.remote) given = {0};
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "O!OOOOO", names, &PyType_Type,
                                     &given.tensor_class, &given.make_tensor, &given.forbid_pointer,
                                     &given.place_and_run, &given.in_inference_mode,
                                     &given.default_dtype) ||
        gw_torch_load() < 0 || (given.plans = PyDict_New()) == NULL) {
        return NULL;
    }
    gw_replace(&gw_state.remote.tensor_class, Py_NewRef(given.tensor_class));
    gw_replace(&gw_state.remote.make_tensor, Py_NewRef(given.make_tensor));
    gw_replace(&gw_state.remote.forbid_pointer, Py_NewRef(given.forbid_pointer));
    gw_replace(&gw_state.remote.default_dtype, Py_NewRef(given.default_dtype));
    gw_replace(&gw_state.remote.place_and_run, Py_NewRef(given.place_and_run));
    gw_replace(&gw_state.remote.in_inference_mode, Py_NewRef(given.in_inference_mode));
    gw_replace(&gw_state.remote.plans, given.plans);
    Py_RETURN_NONE;
}

int gw_remote_init(PyObject *module) {
    static PyMethodDef functions[] = {
        {"dispatch_remote", dispatch_remote, METH_VARARGS,
         "The __torch_dispatch__ of remote tensors."},
        {"queue_op", queue_op, METH_VARARGS, "Queues an op for a server that Python has chosen."},
        {"set_remote_callbacks", (PyCFunction)(void (*)(void))set_remote_callbacks,
         METH_VARARGS | METH_KEYWORDS, "Gives the callback what it needs of Python."},
        {0},
    };
    GW_CHECK(gw_queue_init(module));
    return PyModule_AddFunctions(module, functions);
}
