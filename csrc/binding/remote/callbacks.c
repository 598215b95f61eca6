/* What torch calls for remote tensors: `__torch_function__`, `__torch_dispatch__` and their
 * methods.
 *
 * A call that cannot be queued as a whole is made again, with remote tensors hidden from
 * `__torch_function__`. It then reaches `__torch_dispatch__` as ATen ops. torch's own switch would
 * hide all other tensor subclasses too, and would stay on through a backward. */
#include "binding/remote/remote.h"

#include "binding/remote/op_call.h"
#include "binding/torch/torch.h"

/* Whether this thread bypasses `__torch_function__`. A value above HIDDEN applies only inside one
 * autograd graph task. */
enum {
    VISIBLE,
    HIDDEN,
    HIDDEN_IN_TASK = 3, /* Plus that id, which is -1 outside a backward. */
};

static uintptr_t set_hiding(uintptr_t hiding) {
    const uintptr_t before = (uintptr_t)pthread_getspecific(gw_state.remote.hidden);
    (void)pthread_setspecific(gw_state.remote.hidden, gw_memory_at(hiding));
    return before;
}

static int hiding_in_this_task(uintptr_t *hiding) {
    int64_t task = 0;
    GW_CHECK(gw_to_integer(PyObject_CallNoArgs(gw_state.remote.current_task), &task));
    *hiding = (uintptr_t)(HIDDEN_IN_TASK + task);
    return 0;
}

static int is_hidden(void) {
    const uintptr_t hiding = (uintptr_t)pthread_getspecific(gw_state.remote.hidden);
    uintptr_t here = HIDDEN;
    GW_CHECK(hiding > HIDDEN ? hiding_in_this_task(&here) : 0);
    return hiding == here;
}

/* Whether calls with this tensor are to be caught. */
static int is_visible(PyObject *tensor) {
    const int hidden = is_hidden();
    if (hidden != 0) {
        return hidden < 0 ? -1 : 0;
    }
    GW_OWNED *handle = (PyObject *)gw_remote_handle(tensor);
    if (handle == NULL) {
        PyErr_Clear(); /* It is still being made. */
        return 0;
    }
    const gw_queue_options *options = gw_options_of(((gw_handle *)handle)->memory->queue);
    GW_OWNED *copy = PyObject_GetAttr(tensor, GW_MEMBER(TensorOnServer, _local_copy));
    GW_REQUIRE(copy);
    if (!options->catches_calls || copy != Py_None) {
        return 0;
    }
    if (!options->keeps_fast_paths || !gw_grad_is_enabled()) {
        return !options->keeps_fast_paths;
    }
    const uintptr_t before = set_hiding(HIDDEN);
    const int requires_grad = gw_to_truth(GW_GET(tensor, requires_grad));
    set_hiding(before);
    return requires_grad;
}

static PyObject *call_hidden(PyObject *function, PyObject *arguments, PyObject *keywords) {
    /* A function in Python may start a backward, and activation checkpointing must then compute
     * its forward again in the way that it did at first. */
    uintptr_t hiding = HIDDEN;
    if (Py_TYPE(function) == (PyTypeObject *)gw_state.remote.python_function &&
        hiding_in_this_task(&hiding) < 0) {
        return NULL;
    }
    const uintptr_t before = set_hiding(hiding);
    PyObject *result = PyObject_Call(function, arguments, keywords == Py_None ? NULL : keywords);
    set_hiding(before);
    return result;
}

static PyObject *queue_hidden(gw_remote_request request) {
    const uintptr_t before = set_hiding(HIDDEN);
    GW_OWNED *result = gw_queue_call(request);
    if (result == Py_NotImplemented && request.level == GW_DISPATCHED) {
        gw_replace(&result, GW_CALL(gw_state.remote.place_and_run, request.function,
                                    request.arguments, request.keywords));
    }
    set_hiding(before);
    return gw_steal(&result);
}

static PyObject *catch_call(PyObject *function, PyObject *arguments, PyObject *keywords) {
    PyObject *with_grad = PyDict_GetItem(gw_state.remote.functions, function);
    if (with_grad == Py_True || (with_grad == Py_False && !gw_grad_is_enabled())) {
        GW_OWNED *result = queue_hidden((gw_remote_request){.level = GW_CAUGHT,
                                                            .function = function,
                                                            .arguments = arguments,
                                                            .keywords = keywords});
        if (result != Py_NotImplemented) {
            return gw_steal(&result);
        }
    }
    return call_hidden(function, arguments, keywords);
}

/* The module's functions. */

static int read_request(PyObject *arguments, gw_remote_request *request) {
    PyObject *types = NULL;
    request->keywords = Py_None;
    GW_REQUIRE(PyArg_ParseTuple(arguments, "OOO|O", &request->function, &types, &request->arguments,
                                &request->keywords));
    GW_RAISE_IF(gw_state.remote.plans == NULL || !PyTuple_Check(request->arguments) ||
                    (request->keywords != Py_None && !PyDict_Check(request->keywords)),
                PyExc_TypeError, "no callbacks are set, or args is no tuple, or kwargs no dict");
    return 0;
}

static PyObject *catch_remote(PyObject *Py_UNUSED(module), PyObject *arguments) {
    gw_remote_request request = {0};
    return read_request(arguments, &request) < 0
               ? NULL
               : catch_call(request.function, request.arguments, request.keywords);
}

