/* All of the extension's mutable state, in one struct.
 *
 * There is one instance for the process, and not one for each module object: torch's own state
 * is global, and it calls back from places that have no module at hand. The struct owns every
 * reference in it, for the life of the process. The GIL guards it, except that `libtorch` and
 * `forked` are also read without the GIL once they are set. Each part is written only by the
 * file that its comment names. */
#ifndef GW_BINDING_PYTHON_STATE_H
#define GW_BINDING_PYTHON_STATE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <pthread.h>

#include "base/callbacks.h"
#include "base/dtype.h"
#include "base/layout.h"
#include "binding/python/contract.h"
#include "record/term.h"

#define GW_DECLARE_OBJECT(name) PyObject *name;
#define GW_DECLARE_ERROR(member, class_name) PyObject *member;
#define GW_DECLARE_LAYOUT(name) gw_tuple_layout name;

enum {
    GW_MAX_FIELDS = 20,       /* Of a named tuple. */
    GW_TORCH_ENUM_SIZE = 128, /* More than the values of any enum of torch's that is translated. */
};

/* Where a named tuple of the contract has the fields that C lists for it. */
typedef struct {
    PyTypeObject *type;
    uint8_t count;
    uint8_t positions[GW_MAX_FIELDS];
} gw_tuple_layout;

/* libtorch's stable C entry points. A handle is the address of an at::Tensor. A function that
 * takes one returns 0 on success. */
typedef struct {
    int32_t (*dtype)(void *handle, int32_t *scalar_type);
    int32_t (*layout)(void *handle, int32_t *layout);
    int32_t (*device_type)(void *handle, int32_t *device_type);
    int32_t (*rank)(void *handle, int64_t *rank);
    int32_t (*sizes)(void *handle, const int64_t **sizes);
    int32_t (*strides)(void *handle, const int64_t **strides);
    int32_t (*storage_offset)(void *handle, int64_t *offset);
    int32_t (*storage_size)(void *handle, int64_t *size);
    int32_t (*data)(void *handle, const void **data);
    int32_t (*cpu_device)(void);
    int32_t (*meta_device)(void);
    int32_t (*strided_layout)(void);
    bool (*grad_is_enabled)(void);
    void (*set_grad_enabled)(bool enabled);
    int32_t (*parallel_for)(int64_t begin, int64_t end, int64_t grain, gw_task task, void *context);
} gw_libtorch;

/* Some of libtorch's C++ functions, which are several times as quick as their attributes in Python.
 * They are not promised to stay, so they are used only if all are `found`. None of them throws,
 * except `grad_fn` for a view. */
typedef struct {
    bool found;
    bool (*is_view)(void *handle);
    const char *const *(*grad_fn)(void *handle);
    int64_t (*output_nr)(void *handle);
    bool (*requires_grad)(void *implementation);
    uint64_t (*sequence_number)(void);
} gw_shortcuts;

/* Python can see neither a node's address nor the hooks of the tensors that it made, so it finds
 * these offsets by experiment and gives them to `set_node_layout`. Until then all are zero. */
typedef struct {
    /* Of the pointer to the node, in either kind of Python object. */
    Py_ssize_t node_in_native;
    Py_ssize_t node_in_python;
    PyObject
        *hook_places; /* A tuple of the offsets in a node that are null unless it has had a hook. */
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

    /* python/named_tuples.c, on import. */
    struct {
        GW_TUPLES(GW_DECLARE_LAYOUT)
    } tuples;

    /* The file that defines each type, on import. */
    struct {
        PyTypeObject *borrowed_memory;
        PyTypeObject *channel;
        PyTypeObject *frame;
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
    gw_libtorch libtorch;
    gw_shortcuts shortcuts;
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

#endif
