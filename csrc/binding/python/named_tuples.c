/* Makes and reads the contract's named tuples as structs with the same fields. */
#include "binding/python/python.h"

int gw_unpack(PyObject *type, PyObject *tuple, PyObject **fields, Py_ssize_t count) {
    GW_RAISE_IF(!PyObject_TypeCheck(tuple, (PyTypeObject *)type), PyExc_TypeError,
                "expected %R, not %R", type, Py_TYPE(tuple));
    for (Py_ssize_t i = 0; i < count; i++) {
        GW_REQUIRE(fields[i] = PyTuple_GetItem(tuple, i));
    }
    return 0;
}

PyObject *gw_pack(PyObject *type, PyObject *const *fields, Py_ssize_t count) {
    GW_OWNED *items = PyTuple_New(count);
    bool is_whole = items != NULL;
    for (Py_ssize_t i = 0; i < count; i++) {
        GW_OWNED *field = fields[i];
        is_whole = is_whole && field != NULL && PyTuple_SetItem(items, i, gw_steal(&field)) == 0;
    }
    GW_OWNED *arguments = is_whole ? PyTuple_Pack(1, items) : NULL;
    /* This is tuple.__new__(type, items). The type's own __new__ is written in Python, and slow. */
    const newfunc make = (newfunc)PyType_GetSlot(&PyTuple_Type, Py_tp_new);
    return arguments == NULL ? NULL : make((PyTypeObject *)type, arguments, NULL);
}
