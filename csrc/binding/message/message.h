/* The Encoder type: one message on its way out. It collects tensors as rows of the tables, takes
 * the encoded object and graph, is sealed, and then writes itself. */
#ifndef GW_BINDING_ENCODER_H
#define GW_BINDING_ENCODER_H

#include "binding/python/python.h"

#include "base/map.h"
#include "binding/torch/devices.h"
#include "binding/python/files.h"
#include "codecs/block.h"
#include "container/data.h"
#include "container/header.h"
#include "container/plan.h"

typedef struct {
    PyObject *tensor; /* What the row stands for. NULL for zeros. */
    PyObject *memory; /* The tensor that holds its bytes, if that is another one. */
    bool is_root;     /* It arrives in the object, as itself. */
} gw_entry;

/* What the relay of a block's span works from. */
typedef struct {
    gw_coder coder;
    gw_queue queue;
} gw_supply;

typedef struct {
    PyObject_HEAD
    bool sends_grads;
    gw_tables tables;
    GW_ARRAY(gw_entry) entries; /* These two have an item for each row of `tables.tensors`. */
    GW_ARRAY(gw_source) sources;
    gw_map identities; /* Tensors that arrive as themselves: roots, leaves and bases. */
    gw_map constants;  /* Tensors that the graph needs only the values of. */
    gw_map memories;   /* From a storage's address to the first row in it. */
    gw_map gradless;   /* Tensors whose .grad stays at home. */
    bool roots_share;
    PyObject *zeros;   /* From a description to its row. */
    PyObject *devices; /* From a device to its name. */
    PyObject *kept;    /* Objects whose memory the tables and spans borrow. */
    gw_buffer object;
    gw_buffer graph;
    gw_buffer notes;

    /* Set by sealing. */
    gw_header header;
    gw_buffer head;          /* The header and the metadata. */
    GW_ARRAY(gw_span) spans; /* These two have an item for each block. */
    GW_ARRAY(gw_supply) supplies;
    uint8_t *trailer;
    gw_file file;
} gw_encoder;

extern PyTypeObject *gw_encoder_type;

int gw_encoder_init(PyObject *module);

/* The message's object. On failure, the list `path` holds the keys that lead to the culprit. */
int gw_add_object(gw_encoder *self, PyObject *value, PyObject *reduce, PyObject *path);

/* Ends the message, whose header the caller has begun. */
int gw_seal(gw_encoder *self, gw_codec codec);

/* A tensor of the object, with its .grad. Each of these gives the tensor's row, old or new. */
int gw_add_root(gw_encoder *self, PyObject *tensor, gw_role role, uint32_t *row);

/* A leaf under the graph, with its .grad. */
int gw_add_leaf(gw_encoder *self, PyObject *tensor, uint32_t *row);

/* The values of a tensor, whatever its place in a graph. */
int gw_add_constant(gw_encoder *self, PyObject *tensor, gw_role role, uint32_t *row);

/* The base of roots that are views. Unless it is a root too, none of its bytes are sent for it. */
int gw_add_base(gw_encoder *self, PyObject *tensor, uint32_t *row);

/* Zeros, which cost no bytes. `strides` may be None for a single expanded element. */
int gw_add_zeros(gw_encoder *self, PyObject *sizes, PyObject *strides, PyObject *dtype,
                 PyObject *device, uint32_t *row);

/* Gives each block its codec, its stored size and its span, all but the span's place. */
int gw_prepare_spans(gw_encoder *self, const gw_origins *origins, gw_codec codec);

/* Methods, from encoder_output.c. */
PyObject *gw_encoder_seal(PyObject *object, PyObject *arguments);
PyObject *gw_encoder_to_bytes(PyObject *object, PyObject *signer);
PyObject *gw_encoder_write(PyObject *object, PyObject *arguments);

#endif
