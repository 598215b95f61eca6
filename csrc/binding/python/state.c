/* Defines the extension's state, and fills in the parts that need no torch. */
#include "binding/python/python.h"

#include "base/checked.h"

gw_extension_state gw_state;

static int intern_names(void) {
#define DESCRIBE_NAME(name) {&gw_state.names.name, #name},
#define DESCRIBE_MEMBER(protocol, member) {&gw_state.names.protocol##_##member, #member},
    const struct {
        PyObject **place;
        const char *text;
    } names[] = {GW_FOREIGN_NAMES(DESCRIBE_NAME) GW_PROTOCOL_MEMBERS(DESCRIBE_MEMBER)};
    for (size_t i = 0; i < GW_COUNT_OF(names); i++) {
        GW_REQUIRE(*names[i].place = PyUnicode_InternFromString(names[i].text));
    }
    return 0;
}

static int load_errors(void) {
    GW_OWNED *errors = PyImport_ImportModule(GW_ERRORS_MODULE);
    GW_REQUIRE(errors);
#define LOAD_ERROR(member, class_name)                                                             \
    GW_REQUIRE(gw_state.errors.member = PyObject_GetAttrString(errors, #class_name));
    GW_ERRORS(LOAD_ERROR)
    return 0;
}

int gw_state_init(PyObject *Py_UNUSED(module)) {
    GW_CHECK(intern_names());
    return load_errors();
}
