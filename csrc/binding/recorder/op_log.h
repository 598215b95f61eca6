/* The Recorder type: a dispatch mode that logs each op. docs/architecture.md has the method.
 *
 * A mode sits below autograd, and sees neither custom Functions nor changes of history. So the
 * recorder never assumes a tensor's gradient edge. It keeps the edge that replay would give the
 * tensor, compares it with the real one at each use, and logs a rebinding where they differ.
 * What it cannot follow at all spoils the record, and the lifter then takes the whole graph. */
#ifndef GW_BINDING_RECORDER_H
#define GW_BINDING_RECORDER_H

#include "binding/python/python.h"

#include "binding/torch/nodes.h"
#include "binding/program/replay.h"
#include "binding/torch/torch.h"
#include "container/tables.h"

/* What gradwire.capture.op_traits says of an overload. */
enum {
    GW_TRAIT_OPAQUE = 1,      /* Not logged: its results are inputs to whatever uses them. */
    GW_TRAIT_VIEW = 2,        /* Its results lie in its first argument. */
    GW_TRAIT_DETACH = 4,      /* They may have a version counter of their own, as `.data` has. */
    GW_TRAIT_SPOILS = 8,      /* It changes tensors in a way that cannot be replayed. */
    GW_TRAIT_STATISTICS = 16, /* What it writes are running statistics, and only when training. */
    GW_TRAIT_READS_DATA = 32, /* It gives Python, or a shape, the values of its arguments. */
    GW_TRAIT_SELECTS = 64,    /* But not those of its first argument. */
    GW_TRAIT_SAVES_RESULT = 128, /* Its node saves its first result. */
    GW_TRAIT_ALLOCATES = 256,    /* Its result is uninitialised. */
    GW_TRAIT_BLIND = 512,        /* It does not compute with the values of its first argument. */
    GW_TRAIT_WRITES_OUT = 1024,  /* It is logged as an op that has just its `out` as an argument. */
};

typedef struct {
    PyObject *overload;
    PyObject *description; /* The tuple that owns the three objects below. */
    PyObject *function;
    PyObject *name;
    PyObject *substitute; /* None, or what gives the op to log in this one's place. */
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
    bool blank;     /* It was allocated uninitialised. */
    bool exposed;   /* Its version counter may miss a write, by NumPy or through `.data`. */
    bool is_redone; /* An input that a checkpoint wrote to, and so will find changed. */
    bool traced;    /* In a trace: it depends on a parameter. */
} gw_memory;

typedef struct {
    uint32_t memory;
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
    gw_dtype dtype;
    bool is_strided; /* And it has a value, so it has been viewed. */
    int64_t version; /* When the recording stopped. */
    gw_key edge;     /* The edge that replay gives it. */
    /* Rebinding makes a new tensor in replay, of which the earlier views are not views. */
    uint32_t generation;
    uint32_t base; /* The slot that replay makes it a view of, or GW_NO_INDEX. */
    uint32_t base_generation;
    bool detached;
    bool is_draw;
    bool awaits_saving; /* Its node is about to save it, which the mode sees as a detach. */
} gw_slot;

typedef struct {
    PyObject *name; /* NULL for a rebinding, which gives its one argument the edge below. */
    uint32_t flags;
    size_t terms_start; /* In `terms`. */
    size_t terms_size;
    uint32_t first_result;
    uint32_t result_count;
    uint32_t first_write; /* In `writes`. */
    uint32_t write_count;
    uint64_t sequence; /* The number of the first node made after the op's own. */
    gw_key node;       /* GW_NO_EDGE to detach. */
    uint32_t output;
    uint32_t entry; /* Its index in the journal plus 1, or 0. */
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
    PyObject *policy;
    PyObject *journal; /* A Journal that hears of each op too, or NULL. */
    bool tracing;      /* It records one node's backward, as a function of some parameters. */
    bool stopped;
    PyObject *problem; /* Why the record is spoiled, or NULL. */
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
    gw_map nodes; /* The keys of the nodes that replay makes by itself. */

    /* About the latest op. Autograd gives its results their edges only after the mode returns. */
    GW_ARRAY(gw_key) argument_edges;
    GW_ARRAY(gw_argument_memory) argument_memories;
    GW_ARRAY(uint32_t) unsettled;
    bool writes_in_place;
    PyObject *detached_storage; /* If it was a detach, which is how handing to NumPy begins. */
    uint32_t detached_memory;
    bool rebound; /* One of its arguments. */
    /* During one callback: the slot that was settled last. Its edge need not be read again. */
    uint32_t settled;
    const PyObject *unread; /* During one callback: the argument whose values do not matter. */
    gw_buffer scratch;
    gw_objects flat;
} gw_recorder;

