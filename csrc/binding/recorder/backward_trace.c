/* Turns the trace of a node's backward into a program, whose parameters are the trace's own and
 * then its constants. */
#include "binding/recorder/logging.h"

/* The trace's outputs are in the recorder's `scratch`. */
static void select_ops(void *context) {
    gw_selection *selection = context;
    gw_select_terms(selection, gw_buffer_bytes(&selection->recorder->scratch));
    for (size_t i = selection->recorder->ops.count; i-- > 0;) {
        gw_select_op(selection, i);
    }
}

/* A second derivative reaches the constants that require grad. */
static int mark_gradients(gw_selection *selection) {
    const gw_recorder *self = selection->recorder;
    for (uint32_t i = 0; i < self->values.count; i++) {
        PyObject *constant = self->values.items[i].tensor;
        const int has_gradient = constant == NULL ? i < self->parameter_count
                                                  : gw_to_truth(GW_GET(constant, requires_grad));
        GW_CHECK(has_gradient);
        selection->marks[i] = has_gradient ? GW_MARK_GRADIENT : 0;
    }
    return 0;
}

static int number_parameters(gw_selection *selection, gw_op_writer *writer, PyObject *constants) {
    const gw_recorder *self = selection->recorder;
    const int folds = gw_choose_folds(selection, select_ops, selection);
    GW_CHECK(folds);
    GW_OWNED *folded = folds ? gw_compute_folds(selection) : PyTuple_New(0);
    GW_REQUIRE(folded);
    Py_ssize_t next = 0;
    for (uint32_t i = 0; i < self->values.count; i++) {
        PyObject *constant = selection->needs_value[i] ? self->values.items[i].tensor : NULL;
        if (gw_needs_fold(selection, i)) {
            GW_REQUIRE(constant = PyTuple_GetItem(folded, next++));
        }
        if (i < self->parameter_count || constant != NULL) {
            selection->terms[i] = gw_value_term(writer->value_count++);
            GW_CHECK(constant == NULL ? 0 : PyList_Append(constants, constant));
        }
    }
    writer->parameter_count = writer->value_count;
    return 0;
}

static int write_ops(gw_selection *selection, gw_op_writer *writer, PyObject *constants) {
    const gw_recorder *self = selection->recorder;
    select_ops(selection);
    GW_CHECK(mark_gradients(selection));
    GW_CHECK(number_parameters(selection, writer, constants));
    /* A trace runs many times, so it must not write to its constants. */
    for (uint32_t i = 0; i < self->values.count; i++) {
        if (gw_needs_fold(selection, i) && (selection->marks[i] & GW_MARK_WRITTEN_LATER)) {
            GW_CHECK(gw_write_op(writer, "aten::clone", 0, &selection->terms[i], NULL));
        }
    }
    for (size_t i = 0; i < self->ops.count; i++) {
        GW_CHECK(selection->needs_op[i] ? gw_copy_op(selection, &self->ops.items[i], writer) : 0);
    }
    return 0;
}

PyObject *gw_recorder_to_program(gw_recorder *self, PyObject *outputs) {
    PyObject *problem = self->problem != NULL ? self->problem : Py_None;
    GW_RAISE_IF_OR_NULL(problem != Py_None || !self->tracing, gw_state.errors.graph, "%S", problem);
    GW_CHECK_OR_NULL(gw_log_terms(self, false, outputs, NULL));
    GW_OWNED *constants = PyList_New(0);
    GW_REQUIRE_OR_NULL(constants);
    GW_SELECTION selection = {0};
    GW_OP_WRITER writer = {0};
    GW_TERMS encoded_outputs = {0};
    GW_CHECK_OR_NULL(gw_selection_init(&selection, self));
    GW_CHECK_OR_NULL(write_ops(&selection, &writer, constants));
    gw_copy_terms(&selection, gw_buffer_bytes(&self->scratch), &encoded_outputs);
    return GW_PACK(BackwardTrace,
                   .program = gw_finish_program(&writer, &encoded_outputs, self->own_ops),
                   .constants = gw_steal(&constants));
}
