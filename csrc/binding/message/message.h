/* Messages: from an object and its tensors to bytes, and back.
 *
 * An Encoder is one message on its way out. It writes the object as terms, and gives each tensor
 * that it meets a row in the message's tables. The lifter then adds the graph, and rows for the
 * tensors that the graph needs. Sealing plans which bytes travel, chooses each block's codec and
 * writes the metadata. Only then are the tensors' bytes copied, once, to memory or to a file.
 *
 *   encoder_rows.c -> encoder_blocks.c -> encoder_output.c, with the type in encoder_type.c
 *
 * A Message is one on its way in. Making it verifies the header and the metadata, which needs no
 * torch. Its data can then be read once, straight into new tensors, and no block is decoded
 * before its checksum has passed. Python gives those tensors their autograd state, and has the
 * graph replayed and the object decoded.
 *
 *   reader.c -> reader_tensors.c -> reader_blocks.c, with the type in reader_type.c
 *
 * Before that, `select` can narrow it to some entries of its dict. Or a Column reads single
 * rows of its tensors from the file, any number of times: see column.h.
 *
 * An Encoder holds a reference to each of its tensors, and no copy, so they must not change
 * until it has been written. A Message holds its source, and a copy of the metadata that nobody
 * can change.
 *
 * Other folders only add to an Encoder. They may read its rows, and append to `graph`. */
#pragma once

#include "binding/python/python.h"

#include "binding/torch/torch.h"
#include "codecs/block.h"
#include "container/header.h"
#include "container/plan.h"

/* The Python side of a row of the tensor table. A root is a tensor that arrives in the object. */
typedef struct {
    PyObject *tensor; /* What the row stands for. NULL for zeros. */
    bool is_root;
} gw_encoder_row;

/* What a block's span needs if its bytes are coded, or fetched from a GPU, as they are written. */
typedef struct {
    gw_coder coder;
    gw_queue queue;
} gw_relay_context;

typedef struct {
    PyObject_HEAD
    bool sends_grads;
    bool keeps_gaps; /* As in gw_plan_options. */
    gw_tables tables;
    GW_ARRAY(gw_encoder_row) entries; /* These two have an item for each row of `tables.tensors`. */
    GW_ARRAY(gw_source) sources;
    gw_map identities; /* Tensors that arrive as themselves: roots and leaves. */
    gw_map constants;  /* Tensors that the graph needs only the values of. */
    gw_map memories;   /* From a storage's address to the first row in it. */
    gw_map gradless;   /* Tensors whose .grad is not sent. */
    bool roots_share;  /* Two tensors of the object may lie in one storage. */
    PyObject *cache; /* From a device to its name, and from a description of zeros to their row. */
    PyObject *kept;  /* Objects whose memory the tables and spans borrow. */
    PyObject *note_values;     /* The dict that `notes` encodes. */
    PyObject *with_attributes; /* By row: the roots and leaves that have Python attributes. */
    gw_buffer object;
    gw_buffer graph;
    gw_buffer notes;

    /* Set by sealing. */
    gw_header header;
    gw_buffer head;          /* The header and the metadata. */
    GW_ARRAY(gw_span) spans; /* These two have an item for each block. */
    GW_ARRAY(gw_relay_context) relay_contexts;
    uint8_t *trailer;
    gw_file file;
} gw_encoder;

/* A tensor of the object, with its .grad. This and the next give the tensor's row, old or new. */
int gw_add_root(gw_encoder *self, PyObject *tensor, gw_role role, uint32_t *row);

/* A leaf under the graph, with its .grad. */
int gw_add_leaf(gw_encoder *self, PyObject *tensor, uint32_t *row);

/* The values of a tensor, whatever its place in a graph. Gives the term that refers to them. */
int gw_add_constant(gw_encoder *self, PyObject *tensor, gw_role role, gw_token *term);

/* The same for zeros, which cost no bytes. `strides` may be None for a single expanded element. */
int gw_add_zeros(gw_encoder *self, PyObject *sizes, PyObject *strides, PyObject *dtype,
                 PyObject *device, gw_token *term);

/* For module.c. */
int gw_format_constants_init(PyObject *module);
int gw_encoder_init(PyObject *module);
int gw_message_init(PyObject *module);
int gw_column_init(PyObject *module);
PyObject *gw_py_split_planes(PyObject *module, PyObject *arguments);
PyObject *gw_py_join_planes(PyObject *module, PyObject *arguments);
PyObject *gw_py_write_plain_message(PyObject *module, PyObject *arguments);
PyObject *gw_py_read_header(PyObject *module, PyObject *argument);
