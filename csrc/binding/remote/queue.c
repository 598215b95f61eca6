/* The OpQueue, Handle and Memory types. */
#include "binding/remote/queue.h"

#include "binding/program/program.h"

#include <structmember.h>

/* A value of the batch. An op record numbers its parameters before its results, and how many there
 * will be is unknown until the batch is taken. So queued terms refer to slots. */
typedef struct {
    gw_handle *handle; /* Borrowed, and NULL once it has died. */
    PyObject *upload;  /* Owned, or NULL. */
    uint64_t number;
    uint32_t value; /* Its number in the op record. */
    bool is_result;
    bool is_kept;
} slot;

typedef struct {
    PyObject *name; /* Owned. */
    size_t end;     /* Of its terms. */
    uint32_t flags;
    uint32_t result_count;
} queued_op;

typedef struct {
    GW_ARRAY(slot) slots;
    GW_ARRAY(queued_op) ops;
    GW_ARRAY(uint64_t) released;
    gw_buffer terms;
    bool writes;
} batch;

struct gw_op_queue {
    PyObject_HEAD
    batch waiting;
    gw_queue_options options;
    uint64_t batch_number;
    uint64_t last_handle;
    unsigned long long total_op_count;
    unsigned long long fallible_op_count; /* The total after the latest op that may fail. */
    unsigned long long used_bytes;
    unsigned long long memory_limit;
    Py_ssize_t stream_after;
    bool has_written_weights;
    /* Weak references to the tensors. Most die young, and would keep Python's collector busy, so
     * the newest are pruned often. */
    PyObject *tensors;
    Py_ssize_t pruned_count;
    Py_ssize_t prune_all_at;
    /* Maps a thread's id to total_op_count after its last op. The latest thread's may be stale. */
    PyObject *op_counts;
    uint64_t latest_thread;
    /* By the id of each thread whose ops were cancelled: a function that makes its error. */
    PyObject *failures;
};

enum {
    PRUNE_EVERY = 128
};

/* Handles that the client makes begin here. Lower numbers stand for a served module's weights. */
#define FIRST_HANDLE (UINT64_C(1) << 32)

static void release_batch(batch *self) {
    for (size_t i = 0; i < self->slots.count; i++) {
        Py_XDECREF(self->slots.items[i].upload);
    }
    for (size_t i = 0; i < self->ops.count; i++) {
        Py_DECREF(self->ops.items[i].name);
    }
    GW_RELEASE(self->slots);
    GW_RELEASE(self->ops);
    GW_RELEASE(self->released);
    gw_buffer_release(&self->terms);
}

/* Handles. */

static gw_remote_memory *new_memory(gw_op_queue *queue, uint64_t size) {
    gw_remote_memory *self = (gw_remote_memory *)PyType_GenericAlloc(gw_state.types.memory, 0);
    if (self != NULL) {
        self->queue = (gw_op_queue *)Py_NewRef((PyObject *)queue);
        self->size = size;
        queue->used_bytes += size;
    }
    return self;
}

static void memory_dealloc(gw_remote_memory *self) {
    PyObject_ClearWeakRefs((PyObject *)self);
    self->queue->used_bytes -= self->size;
    Py_DECREF((PyObject *)self->queue);
    gw_free_instance((PyObject *)self);
}

static gw_handle *make_handle(gw_op_queue *queue, PyObject *proxy, unsigned flags,
                              gw_remote_memory *memory, uint64_t size) {
    GW_OWNED *owned =
        memory != NULL ? Py_NewRef((PyObject *)memory) : (PyObject *)new_memory(queue, size);
    gw_handle *self =
        owned == NULL ? NULL : (gw_handle *)PyType_GenericAlloc(gw_state.types.handle, 0);
    if (self != NULL) {
        self->memory = (gw_remote_memory *)gw_steal(&owned);
        self->proxy = Py_NewRef(proxy);
        self->flags = flags;
    }
    return self;
}

gw_handle *gw_new_handle(gw_op_queue *queue, PyObject *proxy, unsigned flags,
                         gw_remote_memory *memory, uint64_t size) {
    gw_handle *self = make_handle(queue, proxy, flags, memory, size);
    if (self != NULL) {
        self->number = ++queue->last_handle;
    }
    return self;
}

