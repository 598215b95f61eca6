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

int gw_read_program(gw_bytes bytes, gw_program *program) {
    /* A program inside a message has already been held to its reader's limits. */
    static const gw_limits limits = {.nesting = GW_MAX_NESTING, .ops = GW_NO_INDEX};
    gw_error error;
    gw_verifier verifier = {.limits = &limits, .error = &error};
    return gw_raise(gw_verify_program(&verifier, bytes, program), &error);
}

PyObject *gw_program_from(gw_bytes bytes, PyObject *load_context) {
    GW_OWNED *object = PyType_GenericAlloc(gw_state.types.program, 0);
    gw_program_object *self = (gw_program_object *)object;
    GW_REQUIRE_OR_NULL(self);
    self->load_context = Py_NewRef(load_context);
    GW_REQUIRE_OR_NULL(self->bytes = gw_bytes_from(bytes));
    GW_CHECK_OR_NULL(gw_read_program(gw_bytes_in(self->bytes), &self->program));
    self->functions = gw_resolve_ops(&self->program, load_context);
    return self->functions == NULL ? NULL : gw_steal(&object);
}
