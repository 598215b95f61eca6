/* The Channel type: link frames over a socket, or over a stream written in Python. */
#include "binding/python/python.h"

#include "link/channel.h"
#include "link/rings.h"

/* A body up to this size is returned with its header, as bytes. */
#define INLINE_BODY_SIZE ((uint64_t)64 * 1024)

typedef struct {
    PyObject_HEAD
    int descriptor;
    PyObject *stream;
    gw_channel channel;
    gw_rings rings;
    /* The GIL guards these. Whoever leaves a closed channel last closes its stream, so that no
     * thread ever waits on a descriptor whose number has been reused. */
    int users;
    bool closed;
    uint8_t fields[GW_FRAME_MAX_FIELDS]; /* Of the frame that was received last. */
} channel_object;

/* Streams written in Python. They report an ended connection as an OSError. */

static gw_status status_of_exception(gw_error *error) {
    if (!PyErr_ExceptionMatches(PyExc_OSError)) {
        return GW_CALLBACK;
    }
    GW_OWNED *exception = gw_take_exception();
    GW_OWNED *text = PyObject_Str(exception);
    const char *message = text == NULL ? NULL : PyUnicode_AsUTF8AndSize(text, NULL);
    gw_set_message(error, "%s", message == NULL ? "the connection failed" : message);
    PyErr_Clear();
    return GW_CLOSED;
}

/* Leaves the exception that is set, if any, as it is. */
static void release_view(PyObject *view) {
    PyObject *pending = PyErr_Occurred() ? gw_take_exception() : NULL;
    (void)gw_discard(GW_CALL_METHOD(view, release));
    PyErr_Clear();
    (void)gw_raise_object(pending);
}

/* Calls `method(view)` for a count of bytes. The view is released, since the memory is not ours. */
static gw_status transfer(channel_object *self, PyObject *method, gw_io_span span, int access,
                          size_t *moved, gw_error *error) {
    const PyGILState_STATE state = PyGILState_Ensure();
    PyObject *view = PyMemoryView_FromMemory((char *)span.data, (Py_ssize_t)span.size, access);
    PyObject *count =
        view == NULL ? NULL : PyObject_CallMethodObjArgs(self->stream, method, view, NULL);
    *moved = count == NULL ? 0 : gw_min(PyLong_AsSize_t(count), span.size);
    const gw_status status = PyErr_Occurred() ? status_of_exception(error) : GW_OK;
    if (view != NULL) {
        release_view(view);
    }
    Py_XDECREF(count);
    Py_XDECREF(view);
    PyGILState_Release(state);
    return status;
}

static gw_status wait_for_object(channel_object *self, bool readable, bool writable,
                                 gw_error *error) {
    const PyGILState_STATE state = PyGILState_Ensure();
    PyObject *result = GW_INVOKE_FORMAT(self->stream, PythonStream, wait, "(iid)", readable,
                                        writable, GW_TRANSPORT_SLICE_MS * 1e-3);
    const gw_status status = result == NULL ? status_of_exception(error) : GW_OK;
    Py_XDECREF(result);
    PyGILState_Release(state);
    return status;
}

static gw_status read_object(void *context, gw_io_span target, bool wait, size_t *moved,
                             gw_error *error) {
    GW_TRY(transfer(context, GW_MEMBER(PythonStream, read), target, PyBUF_WRITE, moved, error));
    return *moved == 0 && wait ? wait_for_object(context, true, false, error) : GW_OK;
}

static gw_status write_object(void *context, const gw_io_span spans[2], size_t *moved,
                              gw_error *error) {
    const gw_io_span first = spans[0].size > 0 ? spans[0] : spans[1];
    return transfer(context, GW_MEMBER(PythonStream, write), first, PyBUF_READ, moved, error);
}

static gw_status wait_writable_object(void *context, bool or_readable, gw_error *error) {
    return wait_for_object(context, or_readable, true, error);
}

