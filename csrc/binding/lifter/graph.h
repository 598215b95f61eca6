/* A backward graph on its way into an op record, and the passes over it. */
#pragma once

#include "binding/lifter/lifter.h"

#include "binding/message/message.h"
#include "binding/program/program.h"
#include "binding/recorder/recorder.h"

typedef struct {
    uint32_t node; /* GW_NO_INDEX if no gradient goes this way. */
    uint32_t output;
} gw_edge;

typedef enum {
    GW_NODE_LEAF,
    GW_NODE_RECORDED,
    GW_NODE_LIFTED,
    GW_NODE_SPLICED, /* Another graph takes its place: its edges are those of its outputs. */
} gw_node_kind;

/* Where a NodePlanItem's value comes from. */
typedef enum {
    GW_SOURCE_CONSTANT,
    GW_SOURCE_FIELD,
    GW_SOURCE_TENSOR,
    GW_SOURCE_OPTIONAL_TENSOR,
    GW_SOURCE_TENSOR_LIST,
} gw_item_source;

/* The flags of a LiftedOp. */
enum {
    GW_LIFTED_GIVEN = 1,    /* Otherwise it is run, and its results are the node's outputs. */
    GW_LIFTED_VIEW = 2,     /* It can make an autograd view of its first edge. */
    GW_LIFTED_IN_PLACE = 4, /* Its result is its first argument. */
};

typedef struct {
    PyObject *object;
    gw_node_kind kind;
    gw_key key;
    uint64_t order; /* Nodes are made again by `order` and then by `sequence`. */
    uint64_t sequence;
    uint32_t first_edge;
    uint32_t edge_count;
    uint32_t row;     /* A leaf's. */
    bool frozen;      /* The leaf has stopped requiring grad, so its accumulator does nothing. */
    bool is_dead_end; /* It leads to no leaf. Only a record's emitter finds that out. */

    /* Only for a lifted node: */
    PyObject *metadata; /* Of each output: its shape, dtype and device. */
    uint32_t first_output;
    uint32_t output_count;
    PyObject *lifted; /* A LiftedOp. */
    gw_LiftedOp op;   /* Its fields. */
    uint32_t op_flags;
    uint32_t consumers; /* Only while scheduling: the edges to it that have yet to be followed. */
    bool makes_views;
    bool started;
    bool emitted;
} gw_node;

/* An output of a lifted node. */
typedef struct {
    bool used;         /* A root or another node has an edge to it. */
    bool consumed;     /* Another node has an edge to it. */
    PyObject *values;  /* The tensor whose memory it is given, or NULL for zeros. */
    uint32_t row;      /* That tensor's row, if it is known already. */
    PyObject *strides; /* For zeros: the strides that a consumer noted, or NULL. */
    uint32_t root;     /* The row of the root or base that it becomes. */
    uint32_t value;    /* In the program, once emitted. */
} gw_output;

/* A tensor of the object that has a history. */
typedef struct {
    uint32_t row;
    gw_edge edge;
    bool needs_base; /* It must arrive as a view of its base, or take no in-place op. */
    bool freezes;    /* It cannot arrive as that view, and so takes no in-place op. */
    gw_token term;   /* What the program returns for it. */
} gw_root;

/* A reentrant activation checkpoint is run again, and its new graph is spliced in for its node. The
 * new nodes have sequence numbers from `start` to `end`, and take the old node's place in `order`.
 */
typedef struct {
    uint64_t start;
    uint64_t end;
    uint64_t order;
} gw_splice;

typedef struct {
    gw_encoder *encoder;
    PyObject *callbacks;   /* A LifterCallbacks. */
    PyObject *node_types;  /* From a node's class to its NodeType. */
    PyObject *hook_places; /* From a node's class to what that callback gave for it. */
    gw_recorder *recorder; /* May be NULL. */
    PyObject *sources;     /* None, or a dict that gets where each op came from. */
    const char *problem;   /* Why the recorder will not do, or NULL. */

    GW_ARRAY(gw_node) nodes;
    gw_map node_indices; /* By key. */
    GW_ARRAY(gw_edge) edges;
    GW_ARRAY(gw_output) outputs;
    GW_ARRAY(gw_root) roots;
    GW_ARRAY(gw_splice) splices;

    GW_ARRAY(gw_node *) schedule; /* The lifted nodes, in order. */
    size_t scheduled;             /* How many of them have been emitted. */
    GW_ARRAY(uint32_t) stack;
    /* From the index of a recorder's edge, plus 1, to a value that has it. */
    gw_map replayed_edges;
    gw_op_writer ops;
} gw_graph;

