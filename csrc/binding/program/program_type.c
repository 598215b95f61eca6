/* The Program and Value types. */
#include "binding/program/program.h"

#include "binding/program/program_object.h"
#include "binding/torch/torch.h"

#include <structmember.h>

typedef struct {
    PyObject_HEAD
    Py_ssize_t index;
} value_object;

static PyObject *value_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    static char *names[] = {"index", NULL};
    Py_ssize_t index = 0;
    GW_REQUIRE_OR_NULL(PyArg_ParseTupleAndKeywords(arguments, keywords, "n", names, &index));
    value_object *self = (value_object *)PyType_GenericAlloc(type, 0);
    if (self != NULL) {
        self->index = index;
    }
    return (PyObject *)self;
}

static PyObject *value_repr(PyObject *self) {
    return PyUnicode_FromFormat("Value(%zd)", ((value_object *)self)->index);
}

static int put_value(gw_term_writer *writer, PyObject *value) {
    if (Py_TYPE(value) != gw_state.types.value) {
        return 0;
    }
    gw_put_tagged(writer->out, GW_TERM_VALUE, (uint64_t)((value_object *)value)->index);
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
    gw_term_writer writer = {.out = &ops->builder.ops, .put_other = put_value};
    GW_CHECK(gw_write_term(&writer, op.args));
    GW_CHECK(keyword_count > 0 ? gw_write_term(&writer, op.kwargs) : 0);
    gw_builder_end_op(&ops->builder, (uint32_t)result_count);
    return 0;
}

static int write_ops(gw_op_writer *writer, PyObject *ops) {
    GW_OWNED *items = PySequence_Tuple(ops);
    GW_REQUIRE(items);
    for (Py_ssize_t i = 0; i < PyTuple_Size(items); i++) {
        GW_CHECK(write_op(writer, PyTuple_GetItem(items, i)));
    }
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
    gw_op_writer writer = {
        .builder = {.parameter_count = parameter_count, .value_count = parameter_count}};
    gw_buffer encoded_outputs = {0};
    gw_term_writer output_writer = {.out = &encoded_outputs, .put_other = put_value};
    PyObject *program = NULL;
    if (write_ops(&writer, ops) == 0 && gw_write_term(&output_writer, outputs) == 0) {
        program = gw_finish_program(&writer, &encoded_outputs, load_context);
    }
    gw_buffer_release(&encoded_outputs);
    gw_op_writer_release(&writer);
    return program;
}

static void program_dealloc(PyObject *object) {
    gw_program_object *self = (gw_program_object *)object;
    gw_program_release(&self->program);
    Py_XDECREF(self->bytes);
    Py_XDECREF(self->load_context);
    Py_XDECREF(self->functions);
    gw_free_instance(object);
}

static PyObject *program_run(PyObject *object, PyObject *inputs) {
    gw_program_object *self = (gw_program_object *)object;
    GW_OWNED *parameters = PySequence_Tuple(inputs);
    GW_REQUIRE_OR_NULL(parameters);
    return gw_replay(&self->program, self->functions, parameters, NULL, self->load_context, NULL);
}

static PyObject *program_run_until_failure(PyObject *object, PyObject *inputs) {
    GW_OWNED *parameters = PySequence_List(inputs);
    return parameters == NULL ? NULL : gw_replay_until_failure(object, parameters, NULL);
}

static PyObject *program_resolved_by(PyObject *object, PyObject *load_context) {
    PyObject *encoded = ((gw_program_object *)object)->bytes;
    const gw_bytes bytes = {(const uint8_t *)PyBytes_AsString(encoded),
                            (size_t)PyBytes_Size(encoded)};
    return gw_program_from(bytes, load_context);
}

/* A program never changes, so a copy of its owner may share it. */
static PyObject *program_deepcopy(PyObject *self, PyObject *Py_UNUSED(memo)) {
    return Py_NewRef(self);
}

int gw_program_init(PyObject *module) {
    static PyMemberDef value_members[] = {
        {"index", T_PYSSIZET, offsetof(value_object, index), READONLY,
         "Its number. Parameters come first."},
        {0},
    };
    static PyType_Slot value_slots[] = {
        {Py_tp_doc, "A program's parameter or result, by number."},
        {Py_tp_new, value_new},
        {Py_tp_repr, value_repr},
        {Py_tp_members, value_members},
        {0},
    };
    static PyType_Spec value_spec = {"gradwire._C.Value", sizeof(value_object), 0,
                                     Py_TPFLAGS_DEFAULT, value_slots};
    static PyMethodDef methods[] = {
        {"run", program_run, METH_O, "Runs the ops on these parameters, and returns the outputs."},
        {"run_until_failure", program_run_until_failure, METH_O,
         "Returns the outputs that were made, and the exception of the op that failed or None."},
        {"resolved_by", program_resolved_by, METH_O,
         "Returns the same program, with the ops that another context finds for its names."},
        {"__deepcopy__", program_deepcopy, METH_O,
         "Returns the program itself, since it never changes."},
        {0},
    };
    static PyMemberDef members[] = {
        {"encoded", T_OBJECT_EX, offsetof(gw_program_object, bytes), READONLY,
         "The program's bytes."},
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
    static PyType_Spec spec = {"gradwire._C.Program", sizeof(gw_program_object), 0,
                               Py_TPFLAGS_DEFAULT, slots};
    static const gw_constant constants[] = {
        GW_CONSTANT(OP_GIVEN),
        GW_CONSTANT(OP_KEYWORDS),
        {0},
    };
    GW_CHECK(gw_add_constants(module, constants));
    gw_state.types.value = gw_add_type(module, &value_spec);
    GW_REQUIRE(gw_state.types.value);
    gw_state.types.program = gw_add_type(module, &spec);
    GW_REQUIRE(gw_state.types.program);
    return 0;
}
