/* What the files of the Message type share. */
#pragma once

#include "binding/message/message.h"

#include "message/subset.h"

/* A place at which a block can begin to be decoded, as an offset in both of its forms. */
typedef struct {
    uint64_t decoded;
    uint64_t stored;
} gw_boundary;

typedef GW_ARRAY(gw_boundary) gw_boundaries;

typedef struct {
    PyObject_HEAD
    PyObject *source;
    PyObject *limits;
    Py_buffer buffer; /* Of the source, if it is one. */
    gw_file file;     /* Otherwise. */
    bool consumed;    /* The data has been read from the file. */
    bool is_trusted;  /* The source is a buffer whose data has been checked some other way. */
    bool is_all_here; /* The source is known to hold every byte that the header claims. */
    int can_seek;     /* The file can pass over the chunks that `subset` leaves out. */
    gw_header header;
    uint8_t *metadata_bytes; /* A copy, which nobody can change once it is verified. */
    gw_metadata metadata;
    gw_subset subset;
    uint8_t *trailer; /* The trailer, and after it the checksums of what was read. */
    PyObject *kept;   /* Objects whose memory a file may have seen. */

    /* For a Column, once the message has been located in its file. */
    uint64_t data_position;
    GW_ARRAY(uint64_t) verified;    /* For each chunk: the file's stamp when it passed, or 0. */
    GW_ARRAY(gw_boundaries) pieces; /* For each block. Empty until a piece of it is needed. */
} gw_message;

/* The constructor, which reads and verifies the header and the metadata. */
PyObject *gw_message_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords);

/* Reads the data region into `spans`, and checks all of it, or all that is selected. */
int gw_message_fetch(gw_message *self, const gw_span *spans, size_t span_count);

/* The data region if the source is a buffer, and otherwise NULL. */
const uint8_t *gw_message_region(const gw_message *self);

/* Decodes zstd frames of a block from one memoryview into another. It consumes both. */
int gw_decompress(const gw_block *block, PyObject *stored, PyObject *elements);

/* Both put a block that is not plain at `target`, its place in its storage. The second takes a
 * block without gaps, and decodes it on a device. */
int gw_unpack_block(gw_message *self, const gw_block *block, const uint8_t *stored,
                    uint8_t *target);
int gw_unpack_block_on(PyObject *device, gw_queue queue, const gw_block *block,
                       const uint8_t *stored, uint8_t *target);

PyObject *gw_decode_object(const gw_message *self, PyObject *tensors, PyObject *load_context);

PyObject *gw_device_name(const gw_storage *storage);

/* Methods, from column_file.c, plain_messages.c and the files that are named reader_*.c. */
PyObject *gw_message_locate(gw_message *self, PyObject *arguments);
PyObject *gw_message_read_tensors(gw_message *self, PyObject *arguments);
PyObject *gw_message_flagged(gw_message *self, PyObject *everything);
PyObject *gw_message_tensor(gw_message *self, PyObject *argument);
PyObject *gw_message_storage(gw_message *self, PyObject *argument);
PyObject *gw_message_names(gw_message *self, PyObject *none);
PyObject *gw_message_listing(gw_message *self, PyObject *arguments);
PyObject *gw_message_select(gw_message *self, PyObject *arguments);
PyObject *gw_message_read_plain_message(gw_message *self, PyObject *arguments);
