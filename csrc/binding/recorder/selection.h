/* The part of a recorder's log that some values depend on, and its copying into a program. */
#ifndef GW_BINDING_SELECTION_H
#define GW_BINDING_SELECTION_H

#include "binding/program/program.h"
#include "binding/recorder/op_log.h"

typedef struct {
    const gw_recorder *recorder;
    bool *needs_value;
    bool *needs_memory;
    bool *needs_op;
    gw_token *terms; /* For each needed value: how the program refers to it, once that is known. */
} gw_selection;

/* The selection must be released even if this fails. */
int gw_selection_init(gw_selection *self, const gw_recorder *recorder);
void gw_selection_release(gw_selection *self);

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

static inline gw_bytes gw_terms_of(const gw_recorder *recorder, const gw_logged_op *op) {
    return (gw_bytes){recorder->terms.data + op->terms_start, op->terms_size};
}

#endif
