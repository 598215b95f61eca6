/* Streams over Python's file objects, and memoryviews that keep their memory's owner alive. */
#include "binding/python/python.h"

#include "container/pages.h"

typedef struct {
    PyObject_HEAD
    PyObject *owner;
    uint8_t *memory;
    size_t size;
    bool writable;
} borrowed_memory;

static int borrowed_get_buffer(borrowed_memory *self, Py_buffer *view, int flags) {
    return PyBuffer_FillInfo(view, (PyObject *)self, self->memory, (Py_ssize_t)self->size,
                             !self->writable, flags);
}

static void borrowed_dealloc(borrowed_memory *self) {
    Py_XDECREF(self->owner);
    gw_free_instance((PyObject *)self);
}

PyObject *gw_memoryview_of(PyObject *owner, uint8_t *memory, size_t size, bool writable) {
    GW_OWNED *object = PyType_GenericAlloc(gw_state.types.borrowed_memory, 0);
    borrowed_memory *view = (borrowed_memory *)object;
    GW_REQUIRE_OR_NULL(view);
    view->owner = Py_NewRef(owner);
    view->memory = memory;
    view->size = size;
    view->writable = writable;
    return PyMemoryView_FromObject(object);
}

uint8_t *gw_scratch_in(PyObject *kept, uint64_t size) {
    PyObject *scratch = PyByteArray_FromStringAndSize(NULL, (Py_ssize_t)size);
    GW_CHECK_OR_NULL(gw_append(kept, scratch));
    uint8_t *memory = (uint8_t *)PyByteArray_AsString(scratch);
    gw_prefer_huge_pages(memory, size);
    return memory;
}

static int call_file(gw_file *self, uint8_t *memory, size_t size, size_t *moved) {
    GW_CHECK(PyErr_CheckSignals());
    GW_OWNED *view = gw_memoryview_of(self->owner, memory, size, !self->is_writing);
    GW_REQUIRE(view);
    GW_OWNED *result = self->is_writing ? GW_INVOKE(self->file, Writable, write, view)
                                        : GW_INVOKE(self->file, Readable, readinto, view);
    GW_REQUIRE(result);
    /* None means that nothing moved. But a file that is not raw may give no count for a write. */
    GW_RAISE_IF(result == Py_None &&
                    (!self->is_writing || PyObject_HasAttr(self->file, gw_state.names.readall)),
                PyExc_BlockingIOError, "the file is non-blocking, and is not ready");
    int64_t count = (int64_t)size;
    GW_CHECK(result == Py_None ? 0 : gw_to_integer(Py_NewRef(result), &count));
    GW_RAISE_IF(count < 0 || (uint64_t)count > size, PyExc_OSError,
                "the file claims to have moved %lld bytes of %zu", (long long)count, size);
    *moved = (size_t)count;
    if (self->signer == NULL) {
        return 0;
    }
    GW_OWNED *written = gw_memoryview_of(self->owner, memory, *moved, false);
    GW_REQUIRE(written);
    return gw_discard(GW_INVOKE(self->signer, Signer, update, written));
}

static gw_status move(void *context, uint8_t *memory, size_t size, size_t *moved) {
    const PyGILState_STATE gil = PyGILState_Ensure();
    const int result = call_file(context, memory, size, moved);
    PyGILState_Release(gil);
    return result < 0 ? GW_CALLBACK : GW_OK;
}

gw_status gw_file_skip_to(gw_file *self, uint64_t position) {
    const unsigned long long size = gw_stream_skip_to(&self->stream, position);
    if (size == 0 || self->file == NULL) {
        return GW_OK;
    }
    const PyGILState_STATE gil = PyGILState_Ensure();
    const int result =
        gw_discard(GW_INVOKE_FORMAT(self->file, Seekable, seek, "(Ki)", size, SEEK_CUR));
    PyGILState_Release(gil);
    return result < 0 ? GW_CALLBACK : GW_OK;
}

int gw_file_open(gw_file *self, PyObject *file, bool writing, PyObject *signer, PyObject *owner) {
    uint8_t *stage = self->stream.stage != NULL ? self->stream.stage : malloc(GW_STAGE_SIZE);
    *self =
        (gw_file){{.move = move, .context = self, .stage = stage}, file, owner, signer, writing};
    gw_adapt_to_channel(self);
    return stage == NULL ? gw_no_memory() : 0;
}

void gw_file_release(gw_file *self) {
    free(self->stream.stage);
    *self = (gw_file){0};
}

int gw_files_init(PyObject *module) {
    static PyType_Slot slots[] = {
        {Py_tp_doc, "Memory that another object owns. It keeps that owner alive for a memoryview."},
        {Py_bf_getbuffer, borrowed_get_buffer},
        {Py_tp_dealloc, borrowed_dealloc},
        {0},
    };
    return GW_ADD_TYPE(module, borrowed_memory, "_BorrowedMemory", borrowed_memory,
                       Py_TPFLAGS_DISALLOW_INSTANTIATION, slots);
}
