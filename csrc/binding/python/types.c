/* Adds types to the module, and frees instances. */
#include "binding/python/python.h"

void gw_free_instance(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF(type);
}

PyTypeObject *gw_add_type(PyObject *module, PyType_Spec *spec) {
    GW_OWNED *type = PyType_FromSpec(spec);
    GW_REQUIRE_OR_NULL(type);
    GW_CHECK_OR_NULL(PyModule_AddType(module, (PyTypeObject *)type));
    return (PyTypeObject *)gw_steal(&type);
}
