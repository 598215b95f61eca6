/* Exceptions: from a status, and as objects that can be set aside and raised later. */
#include "binding/python/python.h"

int gw_raise(gw_status status, const gw_error *error) {
    switch (status) {
    case GW_OK:
        return 0;
    case GW_FORMAT:
        PyErr_SetString(gw_state.errors.format, error->message);
        break;
    case GW_LIMIT:
        PyErr_SetString(gw_state.errors.limit, error->message);
        break;
    case GW_MEMORY:
        PyErr_NoMemory();
        break;
    case GW_DEVICE:
        PyErr_SetString(PyExc_RuntimeError, error->message);
        break;
    case GW_CLOSED:
        PyErr_SetString(gw_state.errors.link, error->message);
        break;
    case GW_TIMEOUT:
        PyErr_SetString(gw_state.errors.link_timeout, error->message);
        break;
    case GW_UNSENDABLE:
        PyErr_SetString(gw_state.errors.graph, error->message);
        break;
    case GW_CALLBACK:
        break;
    }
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
