/* Tensors on a GPU, as the encoder and the reader meet them. */
#include "binding/torch/torch.h"

/* A device stays open until the process ends, so its capsule has no destructor. */
static const char CAPSULE_NAME[] = "gradwire._C.Device";

int gw_find_queue(PyObject *device, gw_codec codec, gw_queue *queue) {
    if (!gw_codecs[codec].runs_on_device) {
        return 0;
    }
    GW_OWNED *module = PyImport_ImportModule(GW_DEVICES_MODULE);
    GW_REQUIRE(module);
    PyObject *needs_kernels = codec == GW_CODEC_RAW ? Py_False : Py_True;
    GW_OWNED *found = GW_INVOKE(module, DevicesModule, find_queue, device, needs_kernels);
    GW_REQUIRE(found);
    if (found == Py_None) {
        return 0;
    }
    gw_CudaQueue fields;
    GW_CHECK(GW_UNPACK(CudaQueue, found, &fields));
    const unsigned long long stream = PyLong_AsUnsignedLongLongMask(fields.stream);
    /* Python has the CUstream as an integer, and the gw_device in a capsule. */
    *queue = (gw_queue){PyCapsule_GetPointer(fields.device, CAPSULE_NAME), gw_memory_at(stream)};
    return PyErr_Occurred() ? -1 : 1;
}

PyObject *gw_allocate_on(PyObject *device, uint64_t size, uint64_t zeros, uint8_t **address) {
    GW_OWNED *memory = PyObject_CallFunction(gw_state.torch.allocate_on, "OKK", device,
                                             (unsigned long long)size, (unsigned long long)zeros);
    gw_tensor_info info;
    GW_REQUIRE_OR_NULL(memory);
    GW_CHECK_OR_NULL(gw_inspect_tensor(memory, &info));
    /* A mode such as FakeTensorMode can make torch return a tensor with no memory on the device. */
    GW_RAISE_IF_OR_NULL(info.on_cpu || info.extent != size || info.address == 0,
                        gw_state.errors.graph, "torch gave no real memory on %S", device);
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

/* `driver` is the path of libcuda, in the file system's encoding. */
PyObject *gw_py_open_device(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *driver = NULL;
    int ordinal = 0;
    gw_device *device = NULL;
    GW_REQUIRE_OR_NULL(PyArg_ParseTuple(arguments, "yi", &driver, &ordinal));
    GW_CHECK_OR_NULL(GW_RUN_WITHOUT_GIL(GW_MAY_WAIT, gw_device_open, driver, ordinal, &device));
    int capability = 0;
    GW_CHECK_OR_NULL(GW_RUN(gw_device_capability, device, &capability));
    return Py_BuildValue("Ni", PyCapsule_New(device, CAPSULE_NAME, NULL), capability);
}

PyObject *gw_py_load_kernels(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *capsule = NULL;
    PyObject *image = NULL;
    GW_REQUIRE_OR_NULL(PyArg_ParseTuple(arguments, "OS", &capsule, &image));
    gw_device *device = PyCapsule_GetPointer(capsule, CAPSULE_NAME);
    GW_REQUIRE_OR_NULL(device);
    const char *cubin = PyBytes_AsString(image);
    GW_CHECK_OR_NULL(GW_RUN_WITHOUT_GIL(GW_MAY_WAIT, gw_device_load_kernels, device, cubin));
    Py_RETURN_NONE;
}
