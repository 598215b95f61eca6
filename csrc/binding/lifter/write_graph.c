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
    gw_put_program(&graph->ops, section);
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
    if (graph->recorder != NULL) {
        const int settled = gw_settle(graph->recorder, false);
        GW_CHECK(settled < 0 ? gw_invalidate_log(graph->recorder) : 0);
        GW_GIVE_UP_IF(settled < 0, graph, "its last op cannot be followed");
        graph->recorder->settled = GW_NO_INDEX;
    }
    GW_CHECK(gw_walk_graph(graph));
    for (uint32_t i = 0; i < graph->nodes.count; i++) {
        const gw_node_kind kind = graph->nodes.items[i].kind;
        GW_CHECK_NODE(graph, i, kind == GW_NODE_LIFTED ? gw_lift_node(graph, i) : 0);
        GW_CHECK_NODE(graph, i, kind == GW_NODE_RECORDED ? gw_check_packing(graph, i) : 0);
    }
    GW_CHECK(gw_discard(GW_INVOKE_NO_ARGS(graph->callbacks, LifterCallbacks, finish_reading)));
    GW_CHECK(gw_assign_values(graph));
    GW_CHECK(gw_schedule_nodes(graph));
    GW_CHECK(graph->recorder != NULL ? gw_emit_record(graph) : emit_lifted(graph));
    /* The last key tells how many ops there are. */
    GW_CHECK(gw_note_source(graph, Py_NewRef(Py_None)));
    return write_section(graph);
}

PyObject *gw_py_write_graph(PyObject *Py_UNUSED(module), PyObject *arguments) {
    gw_graph graph = {0};
    PyObject *recorder = NULL;
    GW_REQUIRE_OR_NULL(PyArg_ParseTuple(arguments, "O!OOO", gw_state.types.encoder, &graph.encoder,
                                        &graph.callbacks, &recorder, &graph.sources));
    if (recorder != Py_None) {
        GW_RAISE_IF_OR_NULL(!PyObject_TypeCheck(recorder, gw_state.types.recorder), PyExc_TypeError,
                            "expected a Recorder, not %R", Py_TYPE(recorder));
        graph.recorder = (gw_recorder *)recorder;
        if (graph.recorder->problem != NULL) {
            return PyObject_Str(graph.recorder->problem);
        }
    }
    GW_OWNED *exception = write_graph(&graph) < 0 ? gw_take_exception() : NULL;
    gw_graph_release(&graph);
    if (exception != NULL && graph.problem == NULL) {
        gw_raise_object(gw_steal(&exception));
        return NULL;
    }
    return Py_BuildValue("z", graph.problem);
}