extern PyTypeObject *gw_recorder_type;

int gw_recorder_init(PyObject *module);

/* Takes the exception that is set as the record's problem. It is raised again, with -1, unless it
 * is a GraphError. */
int gw_spoil(gw_recorder *self);

/* -1 if the tensor is None, or has no version. */
int gw_version_of(PyObject *tensor, int64_t *version);
int gw_slot_version(const gw_slot *slot, int64_t *version);

/* From journal_ops.c: gw_recorder_dispatch, with the journal around it. */
PyObject *gw_journal_dispatch(PyObject *object, PyObject *packed);

/* From recorder_ops.c. */

PyObject *gw_recorder_dispatch(PyObject *object, PyObject *packed);

/* 1 if a tensor among `arguments` depends on a trace's parameters. */
int gw_uses_traced_tensor(gw_recorder *self, PyObject *arguments);

/* From recorder_tensors.c. Where these raise a GraphError, the record is spoiled. */

/* The tensor that a slot stands for, or None once that is gone. */
PyObject *gw_slot_tensor(const gw_slot *slot);
uint32_t gw_find_slot(const gw_recorder *self, PyObject *tensor);
int gw_new_slot(gw_recorder *self, PyObject *tensor, uint32_t *slot);
void gw_note_view(gw_slot *slot, const gw_view *view);
int gw_new_memory(gw_recorder *self, uint32_t *memory);
int gw_new_value(gw_recorder *self, uint32_t memory, uint32_t *value);

/* Gives a tensor a slot with a value, as an input if need be. With `in_graph`, the value also gets
 * the tensor's real edge. The tensor counts as an argument of the op being logged. */
int gw_use_tensor(gw_recorder *self, PyObject *tensor, bool in_graph, uint32_t *slot);

/* Before an op writes to a tensor. */
int gw_prepare_write(gw_recorder *self, PyObject *tensor, bool in_graph);

/* Notes whether the latest op's result went to NumPy. */
int gw_check_exposure(gw_recorder *self);

/* Spoils the record if the slot is in an input that NumPy shares, and has changed. `finally` is for
 * the end of the recording, when even a large input is worth a second checksum. */
int gw_check_shared_input(const gw_recorder *self, uint32_t slot, bool finally);

/* 1 if an input still has the values that it was recorded with. */
int gw_input_is_unchanged(const gw_value *input);

/* From recorder_edges.c. */

typedef struct {
    PyObject *node; /* Owned. NULL for a leaf, or if there is no edge. */
    gw_key node_key;
    uint64_t sequence;
    uint32_t output;
    gw_key edge;
} gw_observation;

int gw_observe(PyObject *tensor, gw_observation *seen);

/* Makes the slot's value have the edge that was seen, which is not a leaf's. */
int gw_reconcile(gw_recorder *self, uint32_t slot, PyObject *tensor, const gw_observation *seen);

/* 1 if replay makes the tensor a view of the same base, with the same history, as it really is. */
int gw_base_is_replayed(const gw_recorder *self, uint32_t slot, PyObject *tensor);

/* Notes the edges that autograd gave the latest op's results. `before_view` says that the op about
 * to run makes a view. */
int gw_settle(gw_recorder *self, bool before_view);

/* From trace_writer.c: Recorder.to_program(outputs, context) */
PyObject *gw_recorder_to_program(PyObject *object, PyObject *arguments);

#endif
