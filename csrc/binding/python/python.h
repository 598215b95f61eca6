/* The binding's base: how its C code holds references, reports errors and does I/O through
 * Python.
 *
 * The folders below binding/ know nothing of Python, and report failure with a gw_status. The
 * binding follows CPython instead: NULL or -1 means that an exception is set. gw_raise is the
 * one place where the first becomes the second, and a Python callback that fails under such code
 * leaves its exception set and returns GW_CALLBACK. Only the limited API is used, so one wheel
 * serves every Python from 3.11.
 *
 * Ownership is the same in the whole binding. An argument is borrowed, and a returned object is
 * a new reference, unless a comment says otherwise. A function that "consumes" an argument takes
 * its reference even when it fails, and accepts NULL with an exception set, so that calls can be
 * nested. A GW_OWNED local releases itself, so a function may return from anywhere.
 *
 * Nothing in this folder needs torch. Two headers come with this one: state.h has the
 * extension's only global, and contract.h lists all that C looks up in Python by name. */
#pragma once

#include "binding/python/state.h"

#include "base/array.h"
#include "base/buffer.h"
#include "base/limits.h"
#include "base/map.h"
#include "container/data.h"

/* From 3.12 on, the headers' own versions add no reference, which 3.11 needs. For the two that
 * stay undefined, use PyBool_FromLong. */
#undef Py_RETURN_NONE
#undef Py_RETURN_TRUE
#undef Py_RETURN_FALSE
#define Py_RETURN_NONE return Py_NewRef(Py_None)

static inline void gw_release_reference(PyObject **reference) {
    Py_XDECREF(*reference);
}

/* A local that gives up its reference at the end of its scope. */
#define GW_OWNED __attribute__((cleanup(gw_release_reference), unused)) PyObject

/* Takes the reference out of a GW_OWNED local. */
static inline PyObject *gw_steal(PyObject **reference) {
    PyObject *object = *reference;
    *reference = NULL;
    return object;
}

/* Stores a new reference in place of an old one. */
static inline void gw_replace(PyObject **place, PyObject *object) {
    PyObject *old = *place;
    *place = object;
    Py_XDECREF(old);
}

/* Each returns -1 if a call has failed with an exception set. The first is for a call that fails by
 * being negative, and the second for one that fails by being NULL or false. */
#define GW_CHECK(expression) GW_RETURN_IF((expression) < 0, -1)
#define GW_REQUIRE(expression) GW_RETURN_IF(!(expression), -1)

/* The same, in a function that returns a pointer. */
#define GW_CHECK_OR_NULL(expression) GW_RETURN_IF((expression) < 0, NULL)
#define GW_REQUIRE_OR_NULL(expression) GW_RETURN_IF(!(expression), NULL)

/* Raises a MemoryError and returns -1 if an allocation gave NULL or false. */
#define GW_REQUIRE_MEMORY(expression) GW_RETURN_IF(!(expression), gw_no_memory())

/* Raises and returns -1 if the condition holds. The other arguments are those of PyErr_Format. */
#define GW_RAISE_IF(condition, ...) GW_RETURN_IF(condition, (PyErr_Format(__VA_ARGS__), -1))
/* The same, in a function that returns an object. */
#define GW_RAISE_IF_OR_NULL(condition, ...) GW_RETURN_IF(condition, PyErr_Format(__VA_ARGS__))

/* Declares `item` as a new zeroed item at the end of a GW_ARRAY. */
#define GW_APPEND(item, array)                                                                     \
    __typeof__((array).items)(item) = GW_PUSH(array);                                              \
    GW_REQUIRE_MEMORY(item);

/* A Py_buffer that is released at the end of its scope. It must start zeroed. */
#define GW_BUFFER GW_CLEANUP(PyBuffer_Release) Py_buffer

/* The one place where a status becomes an exception. Returns 0 for GW_OK, and otherwise -1. */
int gw_raise(gw_status status, const gw_error *error);

/* Clears the exception that is set, and returns it. */
PyObject *gw_take_exception(void);

/* Raises and consumes `exception`, which may be NULL with another one set. Returns -1. */
int gw_raise_object(PyObject *exception);

/* Clears the exception that is set and returns 0 if it is of this kind. Otherwise returns -1. */
int gw_clear_error(PyObject *kind);

static inline int gw_no_memory(void) {
    PyErr_NoMemory();
    return -1;
}

