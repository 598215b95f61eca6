/* The binding's way into torch: its tensors, its autograd nodes and its GPUs.
 *
 * The extension is built without torch, and importing it imports no torch. gw_torch_load finds
 * what it needs at first use: Python objects from gradwire's own modules, and libtorch's stable
 * C entry points, which give a tensor's geometry and address without a Python call. Both are
 * kept in gw_state.
 *
 * A node is known through its Python object. Holding one would keep a graph's saved tensors
 * alive, so code that only has to recognise a node or an edge later keeps a key, which is a
 * hash.
 *
 * A GPU's memory is moved by csrc/cuda if Python's `find_queue` accepts the device. For any
 * other device, torch copies the bytes to or from the host.
 *
 * Nothing here keeps a tensor or a node. A gw_tensor_info borrows from its tensor, and is valid
 * until that tensor is changed or freed. */
#pragma once

#include "binding/python/python.h"

#include "cuda/cuda.h"

/* Must have succeeded before anything else in this header is used. */
int gw_torch_load(void);

/* The position of `object` in a table of gw_state.torch, or -1. No exception is set. */
int gw_position_in(PyObject *const *table, int count, PyObject *object);

static inline bool gw_is_tensor(PyObject *object) {
    return PyObject_TypeCheck(object, (PyTypeObject *)gw_state.torch.Tensor);
}

/* Tensors. */

/* A tensor's Python object holds its at::Tensor first. gradwire._torch checks that on import. */
static inline void *gw_handle_of(PyObject *tensor) {
    return (char *)tensor + sizeof(PyObject);
}

/* Whether the class is no subclass, which could override any attribute. */
static inline bool gw_is_plain_tensor(PyObject *object) {
    PyObject *type = (PyObject *)Py_TYPE(object);
    return type == gw_state.torch.Tensor || type == gw_state.torch.Parameter;
}

/* What a tensor is, borrowed from it. Only the first three fields hold for a sparse one. */
typedef struct {
    gw_dtype dtype;
    gw_layout layout;
    bool on_cpu;
    uint32_t rank;
    const int64_t *sizes;
    const int64_t *strides;
    uint64_t address; /* Of the first element. 0 if it has no elements, or no memory by design. */
    uint64_t storage_address;
    uint64_t extent; /* Bytes from the first element to the end of the last. */
    bool dense;      /* Its elements fill its extent exactly. */
} gw_tensor_info;

/* Fills `info`. A tensor that gradwire cannot read, such as a subclass, is a GraphError. */
int gw_inspect_tensor(PyObject *tensor, gw_tensor_info *info);

/* The same, and quicker, for a tensor that has been inspected before, or that a pointwise op made
 * of such tensors. */
int gw_inspect_pointwise_result(PyObject *tensor, gw_tensor_info *info);

/* Returns 1 if gw_inspect_tensor succeeds. In place of its GraphError, it returns 0 and leaves
 * `info->address` 0. */
int gw_try_inspect_tensor(PyObject *tensor, gw_tensor_info *info);

int gw_requires_grad(PyObject *tensor);

/* A hash of its address, dtype, sizes and strides. */
uint64_t gw_tensor_signature(const gw_tensor_info *info);

/* Appends bytes that tell a tensor's dtype, layout, sizes, strides and offset from any other's. It
 * may be of a subclass, and need have no memory. */
int gw_put_geometry(gw_buffer *buffer, PyObject *tensor);

/* GW_TENSOR_CONJUGATE and GW_TENSOR_NEGATIVE, as they apply. */
int gw_lazy_flags(PyObject *tensor);

/* 1 if two tensors are the very same elements of the same memory. */
int gw_same_memory(PyObject *left, PyObject *right);

/* Gives -1 as the version if the tensor is None, or has none. */
int gw_version_of(PyObject *tensor, int64_t *version);

/* The torch.dtype with this number, or a GraphError if this torch has none. */
PyObject *gw_dtype_object(gw_dtype number);

bool gw_grad_is_enabled(void);

/* Runs on torch's own threads, except in the child of a fork. */
void gw_torch_parallel_for(int64_t count, gw_task task, void *context);

/* Nodes and edges. */

/* Names a node or an edge without keeping it alive. A node's address may be reused, and its
 * sequence number recurs in other threads, so a key mixes both. */
typedef uint64_t gw_key;

