/* The Recorder type: a dispatch mode that logs each op, so that a message can hold a forward
 * pass in place of its saved tensors.
 *
 * The log is a list of ops over numbered values. A slot is what is known of one live tensor,
 * with the value that it has now, and a memory stands for a storage, so that writes through
 * aliases are seen. A tensor that no logged op made is an input.
 *
 * A mode sits below autograd, and sees neither custom Functions nor changes of history. So the
 * recorder never assumes a tensor's gradient edge. It keeps the edge that replay would give the
 * tensor, compares it with the real one at each use, and logs a rebinding where they differ.
 * Autograd gives results their edges only after the mode has returned, so an op is settled when
 * the next one begins.
 *
 * What the recorder cannot follow at all invalidates the log, and the lifter then takes the
 * whole graph. A gap in the recorder therefore costs bytes, and not correctness. With `tracing`,
 * it logs one node's backward as a function of its gradients, and there an invalid log is an
 * error.
 *
 * The log holds its inputs, and a copy of one only once an op is about to overwrite it. It holds
 * no intermediate tensor and no node. The lifter reads the log's tables, which are in op_log.h,
 * and copies the ops that it needs through a gw_selection.
 *
 * The recorder also passes each op to a module trace, which modules/modules.h explains. */
#pragma once

#include "binding/python/python.h"

#include "binding/program/program.h"
#include "binding/recorder/op_log.h"

/* Takes the exception that is set as the log's problem. It is raised again, with -1, unless it is a
 * GraphError. Where a function of this folder raises a GraphError, its caller must call this. */
int gw_invalidate_log(gw_recorder *self);

/* Notes the edges that autograd gave the latest op's results. `before_view` says that the op about
 * to run makes a view. */
int gw_settle(gw_recorder *self, bool before_view);

/* The tensor's slot, or GW_NO_INDEX. */
uint32_t gw_find_slot(const gw_recorder *self, PyObject *tensor);

/* The version that the slot's tensor has now, or -1 if it is gone or has none. */
int gw_slot_version(const gw_slot *slot, int64_t *version);

/* Gives a tensor a slot with a value, as an input if need be. With `in_graph`, the value also gets
 * the tensor's real edge. The tensor counts as an argument of the op being logged. */
int gw_use_tensor(gw_recorder *self, PyObject *tensor, bool in_graph, uint32_t *slot);

/* 1 if replay makes the tensor a view of the same base, with the same history, as it really is. */
int gw_base_is_replayed(const gw_recorder *self, uint32_t slot, PyObject *tensor);

/* 1 if an input still has the values that it was recorded with. */
int gw_input_is_unchanged(const gw_value *input);

/* What is known about a value for folding, which fold_constants.c explains. */
enum {
    /* gw_choose_folds's caller sets these three, on inputs and on the results of rebindings. */
    GW_MARK_GRADIENT = 1, /* The program's gradients, or a trace's parameters, reach it. */
    GW_MARK_TRAVELS = 2,  /* The reader gets all of it anyway. */
    GW_MARK_NAMED = 4,    /* The reader may bind it. */
    GW_MARK_FOLDED = 8,   /* It is an input of the program, in place of the ops that made it. */
    GW_MARK_APART = 16, /* It is in a folded view, which is sent without the rest of its memory. */
    GW_MARK_WRITTEN_LATER = 32, /* It is folded, and a later op writes to its memory. */
    GW_MARK_ERASES = 64,        /* Its op overwrites a part of what was made from an input. */
};

/* The part of a log that some values depend on, and its copying into a program. */
typedef struct {
    const gw_recorder *recorder;
    bool *needs_value;
    bool *needs_memory;
    bool *needs_op;
    uint8_t *marks;  /* For each value. */
    gw_token *terms; /* For each needed value: how the program refers to it, once that is known. */
} gw_selection;

/* The selection must be released even if this fails. */
int gw_selection_init(gw_selection *self, const gw_recorder *recorder);
void gw_selection_release(gw_selection *self);
#define GW_SELECTION GW_CLEANUP(gw_selection_release) gw_selection

/* Selects nothing, and keeps the marks. */
void gw_selection_clear(gw_selection *self);

void gw_select_value(gw_selection *self, uint32_t value);

/* Selects each value that these terms of the log refer to. */
void gw_select_terms(gw_selection *self, gw_bytes terms);

bool gw_writes_needed_memory(const gw_selection *self, const gw_logged_op *op);

/* Call this on each op, from the last to the first. It selects an op whose results or writes are
 * needed, with its arguments, and says whether it did. */
bool gw_select_op(gw_selection *self, size_t index);

/* Copies terms of the log, with each value replaced by its term. */
void gw_copy_terms(const gw_selection *self, gw_bytes terms, gw_buffer *out);

/* Copies an op that is not a rebinding, and sets the terms of its results. */
int gw_copy_op(gw_selection *self, const gw_logged_op *op, gw_op_writer *writer);

/* The caller has filled the selection with `select(context)`. This marks the values to fold, and
 * calls `select` again, which then leaves out the ops that made them. Returns 1 if any are folded.
 */
typedef void (*gw_selector)(void *context);
int gw_choose_folds(gw_selection *self, gw_selector select, void *context);

static inline bool gw_needs_fold(const gw_selection *self, uint32_t value) {
    return self->needs_value[value] && (self->marks[value] & GW_MARK_FOLDED);
}

/* Whether a folded view would miss a later write to its base, or data that was overwritten would
 * travel. The caller must then give up the record. */
bool gw_has_stuck_fold(const gw_selection *self);

/* A tuple of the tensors for the values that gw_needs_fold accepts, in their order. */
PyObject *gw_compute_folds(const gw_selection *self);

static inline gw_bytes gw_terms_of(const gw_recorder *recorder, const gw_logged_op *op) {
    return (gw_bytes){recorder->terms.data + op->terms_start, op->terms_size};
}

/* For module.c. */
int gw_recorder_init(PyObject *module);
