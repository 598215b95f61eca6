/* Makes and reads the contract's named tuples by the names of their fields. */
#include "binding/python/python.h"

static int load_layout(PyObject *contract, const char *name, const char *const *fields,
                       size_t count, gw_tuple_layout *layout) {
    GW_OWNED *type = PyObject_GetAttrString(contract, name);
    GW_REQUIRE(type);
    GW_OWNED *declared = GW_GET(type, _fields);
    GW_REQUIRE(declared);
    for (size_t i = 0; i < count; i++) {
        GW_OWNED *field = PyUnicode_FromString(fields[i]);
        GW_REQUIRE(field);
        const Py_ssize_t position = PySequence_Index(declared, field);
        GW_RAISE_IF(position < 0, PyExc_ImportError,
                    "%s has no field %U; rebuild gradwire's extension", name, field);
        layout->positions[i] = (uint8_t)position;
    }
    layout->count = (uint8_t)count;
    layout->type = (PyTypeObject *)gw_steal(&type);
    return 0;
}

#define FIELD_NAME(field) #field,
#define LOAD_LAYOUT(name)                                                                          \
    {                                                                                              \
        const char *const fields[] = {GW_FIELDS_##name(FIELD_NAME)};                               \
        _Static_assert(GW_COUNT_OF(fields) <= GW_MAX_FIELDS, #name " has too many fields");        \
        GW_CHECK(                                                                                  \
            load_layout(contract, #name, fields, GW_COUNT_OF(fields), &gw_state.tuples.name));     \
    }

int gw_named_tuples_init(PyObject *Py_UNUSED(module)) {
    GW_OWNED *contract = PyImport_ImportModule(GW_CONTRACT_MODULE);
    GW_REQUIRE(contract);
    GW_TUPLES(LOAD_LAYOUT)
    return 0;
}

int gw_unpack(const gw_tuple_layout *layout, PyObject *tuple, PyObject **fields) {
    GW_RAISE_IF(!PyObject_TypeCheck(tuple, layout->type), PyExc_TypeError, "expected %R, not %R",
                layout->type, Py_TYPE(tuple));
    for (size_t i = 0; i < layout->count; i++) {
        GW_REQUIRE(fields[i] = PyTuple_GetItem(tuple, layout->positions[i]));
    }
    return 0;
}

PyObject *gw_pack(const gw_tuple_layout *layout, PyObject *const *fields) {
    GW_OWNED *items = PyTuple_New(layout->count);
    bool is_whole = items != NULL;
    for (size_t i = 0; i < layout->count; i++) {
        if (is_whole && fields[i] != NULL) {
            is_whole = PyTuple_SetItem(items, layout->positions[i], fields[i]) == 0;
        } else {
            is_whole = false;
            Py_XDECREF(fields[i]);
        }
    }
    GW_OWNED *arguments = is_whole ? PyTuple_Pack(1, items) : NULL;
    /* This is tuple.__new__(type, items). The type's own __new__ is written in Python, and slow. */
    const newfunc make = (newfunc)PyType_GetSlot(&PyTuple_Type, Py_tp_new);
    return arguments == NULL ? NULL : make(layout->type, arguments, NULL);
}
