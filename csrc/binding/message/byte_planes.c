/* Gives the byte planes' kernels to Python, which calls zstd between them. */
#include "binding/message/message.h"

#include "kernels/table.h"

static PyObject *convert(PyObject *arguments, bool splits) {
    GW_BUFFER target = {0};
    GW_BUFFER source = {0};
    Py_ssize_t width = 0;
    GW_REQUIRE_OR_NULL(PyArg_ParseTuple(arguments, "w*y*n", &target, &source, &width));
    GW_RAISE_IF_OR_NULL((width != 2 && width != 4 && width != 8) || target.len != source.len ||
                            source.len % width != 0,
                        PyExc_ValueError,
                        "both buffers must hold the same count of 2, 4 or 8-byte elements");
    const size_t count = (size_t)(source.len / width);
    PyThreadState *thread = gw_release_gil_for((uint64_t)source.len);
    if (splits) {
        gw_kernels()->split_planes(target.buf, count, source.buf, count, (size_t)width);
    } else {
        gw_kernels()->join_planes(target.buf, source.buf, count, count, (size_t)width);
    }
    gw_restore_gil(thread);
    Py_RETURN_NONE;
}

PyObject *gw_py_split_planes(PyObject *Py_UNUSED(module), PyObject *arguments) {
    return convert(arguments, true);
}

PyObject *gw_py_join_planes(PyObject *Py_UNUSED(module), PyObject *arguments) {
    return convert(arguments, false);
}
