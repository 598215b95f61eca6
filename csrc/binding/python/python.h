/* What every file of the binding shares. Functions here follow CPython's conventions: NULL or -1
 * means that an exception is set, and a returned object is a new reference unless noted. */
#ifndef GW_BINDING_COMMON_H
#define GW_BINDING_COMMON_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "base/array.h"
#include "base/buffer.h"
#include "base/limits.h"
#include "base/map.h"

/* From 3.12 on, the headers' own versions add no reference, which 3.11 needs. */
#undef Py_RETURN_NONE
#undef Py_RETURN_TRUE
#undef Py_RETURN_FALSE
#define Py_RETURN_NONE return Py_NewRef(Py_None)
#define Py_RETURN_TRUE return Py_NewRef(Py_True)
#define Py_RETURN_FALSE return Py_NewRef(Py_False)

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

/* For use in functions that return int. */
#define GW_CHECK(expression)                                                                       \
    do {                                                                                           \
        if ((expression) < 0) {                                                                    \
            return -1;                                                                             \
        }                                                                                          \
    } while (0)

/* The same, for what fails by being NULL or false. */
#define GW_REQUIRE(expression)                                                                     \
    do {                                                                                           \
        if (!(expression)) {                                                                       \
            return -1;                                                                             \
        }                                                                                          \
    } while (0)

/* Declares `item` as a new zeroed item at the end of a GW_ARRAY. */
#define GW_APPEND(item, array)                                                                     \
    __typeof__((array).items)(item) = GW_PUSH(array);                                              \
    if ((item) == NULL) {                                                                          \
        return gw_no_memory();                                                                     \
    }

/* Interned once, for attribute look-ups on hot paths. */
#define GW_NAMES(X)                                                                                \
    X(_base)                                                                                       \
    X(_handle)                                                                                     \
    X(_input_metadata)                                                                             \
    X(_is_zerotensor)                                                                              \
    X(_local_value)                                                                                \
    X(_op)                                                                                         \
    X(_sequence_nr)                                                                                \
    X(_version)                                                                                    \
    X(cpu)                                                                                         \
    X(detach)                                                                                      \
    X(device)                                                                                      \
    X(dtype)                                                                                       \
    X(grad)                                                                                        \
    X(grad_fn)                                                                                     \
    X(is_conj)                                                                                     \
    X(is_leaf)                                                                                     \
    X(is_neg)                                                                                      \
    X(is_nested)                                                                                   \
    X(layout)                                                                                      \
    X(metadata)                                                                                    \
    X(next_functions)                                                                              \
    X(output_nr)                                                                                   \
    X(readinto)                                                                                    \
    X(rebuild)                                                                                     \
    X(requires_grad)                                                                               \
    X(resizable)                                                                                   \
    X(resolve)                                                                                     \
    X(retains_grad)                                                                                \
    X(shape)                                                                                       \
    X(unpack_hook)                                                                                 \
    X(untyped_storage)                                                                             \
    X(variable)                                                                                    \
    X(write)

#define GW_DECLARE_NAME(name) PyObject *name;
extern struct gw_names {
    GW_NAMES(GW_DECLARE_NAME)
} gw_names;

extern PyObject *gw_format_error;
extern PyObject *gw_limit_error;
extern PyObject *gw_graph_error;

int gw_common_init(void);

/* The one place where a status becomes an exception. Returns 0 for GW_OK, and otherwise -1. */
int gw_raise(gw_status status, const gw_error *error);

/* Clears the exception that is set, and returns it. */
PyObject *gw_take_exception(void);

/* Raises and consumes `exception`, which may be NULL with another one set. Returns -1. */
int gw_raise_object(PyObject *exception);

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

/* Addresses are kept as numbers, since those of a device mean nothing here. */
static inline uint8_t *gw_memory_at(uint64_t address) {
    return (uint8_t *)(uintptr_t)address; /* NOLINT(performance-no-int-to-ptr) */
}

#define GW_CALL(callable, ...) PyObject_CallFunctionObjArgs(callable, __VA_ARGS__, NULL)
#define GW_GET(object, name) PyObject_GetAttr(object, gw_names.name)
#define GW_CALL_METHOD(object, name) PyObject_CallMethodObjArgs(object, gw_names.name, NULL)

/* Each of these consumes `object`, which may be NULL with an exception set. */
int gw_to_truth(PyObject *object);
int gw_to_integer(PyObject *object, int64_t *integer);
int gw_discard(PyObject *object);
int gw_append(PyObject *list, PyObject *object);

int gw_remember(gw_map *map, uint64_t key, uint32_t index);

/* Borrows the bytes of a str. */
int gw_text_of(PyObject *text, gw_bytes *bytes);

/* Bytes from a message as a str, or a FormatError. */
PyObject *gw_text_from(gw_bytes bytes);

PyObject *gw_bytes_from(gw_bytes bytes);
PyObject *gw_tuple_of(const int64_t *numbers, size_t count);

/* Reads the first fields of a gradwire.Limits. */
int gw_limits_from(PyObject *object, gw_limits *limits);

/* Ends the deallocation of an instance of a heap type. */
void gw_free_instance(PyObject *self);

/* Creates the type and adds it to the module. Returns a reference that is kept for ever. */
PyTypeObject *gw_add_type(PyObject *module, PyType_Spec *spec);

#endif
