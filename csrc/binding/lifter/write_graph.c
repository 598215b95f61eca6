#include "binding/lifter/graph.h"

#include "binding/torch/torch.h"
#include "message/metadata.h"

#include <structmember.h>

PyTypeObject *gw_operand_type;

gw_operand *gw_new_operand(int edge, int output) {
    gw_operand *self = (gw_operand *)PyType_GenericAlloc(gw_operand_type, 0);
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
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "|$ii", names, &edge, &output)) {
        return NULL;
    }
    return (PyObject *)gw_new_operand(edge, output);
}

static void operand_dealloc(PyObject *object) {
    gw_operand *self = (gw_operand *)object;
    Py_XDECREF(self->value);
    Py_XDECREF(self->sizes);
    Py_XDECREF(self->strides);
    Py_XDECREF(self->dtype);
    gw_free_instance(object);
}

int gw_give_up_record(gw_graph *graph, const char *problem) {
    gw_replace(&graph->problem, PyUnicode_FromString(problem));
    if (graph->problem != NULL) {
        PyErr_SetString(gw_graph_error, problem);
    }
    return -1;
}

int gw_blame_node(const gw_graph *graph, uint32_t node) {
    if (graph->problem != NULL) {
        return -1;
    }
    GW_OWNED *cause = gw_take_exception();
    return gw_raise_object(PyObject_CallMethod(graph->policy, "explain", "OO",
                                               graph->nodes.items[node].object, cause));
}

/* Fills the list up to the latest op: those that gradwire adds by itself come from None. */
static int pad_sources(gw_graph *graph) {
    while (graph->sources != Py_None && PyList_Size(graph->sources) < graph->ops.builder.op_count) {
        GW_CHECK(PyList_Append(graph->sources, Py_None));
    }
    return 0;
}

int gw_note_source(gw_graph *graph, PyObject *source) {
    GW_OWNED *owned = source;
    GW_REQUIRE(owned);
    GW_CHECK(pad_sources(graph));
    return graph->sources == Py_None ? 0 : PyList_Append(graph->sources, owned);
}

static void release_graph(gw_graph *graph) {
    for (size_t i = 0; i < graph->nodes.count; i++) {
        Py_XDECREF(graph->nodes.items[i].object);
        Py_XDECREF(graph->nodes.items[i].metadata);
        Py_XDECREF(graph->nodes.items[i].reading);
    }
    for (size_t i = 0; i < graph->outputs.count; i++) {
        Py_XDECREF(graph->outputs.items[i].values);
        Py_XDECREF(graph->outputs.items[i].strides);
    }
    Py_XDECREF(graph->plans);
    GW_RELEASE(graph->nodes);
    GW_RELEASE(graph->edges);
    GW_RELEASE(graph->outputs);
    GW_RELEASE(graph->roots);
    GW_RELEASE(graph->splices);
    GW_RELEASE(graph->schedule);
    GW_RELEASE(graph->stack);
    gw_map_release(&graph->node_indices);
    free(graph->replayed_edges);
    gw_op_writer_release(&graph->ops);
}

static int emit_lifted(gw_graph *graph) {
    GW_CHECK(gw_emit_nodes_before(graph, UINT64_MAX));
    for (size_t i = 0; i < graph->roots.count; i++) {
        GW_CHECK(gw_emit_lifted_root(graph, &graph->roots.items[i]));
    }
    return 0;
}

static int write_section(const gw_graph *graph) {
    gw_buffer *section = &graph->encoder->graph;
    gw_put_number(section, graph->recorder != NULL ? GW_ROUTE_RECORDED : GW_ROUTE_LIFTED);
    gw_builder_finish(&graph->ops.builder, section);
    gw_put_tagged(section, GW_TERM_DICT, graph->roots.count);
    for (size_t i = 0; i < graph->roots.count; i++) {
        gw_put_tagged(section, GW_TERM_INTEGER, gw_zigzag(graph->roots.items[i].row));
        gw_put_token(section, graph->roots.items[i].term);
    }
    return section->failed ? gw_no_memory() : 0;
}