static PyObject *dispatch_remote(PyObject *Py_UNUSED(module), PyObject *arguments) {
    gw_remote_request request = {.level = GW_DISPATCHED};
    return read_request(arguments, &request) < 0 ? NULL : queue_hidden(request);
}

static PyObject *queue_op(PyObject *Py_UNUSED(module), PyObject *arguments) {
    gw_remote_request request = {.level = GW_PLACED};
    const bool parsed = PyArg_ParseTuple(arguments, "O!OOO!O", gw_state.types.op_queue,
                                         &request.queue, &request.proxy, &request.function,
                                         &PyTuple_Type, &request.arguments, &request.keywords);
    return parsed ? queue_hidden(request) : NULL;
}

static PyObject *find_torch_function(PyObject *Py_UNUSED(module), PyObject *tensor) {
    if (gw_state.remote.plans == NULL) {
        return PyErr_Format(PyExc_AttributeError, "set_remote_callbacks() has not run");
    }
    const int visible = is_visible(tensor);
    return visible < 0 ? NULL
                       : Py_NewRef(visible ? gw_state.remote.catch_remote
                                           : gw_state.remote.no_torch_function);
}

static PyObject *set_remote_callbacks(PyObject *Py_UNUSED(module), PyObject *given) {
    gw_RemoteCallbacks callbacks;
    GW_CHECK_OR_NULL(GW_UNPACK(RemoteCallbacks, given, &callbacks));
    GW_CHECK_OR_NULL(gw_torch_load());
#define KEEP(name) gw_replace(&gw_state.remote.name, Py_NewRef(callbacks.name));
    GW_FIELDS_RemoteCallbacks(KEEP) gw_replace(&gw_state.remote.plans, PyDict_New());
    return gw_state.remote.plans == NULL ? NULL : Py_NewRef(Py_None);
}

/* The RemoteMethod type. torch takes a microsecond to find `__torch_function__` and to call it,
 * and does so even for `.shape`. A method of this type goes there at once. */

typedef struct {
    PyObject_HEAD
    PyObject *function;
} remote_method;

static PyObject *method_call(remote_method *self, PyObject *arguments, PyObject *keywords) {
    const bool may_be_caught = PyTuple_Size(arguments) > 0 &&
                               PyDict_GetItem(gw_state.remote.functions, self->function) != NULL;
    const int visible = may_be_caught ? is_visible(PyTuple_GetItem(arguments, 0)) : 0;
    return visible < 0 ? NULL
                       : (visible ? catch_call : call_hidden)(self->function, arguments,
                                                              keywords ? keywords : Py_None);
}

static PyObject *method_get(PyObject *self, PyObject *instance, PyObject *Py_UNUSED(type)) {
    return instance == NULL ? Py_NewRef(self)
                            : GW_CALL(gw_state.remote.bind_method, self, instance);
}

static PyObject *method_new(PyTypeObject *type, PyObject *arguments,
                            PyObject *Py_UNUSED(keywords)) {
    PyObject *function = NULL;
    if (gw_state.remote.plans == NULL) {
        return PyErr_Format(PyExc_TypeError, "no callbacks are set");
    }
    remote_method *self = PyArg_ParseTuple(arguments, "O", &function)
                              ? (remote_method *)PyType_GenericAlloc(type, 0)
                              : NULL;
    if (self != NULL) {
        self->function = Py_NewRef(function);
    }
    return (PyObject *)self;
}

/* Its name and its docstring are those of torch's method. */
static PyObject *method_getattr(remote_method *self, PyObject *name) {
    return PyObject_GetAttr(self->function, name);
}

static void method_dealloc(remote_method *self) {
    Py_DECREF(self->function);
    gw_free_instance((PyObject *)self);
}

/* python/gradwire/_C.pyi describes the functions. */
int gw_remote_init(PyObject *module) {
    static PyMethodDef functions[] = {
        {"catch_remote", catch_remote, METH_VARARGS, "The __torch_function__ of remote tensors."},
        {"dispatch_remote", dispatch_remote, METH_VARARGS, "Their __torch_dispatch__."},
        {"find_torch_function", find_torch_function, METH_O,
         "Gives a tensor's __torch_function__."},
        {"queue_op", queue_op, METH_VARARGS, "Queues an op for a chosen server."},
        {"set_remote_callbacks", set_remote_callbacks, METH_O, "Takes what the callbacks need."},
        {0},
    };
    static PyType_Slot slots[] = {
        {Py_tp_doc, "A method of torch's tensors, as a remote tensor has it."},
        {Py_tp_new, method_new},
        {Py_tp_dealloc, method_dealloc},
        {Py_tp_call, method_call},
        {Py_tp_descr_get, method_get},
        {Py_tp_getattro, method_getattr},
        {0},
    };
    static PyType_Spec spec = {
        "gradwire._C.RemoteMethod", sizeof(remote_method), 0,
        Py_TPFLAGS_DEFAULT | Py_TPFLAGS_METHOD_DESCRIPTOR | Py_TPFLAGS_IMMUTABLETYPE, slots};
    GW_CHECK(pthread_key_create(&gw_state.remote.hidden, NULL) == 0 ? 0 : gw_no_memory());
    GW_CHECK(gw_queue_init(module));
    GW_CHECK(gw_add_type(module, &spec, NULL));
    return PyModule_AddFunctions(module, functions);
}
