/* Functions on the memory of dense CPU tensors. */
#ifndef GW_BINDING_BYTES_OF_H
#define GW_BINDING_BYTES_OF_H

#include "binding/python/python.h"

int gw_bytes_of_init(PyObject *module);

#endif
