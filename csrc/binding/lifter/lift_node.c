/* Reads one node back as an op, by the NodePlan that Python made for its type. */
#include "binding/lifter/graph.h"

typedef struct {
    gw_graph *graph;
    uint32_t index;
    PyObject *object;
    bool reads_results;
    uint32_t next;      /* The next edge, or the next output. */
    uint32_t list_size; /* How many of those a list takes. */
} reader;

/* The NodeType of a node, from which `fields` borrows. */
static PyObject *type_of(const gw_graph *graph, PyObject *node, gw_NodeType *fields) {
    GW_OWNED *found = PyObject_GetItem(graph->node_types, (PyObject *)Py_TYPE(node));
    return found == NULL || GW_UNPACK(NodeType, found, fields) < 0 ? NULL : gw_steal(&found);
}

/* The hook that unpacks a saved tensor, or any of a tuple of them. None if there is none. */
static PyObject *unpack_hook_of(PyObject *node, PyObject *raw_field) {
    GW_OWNED *raw = PyObject_GetAttr(node, raw_field);
    if (raw == NULL || !PyTuple_Check(raw)) {
        return raw == NULL ? NULL : GW_GET(raw, unpack_hook);
    }
    for (Py_ssize_t i = 0; i < PyTuple_Size(raw); i++) {
        GW_OWNED *hook = GW_GET(PyTuple_GetItem(raw, i), unpack_hook);
        if (hook != Py_None) {
            return gw_steal(&hook);
        }
    }
    Py_RETURN_NONE;
}

/* Much quicker than asking the node for each of its saved tensors. */
static int may_be_packed(gw_graph *graph, PyObject *node) {
    PyObject *type = (PyObject *)Py_TYPE(node);
    GW_OWNED *places = Py_XNewRef(PyDict_GetItem(graph->hook_places, type));
    if (places == NULL) {
        GW_REQUIRE(places = GW_INVOKE(graph->callbacks, LifterCallbacks, hook_places, node));
        GW_CHECK(PyDict_SetItem(graph->hook_places, type, places));
    }
    return places == Py_None ? 1 : gw_node_has_any(node, places);
}

int gw_check_packing(gw_graph *graph, uint32_t index) {
    PyObject *node = graph->nodes.items[index].object;
    const int packed = may_be_packed(graph, node);
    if (packed <= 0) {
        return packed;
    }
    gw_NodeType type;
    GW_OWNED *owner = type_of(graph, node, &type);
    GW_REQUIRE(owner);
    for (Py_ssize_t i = 0; i < PyTuple_Size(type.raw_fields); i++) {
        GW_OWNED *hook = unpack_hook_of(node, PyTuple_GetItem(type.raw_fields, i));
        if (hook == NULL || hook == Py_None) {
            /* A RuntimeError means that a backward has freed the tensors, which the record does not
             * need. */
            GW_CHECK(hook == NULL ? gw_clear_error(PyExc_RuntimeError) : 0);
            continue;
        }
        const int exact = gw_to_truth(GW_INVOKE(graph->callbacks, LifterCallbacks, is_exact, hook));
        GW_CHECK(exact);
        GW_GIVE_UP_IF(!exact, graph, "a hook packed a saved tensor");
    }
    return 0;
}

/* None if the node saves no such tensor. */
static PyObject *read_saved(const reader *read, const gw_NodePlanItem *item) {
    PyObject *field = item->field;
    if (field == Py_None) {
        Py_RETURN_NONE;
    }
    GW_OWNED *hook = unpack_hook_of(read->object, item->raw_field);
    GW_REQUIRE_OR_NULL(hook);
    if (hook != Py_None) {
        return GW_INVOKE(read->graph->callbacks, LifterCallbacks, unpack, read->object, field);
    }
    return PyObject_GetAttr(read->object, field);
}

/* A node's getters return negative integers as unsigned ones. Consumes `value`. */
static PyObject *with_signs(PyObject *value) {
    GW_OWNED *owned = value;
    if (owned != NULL && PyLong_CheckExact(owned)) {
        return PyLong_FromLongLong((long long)PyLong_AsUnsignedLongLongMask(owned));
    }
    if (owned == NULL || !PyTuple_Check(owned)) {
        return gw_steal(&owned);
    }
    GW_OWNED *items = PyList_New(0);
    for (Py_ssize_t i = 0; items != NULL && i < PyTuple_Size(owned); i++) {
        GW_CHECK_OR_NULL(gw_append(items, with_signs(Py_NewRef(PyTuple_GetItem(owned, i)))));
    }
    return gw_steal(&items);
}

