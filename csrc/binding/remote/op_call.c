/* Queues one call on remote tensors by its plan, and makes its results. */
#include "binding/remote/op_call.h"

#include "binding/program/program.h"
#include "binding/torch/torch.h"

#include <math.h>

enum {
    /* Sizes are part of a plan's key, so each token that a model generates adds plans. */
    MOST_PLANS = 2048,
    /* A local operand of up to this size is found among the uploads by its contents. */
    SMALL_OPERAND_BYTES = 4096,
    MOST_SMALL_UPLOADS = 64,
};

typedef struct {
    gw_remote_request request;
    bool needs_placement;
    bool needs_views;  /* Its results must be views to torch too. */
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
        Py_DECREF(call->operands.items[i].tensor);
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

gw_handle *gw_remote_handle(PyObject *tensor) {
    GW_OWNED *found = PyObject_GetAttr(tensor, GW_MEMBER(TensorOnServer, _handle));
    if (found != NULL && Py_TYPE(found) != gw_state.types.handle) {
        PyErr_SetString(PyExc_TypeError, "a remote tensor's _handle has been replaced");
        return NULL;
    }
    return (gw_handle *)gw_steal(&found);
}

static int note_remote(op_call *call, PyObject *tensor, gw_remote_operand *operand) {
    const gw_handle *handle = operand->handle = gw_remote_handle(tensor);
    GW_REQUIRE(handle);
    if (call->request.queue == NULL) {
        call->request.queue = handle->memory->queue;
        call->request.proxy = handle->proxy;
    }
    call->needs_placement |= handle->memory->queue != call->request.queue;
    if (call->request.level != GW_PLACED) {
        GW_OWNED *copy = PyObject_GetAttr(tensor, GW_MEMBER(TensorOnServer, _local_copy));
        GW_REQUIRE(copy);
        /* A local copy sends an ATen op to placement. For a caught function, plan_call decides. */
        call->needs_placement |= copy != Py_None && call->request.level == GW_DISPATCHED;
        gw_put_number(&call->key, copy != Py_None);
    }
    gw_put_number(&call->key, handle->flags);
    return 0;
}

/* A slice is written as {None: (start, stop, step)}, and an ellipsis as an empty dict. */
static int put_index(gw_term_writer *writer, PyObject *value) {
    if (value != Py_Ellipsis && !PySlice_Check(value)) {
        return 0;
    }
    gw_put_tagged(writer->out, GW_TERM_DICT, value != Py_Ellipsis);
    if (value == Py_Ellipsis) {
        return 1;
    }
    GW_OWNED *parts =
        Py_BuildValue("(NNN)", GW_GET(value, start), GW_GET(value, stop), GW_GET(value, step));
    GW_REQUIRE(parts);
    GW_CHECK(gw_write_term(writer, Py_None));
    op_call *call = writer->context;
    const size_t operand_count = call->operands.count;
    GW_CHECK(gw_write_term(writer, parts));
    /* If a bound is a tensor, the result's shape depends on its value. */
    call->needs_placement |= call->operands.count > operand_count;
    return 1;
}

static int put_tensor(gw_term_writer *writer, PyObject *value) {
    op_call *call = writer->context;
    if (!gw_is_tensor(value)) {
        return put_index(writer, value);
    }
    gw_put_tagged(writer->out, GW_TERM_VALUE, call->operands.count);
    GW_APPEND(operand, call->operands);
    operand->tensor = Py_NewRef(value);
    gw_put_number(&call->key, is_remote(value));
    if (is_remote(value)) {
        GW_CHECK(note_remote(call, value, operand));
    } else {
        operand->upload = Py_NewRef(value);
        if (call->request.level != GW_PLACED) {
            const int is_nested = gw_to_truth(GW_GET(value, is_nested));
            GW_CHECK(is_nested);
            call->has_unplaced = true;
            call->needs_placement |=
                is_nested || (call->request.level == GW_CAUGHT
                                  ? !gw_is_plain_tensor(value)
                                  : (PyObject *)Py_TYPE(value) != gw_state.torch.Tensor);
        }
    }
    if (call->request.level == GW_CAUGHT && !call->needs_placement) {
        /* A composite function such as matmul chooses its kernels by this, even with grad off. */
        const int requires_grad =
            gw_state.shortcuts.found
                ? gw_state.shortcuts.requires_grad(*(void **)gw_handle_of(value))
                : gw_requires_grad(value);
        GW_CHECK(requires_grad);
        gw_put_number(&call->key, requires_grad);
    }
    return call->needs_placement || gw_put_geometry(&call->key, value) == 0 ? 1 : -1;
}

/* What a function's plan depends on beside its arguments, such as autocast. */
static int put_conditions(op_call *call) {
    PyObject *conditions = gw_state.remote.conditions;
    for (Py_ssize_t i = 0; i < PyTuple_Size(conditions); i++) {
        GW_OWNED *value = PyObject_CallNoArgs(PyTuple_GetItem(conditions, i));
        GW_REQUIRE(value);
        const Py_hash_t hash = PyObject_Hash(value);
        GW_REQUIRE(hash != -1);
        gw_put_number(&call->key, (uint64_t)hash);
    }
    /* Asking for autocast's dtype takes longer than all the other conditions together. */
    const int autocasts = gw_to_truth(PyObject_CallNoArgs(gw_state.remote.autocasts));
    GW_CHECK(autocasts);
    GW_OWNED *dtype =
        autocasts ? PyObject_CallNoArgs(gw_state.remote.autocast_dtype) : Py_NewRef(Py_None);
    GW_REQUIRE(dtype);
    gw_put_number(&call->key, (uintptr_t)dtype);
    gw_put_number(&call->key, gw_grad_is_enabled());
    gw_put_number(&call->key, gw_options_of(call->request.queue)->sends_calls_whole);
    return 0;
}

/* A learning rate is new at each step, so the key holds only what a float may decide: whether a
 * sealed gradient may be compared with it, and what dropout does with it. */
static int finish_key(op_call *call) {
    GW_CHECK(call->request.level == GW_CAUGHT ? put_conditions(call) : 0);
    /* The dtype, the function and the class are never freed, so their addresses are safe keys. */
    GW_OWNED *default_dtype = PyObject_CallNoArgs(gw_state.remote.default_dtype);
    GW_REQUIRE(default_dtype);
    gw_put_number(&call->key, (uintptr_t)default_dtype);
    gw_put_number(&call->key, (uintptr_t)call->request.function);
    gw_put_number(&call->key, (uintptr_t)Py_TYPE(call->request.proxy));
    gw_put_number(&call->key, call->request.level);
    for (gw_cursor cursor = gw_cursor_over(gw_buffer_bytes(&call->terms)); cursor.left > 0;) {
        const gw_token token = gw_take_token(&cursor);
        if (token.tag == GW_TERM_FLOAT) {
            double number = 0;
            memcpy(&number, token.bytes.data, sizeof number);
            gw_put_number(&call->key, token.tag);
            gw_put_number(&call->key, isinf(number) != 0);
            gw_put_number(&call->key, (number >= 0) + (number > 0) + (number >= 1) + (number > 1));
        } else {
            gw_put_token(&call->key, token);
        }
    }
    return call->key.failed ? gw_no_memory() : 0;
}

static bool has_keywords(const op_call *call) {
    return call->request.keywords != Py_None && PyDict_Size(call->request.keywords) > 0;
}

static int read_arguments(op_call *call) {
    gw_term_writer writer = {.out = &call->terms, .put_other = put_tensor, .context = call};
    if (gw_write_term(&writer, call->request.arguments) < 0 ||
        (has_keywords(call) && gw_write_term(&writer, call->request.keywords) < 0)) {
        /* An argument that cannot travel, such as a generator. */
        GW_REQUIRE(PyErr_ExceptionMatches(gw_state.errors.graph));
        PyErr_Clear();
        call->needs_placement = true;
        return 0;
    }
    call->needs_placement |= call->request.queue == NULL;
    return call->needs_placement || PyTuple_Check(call->request.function) ? 0 : finish_key(call);
}

/* A RemoteOpPlan, a function to call in the op's place, or None if the op cannot be queued. */
static PyObject *find_plan(const op_call *call) {
    const gw_remote_request *request = &call->request;
    if (PyTuple_Check(request->function)) {
        return Py_NewRef(request->function);
    }
    GW_OWNED *key = gw_bytes_from(gw_buffer_bytes(&call->key));
    GW_REQUIRE_OR_NULL(key);
    GW_OWNED *found = Py_XNewRef(PyDict_GetItem(gw_state.remote.plans, key));
    if (found == NULL) {
        if (PyDict_Size(gw_state.remote.plans) >= MOST_PLANS) {
            PyDict_Clear(gw_state.remote.plans);
        }
        PyObject *method = request->level == GW_CAUGHT ? GW_MEMBER(TensorProxy, plan_call)
                                                       : GW_MEMBER(TensorProxy, make_plan);
        found = PyObject_CallMethodObjArgs(request->proxy, method, request->function,
                                           request->arguments, request->keywords, NULL);
        GW_REQUIRE_OR_NULL(found);
        GW_CHECK_OR_NULL(PyDict_SetItem(gw_state.remote.plans, key, found));
    }
    return gw_steal(&found);
}

/* Making the results. */

static gw_handle *make_handle(op_call *call, const gw_RemoteResultPlan *result) {
    int64_t flags = 0;
    int64_t size = 0;
    GW_CHECK_OR_NULL(gw_to_integer(Py_NewRef(result->flags), &flags));
    GW_CHECK_OR_NULL(gw_to_integer(Py_NewRef(result->size), &size));
    const gw_handle *base = result->view_of == Py_None
                                ? NULL
                                : call->operands.items[PyLong_AsLong(result->view_of)].handle;
    return gw_new_handle(call->request.queue, call->request.proxy, (unsigned)flags,
                         base == NULL ? NULL : base->memory, (uint64_t)size);
}

static PyObject *make_wrapper(PyObject *geometry) {
    GW_OWNED *tensor = PyObject_CallObject(gw_state.remote.make_tensor, geometry);
    const bool failed =
        tensor == NULL || gw_discard(GW_CALL(gw_state.remote.forbid_pointer, tensor)) < 0;
    return failed ? NULL : gw_steal(&tensor);
}

/* torch makes this view itself, so that it has its `_base`, and shares that one's version. */
static PyObject *make_view(PyObject *base, PyObject *geometry) {
    GW_OWNED *guard = PyObject_CallNoArgs(gw_state.remote.without_dispatch);
    GW_OWNED *view = guard == NULL
                         ? NULL
                         : GW_CALL(gw_state.remote.as_strided, base, PyTuple_GetItem(geometry, 1),
                                   PyTuple_GetItem(geometry, 2), PyTuple_GetItem(geometry, 3));
    return view == NULL ? NULL
                        : GW_CALL(gw_state.remote.as_subclass, view, gw_state.remote.tensor_class);
}

static PyObject *make_result(op_call *call, const gw_RemoteOpPlan *plan, PyObject *result_plan) {
    gw_RemoteResultPlan result;
    GW_CHECK_OR_NULL(GW_UNPACK(RemoteResultPlan, result_plan, &result));
    gw_handle **handle = GW_PUSH(call->results);
    if (handle == NULL) {
        return PyErr_NoMemory();
    }
    *handle = plan->name == Py_None
                  ? (gw_handle *)Py_NewRef((PyObject *)call->operands.items[0].handle)
                  : make_handle(call, &result);
    GW_REQUIRE_OR_NULL(*handle);
    GW_OWNED *tensor = call->needs_views
                           ? make_view(call->operands.items[0].tensor, result.geometry)
                           : make_wrapper(result.geometry);
    GW_REQUIRE_OR_NULL(tensor);
    GW_CHECK_OR_NULL(gw_attach_handle(tensor, *handle));
    return gw_steal(&tensor);
}

/* Raises here, at the op, if its results would not fit in the session's memory. */
static int check_room(const op_call *call, const gw_RemoteOpPlan *plan) {
    int64_t size = 0;
    GW_CHECK(gw_to_integer(Py_NewRef(plan->size), &size));
    if (size == 0 || gw_queue_has_room(call->request.queue, (uint64_t)size)) {
        return 0;
    }
    return gw_discard(
        GW_INVOKE(call->request.proxy, TensorProxy, make_room, plan->name, plan->size));
}

static int check_writes(const op_call *call, const gw_RemoteOpPlan *plan) {
    for (Py_ssize_t i = 0; i < PyTuple_Size(plan->written); i++) {
        const long index = PyLong_AsLong(PyTuple_GetItem(plan->written, i));
        const gw_handle *handle = call->operands.items[index].handle;
        if (handle != NULL && handle->memory->has_local_alias) {
            GW_CHECK(gw_discard(GW_INVOKE(call->request.proxy, TensorProxy, check_write,
                                          (PyObject *)handle->memory)));
        }
    }
    return 0;
}

/* Has the proxy send each setting that the op depends on, if the server has another value. */
static int send_settings(const op_call *call, const gw_RemoteOpPlan *plan) {
    for (Py_ssize_t i = 0; i < PyTuple_Size(plan->settings); i++) {
        PyObject *read = PyTuple_GetItem(plan->settings, i);
        GW_OWNED *value = PyObject_CallNoArgs(read);
        GW_REQUIRE(value);
        PyObject *sent = PyDict_GetItem(gw_options_of(call->request.queue)->sent_settings, read);
        const int is_same = sent == NULL ? 0 : PyObject_RichCompareBool(sent, value, Py_EQ);
        GW_CHECK(is_same);
        if (!is_same) {
            GW_CHECK(
                gw_discard(GW_INVOKE(call->request.proxy, TensorProxy, send_setting, read, value)));
        }
    }
    return 0;
}

static int count_writes(const op_call *call, const gw_RemoteOpPlan *plan) {
    const Py_ssize_t count = plan->counts_writes == Py_True ? PyTuple_Size(plan->written) : 0;
    for (Py_ssize_t i = 0; i < count; i++) {
        const long index = PyLong_AsLong(PyTuple_GetItem(plan->written, i));
        GW_OWNED *written = PyTuple_Pack(1, call->operands.items[index].tensor);
        GW_REQUIRE(written);
        GW_CHECK(gw_discard(GW_CALL(gw_state.remote.count_writes, written)));
    }
    return 0;
}

static PyObject *returned_by(const op_call *call, const gw_RemoteOpPlan *plan, PyObject *tensors) {
    if (PyLong_Check(plan->returns)) {
        return PyObject_GetItem(call->request.arguments, plan->returns);
    }
    if (PyUnicode_Check(plan->returns)) {
        return PyObject_GetItem(call->request.keywords, plan->returns);
    }
    return plan->returns == Py_None ? Py_NewRef(Py_None) : GW_CALL(plan->returns, tensors);
}

static PyObject *follow_plan(op_call *call, const gw_RemoteOpPlan *plan) {
    GW_CHECK_OR_NULL(check_room(call, plan));
    GW_CHECK_OR_NULL(check_writes(call, plan));
    GW_CHECK_OR_NULL(send_settings(call, plan));
    GW_CHECK_OR_NULL(count_writes(call, plan));
    GW_OWNED *tensors = PyList_New(0);
    for (Py_ssize_t i = 0; tensors != NULL && i < PyTuple_Size(plan->results); i++) {
        GW_CHECK_OR_NULL(
            gw_append(tensors, make_result(call, plan, PyTuple_GetItem(plan->results, i))));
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
    if (tensors == NULL ||
        (plan->name != Py_None && gw_queue_append(call->request.queue, &op) < 0)) {
        return NULL;
    }
    if (plan->name != Py_None && gw_queue_is_due(call->request.queue) &&
        gw_discard(GW_INVOKE_NO_ARGS(call->request.proxy, TensorProxy, stream)) < 0) {
        return NULL;
    }
    return returned_by(call, plan, tensors);
}

/* 1 if inference mode is on, and the first operand's is_inference() equals `inference_tensor`. */
static int infers_from(const op_call *call, bool inference_tensor) {
    const int in_inference = gw_to_truth(PyObject_CallNoArgs(gw_state.remote.in_inference_mode));
    if (in_inference <= 0) {
        return in_inference;
    }
    const int is_inference =
        gw_to_truth(GW_CALL_METHOD(call->operands.items[0].tensor, is_inference));
    return is_inference < 0 ? -1 : is_inference == inference_tensor;
}

/* The key of a small local tensor with no history: its geometry and its bytes. Or else None. */
static PyObject *key_of_contents(PyObject *tensor) {
    gw_tensor_info info;
    int is_small = gw_try_inspect_tensor(tensor, &info);
    is_small = is_small <= 0
                   ? is_small
                   : info.on_cpu && info.address != 0 && info.extent <= SMALL_OPERAND_BYTES &&
                         gw_requires_grad(tensor) == 0 && gw_lazy_flags(tensor) == 0;
    if (is_small <= 0 || PyErr_Occurred()) {
        return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    }
    gw_buffer key = {0};
    const int result = gw_put_geometry(&key, tensor);
    gw_put_raw(&key, gw_memory_at(info.address), info.extent);
    PyObject *found = result < 0   ? NULL
                      : key.failed ? PyErr_NoMemory()
                                   : gw_bytes_from(gw_buffer_bytes(&key));
    gw_buffer_release(&key);
    return found;
}

/* Every layer reads the same rotary tables and masks, so small copies are found without Python. */
static PyObject *copy_for_reading(const op_call *call, PyObject *tensor) {
    GW_OWNED *uploads = Py_XNewRef(gw_options_of(call->request.queue)->small_uploads);
    GW_OWNED *key = uploads && PyDict_Check(uploads) ? key_of_contents(tensor) : Py_NewRef(Py_None);
    PyObject *known = key == NULL || key == Py_None ? NULL : PyDict_GetItem(uploads, key);
    if (key == NULL || known != NULL) {
        return Py_XNewRef(known);
    }
    GW_OWNED *copy = GW_INVOKE(call->request.proxy, TensorProxy, copy_for_reading, tensor);
    if (copy != NULL && copy != Py_None && key != Py_None) {
        if (PyDict_Size(uploads) >= MOST_SMALL_UPLOADS) {
            PyDict_Clear(uploads);
        }
        GW_CHECK_OR_NULL(PyDict_SetItem(uploads, key, copy));
    }
    return gw_steal(&copy);
}

/* Has the proxy give a copy of each local tensor. Returns whether it had one for all. */
static int copy_local_operands(op_call *call) {
    for (size_t i = 0; i < call->operands.count; i++) {
        gw_remote_operand *operand = &call->operands.items[i];
        if (operand->upload == NULL) {
            continue;
        }
        GW_OWNED *copy = copy_for_reading(call, operand->upload);
        GW_REQUIRE(copy);
        if (copy == Py_None) {
            return 0;
        }
        if (is_remote(copy)) {
            GW_REQUIRE(operand->handle = gw_remote_handle(copy));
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
    if (plan->makes_views != Py_True || call->request.level == GW_PLACED) {
        return 1;
    }
    /* torch keeps no relation between an inference tensor and its views. Below autograd, it is
     * `place_and_run` that makes a normal tensor's view outside of inference mode. */
    const bool is_caught = call->request.level == GW_CAUGHT;
    const int infers = infers_from(call, is_caught);
    call->needs_views = is_caught && infers == 0;
    return infers < 0 ? -1 : is_caught || !infers;
}

/* Returns the op's result, or NotImplemented if it has not been queued. */
static PyObject *try_to_queue(op_call *call) {
    GW_CHECK_OR_NULL(read_arguments(call));
    GW_OWNED *found = call->needs_placement ? Py_NewRef(Py_None) : find_plan(call);
    if (found == NULL || found == Py_None) {
        return found == NULL ? NULL : Py_NewRef(Py_NotImplemented);
    }
    if (!PyTuple_Check(found)) {
        return PyObject_Call(found, call->request.arguments,
                             has_keywords(call) ? call->request.keywords : NULL);
    }
    gw_RemoteOpPlan plan;
    GW_CHECK_OR_NULL(GW_UNPACK(RemoteOpPlan, found, &plan));
    const int is_ready = prepare(call, &plan);
    if (is_ready <= 0) {
        return is_ready < 0 ? NULL : Py_NewRef(Py_NotImplemented);
    }
    return follow_plan(call, &plan);
}

PyObject *gw_queue_call(gw_remote_request request) {
    if (gw_state.remote.plans == NULL ||
        (request.keywords != Py_None && !PyDict_Check(request.keywords))) {
        PyErr_SetString(PyExc_TypeError, "no callbacks are set, or the keywords are not a dict");
        return NULL;
    }
    op_call call = {.request = request};
    PyObject *result = try_to_queue(&call);
    release_call(&call);
    return result;
}