static void handle_dealloc(gw_handle *self) {
    gw_op_queue *queue = self->memory->queue;
    batch *waiting = &queue->waiting;
    if (self->batch == queue->batch_number) {
        waiting->slots.items[self->slot].handle = NULL;
    }
    /* If `released` cannot grow, the server keeps the tensor until the session ends. */
    const bool is_own = self->is_stored && self->number >= FIRST_HANDLE;
    uint64_t *released = is_own ? GW_PUSH(waiting->released) : NULL;
    if (released != NULL) {
        *released = self->number;
    }
    Py_DECREF((PyObject *)self->memory);
    Py_DECREF(self->proxy);
    gw_free_instance((PyObject *)self);
}

bool gw_queue_has_room(const gw_op_queue *queue, uint64_t size) {
    return size <= queue->memory_limit && queue->used_bytes <= queue->memory_limit - size;
}

const gw_queue_options *gw_options_of(const gw_op_queue *queue) {
    return &queue->options;
}

/* Tracking tensors. */

/* Drops the dead references from `first` on. It runs no Python. */
static int prune_tensors(gw_op_queue *self, Py_ssize_t first) {
    Py_ssize_t end = first;
    for (Py_ssize_t i = first; i < PyList_Size(self->tensors); i++) {
        PyObject *reference = PyList_GetItem(self->tensors, i);
        if (PyWeakref_GetObject(reference) != Py_None) {
            GW_CHECK(PyList_SetItem(self->tensors, end++, Py_NewRef(reference)));
        }
    }
    self->pruned_count = end;
    self->prune_all_at = first == 0 ? (2 * end) + PRUNE_EVERY : self->prune_all_at;
    return PyList_SetSlice(self->tensors, end, PY_SSIZE_T_MAX, NULL);
}

int gw_attach_handle(PyObject *tensor, gw_handle *handle) {
    gw_op_queue *queue = handle->memory->queue;
    GW_CHECK(PyObject_SetAttr(tensor, GW_MEMBER(TensorOnServer, _handle), (PyObject *)handle));
    const Py_ssize_t count = PyList_Size(queue->tensors);
    if (count >= queue->pruned_count + PRUNE_EVERY) {
        GW_CHECK(prune_tensors(queue, count >= queue->prune_all_at ? 0 : queue->pruned_count));
    }
    GW_OWNED *reference = PyWeakref_NewRef(tensor, NULL);
    return reference == NULL ? -1 : PyList_Append(queue->tensors, reference);
}

static PyObject *handle_attach(gw_handle *self, PyObject *tensor) {
    return gw_attach_handle(tensor, self) < 0 ? NULL : Py_NewRef(Py_None);
}

/* Failures. */

static uint64_t this_thread(void) {
    return PyThreadState_GetID(PyThreadState_Get());
}

static int note_latest_thread(gw_op_queue *self) {
    GW_OWNED *thread = PyLong_FromUnsignedLongLong(self->latest_thread);
    GW_OWNED *count = PyLong_FromUnsignedLongLong(self->total_op_count);
    GW_REQUIRE(thread && count);
    return self->latest_thread == 0 ? 0 : PyDict_SetItem(self->op_counts, thread, count);
}

static int raise_failure(gw_op_queue *self) {
    if (PyDict_Size(self->failures) == 0) {
        return 0;
    }
    GW_OWNED *thread = PyLong_FromUnsignedLongLong(this_thread());
    GW_REQUIRE(thread);
    GW_OWNED *make_error = Py_XNewRef(PyDict_GetItem(self->failures, thread));
    if (make_error == NULL) {
        return 0;
    }
    GW_CHECK(PyDict_DelItem(self->failures, thread));
    return gw_raise_object(PyObject_CallNoArgs(make_error));
}

static PyObject *queue_raise_failure(gw_op_queue *self, PyObject *Py_UNUSED(ignored)) {
    return raise_failure(self) < 0 ? NULL : Py_NewRef(Py_None);
}

