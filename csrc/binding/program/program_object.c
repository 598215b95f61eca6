/* Makes a Program out of encoded bytes. */
#include "binding/program/program_object.h"

#include "record/verify.h"

PyObject *gw_resolve_ops(const gw_program *program, PyObject *load_context) {
    GW_OWNED *names = PyList_New(0);
    for (size_t i = 0; names != NULL && i < program->names.count; i++) {
        GW_CHECK_OR_NULL(gw_append(names, gw_text_from(program->names.items[i])));
    }
    return names == NULL ? NULL : GW_INVOKE(load_context, OpResolver, resolve, names);
}

PyObject *gw_program_from(gw_bytes bytes, PyObject *load_context) {
    /* A program inside a message has already been held to its reader's limits. */
    static const gw_limits limits = {.nesting = GW_MAX_NESTING, .ops = GW_NO_INDEX};
    GW_OWNED *object = PyType_GenericAlloc(gw_state.types.program, 0);
    gw_program_object *self = (gw_program_object *)object;
    GW_REQUIRE_OR_NULL(self);
    self->load_context = Py_NewRef(load_context);
    self->bytes = gw_bytes_from(bytes);
    GW_REQUIRE_OR_NULL(self->bytes);
    bytes.data = (const uint8_t *)PyBytes_AsString(self->bytes);
    gw_error error;
    gw_verifier verifier = {.limits = &limits, .error = &error};
    GW_CHECK_OR_NULL(gw_raise(gw_verify_program(&verifier, bytes, &self->program), &error));
    self->functions = gw_resolve_ops(&self->program, load_context);
    return self->functions == NULL ? NULL : gw_steal(&object);
}
