/* A link writes and reads two cuts in every step, and most are plain: their tensors share no memory
 * and have no state but a history. These take such a cut through in one call each, and leave any
 * other to encoding.encode and decoding.decode. */
#ifndef GW_BINDING_PLAIN_CUTS_H
#define GW_BINDING_PLAIN_CUTS_H

#include "binding/python/python.h"

int gw_plain_cuts_init(PyObject *module);

/* A method of Message. */
PyObject *gw_message_read_plain_cut(PyObject *object, PyObject *arguments);

#endif