static int fail_threads(gw_op_queue *self, uint64_t first_op, PyObject *make_error) {
    GW_CHECK(note_latest_thread(self));
    PyObject *thread = NULL;
    PyObject *count = NULL;
    for (Py_ssize_t position = 0; PyDict_Next(self->op_counts, &position, &thread, &count);) {
        if (PyLong_AsUnsignedLongLong(count) > first_op) {
            GW_CHECK(PyDict_SetItem(self->failures, thread, make_error));
        }
    }
    PyDict_Clear(self->op_counts);
    self->latest_thread = 0;
    return 0;
}

/* The waiting ops are dropped, and the handles that have died are still to be released. */
static PyObject *queue_cancel(gw_op_queue *self, PyObject *arguments) {
    unsigned long long first_op = 0;
    PyObject *make_error = NULL;
    GW_REQUIRE_OR_NULL(PyArg_ParseTuple(arguments, "KO", &first_op, &make_error));
    GW_CHECK_OR_NULL(fail_threads(self, first_op, make_error));
    batch dropped = self->waiting;
    self->waiting = (batch){.released = dropped.released};
    self->batch_number++;
    dropped.released = (__typeof__(dropped.released)){0};
    const uint64_t next_op = self->total_op_count;
    release_batch(&dropped);
    return PyLong_FromUnsignedLongLong(next_op);
}

/* Appending. */

static int add_slot(gw_op_queue *self, gw_remote_operand operand, bool is_result, uint32_t *index) {
    gw_handle *handle = operand.handle;
    if (handle != NULL && handle->batch == self->batch_number) {
        *index = handle->slot;
        return 0;
    }
    *index = (uint32_t)self->waiting.slots.count;
    GW_APPEND(added, self->waiting.slots);
    *added = (slot){.handle = handle, .upload = Py_XNewRef(operand.upload), .is_result = is_result};
    if (handle != NULL) {
        added->number = handle->number;
        handle->batch = self->batch_number;
        handle->slot = *index;
    }
    return 0;
}

static int append_terms(gw_op_queue *self, const gw_remote_op *op) {
    for (gw_cursor cursor = gw_cursor_over(op->terms); cursor.left > 0;) {
        gw_token token = gw_take_token(&cursor);
        if (token.tag == GW_TERM_VALUE) {
            uint32_t index = 0;
            GW_CHECK(add_slot(self, op->operands[token.number], false, &index));
            token.number = index;
        }
        gw_put_token(&self->waiting.terms, token);
    }
    return 0;
}

static int append(gw_op_queue *self, const gw_remote_op *op) {
    batch *waiting = &self->waiting;
    GW_CHECK(append_terms(self, op));
    for (uint32_t i = 0; i < op->result_count; i++) {
        uint32_t index = 0;
        GW_CHECK(add_slot(self, (gw_remote_operand){.handle = op->results[i]}, true, &index));
        op->results[i]->made_by = self->total_op_count + 1;
    }
    for (Py_ssize_t i = 0; i < PyTuple_Size(op->written); i++) {
        const gw_handle *handle =
            op->operands[PyLong_AsLong(PyTuple_GetItem(op->written, i))].handle;
        if (handle != NULL) {
            handle->memory->version++;
            self->has_written_weights |= handle->memory->is_weight;
            waiting->writes = true;
        }
    }
    GW_APPEND(queued, waiting->ops);
    *queued = (queued_op){.name = Py_NewRef(op->name),
                          .end = waiting->terms.size,
                          .flags = op->has_keywords ? GW_OP_KEYWORDS : 0,
                          .result_count = op->result_count};
    self->total_op_count++;
    self->fallible_op_count = op->may_fail ? self->total_op_count : self->fallible_op_count;
    return waiting->terms.failed ? gw_no_memory() : 0;
}

int gw_queue_append(gw_op_queue *queue, const gw_remote_op *op) {
    GW_CHECK(raise_failure(queue));
    if (queue->latest_thread != this_thread()) {
        GW_CHECK(note_latest_thread(queue));
        queue->latest_thread = this_thread();
    }
    const int result = append(queue, op);
    /* A batch with half an op in it must fail when it is taken. */
    queue->waiting.terms.failed |= result < 0;
    return result;
}

