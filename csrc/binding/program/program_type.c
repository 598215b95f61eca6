/* The Program type. */
#include "binding/program/program.h"

#include "binding/program/program_object.h"
#include "binding/torch/torch.h"

#include <structmember.h>

static int put_value(gw_term_writer *writer, PyObject *object) {
    if (Py_TYPE(object) != (PyTypeObject *)gw_state.tuples.ProgramValue) {
        return 0;
    }
    gw_ProgramValue value;
    int64_t number = 0;
    GW_CHECK(GW_UNPACK(ProgramValue, object, &value));
    GW_CHECK(gw_to_integer(Py_NewRef(value.number), &number));
    gw_put_tagged(writer->out, GW_TERM_VALUE, (uint64_t)number);
    return 1;
}

static int write_op(gw_op_writer *ops, PyObject *item) {
    gw_ProgramOp op;
    int64_t result_count = 0;
    GW_CHECK(GW_UNPACK(ProgramOp, item, &op));
    GW_CHECK(gw_to_integer(Py_NewRef(op.result_count), &result_count));
    const Py_ssize_t keyword_count = PyDict_Size(op.kwargs);
    GW_CHECK(keyword_count);
    GW_CHECK(gw_begin_op(ops, op.name, keyword_count > 0 ? GW_OP_KEYWORDS : 0));
    gw_term_writer writer = {.out = &ops->ops, .put_other = put_value};
    GW_CHECK(gw_write_arguments(&writer, op.args, keyword_count > 0 ? op.kwargs : NULL));
    gw_end_op(ops, (uint32_t)result_count);
    return 0;
}

static PyObject *program_new(PyTypeObject *Py_UNUSED(type), PyObject *arguments,
                             PyObject *keywords) {
    static char *names[] = {"parameter_count", "ops", "outputs", "context", NULL};
    unsigned parameter_count = 0;
    PyObject *ops = NULL;
    PyObject *outputs = NULL;
    PyObject *load_context = NULL;
    GW_REQUIRE_OR_NULL(PyArg_ParseTupleAndKeywords(
        arguments, keywords, "IOOO", names, &parameter_count, &ops, &outputs, &load_context));
    GW_CHECK_OR_NULL(gw_torch_load());
    GW_OWNED *items = PySequence_Tuple(ops);
    GW_REQUIRE_OR_NULL(items);
    GW_OP_WRITER writer = {0};
    writer.parameter_count = writer.value_count = parameter_count;
    for (Py_ssize_t i = 0; i < PyTuple_Size(items); i++) {
        GW_CHECK_OR_NULL(write_op(&writer, PyTuple_GetItem(items, i)));
    }
    GW_TERMS encoded_outputs = {0};
    gw_term_writer output_writer = {.out = &encoded_outputs, .put_other = put_value};
    GW_CHECK_OR_NULL(gw_write_term(&output_writer, outputs));
    return gw_finish_program(&writer, &encoded_outputs, load_context);
}

static void program_dealloc(gw_program_object *self) {
    gw_program_release(&self->program);
    Py_XDECREF(self->bytes);
    Py_XDECREF(self->load_context);
    Py_XDECREF(self->functions);
    gw_free_instance((PyObject *)self);
}

static PyObject *program_run(gw_program_object *self, PyObject *inputs) {
    GW_OWNED *parameters = PySequence_Tuple(inputs);
    GW_REQUIRE_OR_NULL(parameters);
    return gw_replay(&self->program, self->functions, parameters, NULL, self->load_context, NULL);
}

static PyObject *program_resolved_by(gw_program_object *self, PyObject *load_context) {
    return gw_program_from(gw_bytes_in(self->bytes), load_context);
}

/* A program never changes, so a copy of its owner may share it. */
static PyObject *program_deepcopy(PyObject *self, PyObject *Py_UNUSED(memo)) {
    return Py_NewRef(self);
}

int gw_program_init(PyObject *module) {
    static PyMethodDef methods[] = {
        GW_METHOD(program, run, METH_O,
                  "Runs the ops on these parameters, and returns the outputs."),
        GW_METHOD(program, resolved_by, METH_O, "Returns a copy that runs a context's ops."),
        {"__deepcopy__", (PyCFunction)program_deepcopy, METH_O, "Returns the program itself."},
        {0},
    };
    static PyMemberDef members[] = {
        {"encoded", T_OBJECT_EX, offsetof(gw_program_object, bytes), READONLY, "Its bytes."},
        {"op_count", T_PYSSIZET, offsetof(gw_program_object, program.ops.count), READONLY,
         "How many ops it has."},
        {"parameter_count", T_UINT, offsetof(gw_program_object, program.parameter_count), READONLY,
         "How many values run() takes."},
        {0},
    };
    static PyType_Slot slots[] = {
        {Py_tp_doc, "A verified op record, whose ops are resolved and ready to run."},
        {Py_tp_new, program_new},
        {Py_tp_dealloc, program_dealloc},
        {Py_tp_methods, methods},
        {Py_tp_members, members},
        {0},
    };
    GW_EXPORT(OP_GIVEN);
    GW_EXPORT(OP_KEYWORDS);
    GW_CHECK(GW_ADD_TYPE(module, program, "Program", gw_program_object, 0, slots));
    return PyModule_AddObjectRef(module, "Value", gw_state.tuples.ProgramValue);
}
