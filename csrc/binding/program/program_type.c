#include "binding/program/program.h"

#include "binding/program/replay.h"
#include "binding/program/terms.h"
#include "binding/torch/torch.h"
#include "record/verify.h"

#include <structmember.h>

PyTypeObject *gw_program_type;
static PyTypeObject *value_type;

int gw_begin_op(gw_op_writer *writer, PyObject *name, uint32_t flags) {
    if (writer->name_indices == NULL) {
        writer->name_indices = PyDict_New();
        GW_REQUIRE(writer->name_indices);
    }
    GW_OWNED *index = Py_XNewRef(PyDict_GetItem(writer->name_indices, name));
    if (index == NULL) {
        gw_bytes text;
        GW_CHECK(gw_text_of(name, &text));
        index = PyLong_FromUnsignedLong(gw_builder_add_name(&writer->builder, text));
        GW_REQUIRE(index);
        GW_CHECK(PyDict_SetItem(writer->name_indices, name, index));
    }
    gw_builder_begin_op(&writer->builder, (uint32_t)PyLong_AsUnsignedLong(index), flags);
    return 0;
}

int gw_begin_named_op(gw_op_writer *writer, const char *name, uint32_t flags) {
    GW_OWNED *text = PyUnicode_FromString(name);
    return text == NULL ? -1 : gw_begin_op(writer, text, flags);
}

PyObject *gw_finish_program(gw_op_writer *writer, const gw_buffer *outputs, PyObject *context) {
    gw_buffer encoded = {0};
    gw_builder_finish(&writer->builder, &encoded);
    gw_put_buffer(&encoded, outputs);
    PyObject *program =
        encoded.failed ? PyErr_NoMemory() : gw_program_from(gw_buffer_bytes(&encoded), context);
    gw_buffer_release(&encoded);
    return program;
}

void gw_op_writer_release(gw_op_writer *writer) {
    gw_builder_release(&writer->builder);
    Py_CLEAR(writer->name_indices);
}

typedef struct {
    PyObject_HEAD
    Py_ssize_t index;
} value_object;

static PyObject *value_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    static char *names[] = {"index", NULL};
    Py_ssize_t index = 0;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "n", names, &index)) {
        return NULL;
    }
    value_object *self = (value_object *)PyType_GenericAlloc(type, 0);
    if (self != NULL) {
        self->index = index;
    }
    return (PyObject *)self;
}

static PyObject *value_repr(PyObject *self) {
    return PyUnicode_FromFormat("Value(%zd)", ((value_object *)self)->index);
}

typedef struct {
    PyObject_HEAD
    PyObject *bytes;
    PyObject *context;
    PyObject *functions;
    gw_program program;
} program_object;

PyObject *gw_program_bytes(PyObject *program) {
    return ((program_object *)program)->bytes;
}

PyObject *gw_program_from(gw_bytes bytes, PyObject *context) {
    /* A program inside a message has already been held to its reader's limits. */
    static const gw_limits limits = {.nesting = GW_MAX_NESTING, .ops = GW_NO_INDEX};
    GW_OWNED *object = PyType_GenericAlloc(gw_program_type, 0);
    program_object *self = (program_object *)object;
    if (self == NULL) {
        return NULL;
    }
    self->context = Py_NewRef(context);
    self->bytes = gw_bytes_from(bytes);
    if (self->bytes == NULL) {
        return NULL;
    }
    bytes.data = (const uint8_t *)PyBytes_AsString(self->bytes);
    gw_error error;
    gw_verifier verifier = {.limits = &limits, .error = &error};
    if (gw_raise(gw_verify_program(&verifier, bytes, &self->program), &error) < 0) {
        return NULL;
    }
    self->functions = gw_resolve_ops(&self->program, context);
    return self->functions == NULL ? NULL : gw_steal(&object);
}

static int put_value(gw_term_writer *writer, PyObject *value) {
    if (Py_TYPE(value) != value_type) {
        return 0;
    }
    gw_put_tagged(writer->out, GW_TERM_VALUE, (uint64_t)((value_object *)value)->index);
    return 1;
}

