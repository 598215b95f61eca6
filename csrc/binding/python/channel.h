/* The Channel type: link frames over a socket, or over a stream written in Python. */
#ifndef GW_BINDING_CHANNEL_H
#define GW_BINDING_CHANNEL_H

#include "binding/python/python.h"

int gw_channel_init(PyObject *module);

#endif
