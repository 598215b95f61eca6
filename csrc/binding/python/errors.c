/* Exceptions: from a status, and as objects that can be set aside and raised later. */
#include "binding/python/python.h"

int gw_raise(gw_status status, const gw_error *error) {
    if (status == GW_OK || status == GW_CALLBACK) {
        return status == GW_OK ? 0 : -1;
    }
    GW_REQUIRE_MEMORY(status != GW_MEMORY);
    PyObject *const classes[] = {[GW_FORMAT] = gw_state.errors.format,
                                 [GW_LIMIT] = gw_state.errors.limit,
                                 [GW_DEVICE] = PyExc_RuntimeError,
                                 [GW_CLOSED] = gw_state.errors.link,
                                 [GW_TIMEOUT] = gw_state.errors.link_timeout,
                                 [GW_UNSENDABLE] = gw_state.errors.graph};
    PyErr_SetString(classes[status], error->message);
    return -1;
}

PyObject *gw_take_exception(void) {
    GW_OWNED *type = NULL;
    PyObject *value = NULL;
    GW_OWNED *traceback = NULL;
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    if (traceback != NULL) {
        PyException_SetTraceback(value, traceback);
    }
    return value;
}

int gw_raise_object(PyObject *exception) {
    if (exception != NULL) {
        PyErr_Restore(Py_NewRef((PyObject *)Py_TYPE(exception)), exception,
                      PyException_GetTraceback(exception));
    }
    return -1;
}

int gw_clear_error(PyObject *kind) {
    GW_REQUIRE(PyErr_ExceptionMatches(kind));
    PyErr_Clear();
    return 0;
}