/* A tensor in a LiftedOp. With `edge`, it is the input on that edge of the node; with `output`, it
 * is that output; with neither, it has no history. `value` is the tensor that the node saved for
 * it. Without one, it is zeros, with these `sizes` (if it has no history), `strides` and `dtype`.
 * An output with `strides` stands for zeros like that output. */
typedef struct {
    PyObject_HEAD
    int edge;
    int output;
    PyObject *value;
    PyObject *sizes;
    PyObject *strides;
    PyObject *dtype;
    gw_token term; /* Set when its op is emitted. */
} gw_operand;

/* From operand_type.c. */

gw_operand *gw_new_operand(int edge, int output);

/* From graph.c. */

void gw_graph_release(gw_graph *graph);

/* Fails in a way that makes Python try again without the recorder. Returns -1. */
int gw_give_up_record(gw_graph *graph, const char *problem);
#define GW_GIVE_UP_IF(condition, graph, problem)                                                   \
    GW_RETURN_IF(condition, gw_give_up_record(graph, problem))

/* Lets Python turn the exception into one that names the node. Returns -1. */
int gw_raise_for_node(const gw_graph *graph, uint32_t node);
#define GW_CHECK_NODE(graph, node, call) GW_RETURN_IF((call) < 0, gw_raise_for_node(graph, node))

/* Says where the op about to be written comes from. Consumes `source`, which may be NULL. */
int gw_note_source(gw_graph *graph, PyObject *source);

static inline gw_edge gw_node_edge(const gw_graph *graph, uint32_t node, uint32_t position) {
    return graph->edges.items[graph->nodes.items[node].first_edge + position];
}

/* NULL unless the edge's node is lifted. */
static inline gw_output *gw_edge_output(const gw_graph *graph, gw_edge edge) {
    if (edge.node == GW_NO_INDEX || graph->nodes.items[edge.node].kind != GW_NODE_LIFTED) {
        return NULL;
    }
    return &graph->outputs.items[graph->nodes.items[edge.node].first_output + edge.output];
}

/* From walk_graph.c. */

/* Finds all nodes under the encoder's roots, and checks them for hooks. */
int gw_walk_graph(gw_graph *graph);

/* The edge with this node key, if the graph uses it. */
gw_edge gw_known_edge(const gw_graph *graph, gw_key node, uint32_t output);

/* From lift_node.c. */

int gw_lift_node(gw_graph *graph, uint32_t index);

/* Gives up the record if a hook packed one of this recorded node's saved tensors lossily. */
int gw_check_packing(gw_graph *graph, uint32_t index);

/* From assign_values.c. */

/* Decides which memory each output of a lifted node is given. */
int gw_assign_values(gw_graph *graph);

/* Calls `visit` on each operand in nested tuples, lists and dicts. */
typedef int (*gw_operand_visitor)(gw_graph *graph, uint32_t node, gw_operand *operand);
int gw_visit_operands(gw_graph *graph, uint32_t node, PyObject *nested, gw_operand_visitor visit);

/* From schedule_nodes.c. */

int gw_schedule_nodes(gw_graph *graph);

/* From emit_lifted.c. */

/* Emits the lifted nodes that were made before the node with this sequence number. */
int gw_emit_nodes_before(gw_graph *graph, uint64_t sequence);

/* A term for some tensor that has this edge. */
int gw_emit_edge(gw_graph *graph, gw_edge edge, gw_token *term);

/* Emits one of gradwire's own ops on `term` and on `second`, which may be NULL. Sets `term` to its
 * result. */
static inline int gw_emit_builtin(gw_graph *graph, const char *name, gw_token *term,
                                  const gw_token *second) {
    return gw_write_op(&graph->ops, name, GW_OP_GRAD_ON, term, second);
}

/* Sets the term of a root that has its sent values, and not replayed ones. */
int gw_emit_lifted_root(gw_graph *graph, gw_root *root);

/* From emit_recorded.c. */

/* Emits the recorded ops that the roots need, with the lifted nodes in their places among them. */
int gw_emit_record(gw_graph *graph);
