/* What the Encoder's own files share. */
#pragma once

#include "binding/message/message.h"

/* The message's object. On failure, the list `path` holds the keys that lead to the culprit. */
int gw_add_object(gw_encoder *self, PyObject *value, PyObject *reduce, PyObject *path);

/* Adds `grad` as the .grad of a row. */
int gw_set_grad(gw_encoder *self, uint32_t row, PyObject *grad);

/* Ends the message. The caller may first set the header's id, and whether it is signed. */
int gw_seal(gw_encoder *self, gw_codec codec);

/* Gives each block its codec, its stored size and its span, all but the span's place. */
int gw_prepare_spans(gw_encoder *self, const gw_origins *origins, gw_codec codec);

/* Methods, from encoder_rows.c and encoder_output.c. */
PyObject *gw_encoder_add_base(gw_encoder *self, PyObject *tensor);
PyObject *gw_encoder_seal(gw_encoder *self, PyObject *arguments);
PyObject *gw_encoder_to_bytes(gw_encoder *self, PyObject *signer);
PyObject *gw_encoder_write(gw_encoder *self, PyObject *arguments);