static int write_graph(gw_graph *graph) {
    GW_REQUIRE(graph->plans = PyObject_GetAttrString(graph->policy, "plans"));
    if (graph->recorder != NULL && gw_settle(graph->recorder, false) < 0) {
        GW_CHECK(gw_spoil(graph->recorder));
        return gw_give_up_record(graph, "its last op cannot be followed");
    }
    if (graph->recorder != NULL) {
        graph->recorder->settled = GW_NO_INDEX;
    }
    GW_CHECK(gw_walk_graph(graph));
    for (uint32_t i = 0; i < graph->nodes.count; i++) {
        const gw_node_kind kind = graph->nodes.items[i].kind;
        if ((kind == GW_NODE_LIFTED && gw_read_node(graph, i) < 0) ||
            (kind == GW_NODE_RECORDED && gw_check_packing(graph, i) < 0)) {
            return gw_blame_node(graph, i);
        }
    }
    GW_CHECK(gw_discard(PyObject_CallMethod(graph->policy, "finish_reading", NULL)));
    GW_CHECK(gw_assign_values(graph));
    GW_CHECK(gw_schedule_nodes(graph));
    GW_CHECK(graph->recorder != NULL ? gw_emit_record(graph) : emit_lifted(graph));
    GW_CHECK(pad_sources(graph));
    return write_section(graph);
}

static PyObject *py_write_graph(PyObject *Py_UNUSED(module), PyObject *arguments) {
    gw_graph graph = {0};
    PyObject *recorder = NULL;
    if (!PyArg_ParseTuple(arguments, "O!OOO", gw_encoder_type, &graph.encoder, &graph.policy,
                          &recorder, &graph.sources)) {
        return NULL;
    }
    if (recorder != Py_None) {
        if (!PyObject_TypeCheck(recorder, gw_recorder_type)) {
            return PyErr_Format(PyExc_TypeError, "expected a Recorder, not %R", Py_TYPE(recorder));
        }
        graph.recorder = (gw_recorder *)recorder;
        if (graph.recorder->problem != NULL) {
            return PyObject_Str(graph.recorder->problem);
        }
    }
    const int result = write_graph(&graph);
    PyObject *exception = result < 0 ? gw_take_exception() : NULL;
    release_graph(&graph);
    if (graph.problem != NULL) {
        Py_XDECREF(exception);
        return graph.problem;
    }
    if (result < 0) {
        gw_raise_object(exception);
        return NULL;
    }
    Py_RETURN_NONE;
}

int gw_graph_init(PyObject *module) {
    static PyMethodDef functions[] = {{"write_graph", py_write_graph, METH_VARARGS, NULL}, {0}};
    static PyMemberDef members[] = {
        {"edge", T_INT, offsetof(gw_operand, edge), READONLY, NULL},
        {"output", T_INT, offsetof(gw_operand, output), READONLY, NULL},
        {"value", T_OBJECT_EX, offsetof(gw_operand, value), 0, NULL},
        {"sizes", T_OBJECT_EX, offsetof(gw_operand, sizes), 0, NULL},
        {"strides", T_OBJECT_EX, offsetof(gw_operand, strides), 0, NULL},
        {"dtype", T_OBJECT_EX, offsetof(gw_operand, dtype), 0, NULL},
        {0},
    };
    static PyType_Slot slots[] = {
        {Py_tp_new, operand_new},
        {Py_tp_dealloc, operand_dealloc},
        {Py_tp_members, members},
        {0},
    };
    static PyType_Spec spec = {"gradwire._C.Operand", sizeof(gw_operand), 0, Py_TPFLAGS_DEFAULT,
                               slots};
    GW_REQUIRE(gw_operand_type = gw_add_type(module, &spec));
    return PyModule_AddFunctions(module, functions);
}
