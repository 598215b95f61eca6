/* The Message type: one message on its way in. Making one verifies its header and metadata, and
 * needs no torch. Its data is then read once, into tensors. */
#ifndef GW_BINDING_MESSAGE_H
#define GW_BINDING_MESSAGE_H

#include "binding/common.h"

#include "binding/files.h"
#include "container/data.h"
#include "message/metadata.h"

typedef struct {
    PyObject_HEAD
    PyObject *source;
    Py_buffer buffer; /* Of the source, if it is one. */
    gw_file file;     /* Otherwise. */
    bool consumed;    /* The data has been read from the file. */
    gw_header header;
    uint8_t *metadata_bytes; /* A copy, which nobody can change once it is verified. */
    gw_metadata metadata;
    uint8_t *trailer; /* The trailer, and after it the checksums of what was read. */
    PyObject *kept;   /* Objects whose memory a file may have seen. */
} gw_message;

int gw_message_init(PyObject *module);

/* Reads the data region into `spans`, and checks all of it. */
int gw_message_fetch(gw_message *self, const gw_span *spans, size_t span_count);

PyObject *gw_device_name(const gw_storage *storage);

/* Methods, from message_tensors.c and message_tables.c. */
PyObject *gw_message_read_tensors(PyObject *object, PyObject *arguments);
PyObject *gw_message_flagged(PyObject *object, PyObject *everything);
PyObject *gw_message_tensor(PyObject *object, PyObject *argument);
PyObject *gw_message_storage(PyObject *object, PyObject *argument);
PyObject *gw_message_names(PyObject *object, PyObject *none);

#endif
