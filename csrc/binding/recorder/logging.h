/* What the recorder's own files share. Each file calls only those listed before it. */
#pragma once

#include "binding/recorder/recorder.h"

#include "binding/modules/modules.h"

/* From op_log.c. */

/* The tensor that a slot stands for, or None once that is gone. */
PyObject *gw_slot_tensor(const gw_slot *slot);
int gw_new_slot(gw_recorder *self, PyObject *tensor, uint32_t *slot);
int gw_new_memory(gw_recorder *self, uint32_t *memory);
int gw_new_value(gw_recorder *self, uint32_t memory, uint64_t elements, uint32_t *value);

/* Replaces `value` by a new state of the same tensor. */
int gw_renew_value(gw_recorder *self, uint32_t *value);
uint64_t gw_count_elements(const gw_tensor_info *info);
void gw_release_inputs(gw_recorder *self);

/* From check_inputs.c. */

/* An object that compares equal for as long as the tensor's values stay the same. */
PyObject *gw_fingerprint_of(PyObject *tensor);

/* Notes whether the latest op's result went to NumPy. */
int gw_check_exposure(gw_recorder *self);

/* Raises a GraphError if the slot is in an input that NumPy shares, and has changed. `finally` is
 * for the end of the recording, when even a large input is worth a second checksum. */
int gw_check_shared_input(const gw_recorder *self, uint32_t slot, bool finally);

/* From gradient_edges.c. */

/* Makes the slot's value have the edge that was seen, which is not a leaf's. */
int gw_reconcile(gw_recorder *self, uint32_t slot, PyObject *tensor, const gw_observed_edge *seen);

/* From track_tensors.c. */

/* Before an op writes to a tensor. */
int gw_prepare_write(gw_recorder *self, PyObject *tensor, bool in_graph);

/* From record_op.c. */

/* Runs and logs an op. */
PyObject *gw_recorder_dispatch(PyObject *object, const gw_dispatch_call *given);

/* Writes arguments, and keywords unless they are NULL, as terms in the recorder's `scratch`. */
int gw_log_terms(gw_recorder *self, bool in_graph, PyObject *arguments, PyObject *keywords);

/* 1 if a tensor among `arguments` depends on a backward trace's parameters. */
int gw_uses_traced_tensor(gw_recorder *self, PyObject *arguments);

/* From backward_trace.c. */

/* Recorder.to_program(outputs) */
PyObject *gw_recorder_to_program(gw_recorder *self, PyObject *outputs);