enum {
    GW_NO_EDGE = 0,
    GW_UNKNOWN_EDGE = 1, /* No real edge has this key, so every comparison with it fails. */
};

bool gw_is_accumulator(PyObject *node);

/* Whether a node is one that an ATen op makes, and not a custom Function's. */
bool gw_is_native(PyObject *node);

int gw_node_sequence(PyObject *node, uint64_t *sequence);

/* The number that this thread's next node will get. */
int gw_next_sequence(uint64_t *sequence);

gw_key gw_node_key(PyObject *node, uint64_t sequence);
gw_key gw_edge_key(gw_key node, uint32_t output);

/* The key of the edge into a leaf's accumulator. */
gw_key gw_leaf_key(PyObject *leaf);

/* Splits an item of `next_functions`. `node` is borrowed, and None if there is no edge. */
int gw_split_edge(PyObject *pair, PyObject **node, uint32_t *output);

/* A tensor's grad_fn, which is None if it has none, and its place among that node's outputs. */
PyObject *gw_edge_of(PyObject *tensor, uint32_t *output);

/* 1 unless the node is known to have a null pointer at each offset in the tuple `places`. */
int gw_node_has_any(PyObject *node, PyObject *places);

/* The edge along which a tensor's gradient goes. */
typedef struct {
    PyObject *node; /* Owned. NULL for a leaf, or if there is no edge. */
    gw_key node_key;
    uint64_t sequence;
    uint32_t output;
    gw_key edge;
} gw_observed_edge;

/* Fills in the keys for the output of `node` that `seen` names. */
int gw_find_edge_keys(PyObject *node, gw_observed_edge *seen);

int gw_observe_edge(PyObject *tensor, gw_observed_edge *seen);

/* The same, but it gives the node no Python object, and so leaves `node` NULL. `node_class` is then
 * the same number for all nodes of one class, or 0 if there is no node. False if it cannot tell,
 * as for a view. */
bool gw_peek_edge(PyObject *tensor, gw_observed_edge *seen, uint64_t *node_class);

enum {
    /* A walk may leave this many nodes as they are. Freeing them takes about 200 KiB of stack. */
    GW_SHALLOW_GRAPH = 1024
};

/* To be called for each node that has been looked at, once or more. node_freeing.c says why. */
int gw_free_in_steps(PyObject *node);

/* Devices. */

/* Returns 1 if csrc/cuda can move blocks of `codec` on the torch.device, and sets `queue` to its
 * current stream. After 0, the caller lets torch copy the bytes to or from the host. */
int gw_find_queue(PyObject *device, gw_codec codec, gw_queue *queue);

/* A new tensor of `size` bytes on `device`, and its address. `size` is not 0. The first `zeros`
 * bytes are zero, and the rest are uninitialised. */
PyObject *gw_allocate_on(PyObject *device, uint64_t size, uint64_t zeros, uint8_t **address);

/* The gw_relay functions (container/data.h) for a span whose memory is a GPU's. They pass a range
 * of the span through pinned host memory, a piece at a time. The span's context is a gw_queue,
 * which the span's owner keeps alive. */
gw_status gw_relay_download(const gw_span *span, uint64_t offset, uint64_t size,
                            gw_piece_handler handle, void *context, gw_error *error);
gw_status gw_relay_upload(const gw_span *span, uint64_t offset, uint64_t size,
                          gw_piece_handler handle, void *context, gw_error *error);

/* For module.c. */
int gw_torch_init(PyObject *module);
PyObject *gw_py_memory_of(PyObject *module, PyObject *tensor);
PyObject *gw_py_checksum_of(PyObject *module, PyObject *tensor);
PyObject *gw_py_page_out(PyObject *module, PyObject *tensor);
PyObject *gw_py_prefer_huge_pages(PyObject *module, PyObject *tensor);
PyObject *gw_py_trim_heap(PyObject *module, PyObject *arguments);
PyObject *gw_py_pack_mask(PyObject *module, PyObject *arguments);
PyObject *gw_py_expand_mask(PyObject *module, PyObject *arguments);
PyObject *gw_py_set_node_layout(PyObject *module, PyObject *arguments);
PyObject *gw_py_free_in_steps(PyObject *module, PyObject *node);
PyObject *gw_py_open_device(PyObject *module, PyObject *arguments);
PyObject *gw_py_load_kernels(PyObject *module, PyObject *arguments);