static gw_status interrupted(void *context, gw_error *error) {
    const PyGILState_STATE state = PyGILState_Ensure();
    gw_status status = PyErr_CheckSignals() < 0 ? GW_CALLBACK : GW_OK;
    if (status == GW_OK && ((channel_object *)context)->closed) {
        status = GW_FAIL(error, GW_CLOSED, "the link was closed");
    }
    PyGILState_Release(state);
    return status;
}

/* Using and closing. */

/* Counts this thread as a user, and releases the GIL. Returns NULL if the channel is closed. */
static PyThreadState *enter(channel_object *self) {
    if (self->closed) {
        PyErr_SetString(gw_state.errors.link, "the link was closed");
        return NULL;
    }
    self->users++;
    return PyEval_SaveThread();
}

static int dispose_if_unused(channel_object *self) {
    if (!self->closed || self->users > 0 || self->stream == NULL) {
        return 0;
    }
    GW_OWNED *stream = gw_steal(&self->stream);
    gw_channel_destroy(&self->channel);
    gw_rings_close(&self->rings);
    return gw_discard(GW_INVOKE_NO_ARGS(stream, Closable, close));
}

/* Undoes `enter`. Raises if the call failed, or the closing that waited for it. */
static int leave(channel_object *self, PyThreadState *thread, gw_status status,
                 const gw_error *error) {
    PyEval_RestoreThread(thread);
    self->users--;
    /* An invalid frame is a LinkError, and not a FormatError, since the link cannot go on. */
    if (gw_raise(status == GW_FORMAT ? GW_CLOSED : status, error) == 0) {
        return dispose_if_unused(self);
    }
    PyObject *exception = gw_take_exception();
    (void)dispose_if_unused(self);
    return gw_raise_object(exception);
}

/* As GW_RUN_WITHOUT_GIL, for a function whose first argument is the gw_channel. */
#define USE_CHANNEL(self, function, ...)                                                           \
    ({                                                                                             \
        gw_error failure;                                                                          \
        PyThreadState *thread = enter(self);                                                       \
        thread == NULL                                                                             \
            ? -1                                                                                   \
            : leave(self, thread, (function)(&(self)->channel, __VA_ARGS__, &failure), &failure);  \
    })

static PyObject *channel_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    static char *names[] = {"stream", "descriptor", "timeout", NULL};
    PyObject *stream = NULL;
    int descriptor = -1;
    double timeout = 0;
    GW_REQUIRE_OR_NULL(
        PyArg_ParseTupleAndKeywords(args, kwargs, "Oid", names, &stream, &descriptor, &timeout));
    GW_OWNED *object = PyType_GenericAlloc(type, 0);
    GW_REQUIRE_OR_NULL(object);
    channel_object *self = (channel_object *)object;
    self->stream = Py_NewRef(stream);
    self->descriptor = descriptor;
    self->channel = (gw_channel){
        .stream = {self, read_object, write_object, wait_writable_object, .sums = false},
        .timeout = timeout,
        .interrupted = interrupted,
        .interrupt_context = self,
        .may_spin = descriptor >= 0,
    };
    GW_CHECK_OR_NULL(GW_RUN(gw_channel_open, &self->channel));
    if (descriptor >= 0) {
        GW_CHECK_OR_NULL(GW_RUN(gw_socket_transport, &self->channel.stream, &self->descriptor));
    }
    return gw_steal(&object);
}

static void channel_dealloc(channel_object *self) {
    gw_channel_destroy(&self->channel);
    gw_rings_close(&self->rings);
    Py_XDECREF(self->stream);
    gw_free_instance((PyObject *)self);
}