bool gw_queue_is_due(const gw_op_queue *queue) {
    return queue->stream_after > 0 && queue->waiting.ops.count >= (size_t)queue->stream_after;
}

/* Taking. */

/* Fixes which results are kept, and numbers the values. Returns how many are parameters. */
static uint32_t close_batch(batch *self) {
    uint32_t parameter_count = 0;
    for (size_t i = 0; i < self->slots.count; i++) {
        parameter_count += !self->slots.items[i].is_result;
    }
    uint32_t next_parameter = 0;
    uint32_t next_result = parameter_count;
    for (size_t i = 0; i < self->slots.count; i++) {
        slot *each = &self->slots.items[i];
        each->value = each->is_result ? next_result++ : next_parameter++;
        if (each->is_result && each->handle != NULL) {
            each->is_kept = each->handle->is_stored = true;
        }
    }
    return parameter_count;
}

static int write_ops(const batch *self, gw_op_writer *writer) {
    size_t start = 0;
    for (size_t i = 0; i < self->ops.count; i++) {
        const queued_op *op = &self->ops.items[i];
        GW_CHECK(gw_begin_op(writer, op->name, op->flags));
        gw_cursor cursor = gw_cursor_over((gw_bytes){self->terms.data + start, op->end - start});
        while (cursor.left > 0) {
            gw_token token = gw_take_token(&cursor);
            if (token.tag == GW_TERM_VALUE) {
                token.number = self->slots.items[token.number].value;
            }
            gw_put_token(&writer->ops, token);
        }
        gw_end_op(writer, op->result_count);
        start = op->end;
    }
    return 0;
}

static PyObject *write_program(const batch *self, uint32_t parameter_count,
                               PyObject *load_context) {
    gw_op_writer writer = {.parameter_count = parameter_count, .value_count = parameter_count};
    gw_buffer outputs = {0};
    uint64_t kept = 0;
    for (size_t i = 0; i < self->slots.count; i++) {
        kept += self->slots.items[i].is_kept;
    }
    gw_put_tagged(&outputs, GW_TERM_LIST, kept);
    for (size_t i = 0; i < self->slots.count; i++) {
        if (self->slots.items[i].is_kept) {
            gw_put_tagged(&outputs, GW_TERM_VALUE, self->slots.items[i].value);
        }
    }
    PyObject *program =
        write_ops(self, &writer) < 0 ? NULL : gw_finish_program(&writer, &outputs, load_context);
    gw_buffer_release(&outputs);
    gw_op_writer_release(&writer);
    return program;
}

static int list_slots(const batch *self, PyObject *inputs, PyObject *kept) {
    for (size_t i = 0; i < self->slots.count; i++) {
        const slot *each = &self->slots.items[i];
        if (each->upload != NULL) {
            GW_CHECK(PyList_Append(inputs, each->upload));
        } else if (!each->is_result || each->is_kept) {
            GW_OWNED *number = PyLong_FromUnsignedLongLong(each->number);
            GW_REQUIRE(number);
            GW_CHECK(PyList_Append(each->is_result ? kept : inputs, number));
        }
    }
    return 0;
}

static PyObject *describe_batch(batch *self, uint64_t first_op, PyObject *load_context) {
    const uint32_t parameter_count = close_batch(self);
    if (self->terms.failed) {
        return PyErr_NoMemory();
    }
    GW_OWNED *inputs = PyList_New(0);
    GW_OWNED *kept = inputs == NULL ? NULL : PyList_New(0);
    GW_REQUIRE_OR_NULL(kept);
    GW_CHECK_OR_NULL(list_slots(self, inputs, kept));
    GW_OWNED *released = gw_tuple_of((const int64_t *)self->released.items, self->released.count);
    GW_OWNED *program =
        released == NULL ? NULL : write_program(self, parameter_count, load_context);
    return program == NULL
               ? NULL
               : GW_PACK(OpBatch, .program = gw_steal(&program), .inputs = gw_steal(&inputs),
                         .kept = gw_steal(&kept), .released = gw_steal(&released),
                         .writes = PyBool_FromLong(self->writes),
                         .first_op = PyLong_FromUnsignedLongLong(first_op));
}

