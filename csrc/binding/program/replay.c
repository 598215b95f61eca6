/* The replay loop: runs an op record as real ATen ops, under autograd. */
#include "binding/program/call_with_outputs.h"
#include "binding/program/program_object.h"
#include "binding/torch/torch.h"

enum {
    OPS_BETWEEN_SIGNAL_CHECKS = 64
};

typedef struct {
    gw_term_reader reader;
    PyObject *functions;
    bool caller_grad;
    size_t value_count;
    gw_objects results;
    gw_op_runner *runner; /* Or NULL. */
} replay;

static int keep_results(replay *run, const gw_op *op, PyObject *result) {
    if (op->result_count == 0) {
        return 0;
    }
    run->results.count = 0;
    GW_CHECK(gw_flatten(result, &run->results));
    GW_RAISE_IF(run->results.count != op->result_count, gw_state.errors.graph,
                "it gave %zu results where the record has %u", run->results.count,
                op->result_count);
    for (uint32_t i = 0; i < op->result_count; i++) {
        const size_t index = run->value_count++;
        if (run->reader.program->last_uses.items[index] != NULL) {
            run->reader.values[index] = Py_NewRef(run->results.items[i]);
        }
    }
    return 0;
}

static PyObject *call_op(const gw_op_call *call) {
    if (call->results == NULL) {
        return PyObject_Call(call->function, call->arguments, call->keywords);
    }
    if (call->overload != Py_None) {
        return gw_call_with_outputs(call);
    }
    GW_OWNED *keywords = call->keywords == NULL ? PyDict_New() : Py_NewRef(call->keywords);
    GW_REQUIRE_OR_NULL(keywords);
    GW_CHECK_OR_NULL(PyDict_SetItemString(keywords, "given", call->results));
    return PyObject_Call(call->function, call->arguments, keywords);
}

static int check_call(const gw_ResolvedOp *resolved, const gw_op_call *call) {
    PyObject *check = call->results == NULL ? resolved->check_computed : resolved->check_given;
    if (check == Py_None) {
        return 0;
    }
    return gw_discard(GW_CALL(check, call->arguments, call->keywords ? call->keywords : Py_None,
                              call->results ? call->results : Py_None));
}

static int run_op(replay *run, const gw_op *op) {
    PyObject *found = PyTuple_GetItem(run->functions, op->name);
    GW_REQUIRE(found);
    gw_op_call call = {.makes_views = op->flags & GW_OP_VIEW};
    run->reader.cursor = gw_cursor_over(op->terms);
    GW_OWNED *arguments = call.arguments = gw_read_term(&run->reader);
    GW_REQUIRE(arguments);
    GW_OWNED *keywords = NULL;
    if (op->flags & GW_OP_KEYWORDS) {
        GW_REQUIRE(keywords = call.keywords = gw_read_term(&run->reader));
    }
    if (run->runner != NULL) {
        GW_OWNED *result = run->runner->run(run->runner, found, arguments, keywords);
        return result == NULL ? -1 : keep_results(run, op, result);
    }
    gw_ResolvedOp resolved;
    GW_CHECK(GW_UNPACK(ResolvedOp, found, &resolved));
    call.function = resolved.function;
    call.overload = resolved.overload;
    GW_OWNED *given = NULL;
    if (op->flags & GW_OP_GIVEN) {
        GW_REQUIRE(given = call.results = gw_read_term(&run->reader));
    }

    gw_state.libtorch.set_grad_enabled((op->flags & GW_OP_GRAD_ON) ||
                                       (run->caller_grad && !(op->flags & GW_OP_GRAD_OFF)));
    GW_CHECK(check_call(&resolved, &call));
    GW_OWNED *result = call_op(&call);
    GW_REQUIRE(result);
    return keep_results(run, op, result);
}

