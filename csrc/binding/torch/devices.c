/* Tensors on a GPU, as the encoder and the reader meet them. */
#include "binding/torch/torch.h"

/* A device stays open until the process ends, so its capsule has no destructor. */
static const char CAPSULE_NAME[] = "gradwire._C.Device";

static int queue_from(PyObject *capsule, unsigned long long stream, gw_queue *queue) {
    *queue = (gw_queue){PyCapsule_GetPointer(capsule, CAPSULE_NAME), gw_memory_at(stream)};
    return queue->device == NULL ? -1 : 0;
}

int gw_find_queue(PyObject *device, gw_codec codec, gw_queue *queue) {
    if (!gw_codec_runs_on_device(codec)) {
        return 0;
    }
    GW_OWNED *module = PyImport_ImportModule(GW_DEVICES_MODULE);
    GW_REQUIRE(module);
    GW_OWNED *found = GW_INVOKE(module, DevicesModule, find_queue, device,
                                codec == GW_CODEC_RAW ? Py_False : Py_True);
    GW_REQUIRE(found);
    if (found == Py_None) {
        return 0;
    }
    gw_CudaQueue fields;
    GW_CHECK(GW_UNPACK(CudaQueue, found, &fields));
    const unsigned long long stream = PyLong_AsUnsignedLongLongMask(fields.stream);
    return PyErr_Occurred() || queue_from(fields.device, stream, queue) < 0 ? -1 : 1;
}

PyObject *gw_allocate_on(PyObject *device, uint64_t size, uint64_t zeros, uint8_t **address) {
    GW_OWNED *memory = PyObject_CallFunction(gw_state.torch.allocate_on, "OKK", device,
                                             (unsigned long long)size, (unsigned long long)zeros);
    gw_tensor_info info;
    GW_REQUIRE_OR_NULL(memory);
    GW_CHECK_OR_NULL(gw_inspect_tensor(memory, &info));
    if (info.on_cpu || info.extent != size || info.address == 0) {
        return PyErr_Format(gw_state.errors.graph, "torch gave no real memory on %S", device);
    }
    *address = gw_memory_at(info.address);
    return gw_steal(&memory);
}

gw_status gw_relay_download(const gw_span *span, uint64_t offset, uint64_t size,
                            gw_piece_handler handle, void *context, gw_error *error) {
    const gw_queue *queue = span->context;
    return gw_download(*queue, span->memory + offset, size, handle, context, error);
}

gw_status gw_relay_upload(const gw_span *span, uint64_t offset, uint64_t size,
                          gw_piece_handler handle, void *context, gw_error *error) {
    const gw_queue *queue = span->context;
    return gw_upload(*queue, span->memory + offset, size, handle, context, error);
}

static gw_status open_and_check(const char *driver, int ordinal, gw_queue *queue, gw_error *error) {
    GW_TRY(gw_device_open(driver, ordinal, &queue->device, error));
    const gw_status status = gw_check_transfers(*queue, error);
    if (status != GW_OK) {
        gw_device_close(queue->device);
    }
    return status;
}

static PyObject *open_device(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *driver = NULL;
    int ordinal = 0;
    unsigned long long stream = 0;
    GW_REQUIRE_OR_NULL(PyArg_ParseTuple(arguments, "yiK", &driver, &ordinal, &stream));
    gw_queue queue = {.stream = gw_memory_at(stream)};
    gw_error error;
    PyThreadState *thread = PyEval_SaveThread();
    const gw_status status = open_and_check(driver, ordinal, &queue, &error);
    PyEval_RestoreThread(thread);
    return gw_raise(status, &error) < 0 ? NULL : PyCapsule_New(queue.device, CAPSULE_NAME, NULL);
}

static PyObject *load_kernels(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *capsule = NULL;
    const char *nvrtc = NULL;
    unsigned long long stream = 0;
    gw_queue queue;
    GW_REQUIRE_OR_NULL(PyArg_ParseTuple(arguments, "OyK", &capsule, &nvrtc, &stream));
    GW_CHECK_OR_NULL(queue_from(capsule, stream, &queue));
    gw_error error;
    PyThreadState *thread = PyEval_SaveThread();
    gw_status status = gw_device_load_kernels(queue.device, nvrtc, &error);
    status = status == GW_OK ? gw_check_kernels(queue, &error) : status;
    PyEval_RestoreThread(thread);
    return gw_raise(status, &error) < 0 ? NULL : Py_NewRef(Py_None);
}

int gw_devices_init(PyObject *module) {
    static PyMethodDef functions[] = {
        {"open_device", open_device, METH_VARARGS,
         "Returns a handle for a GPU whose transfers pass their check, or raises "
         "RuntimeError."},
        {"load_kernels", load_kernels, METH_VARARGS,
         "Compiles the codecs' kernels, and raises RuntimeError unless they pass their"
         " check."},
        {0},
    };
    return PyModule_AddFunctions(module, functions);
}