static PyObject *queue_take(gw_op_queue *self, PyObject *load_context) {
    batch taken = self->waiting;
    self->waiting = (batch){0};
    self->batch_number++;
    PyObject *result = describe_batch(&taken, self->total_op_count - taken.ops.count, load_context);
    release_batch(&taken);
    return result;
}

static PyObject *queue_reserve(gw_op_queue *self, PyObject *argument) {
    const unsigned long count = PyLong_AsUnsignedLong(argument);
    if (PyErr_Occurred()) {
        return NULL;
    }
    self->last_handle += count;
    return PyLong_FromUnsignedLongLong(self->last_handle - count + 1);
}

static PyObject *queue_handle(gw_op_queue *self, PyObject *arguments) {
    PyObject *proxy = NULL;
    PyObject *memory = NULL;
    unsigned long long number = 0;
    unsigned flags = 0;
    GW_REQUIRE_OR_NULL(PyArg_ParseTuple(arguments, "OKIO", &proxy, &number, &flags, &memory));
    const bool shares = Py_TYPE(memory) == gw_state.types.memory;
    const uint64_t size = shares ? 0 : PyLong_AsUnsignedLongLong(memory);
    gw_handle *handle =
        PyErr_Occurred()
            ? NULL
            : make_handle(self, proxy, flags, shares ? (gw_remote_memory *)memory : NULL, size);
    if (handle != NULL) {
        handle->number = number;
        handle->is_stored = true;
    }
    return (PyObject *)handle;
}

static PyObject *queue_new(PyTypeObject *type, PyObject *Py_UNUSED(arguments),
                           PyObject *Py_UNUSED(keywords)) {
    GW_OWNED *object = PyType_GenericAlloc(type, 0);
    gw_op_queue *self = (gw_op_queue *)object;
    GW_REQUIRE_OR_NULL(self);
    GW_REQUIRE_OR_NULL((self->tensors = PyList_New(0)));
    GW_REQUIRE_OR_NULL((self->op_counts = PyDict_New()));
    GW_REQUIRE_OR_NULL((self->failures = PyDict_New()));
    GW_REQUIRE_OR_NULL((self->options.sent_settings = PyDict_New()));
    self->batch_number = 1;
    self->last_handle = FIRST_HANDLE;
    self->memory_limit = UINT64_MAX;
    return gw_steal(&object);
}

static void queue_dealloc(gw_op_queue *self) {
    release_batch(&self->waiting);
    Py_XDECREF(self->tensors);
    Py_XDECREF(self->op_counts);
    Py_XDECREF(self->failures);
    Py_XDECREF(self->options.sent_settings);
    Py_XDECREF(self->options.small_uploads);
    gw_free_instance((PyObject *)self);
}

