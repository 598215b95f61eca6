/* Adds types to the module, and frees instances. */
#include "binding/python/python.h"

void gw_free_instance(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF(type);
}

int gw_add_type(PyObject *module, PyType_Spec *spec, PyTypeObject **kept) {
    GW_OWNED *type = PyType_FromSpec(spec);
    GW_REQUIRE(type);
    if (kept != NULL) {
        *kept = (PyTypeObject *)Py_NewRef(type);
    }
    return PyModule_AddType(module, (PyTypeObject *)type);
}
