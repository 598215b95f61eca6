/* Defines the extension's state, and fills in the parts that need no torch. */
#include "binding/python/python.h"

#include "base/checked.h"

gw_extension_state gw_state;

static int intern_names(void) {
#define DESCRIBE_NAME(name) {&gw_state.names.name, #name},
    const struct {
        PyObject **place;
        const char *text;
    } names[] = {GW_NAMES(DESCRIBE_NAME)};
    for (size_t i = 0; i < GW_COUNT_OF(names); i++) {
        GW_REQUIRE(*names[i].place = PyUnicode_InternFromString(names[i].text));
    }
    return 0;
}

static int load_errors(void) {
    GW_OWNED *errors = PyImport_ImportModule("gradwire.errors");
    GW_REQUIRE(errors);
    GW_REQUIRE(gw_state.errors.format = PyObject_GetAttrString(errors, "FormatError"));
    GW_REQUIRE(gw_state.errors.limit = PyObject_GetAttrString(errors, "LimitError"));
    GW_REQUIRE(gw_state.errors.graph = PyObject_GetAttrString(errors, "GraphError"));
    GW_REQUIRE(gw_state.errors.link = PyObject_GetAttrString(errors, "LinkError"));
    GW_REQUIRE(gw_state.errors.link_timeout = PyObject_GetAttrString(errors, "LinkTimeout"));
    return 0;
}

int gw_state_init(PyObject *Py_UNUSED(module)) {
    GW_CHECK(intern_names());
    return load_errors();
}