/* python/gradwire/_C.pyi describes the members and the methods. */
int gw_queue_init(PyObject *module) {
    static PyMemberDef memory_members[] = {
        {"version", T_ULONGLONG, offsetof(gw_remote_memory, version), 0,
         "How many ops have written to it."},
        {"is_weight", T_BOOL, offsetof(gw_remote_memory, is_weight), 0,
         "Whether it holds a module's tensor."},
        {"has_local_alias", T_BOOL, offsetof(gw_remote_memory, has_local_alias), 0,
         "Whether a write must be checked."},
        {"__weaklistoffset__", T_PYSSIZET, offsetof(gw_remote_memory, weak_references), READONLY,
         NULL},
        {0},
    };
    static PyType_Slot memory_slots[] = {
        {Py_tp_doc, "A storage on a server."},
        {Py_tp_dealloc, memory_dealloc},
        {Py_tp_members, memory_members},
        {0},
    };
    static PyMemberDef handle_members[] = {
        {"proxy", T_OBJECT_EX, offsetof(gw_handle, proxy), READONLY,
         "The client's side of its server."},
        {"memory", T_OBJECT_EX, offsetof(gw_handle, memory), READONLY, "Its storage."},
        {"number", T_ULONGLONG, offsetof(gw_handle, number), READONLY, "Its name on the link."},
        {"made_by", T_ULONGLONG, offsetof(gw_handle, made_by), READONLY,
         "One more than its op's number."},
        {"flags", T_UINT, offsetof(gw_handle, flags), 0, "Part of a plan's key."},
        {0},
    };
    static PyMethodDef handle_methods[] = {
        GW_METHOD(handle, attach, METH_O, "Gives it to a new tensor."),
        {0},
    };
    static PyType_Slot handle_slots[] = {
        {Py_tp_doc, "A server's tensor, which is released when this dies."},
        {Py_tp_dealloc, handle_dealloc},
        {Py_tp_members, handle_members},
        {Py_tp_methods, handle_methods},
        {0},
    };
    static PyMethodDef methods[] = {
        GW_METHOD(queue, take, METH_O, "Empties it into an OpBatch."),
        GW_METHOD(queue, reserve, METH_O, "Sets handle numbers aside."),
        GW_METHOD(queue, handle, METH_VARARGS, "Names a tensor on the server."),
        GW_METHOD(queue, cancel, METH_VARARGS, "Drops the ops after a failure."),
        GW_METHOD(queue, raise_failure, METH_NOARGS, "Raises this thread's error."),
        {0},
    };
    static PyMemberDef members[] = {
        {"op_count", T_PYSSIZET, offsetof(gw_op_queue, waiting.ops.count), READONLY,
         "How many ops are waiting."},
        {"released_count", T_PYSSIZET, offsetof(gw_op_queue, waiting.released.count), READONLY,
         "How many handles have died."},
        {"writes", T_BOOL, offsetof(gw_op_queue, waiting.writes), READONLY,
         "Whether a waiting op writes."},
        {"total_op_count", T_ULONGLONG, offsetof(gw_op_queue, total_op_count), READONLY,
         "How many ops it has had."},
        {"fallible_op_count", T_ULONGLONG, offsetof(gw_op_queue, fallible_op_count), READONLY,
         "The total at the last op that may fail."},
        {"used_bytes", T_ULONGLONG, offsetof(gw_op_queue, used_bytes), READONLY,
         "The size of all live storages."},
        {"tensors", T_OBJECT_EX, offsetof(gw_op_queue, tensors), READONLY,
         "The tensors that it knows."},
        {"op_counts", T_OBJECT_EX, offsetof(gw_op_queue, op_counts), READONLY,
         "The total at each thread's last op."},
        {"memory_limit", T_ULONGLONG, offsetof(gw_op_queue, memory_limit), 0, "In bytes."},
        {"stream_after", T_PYSSIZET, offsetof(gw_op_queue, stream_after), 0,
         "How many ops make a batch."},
        {"has_written_weights", T_BOOL, offsetof(gw_op_queue, has_written_weights), 0,
         "Whether a weight has changed."},
        {"catches_calls", T_BOOL, offsetof(gw_op_queue, options.catches_calls), 0,
         "Whether calls are caught."},
        {"keeps_fast_paths", T_BOOL, offsetof(gw_op_queue, options.keeps_fast_paths), 0,
         "Whether calls are caught only for gradients."},
        {"sends_calls_whole", T_BOOL, offsetof(gw_op_queue, options.sends_calls_whole), 0,
         "Whether the server chooses kernels."},
        {"sent_settings", T_OBJECT_EX, offsetof(gw_op_queue, options.sent_settings), READONLY,
         "The server's settings."},
        {"small_uploads", T_OBJECT_EX, offsetof(gw_op_queue, options.small_uploads), 0,
         "Copies by their contents."},
        {0},
    };
    static PyType_Slot slots[] = {
        {Py_tp_doc, "The ops that wait to be sent to one server."},
        {Py_tp_new, queue_new},
        {Py_tp_dealloc, queue_dealloc},
        {Py_tp_methods, methods},
        {Py_tp_members, members},
        {0},
    };
    const unsigned internal = Py_TPFLAGS_DISALLOW_INSTANTIATION;
    GW_CHECK(GW_ADD_TYPE(module, memory, "Memory", gw_remote_memory, internal, memory_slots));
    GW_CHECK(GW_ADD_TYPE(module, handle, "Handle", gw_handle, internal, handle_slots));
    return GW_ADD_TYPE(module, op_queue, "OpQueue", gw_op_queue, 0, slots);
}
