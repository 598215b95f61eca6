/* Streams over Python's file objects, which see our memory as memoryviews. */
#ifndef GW_BINDING_FILES_H
#define GW_BINDING_FILES_H

#include "binding/python/python.h"

#include "container/data.h"

/* Holds no references of its own. It must not move once opened. */
typedef struct {
    gw_stream stream;
    PyObject *file;
    PyObject *owner;
    PyObject *signer; /* When writing: NULL, or an object whose `update` sees every byte. */
} gw_file;

int gw_files_init(PyObject *module);

/* `owner` must own the gw_file and all memory that passes through it: a file that keeps a view
 * keeps the owner alive. */
int gw_file_open(gw_file *self, PyObject *file, bool writing, PyObject *owner);
void gw_file_release(gw_file *self);

/* A relay may wait for a device, so other threads always run meanwhile. Otherwise a stream keeps
 * the GIL, since its file needs it for every chunk and lets go of it while it waits. */
static inline PyThreadState *gw_release_gil_to_move(const gw_data *data, bool is_stream) {
    if (gw_data_has_relays(data)) {
        return PyEval_SaveThread();
    }
    return is_stream ? NULL : gw_release_gil_for(data->size);
}

/* A memoryview of memory that `owner` owns. */
PyObject *gw_window(PyObject *owner, uint8_t *memory, size_t size, bool writable);

#endif