/* Lets Python turn the exception into one that names the op. */
static int explain_failure(const replay *run, size_t index) {
    const gw_program *program = run->reader.program;
    const gw_bytes name = program->names.items[program->ops.items[index].name];
    GW_OWNED *cause = gw_take_exception();
    return gw_raise_object(GW_INVOKE_FORMAT(run->reader.load_context, LoadCallbacks, explain,
                                            "(nNO)", (Py_ssize_t)index, gw_text_from(name), cause));
}

static int run_ops(replay *run, PyObject *ends) {
    const gw_program *program = run->reader.program;
    for (size_t i = 0; i < program->ops.count; i++) {
        if (i % OPS_BETWEEN_SIGNAL_CHECKS == 0) {
            GW_CHECK(PyErr_CheckSignals());
        }
        if (run_op(run, &program->ops.items[i]) < 0) {
            return explain_failure(run, i);
        }
        GW_CHECK(ends == NULL
                     ? 0
                     : gw_append(ends, PyObject_CallNoArgs(gw_state.torch.sequence_number)));
    }
    return 0;
}

/* Returns the outputs, and the exception or None. A value that no op has made reads as None. */
static PyObject *outputs_so_far(replay *run, int result) {
    GW_OWNED *failure = result < 0 ? gw_take_exception() : Py_NewRef(Py_None);
    for (size_t i = 0; result < 0 && i < run->reader.program->last_uses.count; i++) {
        if (run->reader.values[i] == NULL) {
            run->reader.values[i] = Py_NewRef(Py_None);
        }
    }
    GW_OWNED *outputs = gw_read_term(&run->reader);
    return outputs == NULL ? NULL : PyTuple_Pack(2, outputs, failure);
}

static PyObject *run_program(replay run, PyObject *parameters, PyObject *ends) {
    const gw_program *program = run.reader.program;
    GW_RAISE_IF_OR_NULL(PySequence_Size(parameters) != program->parameter_count,
                        gw_state.errors.graph, "the program takes %u values, and was given %zd",
                        program->parameter_count, PySequence_Size(parameters));
    GW_SCOPED PyObject **values =
        (PyObject **)gw_allocate(program->last_uses.count, sizeof *values);
    GW_RETURN_IF(values == NULL, PyErr_NoMemory());
    run.reader.values = values;
    run.caller_grad = gw_grad_is_enabled();
    run.value_count = program->parameter_count;
    for (uint32_t i = 0; i < program->parameter_count; i++) {
        values[i] = PySequence_GetItem(parameters, i);
    }
    if (run.runner != NULL) {
        run.runner->values = values;
        run.runner->value_count = program->last_uses.count;
        (void)PyList_SetSlice(parameters, 0, PY_SSIZE_T_MAX, NULL);
    }
    const int result = run_ops(&run, ends);
    gw_state.libtorch.set_grad_enabled(run.caller_grad);
    run.reader.cursor = gw_cursor_over(program->outputs);
    PyObject *outputs = run.runner != NULL ? outputs_so_far(&run, result) : NULL;
    outputs = run.runner == NULL && result == 0 ? gw_read_term(&run.reader) : outputs;
    for (size_t i = 0; i < program->last_uses.count; i++) {
        Py_XDECREF(values[i]);
    }
    GW_RELEASE(run.results);
    return outputs;
}

PyObject *gw_replay(const gw_program *program, PyObject *functions, PyObject *parameters,
                    PyObject *tensors, PyObject *load_context, PyObject *ends) {
    const replay run = {
        .reader = {.tensors = tensors, .load_context = load_context, .program = program},
        .functions = functions,
    };
    return run_program(run, parameters, ends);
}

PyObject *gw_replay_until_failure(PyObject *program, PyObject *parameters, gw_op_runner *runner) {
    const gw_program_object *self = (gw_program_object *)program;
    const replay run = {
        .reader = {.load_context = self->load_context, .program = &self->program},
        .functions = self->functions,
        .runner = runner,
    };
    return run_program(run, parameters, NULL);
}