static int write_op(gw_op_writer *ops, PyObject *op) {
    PyObject *name = NULL;
    PyObject *arguments = NULL;
    PyObject *keywords = NULL;
    unsigned result_count = 0;
    unsigned flags = 0;
    if (!PyTuple_Check(op)) {
        PyErr_SetString(PyExc_TypeError, "an op is a tuple (name, args, kwargs, result count)");
        return -1;
    }
    GW_REQUIRE(PyArg_ParseTuple(op, "UO!O!I|I", &name, &PyTuple_Type, &arguments, &PyDict_Type,
                                &keywords, &result_count, &flags));
    const bool has_keywords = PyDict_Size(keywords) > 0;
    GW_CHECK(gw_begin_op(ops, name, flags | (has_keywords ? GW_OP_KEYWORDS : 0)));
    gw_term_writer writer = {.out = &ops->builder.ops, .put_other = put_value};
    GW_CHECK(gw_write_term(&writer, arguments));
    GW_CHECK(has_keywords ? gw_write_term(&writer, keywords) : 0);
    gw_builder_end_op(&ops->builder, result_count);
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
    PyObject *context = NULL;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "IOOO", names, &parameter_count, &ops,
                                     &outputs, &context) ||
        gw_torch_load() < 0) {
        return NULL;
    }
    gw_op_writer writer = {
        .builder = {.parameter_count = parameter_count, .value_count = parameter_count}};
    gw_buffer encoded_outputs = {0};
    gw_term_writer output_writer = {.out = &encoded_outputs, .put_other = put_value};
    PyObject *program = NULL;
    if (write_ops(&writer, ops) == 0 && gw_write_term(&output_writer, outputs) == 0) {
        program = gw_finish_program(&writer, &encoded_outputs, context);
    }
    gw_buffer_release(&encoded_outputs);
    gw_op_writer_release(&writer);
    return program;
}

static void program_dealloc(PyObject *object) {
    program_object *self = (program_object *)object;
    gw_program_release(&self->program);
    Py_XDECREF(self->bytes);
    Py_XDECREF(self->context);
    Py_XDECREF(self->functions);
    gw_free_instance(object);
}

static PyObject *program_run(PyObject *object, PyObject *inputs) {
    program_object *self = (program_object *)object;
    GW_OWNED *parameters = PySequence_Tuple(inputs);
    if (parameters == NULL) {
        return NULL;
    }
    return gw_replay(&self->program, self->functions, parameters, NULL, self->context, NULL);
}

/* A program never changes, so a copy of its owner may share it. */
static PyObject *program_deepcopy(PyObject *self, PyObject *Py_UNUSED(memo)) {
    return Py_NewRef(self);
}

int gw_program_init(PyObject *module) {
    static PyMemberDef value_members[] = {
        {"index", T_PYSSIZET, offsetof(value_object, index), READONLY, NULL},
        {0},
    };
    static PyType_Slot value_slots[] = {
        {Py_tp_new, value_new},
        {Py_tp_repr, value_repr},
        {Py_tp_members, value_members},
        {0},
    };
    static PyType_Spec value_spec = {"gradwire._C.Value", sizeof(value_object), 0,
                                     Py_TPFLAGS_DEFAULT, value_slots};
    static PyMethodDef methods[] = {
        {"run", program_run, METH_O, NULL},
        {"__deepcopy__", program_deepcopy, METH_O, NULL},
        {0},
    };
    static PyMemberDef members[] = {
        {"encoded", T_OBJECT_EX, offsetof(program_object, bytes), READONLY, NULL},
        {"parameter_count", T_UINT, offsetof(program_object, program.parameter_count), READONLY,
         NULL},
        {0},
    };
    static PyType_Slot slots[] = {
        {Py_tp_new, program_new},
        {Py_tp_dealloc, program_dealloc},
        {Py_tp_methods, methods},
        {Py_tp_members, members},
        {0},
    };
    static PyType_Spec spec = {"gradwire._C.Program", sizeof(program_object), 0, Py_TPFLAGS_DEFAULT,
                               slots};
    value_type = gw_add_type(module, &value_spec);
    GW_REQUIRE(value_type);
    gw_program_type = gw_add_type(module, &spec);
    GW_REQUIRE(gw_program_type);
    return 0;
}