/* Python's numbers are saved as tensors that promote as numbers do. */
static PyObject *as_constant(PyObject *tensor) {
    gw_tensor_info info;
    GW_CHECK_OR_NULL(gw_inspect_tensor(tensor, &info));
    const bool may_be_number = info.layout == GW_STRIDED && info.rank == 0 && info.on_cpu;
    return may_be_number ? GW_CALL(gw_state.torch.as_number, tensor) : Py_NewRef(tensor);
}

static int read_shape(const reader *read, PyObject *field, PyObject **place) {
    if (field != Py_None) {
        PyObject *shape = PyObject_GetAttr(read->object, field);
        GW_REQUIRE(shape);
        gw_replace(place, shape);
    }
    return 0;
}

static PyObject *make_operand(reader *read, const gw_NodePlanItem *item, PyObject *saved,
                              bool optional) {
    const bool differentiable = item->differentiable == Py_True;
    const gw_node *node = &read->graph->nodes.items[read->index];
    const int position = differentiable ? (int)read->next++ : -1;
    GW_RAISE_IF_OR_NULL(position >=
                            (int)(read->reads_results ? node->output_count : node->edge_count),
                        gw_state.errors.graph, "it has fewer edges or outputs than its op");
    const bool has_history =
        differentiable && (read->reads_results ||
                           gw_node_edge(read->graph, read->index, position).node != GW_NO_INDEX);
    if (!has_history && (saved != Py_None || optional)) {
        return saved == Py_None || read->reads_results ? Py_NewRef(saved) : as_constant(saved);
    }
    gw_operand *operand = read->reads_results ? gw_new_operand(-1, position)
                                              : gw_new_operand(has_history ? position : -1, -1);
    GW_OWNED *object = (PyObject *)operand;
    GW_REQUIRE_OR_NULL(operand);
    GW_CHECK_OR_NULL(read_shape(read, item->sizes_field, &operand->sizes));
    GW_CHECK_OR_NULL(has_history ? read_shape(read, item->strides_field, &operand->strides) : 0);
    gw_replace(&operand->value, Py_NewRef(saved));
    return gw_steal(&object);
}

static PyObject *make_operands(reader *read, const gw_NodePlanItem *item, PyObject *saved) {
    const bool differentiable = item->differentiable == Py_True;
    const Py_ssize_t unsaved_size = differentiable ? read->list_size : 0;
    const Py_ssize_t count = saved == Py_None ? unsaved_size : PyTuple_Size(saved);
    GW_OWNED *operands = count < 0 ? NULL : PyList_New(0);
    for (Py_ssize_t i = 0; operands != NULL && i < count; i++) {
        PyObject *value = saved == Py_None ? saved : PyTuple_GetItem(saved, i);
        GW_CHECK_OR_NULL(gw_append(operands, make_operand(read, item, value, !differentiable)));
    }
    return gw_steal(&operands);
}

static PyObject *read_item(reader *read, const gw_NodePlanItem *item) {
    const gw_item_source from = (gw_item_source)PyLong_AsLong(item->source);
    if (from == GW_SOURCE_CONSTANT) {
        return Py_NewRef(item->field);
    }
    if (from == GW_SOURCE_FIELD) {
        return with_signs(PyObject_GetAttr(read->object, item->field));
    }
    GW_OWNED *saved = read_saved(read, item);
    GW_REQUIRE_OR_NULL(saved);
    return from == GW_SOURCE_TENSOR_LIST
               ? make_operands(read, item, saved)
               : make_operand(read, item, saved, from == GW_SOURCE_OPTIONAL_TENSOR);
}

static PyObject *read_items(reader *read, PyObject *items, uint32_t expected) {
    GW_OWNED *values = PyList_New(0);
    read->next = 0;
    for (Py_ssize_t i = 0; values != NULL && i < PyTuple_Size(items); i++) {
        gw_NodePlanItem item;
        GW_CHECK_OR_NULL(GW_UNPACK(NodePlanItem, PyTuple_GetItem(items, i), &item));
        GW_CHECK_OR_NULL(gw_append(values, read_item(read, &item)));
    }
    GW_RAISE_IF_OR_NULL(values != NULL && read->next != expected, gw_state.errors.graph,
                        "it has more edges or outputs than its op");
    return gw_steal(&values);
}

