/* Streams over Python's file objects, and memoryviews that keep their memory's owner alive. */
#include "binding/python/python.h"

typedef struct {
    PyObject_HEAD
    PyObject *owner;
    uint8_t *memory;
    size_t size;
    bool writable;
} borrowed_memory;

static int borrowed_get_buffer(PyObject *object, Py_buffer *view, int flags) {
    const borrowed_memory *self = (borrowed_memory *)object;
    return PyBuffer_FillInfo(view, object, self->memory, (Py_ssize_t)self->size, !self->writable,
                             flags);
}

static void borrowed_dealloc(PyObject *self) {
    Py_XDECREF(((borrowed_memory *)self)->owner);
    gw_free_instance(self);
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

static int count_moved(PyObject *result, size_t size, size_t *moved) {
    int64_t count = 0;
    GW_CHECK(gw_to_integer(Py_NewRef(result), &count));
    GW_RAISE_IF(count < 0 || (uint64_t)count > size, PyExc_OSError,
                "the file claims to have moved %lld bytes of %zu", (long long)count, size);
    *moved = (size_t)count;
    return 0;
}

static int raise_would_block(void) {
    PyErr_SetString(PyExc_BlockingIOError, "the file is non-blocking, and is not ready");
    return -1;
}

static int read_into(gw_file *self, uint8_t *memory, size_t size, size_t *moved) {
    GW_CHECK(PyErr_CheckSignals());
    GW_OWNED *view = gw_memoryview_of(self->owner, memory, size, true);
    GW_REQUIRE(view);
    GW_OWNED *result = GW_INVOKE(self->file, Readable, readinto, view);
    GW_REQUIRE(result);
    return result == Py_None ? raise_would_block() : count_moved(result, size, moved);
}

static int write_from(gw_file *self, uint8_t *memory, size_t size, size_t *moved) {
    GW_CHECK(PyErr_CheckSignals());
    GW_OWNED *view = gw_memoryview_of(self->owner, memory, size, false);
    GW_REQUIRE(view);
    GW_OWNED *result = GW_INVOKE(self->file, Writable, write, view);
    GW_REQUIRE(result);
    *moved = size;
    if (result != Py_None) {
        GW_CHECK(count_moved(result, size, moved));
    } else if (PyObject_HasAttr(self->file, gw_state.names.readall)) {
        /* From a raw file, None means that nothing was written. Others just have no count. */
        return raise_would_block();
    }
    if (self->signer == NULL) {
        return 0;
    }
    GW_OWNED *written = gw_memoryview_of(self->owner, memory, *moved, false);
    GW_REQUIRE(written);
    return gw_discard(GW_INVOKE(self->signer, Signer, update, written));
}

static gw_status move_in(void *context, uint8_t *memory, size_t size, size_t *moved) {
    const PyGILState_STATE gil = PyGILState_Ensure();
    const int result = read_into(context, memory, size, moved);
    PyGILState_Release(gil);
    return result < 0 ? GW_CALLBACK : GW_OK;
}

static gw_status move_out(void *context, uint8_t *memory, size_t size, size_t *moved) {
    const PyGILState_STATE gil = PyGILState_Ensure();
    const int result = write_from(context, memory, size, moved);
    PyGILState_Release(gil);
    return result < 0 ? GW_CALLBACK : GW_OK;
}

static gw_status move_summed(const gw_file *self, bool writing, uint8_t *memory, size_t size,
                             uint32_t *checksum, size_t *moved) {
    const PyGILState_STATE gil = PyGILState_Ensure();
    const int result =
        PyErr_CheckSignals() < 0
            ? -1
            : gw_channel_move_summed(self->file, writing, memory, size, checksum, moved);
    PyGILState_Release(gil);
    return result < 0 ? GW_CALLBACK : GW_OK;
}

static gw_status move_in_summed(void *context, uint8_t *memory, size_t size, uint32_t *checksum,
                                size_t *moved) {
    return move_summed(context, false, memory, size, checksum, moved);
}

static gw_status move_out_summed(void *context, uint8_t *memory, size_t size, uint32_t *checksum,
                                 size_t *moved) {
    /* A signer must see each byte, so it leaves all of them to `move_out`. */
    *moved = 0;
    const gw_file *self = context;
    return self->signer != NULL ? GW_OK : move_summed(self, true, memory, size, checksum, moved);
}

gw_status gw_file_skip_to(gw_file *self, uint64_t position) {
    const unsigned long long size = gw_stream_skip_to(&self->stream, position);
    if (size == 0) {
        return GW_OK;
    }
    const PyGILState_STATE gil = PyGILState_Ensure();
    const int result =
        gw_discard(GW_INVOKE_FORMAT(self->file, Seekable, seek, "(Ki)", size, SEEK_CUR));
    PyGILState_Release(gil);
    return result < 0 ? GW_CALLBACK : GW_OK;
}

int gw_file_open(gw_file *self, PyObject *file, bool writing, PyObject *owner) {
    uint8_t *stage = self->stream.stage != NULL ? self->stream.stage : malloc(GW_STAGE_SIZE);
    *self = (gw_file){
        .stream = {.move = writing ? move_out : move_in,
                   .context = self,
                   .stage = stage,
                   .piece_size = gw_is_native_channel(file) ? GW_LINK_PIECE_SIZE : 0},
        .file = file,
        .owner = owner,
    };
    if (gw_channel_sums(file)) {
        self->stream.move_summed = writing ? move_out_summed : move_in_summed;
    }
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
    static PyType_Spec spec = {"gradwire._C._BorrowedMemory", sizeof(borrowed_memory), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
    gw_state.types.borrowed_memory = gw_add_type(module, &spec);
    return gw_state.types.borrowed_memory == NULL ? -1 : 0;
}
