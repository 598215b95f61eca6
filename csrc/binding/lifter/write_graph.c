/* `write_graph`, which runs the lifter's passes in order. */
#include "binding/lifter/graph.h"

#include "message/metadata.h"

static int emit_lifted(gw_graph *graph) {
    GW_CHECK(gw_emit_nodes_before(graph, UINT64_MAX));
    for (size_t i = 0; i < graph->roots.count; i++) {
        GW_CHECK(gw_emit_lifted_root(graph, &graph->roots.items[i]));
    }
    return 0;
}

static int write_section(const gw_graph *graph) {
    gw_buffer *section = &graph->encoder->graph;
    gw_put_number(section, graph->recorder != NULL ? GW_CAPTURE_RECORDED : GW_CAPTURE_LIFTED);
    gw_builder_finish(&graph->ops.builder, section);
    gw_put_tagged(section, GW_TERM_DICT, graph->roots.count);
    for (size_t i = 0; i < graph->roots.count; i++) {
        gw_put_tagged(section, GW_TERM_INTEGER, gw_zigzag(graph->roots.items[i].row));
        gw_put_token(section, graph->roots.items[i].term);
    }
    return section->failed ? gw_no_memory() : 0;
}

static int write_graph(gw_graph *graph) {
    GW_REQUIRE(graph->node_types =
                   PyObject_GetAttr(graph->callbacks, GW_MEMBER(LifterCallbacks, node_types)));
    GW_REQUIRE(graph->hook_places = PyDict_New());
    if (graph->recorder != NULL && gw_settle(graph->recorder, false) < 0) {
        GW_CHECK(gw_invalidate_log(graph->recorder));
        return gw_give_up_record(graph, "its last op cannot be followed");
    }
    if (graph->recorder != NULL) {
        graph->recorder->settled = GW_NO_INDEX;
    }
    GW_CHECK(gw_walk_graph(graph));
    for (uint32_t i = 0; i < graph->nodes.count; i++) {
        const gw_node_kind kind = graph->nodes.items[i].kind;
        if ((kind == GW_NODE_LIFTED && gw_lift_node(graph, i) < 0) ||
            (kind == GW_NODE_RECORDED && gw_check_packing(graph, i) < 0)) {
            return gw_raise_for_node(graph, i);
        }
    }
    GW_CHECK(gw_discard(GW_INVOKE_NO_ARGS(graph->callbacks, LifterCallbacks, finish_reading)));
    GW_CHECK(gw_assign_values(graph));
    GW_CHECK(gw_schedule_nodes(graph));
    GW_CHECK(graph->recorder != NULL ? gw_emit_record(graph) : emit_lifted(graph));
    GW_CHECK(gw_pad_sources(graph));
    return write_section(graph);
}

static PyObject *py_write_graph(PyObject *Py_UNUSED(module), PyObject *arguments) {
    gw_graph graph = {0};
    PyObject *recorder = NULL;
    GW_REQUIRE_OR_NULL(PyArg_ParseTuple(arguments, "O!OOO", gw_state.types.encoder, &graph.encoder,
                                        &graph.callbacks, &recorder, &graph.sources));
    if (recorder != Py_None) {
        if (!PyObject_TypeCheck(recorder, gw_state.types.recorder)) {
            return PyErr_Format(PyExc_TypeError, "expected a Recorder, not %R", Py_TYPE(recorder));
        }
        graph.recorder = (gw_recorder *)recorder;
        if (graph.recorder->problem != NULL) {
            return PyObject_Str(graph.recorder->problem);
        }
    }
    const int result = write_graph(&graph);
    PyObject *exception = result < 0 ? gw_take_exception() : NULL;
    gw_graph_release(&graph);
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

int gw_lifter_init(PyObject *module) {
    static PyMethodDef functions[] = {
        {"write_graph", py_write_graph, METH_VARARGS,
         "Adds the graph under an encoder's tensors, or returns why the recorder will "
         "not do."},
        {0},
    };
    static const gw_constant constants[] = {
        GW_CONSTANT(LIFTED_GIVEN),
        GW_CONSTANT(LIFTED_VIEW),
        GW_CONSTANT(LIFTED_IN_PLACE),
        GW_CONSTANT(SOURCE_CONSTANT),
        GW_CONSTANT(SOURCE_FIELD),
        GW_CONSTANT(SOURCE_TENSOR),
        GW_CONSTANT(SOURCE_OPTIONAL_TENSOR),
        GW_CONSTANT(SOURCE_TENSOR_LIST),
        {0},
    };
    GW_CHECK(gw_add_constants(module, constants));
    GW_CHECK(gw_operand_init(module));
    return PyModule_AddFunctions(module, functions);
}