/* Lets other threads run during work on `size` bytes, if that is long enough to be worth it. */
static inline PyThreadState *gw_release_gil_for(uint64_t size) {
    return size >= (1 << 16) ? PyEval_SaveThread() : NULL;
}

static inline void gw_restore_gil(PyThreadState *thread) {
    if (thread != NULL) {
        PyEval_RestoreThread(thread);
    }
}

/* For GW_RUN_WITHOUT_GIL: work that may wait for a peer or a GPU, whatever its size. */
#define GW_MAY_WAIT UINT64_MAX

/* Calls a function that takes a gw_error as its last argument, and raises for its status. It yields
 * 0 or -1. If `size` bytes are worth it, the GIL is released before the arguments are evaluated. */
#define GW_RUN_WITHOUT_GIL(size, function, ...)                                                    \
    ({                                                                                             \
        gw_error gw_run_error;                                                                     \
        PyThreadState *gw_run_thread = gw_release_gil_for(size);                                   \
        const gw_status gw_run_status = (function)(__VA_ARGS__, &gw_run_error);                    \
        gw_restore_gil(gw_run_thread);                                                             \
        gw_raise(gw_run_status, &gw_run_error);                                                    \
    })
#define GW_RUN(function, ...) GW_RUN_WITHOUT_GIL(0, function, __VA_ARGS__)

/* Addresses are kept as numbers, since those of a device mean nothing here. */
static inline uint8_t *gw_memory_at(uint64_t address) {
    return (uint8_t *)(uintptr_t)address; /* NOLINT(performance-no-int-to-ptr) */
}

#define GW_CALL(callable, ...) PyObject_CallFunctionObjArgs(callable, __VA_ARGS__, NULL)

/* For the contract's GW_FOREIGN_NAMES: an attribute, and a call of a method with no arguments. */
#define GW_GET(object, name) PyObject_GetAttr(object, gw_state.names.name)
#define GW_CALL_METHOD(object, name) PyObject_CallMethodObjArgs(object, gw_state.names.name, NULL)

/* The interned name of a member of one of the contract's protocols. The compiler ignores
 * `protocol`, and tests/test_contract.py checks that it has this member. */
#define GW_MEMBER(protocol, member) gw_state.members.member

/* Each calls a method of a protocol: with objects, with nothing, or with what Py_BuildValue makes
 * of a format in parentheses and its values. */
#define GW_INVOKE(object, protocol, method, ...)                                                   \
    PyObject_CallMethodObjArgs(object, GW_MEMBER(protocol, method), __VA_ARGS__, NULL)
#define GW_INVOKE_NO_ARGS(object, protocol, method)                                                \
    PyObject_CallMethodObjArgs(object, GW_MEMBER(protocol, method), NULL)
#define GW_INVOKE_FORMAT(object, protocol, method, ...)                                            \
    gw_call_method(object, GW_MEMBER(protocol, method), Py_BuildValue(__VA_ARGS__))

/* Consumes the tuple `arguments`. */
PyObject *gw_call_method(PyObject *object, PyObject *name, PyObject *arguments);

/* For each named tuple of the contract, such as NodePlan: a gw_NodePlan with the same fields. */
#define GW_FIELD_COUNT(name) (sizeof(struct {GW_FIELDS_##name(GW_DECLARE_OBJECT)}) / sizeof(void *))
#define GW_DECLARE_TUPLE(name)                                                                     \
    typedef union {                                                                                \
        struct {                                                                                   \
            GW_FIELDS_##name(GW_DECLARE_OBJECT)                                                    \
        };                                                                                         \
        PyObject *items[GW_FIELD_COUNT(name)];                                                     \
    } gw_##name;
GW_TUPLES(GW_DECLARE_TUPLE)

