/* The binding's way into torch: objects from gradwire._torch, and libtorch's stable C entry
 * points. Both are looked up at first use, so that building and importing need no torch. */
#ifndef GW_BINDING_TORCH_H
#define GW_BINDING_TORCH_H

#include "binding/python/python.h"

#include "base/dtype.h"
#include "base/layout.h"
#include "container/data.h"
#include "record/term.h"

/* The names that gradwire._torch must define. */
#define GW_TORCH_OBJECTS(X)                                                                        \
    X(AccumulateGrad)                                                                              \
    X(as_number)                                                                                   \
    X(CPU)                                                                                         \
    X(DETACH)                                                                                      \
    X(Device)                                                                                      \
    X(exclude_key)                                                                                 \
    X(has_storage)                                                                                 \
    X(MEMORY_FORMATS)                                                                              \
    X(Parameter)                                                                                   \
    X(pop_mode)                                                                                    \
    X(push_mode)                                                                                   \
    X(PythonNode)                                                                                  \
    X(sequence_number)                                                                             \
    X(set_frame_hook)                                                                              \
    X(Size)                                                                                        \
    X(Tensor)                                                                                      \
    X(VIEW_KEY)

/* And those of gradwire.storages. */
#define GW_STORAGE_FUNCTIONS(X)                                                                    \
    X(aligned_copy)                                                                                \
    X(allocate)                                                                                    \
    X(allocate_on)                                                                                 \
    X(empty_strided)                                                                               \
    X(fingerprint)                                                                                 \
    X(map_bytes)                                                                                   \
    X(pack_block)                                                                                  \
    X(snapshot)                                                                                    \
    X(sparse_parts)                                                                                \
    X(upload)                                                                                      \
    X(view_bytes)

extern struct gw_torch {
    GW_TORCH_OBJECTS(GW_DECLARE_NAME)
    GW_STORAGE_FUNCTIONS(GW_DECLARE_NAME)
    PyObject *dtypes[GW_DTYPE_COUNT]; /* None for one that this torch lacks. */
    PyObject *layouts[GW_LAYOUT_COUNT];
    PyObject *memory_formats[GW_MEMORY_FORMAT_COUNT];
} gw_torch;

/* Must have succeeded before anything else in this header is used. */
int gw_torch_load(void);
bool gw_torch_is_loaded(void);

/* The position of `object` in a table of gw_torch, or -1. No exception is set. */
int gw_position_in(PyObject *const *table, int count, PyObject *object);

static inline bool gw_is_tensor(PyObject *object) {
    return PyObject_TypeCheck(object, (PyTypeObject *)gw_torch.Tensor);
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
} gw_view;

/* 1 if gradwire can read the tensor. Otherwise 0, and `problem` says what it is instead. */
int gw_try_view(PyObject *tensor, gw_view *view, const char **problem);

/* Quicker, for a strided tensor that has been viewed before. `view` holds its dtype. */
int gw_view_again(PyObject *tensor, gw_view *view);

/* The same as gw_try_view, but a tensor that cannot be read is a GraphError. */
int gw_view_of(PyObject *tensor, gw_view *view);

/* A hash of its address, dtype, sizes and strides. */
uint64_t gw_view_signature(const gw_view *view);

/* Appends bytes that tell a tensor's dtype, layout, sizes, strides and offset from any other's. It
 * may be of a subclass, and need have no memory. */
int gw_put_geometry(gw_buffer *buffer, PyObject *tensor);

/* GW_TENSOR_CONJUGATE and GW_TENSOR_NEGATIVE, as they apply. */
int gw_lazy_flags(PyObject *tensor);

/* 1 if two tensors are the very same elements of the same memory. */
int gw_same_memory(PyObject *left, PyObject *right);

bool gw_grad_is_enabled(void);
void gw_set_grad_enabled(bool enabled);

int gw_torch_init(PyObject *module);

/* Runs on torch's own threads, except in the child of a fork. */
void gw_torch_parallel_for(int64_t count, gw_task task, void *context);

#endif
