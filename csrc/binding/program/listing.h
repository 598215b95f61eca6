/* Terms and programs as plain Python data, to be looked at and not run. None of this needs torch.
 *
 * What has no plain form is whatever `make(kind, details)` returns for it: see `list_program` in
 * python/gradwire/_C.pyi. */
#ifndef GW_BINDING_LISTING_H
#define GW_BINDING_LISTING_H

#include "binding/python/python.h"

int gw_listing_init(PyObject *module);

/* A list of the terms in `terms`, which the verifier has accepted or the binding has written. */
PyObject *gw_list_terms(gw_bytes terms, PyObject *make);

/* Message.listing(section, make) */
PyObject *gw_message_listing(PyObject *object, PyObject *arguments);

#endif