/* Fills `*fields` with references that are borrowed from `tuple`, or raises a TypeError. */
#define GW_UNPACK(name, tuple, fields)                                                             \
    gw_unpack(gw_state.tuples.name, tuple, ((gw_##name *){fields})->items, GW_FIELD_COUNT(name))

/* Makes one, as in GW_PACK(NodeOrigin, .tree = ..., .call = ...). It consumes each field. */
#define GW_PACK(name, ...)                                                                         \
    gw_pack(gw_state.tuples.name, (gw_##name){__VA_ARGS__}.items, GW_FIELD_COUNT(name))

int gw_unpack(PyObject *type, PyObject *tuple, PyObject **fields, Py_ssize_t count);
PyObject *gw_pack(PyObject *type, PyObject *const *fields, Py_ssize_t count);

/* Each of these consumes `object`, which may be NULL with an exception set. */
int gw_to_truth(PyObject *object);
int gw_to_integer(PyObject *object, int64_t *integer);
int gw_discard(PyObject *object);
int gw_append(PyObject *list, PyObject *object);

/* Sets `dict[row] = value`. */
int gw_set_row(PyObject *dict, size_t row, PyObject *value);

/* gw_map_put, with a MemoryError on failure. */
int gw_remember(gw_map *map, uint64_t key, uint32_t index);

/* Borrows the bytes of a str. */
int gw_text_of(PyObject *text, gw_bytes *bytes);

/* Bytes from a message as a str, or a FormatError. */
PyObject *gw_text_from(gw_bytes bytes);

PyObject *gw_bytes_from(gw_bytes bytes);
PyObject *gw_tuple_of(const int64_t *numbers, size_t count);

/* Appends the items of nested tuples and lists to `flat`, which borrows them. */
typedef GW_ARRAY(PyObject *) gw_objects;
int gw_flatten(PyObject *nested, gw_objects *flat);

/* Reads the fields of a gradwire.Limits that C enforces. */
int gw_limits_from(PyObject *object, gw_limits *limits);

/* Ends the deallocation of an instance of a heap type. */
void gw_free_instance(PyObject *self);

/* For a function that has the `module`: gives Python the integer GW_NAME as `_C.NAME`. */
#define GW_EXPORT(name) GW_CHECK(PyModule_AddIntConstant(module, #name, GW_##name))

/* A row of a method table: Python's `name` is the C function `prefix_name`, whose first parameter
 * may be a pointer to the instance's struct. */
#define GW_METHOD(prefix, name, flags, doc) {#name, (PyCFunction)prefix##_##name, flags, doc}

/* Creates the type and adds it to the module. Unless `kept` is NULL, it gets a reference that is
 * never released. */
int gw_add_type(PyObject *module, PyType_Spec *spec, PyTypeObject **kept);
/* The same for the type gw_state.types.`member`, from its name, the struct of an instance, flags
 * beside the default ones, and slots. It yields 0 or -1. */
#define GW_ADD_TYPE(module, member, name, instance, flags, slots)                                  \
    gw_add_type(module,                                                                            \
                &(PyType_Spec){"gradwire._C." name, sizeof(instance), 0,                           \
                               Py_TPFLAGS_DEFAULT | (flags), slots},                               \
                &gw_state.types.member)

/* A stream over a Python file object, which sees our memory as memoryviews. It holds no references
 * of its own, and must not move once opened. */
typedef struct {
    gw_stream stream;
    PyObject *file;
    PyObject *owner;
    PyObject *signer; /* When writing: NULL, or an object whose `update` sees every byte. */
    bool is_writing;
} gw_file;

/* `owner` must own the gw_file and all memory that passes through it: a file that keeps a view
 * keeps the owner alive. */
int gw_file_open(gw_file *self, PyObject *file, bool writing, PyObject *signer, PyObject *owner);
void gw_file_release(gw_file *self);

/* If the file is a Channel that is not over a Python stream, this makes the pieces smaller, and
 * lets the channel checksum them as it copies them where it can. */
void gw_adapt_to_channel(gw_file *self);

/* Moves a file that is being read, and can seek, ahead to a position of its stream. It does nothing
 * to one that was never opened. */
GW_CHECKED gw_status gw_file_skip_to(gw_file *self, uint64_t position);

/* Releases the GIL for a move of `data`, where that pays. A span with a relay may wait for a
 * GPU, so the GIL is always released for it. Otherwise a stream keeps the GIL, since its Python
 * file needs it for every chunk and releases it by itself while it waits. */
static inline PyThreadState *gw_release_gil_to_move(const gw_data *data) {
    if (gw_data_has_relays(data)) {
        return PyEval_SaveThread();
    }
    return data->stream != NULL ? NULL : gw_release_gil_for(data->size);
}

/* New host memory that lasts as long as the list `kept`, or NULL. */
uint8_t *gw_scratch_in(PyObject *kept, uint64_t size);

/* A memoryview of memory that `owner` owns. */
PyObject *gw_memoryview_of(PyObject *owner, uint8_t *memory, size_t size, bool writable);

/* For module.c. The state comes before all else. */
int gw_state_init(PyObject *module);
int gw_files_init(PyObject *module);
int gw_channel_init(PyObject *module);
PyObject *gw_py_create_rings(PyObject *module, PyObject *args);