static PyObject *channel_close(channel_object *self, PyObject *Py_UNUSED(ignored)) {
    self->closed = true;
    return dispose_if_unused(self) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *channel_set_max_body_size(channel_object *self, PyObject *size) {
    const unsigned long long value = PyLong_AsUnsignedLongLong(size);
    GW_REQUIRE_OR_NULL(!PyErr_Occurred());
    self->channel.max_body_size = value;
    Py_RETURN_NONE;
}

/* Shared memory. */

PyObject *gw_py_create_rings(PyObject *Py_UNUSED(module), PyObject *args) {
    unsigned size = 0;
    return PyArg_ParseTuple(args, "I", &size) ? PyLong_FromLong(gw_rings_create(size)) : NULL;
}

static PyObject *channel_open_rings(channel_object *self, PyObject *args) {
    int memory = -1;
    int is_creator = 0;
    GW_REQUIRE_OR_NULL(PyArg_ParseTuple(args, "ip", &memory, &is_creator));
    return PyBool_FromLong(!self->closed && self->descriptor >= 0 && self->rings.mapping == NULL &&
                           gw_rings_open(&self->rings, memory, self->descriptor, is_creator));
}

static PyObject *channel_use_rings(channel_object *self, PyObject *uses) {
    const bool is_in_use = self->channel.stream.context == &self->rings;
    if (uses == Py_True && self->rings.mapping != NULL && self->users == 0) {
        self->channel.stream = self->rings.transport;
    } else if (!is_in_use) {
        gw_rings_close(&self->rings);
    }
    Py_RETURN_NONE;
}

/* Sending. */

static gw_status send_frame(gw_channel *channel, const gw_frame *frame, const char *fields,
                            gw_io_span body, gw_error *error) {
    GW_TRY(gw_channel_begin(channel, frame, fields, error));
    return gw_channel_write(channel, body, error);
}

static PyObject *channel_send(channel_object *self, PyObject *args) {
    gw_frame frame = {0};
    unsigned long long id = 0;
    const char *fields = NULL;
    Py_ssize_t fields_size = 0;
    PyObject *body = NULL;
    GW_REQUIRE_OR_NULL(PyArg_ParseTuple(args, "bbKy#O", &frame.kind, &frame.flags, &id, &fields,
                                        &fields_size, &body));
    GW_RAISE_IF_OR_NULL(fields_size > GW_FRAME_MAX_FIELDS, PyExc_ValueError,
                        "fields take at most %d bytes", GW_FRAME_MAX_FIELDS);
    gw_io_span whole = {0};
    if (PyBytes_Check(body)) {
        whole = (gw_io_span){(uint8_t *)PyBytes_AsString(body), (size_t)PyBytes_Size(body), NULL};
    }
    frame.body_size = whole.data == NULL ? PyLong_AsUnsignedLongLong(body) : whole.size;
    GW_REQUIRE_OR_NULL(!PyErr_Occurred());
    frame.id = id;
    frame.fields_size = (uint16_t)fields_size;
    GW_CHECK_OR_NULL(USE_CHANNEL(self, send_frame, &frame, fields, whole));
    Py_RETURN_NONE;
}

static PyObject *channel_write(channel_object *self, PyObject *source) {
    GW_BUFFER view = {0};
    GW_CHECK_OR_NULL(PyObject_GetBuffer(source, &view, PyBUF_SIMPLE));
    GW_CHECK_OR_NULL(USE_CHANNEL(self, gw_channel_write, (gw_io_span){view.buf, view.len, NULL}));
    return PyLong_FromSsize_t(view.len);
}

/* Receiving. */

static PyObject *channel_receive(channel_object *self, PyObject *timeout) {
    const double seconds = PyFloat_AsDouble(timeout);
    GW_REQUIRE_OR_NULL(!PyErr_Occurred());
    bool arrived = false;
    gw_frame frame;
    GW_CHECK_OR_NULL(USE_CHANNEL(self, gw_channel_next, seconds, &arrived, &frame, self->fields));
    if (!arrived) {
        Py_RETURN_NONE;
    }
    const bool is_inline = frame.body_size <= INLINE_BODY_SIZE;
    GW_OWNED *body = is_inline ? PyBytes_FromStringAndSize(NULL, (Py_ssize_t)frame.body_size)
                               : PyLong_FromUnsignedLongLong(frame.body_size);
    GW_REQUIRE_OR_NULL(body);
    if (is_inline && frame.body_size > 0) {
        const gw_io_span target = {(uint8_t *)PyBytes_AsString(body), frame.body_size, NULL};
        GW_CHECK_OR_NULL(USE_CHANNEL(self, gw_channel_read, target));
    }
    return GW_PACK(Frame, .kind = PyLong_FromLong(frame.kind),
                   .flags = PyLong_FromLong(frame.flags),
                   .number = PyLong_FromUnsignedLongLong(frame.id),
                   .fields = gw_bytes_from((gw_bytes){self->fields, frame.fields_size}),
                   .body = gw_steal(&body));
}

static PyObject *channel_readinto(channel_object *self, PyObject *target) {
    GW_BUFFER view = {0};
    GW_CHECK_OR_NULL(PyObject_GetBuffer(target, &view, PyBUF_WRITABLE));
    const size_t size = gw_min((uint64_t)view.len, self->channel.inbound.body_left);
    GW_CHECK_OR_NULL(USE_CHANNEL(self, gw_channel_read, (gw_io_span){view.buf, size, NULL}));
    return PyLong_FromSize_t(size);
}

static gw_status move_summed(void *context, uint8_t *memory, size_t size, uint32_t *checksum,
                             size_t *moved) {
    const gw_file *file = context;
    channel_object *self = (channel_object *)file->file;
    const PyGILState_STATE gil = PyGILState_Ensure();
    *moved = file->is_writing ? size : gw_min(size, self->channel.inbound.body_left);
    const gw_io_span span = {memory, *moved, checksum};
    const bool failed =
        PyErr_CheckSignals() < 0 ||
        USE_CHANNEL(self, file->is_writing ? gw_channel_write : gw_channel_read, span) < 0;
    PyGILState_Release(gil);
    return failed ? GW_CALLBACK : GW_OK;
}

void gw_adapt_to_channel(gw_file *self) {
    const channel_object *channel = (channel_object *)self->file;
    if (Py_TYPE(self->file) == gw_state.types.channel && channel->descriptor >= 0) {
        self->stream.piece_size = GW_LINK_PIECE_SIZE;
        /* A signer must see each byte, so with one they all go through the file's `write`. */
        self->stream.move_summed =
            channel->channel.stream.sums && self->signer == NULL ? move_summed : NULL;
    }
}

int gw_channel_init(PyObject *module) {
    static PyMethodDef methods[] = {
        GW_METHOD(channel, send, METH_VARARGS,
                  "Sends a frame. Its body is bytes, or a size for write() to fill."),
        GW_METHOD(channel, write, METH_O, "Sends the next part of a large body."),
        GW_METHOD(channel, receive, METH_O,
                  "Returns the next Frame, or None if none began within so many seconds."),
        GW_METHOD(channel, readinto, METH_O,
                  "Reads the next part of a large body, and returns its size."),
        GW_METHOD(channel, set_max_body_size, METH_O,
                  "Sets the size of the largest body that the peer may send."),
        GW_METHOD(channel, open_rings, METH_VARARGS,
                  "Maps the memory of create_rings, and returns whether it could."),
        GW_METHOD(channel, use_rings, METH_O,
                  "Sends and receives through that memory from now on or, with False, unmaps it."),
        GW_METHOD(channel, close, METH_NOARGS,
                  "Ends the waits of other threads, and closes the stream after the last of them."),
        {0},
    };
    static PyType_Slot slots[] = {
        {Py_tp_doc, "Link frames over a socket or a Python stream. One thread may send while "
                    "another receives."},
        {Py_tp_new, channel_new},
        {Py_tp_dealloc, channel_dealloc},
        {Py_tp_methods, methods},
        {0},
    };
    return GW_ADD_TYPE(module, channel, "Channel", channel_object, 0, slots);
}