/* Moves the last values into a dict under `names`. None if there are no names. */
static PyObject *split_keywords(PyObject *values, PyObject *names) {
    const Py_ssize_t count = PyTuple_Size(names);
    const Py_ssize_t first = PyList_Size(values) - count;
    GW_OWNED *keywords = count == 0 ? Py_NewRef(Py_None) : PyDict_New();
    GW_REQUIRE_OR_NULL(keywords);
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *value = PyList_GetItem(values, first + i);
        GW_CHECK_OR_NULL(PyDict_SetItem(keywords, PyTuple_GetItem(names, i), value));
    }
    GW_CHECK_OR_NULL(PyList_SetSlice(values, first, first + count, NULL));
    return gw_steal(&keywords);
}

/* None if the plan's own adjustment finds that the node has to be traced. */
static PyObject *read_by_plan(gw_graph *graph, uint32_t index, PyObject *object,
                              const gw_NodePlan *plan) {
    const gw_node *node = &graph->nodes.items[index];
    const uint32_t single_edges = (uint32_t)PyLong_AsLong(plan->single_edges);
    const uint32_t list_size =
        node->edge_count > single_edges ? node->edge_count - single_edges : 0;
    reader read = {.graph = graph, .index = index, .object = object, .list_size = list_size};
    GW_OWNED *values = read_items(&read, plan->arguments, node->edge_count);
    GW_OWNED *keywords = values == NULL ? NULL : split_keywords(values, plan->keywords);
    GW_REQUIRE_OR_NULL(keywords);
    read.reads_results = true;
    read.list_size = node->output_count;
    GW_OWNED *results = read_items(&read, plan->results, node->output_count);
    GW_REQUIRE_OR_NULL(results);
    const bool has_one_result = PyList_Size(results) == 1;
    GW_OWNED *lifted = GW_PACK(LiftedOp, .name = Py_NewRef(plan->name),
                               .args = PyList_AsTuple(values), .kwargs = gw_steal(&keywords),
                               .results = has_one_result ? Py_NewRef(PyList_GetItem(results, 0))
                                                         : PyList_AsTuple(results),
                               .flags = Py_NewRef(plan->flags));
    return lifted == NULL || plan->adjust == Py_None ? gw_steal(&lifted)
                                                     : GW_CALL(plan->adjust, object, lifted);
}

static PyObject *read_by_tracing(const gw_graph *graph, uint32_t index) {
    const gw_node *node = &graph->nodes.items[index];
    GW_OWNED *used = PyList_New(0);
    GW_REQUIRE_OR_NULL(used);
    for (uint32_t i = 0; i < node->output_count; i++) {
        const bool is_used = graph->outputs.items[node->first_output + i].used;
        GW_CHECK_OR_NULL(is_used ? gw_append(used, PyLong_FromLong(i)) : 0);
    }
    return GW_INVOKE(graph->callbacks, LifterCallbacks, trace, node->object, used);
}

static bool has_edges(const gw_graph *graph, uint32_t index) {
    for (uint32_t i = 0; i < graph->nodes.items[index].edge_count; i++) {
        if (gw_node_edge(graph, index, i).node != GW_NO_INDEX) {
            return true;
        }
    }
    return false;
}

/* None if the node has to be traced. */
static PyObject *read_natively(gw_graph *graph, uint32_t index, const gw_NodeType *type) {
    gw_InnerNode source = {.node = graph->nodes.items[index].object, .plan = type->plan};
    if (!has_edges(graph, index)) {
        Py_RETURN_NONE;
    }
    GW_OWNED *inner =
        type->find_inner == Py_None ? Py_NewRef(Py_None) : GW_CALL(type->find_inner, source.node);
    GW_REQUIRE_OR_NULL(inner);
    GW_CHECK_OR_NULL(inner == Py_None ? 0 : GW_UNPACK(InnerNode, inner, &source));
    if (source.plan == Py_None) {
        Py_RETURN_NONE;
    }
    gw_NodePlan plan;
    GW_CHECK_OR_NULL(GW_UNPACK(NodePlan, source.plan, &plan));
    return read_by_plan(graph, index, source.node, &plan);
}

int gw_lift_node(gw_graph *graph, uint32_t index) {
    gw_node *node = &graph->nodes.items[index];
    GW_CHECK(PyErr_CheckSignals());
    gw_NodeType type;
    GW_OWNED *owner = type_of(graph, node->object, &type);
    GW_REQUIRE(owner);
    GW_REQUIRE(node->lifted = read_natively(graph, index, &type));
    if (node->lifted == Py_None) {
        gw_replace(&node->lifted, read_by_tracing(graph, index));
        GW_REQUIRE(node->lifted);
    }
    GW_CHECK(GW_UNPACK(LiftedOp, node->lifted, &node->op));
    node->op_flags = (uint32_t)PyLong_AsLong(node->op.flags);
    return 0;
}
