/* All of the extension's mutable state, in one struct.
 *
 * There is one instance for the process, and not one for each module object: torch's own state
 * is global, and it calls back from places that have no module at hand. The struct owns every
 * reference in it, for the life of the process. The GIL guards it, except that `libtorch` and
 * `forked` are also read without the GIL once they are set. Each part is written only by the
 * file that its comment names. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <pthread.h>

#include "base/callbacks.h"
#include "base/dtype.h"
#include "base/layout.h"
#include "base/symbols.h"
#include "binding/python/contract.h"
#include "record/term.h"

#define GW_DECLARE_OBJECT(name) PyObject *name;
#define GW_DECLARE_ERROR(member, class_name) PyObject *member;

enum {
    GW_TORCH_ENUM_SIZE = 128, /* More than the values of any enum of torch's that is translated. */
};

/* libtorch's stable C entry points. A handle is the address of an at::Tensor. A function that
 * takes one returns 0 on success. */
#define GW_LIBTORCH_FUNCTIONS(X)                                                                   \
    X(dtype, aoti_torch_get_dtype, int32_t, (void *handle, int32_t *scalar_type))                  \
    X(layout, aoti_torch_get_layout, int32_t, (void *handle, int32_t *layout))                     \
    X(device_type, aoti_torch_get_device_type, int32_t, (void *handle, int32_t *device_type))      \
    X(rank, aoti_torch_get_dim, int32_t, (void *handle, int64_t *rank))                            \
    X(sizes, aoti_torch_get_sizes, int32_t, (void *handle, const int64_t **sizes))                 \
    X(strides, aoti_torch_get_strides, int32_t, (void *handle, const int64_t **strides))           \
    X(storage_offset, aoti_torch_get_storage_offset, int32_t, (void *handle, int64_t *offset))     \
    X(storage_size, aoti_torch_get_storage_size, int32_t, (void *handle, int64_t *size))           \
    X(data, torch_get_const_data_ptr, int32_t, (void *handle, const void **data))                  \
    X(cpu_device, aoti_torch_device_type_cpu, int32_t, (void))                                     \
    X(meta_device, aoti_torch_device_type_meta, int32_t, (void))                                   \
    X(strided_layout, aoti_torch_layout_strided, int32_t, (void))                                  \
    X(grad_is_enabled, aoti_torch_grad_mode_is_enabled, bool, (void))                              \
    X(set_grad_enabled, aoti_torch_grad_mode_set_enabled, void, (bool enabled))                    \
    X(parallel_for, torch_parallel_for, int32_t,                                                   \
      (int64_t begin, int64_t end, int64_t grain, gw_task task, void *context))

/* Some of libtorch's C++ functions, which are several times as quick as their attributes in Python.
 * They are not promised to stay, so they are used only if all are `found`. None of them throws,
 * except `grad_fn` for a view. */
#define GW_SHORTCUT_FUNCTIONS(X)                                                                   \
    X(is_view, _ZNK2at10TensorBase7is_viewEv, bool, (void *handle))                                \
    X(grad_fn, _ZNK2at10TensorBase7grad_fnEv, const char *const *, (void *handle))                 \
    X(output_nr, _ZNK2at10TensorBase9output_nrEv, int64_t, (void *handle))                         \
    X(requires_grad, _ZNK3c1010TensorImpl13requires_gradEv, bool, (void *implementation))          \
    X(sequence_number, _ZN2at15sequence_number4peekEv, uint64_t, (void))

/* Python can see neither a node's address nor the hooks of the tensors that it made, so it finds
 * these offsets by experiment and gives them to `set_node_layout`. Until then all are zero. */
typedef struct {
    /* Of the pointer to the node, in either kind of Python object. */
    Py_ssize_t node_in_native;
    Py_ssize_t node_in_python;
    /* A tuple of the offsets in a node that are null unless it has had a hook. */
    PyObject *hook_places;
    Py_ssize_t sequence;       /* In the node, or 0 if it was not found. */
    PyObject *custom_cpp_type; /* The Python type of every C++ node that has none of its own. */
} gw_node_layout;

typedef struct {
    /* python/state.c, on import. */
    struct {
        /* NOLINTNEXTLINE(bugprone-reserved-identifier): one of Python's names is a dunder. */
        GW_FOREIGN_NAMES(GW_DECLARE_OBJECT)
    } names; /* Interned, as are the members. */
    struct {
        GW_PROTOCOL_MEMBERS(GW_DECLARE_OBJECT)
    } members;
    struct {
        GW_ERRORS(GW_DECLARE_ERROR)
    } errors;
    struct {
        GW_TUPLES(GW_DECLARE_OBJECT)
    } tuples; /* Their classes. */

    /* The file that defines each type, on import. */
    struct {
        PyTypeObject *borrowed_memory;
        PyTypeObject *channel;
        PyTypeObject *outputs_mode;
        PyTypeObject *program;
        PyTypeObject *encoder;
        PyTypeObject *message;
        PyTypeObject *column;
        PyTypeObject *module_trace;
        PyTypeObject *recorder;
        PyTypeObject *operand;
        PyTypeObject *memory;
        PyTypeObject *handle;
        PyTypeObject *op_queue;
    } types;

    /* torch/load_torch.c, at first use. */
    struct {
        bool loaded;
        GW_TORCH_OBJECTS(GW_DECLARE_OBJECT)
        GW_STORAGE_FUNCTIONS(GW_DECLARE_OBJECT)
        PyObject *dtypes[GW_DTYPE_COUNT]; /* None for one that this torch lacks. */
        PyObject *layouts[GW_LAYOUT_COUNT];
        PyObject *memory_formats[GW_MEMORY_FORMAT_COUNT];
    } torch;
    struct {
        GW_LIBTORCH_FUNCTIONS(GW_FUNCTION_MEMBER)
    } libtorch;
    struct {
        GW_SHORTCUT_FUNCTIONS(GW_FUNCTION_MEMBER)
        bool found;
    } shortcuts;
    bool forked; /* This process is the child of a fork. */

    /* torch/tensors.c. For each value of torch's enum: gradwire's number plus one, or 0 until it is
     * first met. */
    int8_t dtype_numbers[GW_TORCH_ENUM_SIZE];
    int8_t layout_numbers[GW_TORCH_ENUM_SIZE];

    /* torch/nodes.c. */
    gw_node_layout node_layout;

    /* torch/node_freeing.c: for each thread, the list of edges that it is releasing, or NULL. */
    pthread_key_t pending_edges;

    /* remote/callbacks.c, and remote/op_call.c for the plans, which are kept by key. */
    struct {
        GW_FIELDS_RemoteCallbacks(GW_DECLARE_OBJECT) PyObject *plans;
        pthread_key_t hidden; /* Whether remote tensors have no `__torch_function__` just now. */
    } remote;
} gw_extension_state;

extern gw_extension_state gw_state;
