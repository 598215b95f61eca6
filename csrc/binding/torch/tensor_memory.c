/* Python functions on the memory of dense CPU tensors. */
#include "binding/torch/torch.h"

#include "container/pages.h"
#include "kernels/kernels.h"
#include "kernels/table.h"

static int inspect_dense(PyObject *tensor, gw_tensor_info *info) {
    GW_CHECK(gw_torch_load());
    GW_CHECK(gw_inspect_tensor(tensor, info));
    GW_RAISE_IF(info->layout != GW_STRIDED || !info->on_cpu || !info->dense ||
                    (info->address == 0 && info->extent > 0),
                PyExc_ValueError, "expected a dense tensor in host memory");
    return 0;
}

PyObject *gw_py_memory_of(PyObject *Py_UNUSED(module), PyObject *tensor) {

    gw_tensor_info info;
    GW_CHECK_OR_NULL(inspect_dense(tensor, &info));
    /* An empty tensor has no address, and even an empty memoryview needs one. */
    uint8_t *memory = info.extent == 0 ? (uint8_t *)tensor : gw_memory_at(info.address);
    return gw_memoryview_of(tensor, memory, info.extent, true);
}

static PyObject *advise(PyObject *tensor, void (*advice)(void *, size_t)) {
    gw_tensor_info info;
    GW_CHECK_OR_NULL(inspect_dense(tensor, &info));
    if (info.extent > 0) {
        advice(gw_memory_at(info.address), info.extent);
    }
    Py_RETURN_NONE;
}

PyObject *gw_py_page_out(PyObject *Py_UNUSED(module), PyObject *tensor) {
    return advise(tensor, gw_page_out);
}

PyObject *gw_py_prefer_huge_pages(PyObject *Py_UNUSED(module), PyObject *tensor) {
    return advise(tensor, gw_prefer_huge_pages);
}

PyObject *gw_py_checksum_of(PyObject *Py_UNUSED(module), PyObject *tensor) {
    gw_tensor_info info;
    GW_CHECK_OR_NULL(inspect_dense(tensor, &info));
    PyThreadState *thread = gw_release_gil_for(info.extent);
    const uint32_t crc =
        info.extent == 0 ? 0 : gw_crc32c(0, gw_memory_at(info.address), info.extent);
    gw_restore_gil(thread);
    return PyLong_FromUnsignedLong(crc);
}

PyObject *gw_py_trim_heap(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    gw_trim_heap();
    Py_RETURN_NONE;
}

/* Unpacks the mask from values that are all `one`, a piece at a time. */
static void expand(uint8_t *elements, const uint8_t *mask, const uint8_t *one, size_t count,
                   size_t width) {
    uint8_t ones[4096];
    const size_t piece = sizeof ones / width;
    for (size_t i = 0; i < gw_min(piece, count); i++) {
        memcpy(ones + (i * width), one, width);
    }
    for (size_t first = 0; first < count; first += piece) {
        const size_t size = gw_min(piece, count - first);
        gw_kernels()->unpack(elements + (first * width), mask + (first / 8), ones, size, size,
                             width);
    }
}

/* With a third argument, the elements are made from the mask. Otherwise it is the other way round.
 */
static PyObject *convert_mask(PyObject *arguments, const char *format) {
    PyObject *mask = NULL;
    PyObject *elements = NULL;
    PyObject *one = NULL;
    GW_REQUIRE_OR_NULL(PyArg_ParseTuple(arguments, format, &mask, &elements, &one));
    gw_tensor_info bits;
    gw_tensor_info values;
    gw_tensor_info unit = {0};
    GW_CHECK_OR_NULL(inspect_dense(mask, &bits));
    GW_CHECK_OR_NULL(inspect_dense(elements, &values));
    GW_CHECK_OR_NULL(one == NULL ? 0 : inspect_dense(one, &unit));
    const size_t width = gw_dtype_size(values.dtype);
    const size_t count = values.extent / width;
    GW_RAISE_IF_OR_NULL(bits.extent != (count + 7) / 8 || (one != NULL && unit.extent != width),
                        PyExc_ValueError, "the mask does not have a bit for each element");
    uint8_t *memory = gw_memory_at(values.address);
    PyThreadState *thread = gw_release_gil_for(values.extent);
    if (one != NULL) {
        expand(memory, gw_memory_at(bits.address), gw_memory_at(unit.address), count, width);
    } else if (count > 0) {
        gw_kernels()->mask_of(gw_memory_at(bits.address), memory, count, width);
    }
    gw_restore_gil(thread);
    Py_RETURN_NONE;
}

PyObject *gw_py_pack_mask(PyObject *Py_UNUSED(module), PyObject *arguments) {
    return convert_mask(arguments, "OO");
}

PyObject *gw_py_expand_mask(PyObject *Py_UNUSED(module), PyObject *arguments) {
    return convert_mask(arguments, "OOO");
}
