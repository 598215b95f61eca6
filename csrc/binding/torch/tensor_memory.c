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

/* With `one`, the elements are made from the mask. Without, the mask is made from the elements. */
static int convert_mask(PyObject *mask, PyObject *elements, PyObject *one) {
    gw_tensor_info bits;
    gw_tensor_info values;
    gw_tensor_info unit = {0};
    GW_CHECK(inspect_dense(mask, &bits));
    GW_CHECK(inspect_dense(elements, &values));
    GW_CHECK(one == NULL ? 0 : inspect_dense(one, &unit));
    const size_t width = gw_dtype_size(values.dtype);
    const size_t count = values.extent / width;
    GW_RAISE_IF(bits.extent != (count + 7) / 8 || (one != NULL && unit.extent != width),
                PyExc_ValueError, "the mask does not have a bit for each element");
    PyThreadState *thread = gw_release_gil_for(values.extent);
    if (count > 0 && one == NULL) {
        gw_kernels()->mask_of(gw_memory_at(bits.address), gw_memory_at(values.address), count,
                              width);
    } else if (count > 0) {
        gw_kernels()->mask_expand(gw_memory_at(values.address), gw_memory_at(bits.address),
                                  gw_memory_at(unit.address), count, width);
    }
    gw_restore_gil(thread);
    return 0;
}

PyObject *gw_py_pack_mask(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *mask = NULL;
    PyObject *elements = NULL;
    GW_REQUIRE_OR_NULL(PyArg_ParseTuple(arguments, "OO", &mask, &elements));
    GW_CHECK_OR_NULL(convert_mask(mask, elements, NULL));
    Py_RETURN_NONE;
}

PyObject *gw_py_expand_mask(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *elements = NULL;
    PyObject *mask = NULL;
    PyObject *one = NULL;
    GW_REQUIRE_OR_NULL(PyArg_ParseTuple(arguments, "OOO", &elements, &mask, &one));
    GW_CHECK_OR_NULL(convert_mask(mask, elements, one));
    Py_RETURN_NONE;
}
