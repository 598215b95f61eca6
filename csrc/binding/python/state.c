/* Defines the extension's state, and fills in the parts that need no torch. */
#include "binding/python/python.h"

gw_extension_state gw_state;

#define INTERN_NAME(name) GW_REQUIRE(gw_state.names.name = PyUnicode_InternFromString(#name));
#define INTERN_MEMBER(name) GW_REQUIRE(gw_state.members.name = PyUnicode_InternFromString(#name));
#define LOAD_ERROR(member, class_name)                                                             \
    GW_REQUIRE(gw_state.errors.member = PyObject_GetAttrString(errors, #class_name));

int gw_state_init(PyObject *Py_UNUSED(module)) {
    GW_OWNED *errors = PyImport_ImportModule(GW_ERRORS_MODULE);
    GW_REQUIRE(errors);
    GW_ERRORS(LOAD_ERROR)
    GW_FOREIGN_NAMES(INTERN_NAME)
    GW_PROTOCOL_MEMBERS(INTERN_MEMBER)
    return 0;
}
