/* The Operand type: a tensor in the op of a lifted node. It also exports the lifter's constants. */
#include "binding/lifter/graph.h"

#include <structmember.h>

gw_operand *gw_new_operand(int edge, int output) {
    gw_operand *self = (gw_operand *)PyType_GenericAlloc(gw_state.types.operand, 0);
    if (self != NULL) {
        self->edge = edge;
        self->output = output;
        self->value = Py_NewRef(Py_None);
        self->sizes = Py_NewRef(Py_None);
        self->strides = Py_NewRef(Py_None);
        self->dtype = Py_NewRef(Py_None);
    }
    return self;
}

static PyObject *operand_new(PyTypeObject *Py_UNUSED(type), PyObject *arguments,
                             PyObject *keywords) {
    static char *names[] = {"edge", "output", NULL};
    int edge = -1;
    int output = -1;
    GW_REQUIRE_OR_NULL(
        PyArg_ParseTupleAndKeywords(arguments, keywords, "|$ii", names, &edge, &output));
    return (PyObject *)gw_new_operand(edge, output);
}

static void operand_dealloc(gw_operand *self) {
    Py_XDECREF(self->value);
    Py_XDECREF(self->sizes);
    Py_XDECREF(self->strides);
    Py_XDECREF(self->dtype);
    gw_free_instance((PyObject *)self);
}

int gw_lifter_init(PyObject *module) {
    static PyMemberDef members[] = {
        {"edge", T_INT, offsetof(gw_operand, edge), READONLY, "The edge that it is the input on."},
        {"output", T_INT, offsetof(gw_operand, output), READONLY, "The output that it is."},
        {"value", T_OBJECT_EX, offsetof(gw_operand, value), 0, "What the node saved, or None."},
        {"sizes", T_OBJECT_EX, offsetof(gw_operand, sizes), 0, "The sizes of its zeros."},
        {"strides", T_OBJECT_EX, offsetof(gw_operand, strides), 0, "The strides of its zeros."},
        {"dtype", T_OBJECT_EX, offsetof(gw_operand, dtype), 0, "The dtype of its zeros."},
        {0},
    };
    static PyType_Slot slots[] = {
        {Py_tp_doc, "A tensor in the op of a lifted node."},
        {Py_tp_new, operand_new},
        {Py_tp_dealloc, operand_dealloc},
        {Py_tp_members, members},
        {0},
    };
    GW_EXPORT(LIFTED_GIVEN);
    GW_EXPORT(LIFTED_VIEW);
    GW_EXPORT(LIFTED_IN_PLACE);
    GW_EXPORT(SOURCE_CONSTANT);
    GW_EXPORT(SOURCE_FIELD);
    GW_EXPORT(SOURCE_TENSOR);
    GW_EXPORT(SOURCE_OPTIONAL_TENSOR);
    GW_EXPORT(SOURCE_TENSOR_LIST);
    return GW_ADD_TYPE(module, operand, "Operand", gw_operand, 0, slots);
}
