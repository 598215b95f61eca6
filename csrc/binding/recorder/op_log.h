/* A recorder's data: the log of ops, and what it knows of values, tensors, memory and edges. */
#pragma once

#include "binding/python/python.h"

#include "binding/torch/torch.h"
#include "container/tables.h"

/* The flags of an OpTraits, as X(name, bit). C knows them as GW_TRAIT_OPAQUE and so on, and Python
 * as
 * `_C.TRAIT_OPAQUE`. "It" is the op. */
#define GW_TRAITS(X)                                                                               \
    X(OPAQUE, 0)         /* It is not logged: its results are inputs to whatever uses them. */     \
    X(VIEW, 1)           /* Its results lie in its first argument. */                              \
    X(DETACH, 2)         /* Its result may have its own version counter, as `.data` has. */        \
    X(INVALIDATES, 3)    /* It changes tensors in a way that cannot be replayed. */                \
    X(STATISTICS, 4)     /* What it writes are running statistics, and only when training. */      \
    X(READS_DATA, 5)     /* It gives Python, or a shape, the values of its arguments. */           \
    X(SELECTS, 6)        /* With READS_DATA: it reads only the later arguments, the indices. */    \
    X(SAVES_RESULT, 7)   /* Its node saves its first result. */                                    \
    X(ALLOCATES, 8)      /* Its result is uninitialised. */                                        \
    X(IGNORES_VALUES, 9) /* It does not compute with the values of its first argument. */          \
    X(WRITES_OUT, 10)    /* It is logged as an op that has just its `out` as an argument. */       \
    X(LOOKS_UP, 11)      /* Its result has only some elements of its first argument. */            \
    X(MASKS, 12)         /* It leaves out elements of its arguments, and keeps the shape. */       \
    X(MIXES, 13)         /* One of its arguments may hide the other, as noise or a mask does. */   \
    X(POINTWISE, 14)     /* Its results are laid out as its arguments are. */

#define GW_DEFINE_TRAIT(name, bit) GW_TRAIT_##name = 1 << (bit),
enum {
    GW_TRAITS(GW_DEFINE_TRAIT)
};

/* The `elements` of a result that is None or a number. */
#define GW_NOT_A_TENSOR UINT64_MAX

/* An overload's OpTraits, which are asked for once. */
typedef struct {
    PyObject *overload;
    PyObject *description; /* The OpTraits. */
    gw_OpTraits fields;    /* Borrowed from it. The three numbers below are converted from these. */
    uint32_t traits;
    uint32_t written; /* A bit for each positional argument that it writes to. */
    int training;     /* The position of the argument that says whether it trains, or -1. */
} gw_op_kind;

/* A storage, as ops alias it and write to it. */
typedef struct {
    uint32_t input; /* The value that brought it in, or GW_NO_INDEX. */
    bool shared;    /* More than one input lies in it. */
    bool written;
    bool has_leaf;
    bool blank;         /* It was allocated uninitialised. */
    bool exposed;       /* Its version counter may miss a write, by NumPy or through `.data`. */
    bool is_recomputed; /* An activation checkpoint wrote to it, and will run again. */
    bool traced;        /* In a backward trace: it depends on a parameter. */
} gw_memory;

/* One state of one tensor. An in-place op gives the tensor a new value. */
typedef struct {
    uint32_t memory;
    uint32_t previous; /* The same tensor's value before this one, or GW_NO_INDEX. */
    uint64_t elements; /* How many distinct ones it has. */
    /* Only for an input: */
    PyObject *tensor;
    PyObject *fingerprint;
    int64_t version;
    PyObject *snapshot; /* Its values from before an op overwrote them. */
    gw_role role;
    bool is_leaf;
} gw_value;

/* What is known of one live tensor. */
typedef struct {
    PyObject *reference; /* Weak. */
    uint32_t value;      /* GW_NO_INDEX until a logged op touches it. */
    uint64_t signature;
    int64_t version; /* When the recording stopped. */
    gw_key edge;     /* The edge that replay gives it. */
    /* Rebinding makes a new tensor in replay, of which the earlier views are not views. */
    uint32_t generation;
    uint32_t base; /* The slot that replay makes it a view of, or GW_NO_INDEX. */
    uint32_t base_generation;
    bool detached;      /* It is a detached tensor or a view of one. */
    bool is_draw;       /* Its values were drawn at random. */
    bool awaits_saving; /* Its node is about to save it, which the mode sees as a detach. */
} gw_slot;

/* An op of the log, or a rebinding, which gives its one argument the edge (`node`, `output`). */
typedef struct {
    PyObject *name; /* NULL for a rebinding. */
    uint32_t flags;
    uint32_t traits;
    bool has_edges;     /* A gradient may pass from its results to its arguments. */
    size_t terms_start; /* In `terms`. */
    size_t terms_size;
    uint32_t first_result;
    uint32_t result_count;
    uint32_t first_write; /* In `writes`. */
    uint32_t write_count;
    uint64_t sequence; /* The number of the first node made after the op's own. */
    gw_key node;       /* GW_NO_EDGE to detach. */
    uint32_t output;
    uint32_t module_trace_op; /* Its index in the module trace plus 1, or 0. */
} gw_logged_op;

/* An edge that replay makes by itself: `value` has it once `position` ops have run. */
typedef struct {
    uint32_t value;
    uint32_t position;
    /* Only for the new node of a view whose base had changed, which exists once it is asked for: */
    gw_key renewed;
    uint64_t sequence;
} gw_replayed_edge;

typedef struct {
    uint64_t storage_address;
    uint32_t memory;
} gw_argument_memory;

typedef struct {
    PyObject_HEAD
    PyObject *own_ops;      /* The OpResolver for the programs that it makes of its own log. */
    PyObject *module_trace; /* A ModuleTrace that hears of each op too, or NULL. */
    int tracing;            /* It records one node's backward, as a function of some parameters. */
    bool stopped;
    PyObject *problem; /* Why the log is invalid, or NULL. */
    uint32_t parameter_count;

    GW_ARRAY(gw_op_kind) kinds;
    gw_map kind_indices;
    GW_ARRAY(gw_slot) slots;
    gw_map slot_indices;
    GW_ARRAY(gw_memory) memories;
    gw_map input_memories;
    GW_ARRAY(gw_value) values;
    GW_ARRAY(gw_logged_op) ops;
    GW_ARRAY(uint32_t) writes;
    gw_buffer terms;
    GW_ARRAY(gw_replayed_edge) edges;
    gw_map edge_indices;
    gw_map nodes;          /* The keys of the nodes that replay makes by itself. */
    gw_map native_classes; /* Of nodes, for those that have been seen to be an ATen op's. */

    /* About the latest op. Autograd gives its results their edges only after the mode returns. */
    GW_ARRAY(gw_key) argument_edges;
    GW_ARRAY(gw_argument_memory) argument_memories;
    GW_ARRAY(uint32_t) unsettled; /* The slots whose new edges have yet to be read. */
    bool writes_in_place;
    PyObject *detached_storage; /* If it was a detach, which is how handing to NumPy begins. */
    uint32_t detached_memory;
    bool rebound; /* One of its arguments had to be rebound. */
    /* During one callback: the slot that was settled last. Its edge need not be read again. */
    uint32_t settled;
    const PyObject *unread; /* During one callback: the argument whose values do not matter. */
    gw_buffer scratch;
    gw_objects flat;
} gw_recorder;
