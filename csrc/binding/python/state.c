/* Defines the extension's state, and fills in the parts that need no torch. */
#include "binding/python/python.h"

gw_extension_state gw_state;

/* Checks that a named tuple's first fields are those in `fields`, which ends with NULL. */
static int check_fields(PyObject *type, const char *const *fields) {
    GW_OWNED *declared = GW_GET(type, _fields);
    GW_REQUIRE(declared);
    for (Py_ssize_t i = 0; fields[i] != NULL; i++) {
        PyObject *field = PyTuple_GetItem(declared, i);
        GW_RAISE_IF(field == NULL || PyUnicode_CompareWithASCIIString(field, fields[i]) != 0,
                    PyExc_ImportError, "field %zd of %R is not %s; rebuild gradwire's extension", i,
                    type, fields[i]);
    }
    return 0;
}

#define FIELD_NAME(field) #field,
#define LOAD_TYPE(name)                                                                            \
    GW_REQUIRE(gw_state.tuples.name = PyObject_GetAttrString(contract, #name));                    \
    GW_CHECK(                                                                                      \
        check_fields(gw_state.tuples.name, (const char *[]){GW_FIELDS_##name(FIELD_NAME) NULL}));
#define INTERN_NAME(name) GW_REQUIRE(gw_state.names.name = PyUnicode_InternFromString(#name));
#define INTERN_MEMBER(name) GW_REQUIRE(gw_state.members.name = PyUnicode_InternFromString(#name));
#define LOAD_ERROR(member, class_name)                                                             \
    GW_REQUIRE(gw_state.errors.member = PyObject_GetAttrString(errors, #class_name));

int gw_state_init(PyObject *Py_UNUSED(module)) {
    GW_FOREIGN_NAMES(INTERN_NAME)
    GW_PROTOCOL_MEMBERS(INTERN_MEMBER)
    GW_OWNED *errors = PyImport_ImportModule(GW_ERRORS_MODULE);
    GW_REQUIRE(errors);
    GW_ERRORS(LOAD_ERROR)
    GW_OWNED *contract = PyImport_ImportModule(GW_CONTRACT_MODULE);
    GW_REQUIRE(contract);
    GW_TUPLES(LOAD_TYPE)
    return 0;
}
