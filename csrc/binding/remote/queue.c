/* The OpQueue and Handle types. */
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
    bool is_prefetched;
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
    uint64_t batch_number;
    uint64_t last_handle;
    unsigned long long total_op_count;
    Py_ssize_t stream_after;
};

/* Handles that the client makes begin here. Those below are places in the server's description. */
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

static gw_handle *make_handle(gw_op_queue *queue, PyObject *server, uint64_t number,
                              unsigned access) {
    gw_handle *self = (gw_handle *)PyType_GenericAlloc(gw_state.types.handle, 0);
    if (self != NULL) {
        self->queue = (gw_op_queue *)Py_NewRef((PyObject *)queue);
        self->server = Py_NewRef(server);
        self->number = number;
        self->access = access;
        self->is_weight = number < FIRST_HANDLE;
    }
    return self;
}

gw_handle *gw_new_handle(gw_op_queue *queue, PyObject *server, unsigned access) {
    return make_handle(queue, server, ++queue->last_handle, access);
}

static void handle_dealloc(gw_handle *self) {
    batch *waiting = &self->queue->waiting;
    if (self->batch == self->queue->batch_number) {
        waiting->slots.items[self->slot].handle = NULL;
    }
    /* Without memory for the note, the server keeps the tensor until the session ends. */
    uint64_t *released = self->is_stored && !self->is_weight ? GW_PUSH(waiting->released) : NULL;
    if (released != NULL) {
        *released = self->number;
    }
    Py_DECREF((PyObject *)self->queue);
    Py_DECREF(self->server);
    gw_free_instance((PyObject *)self);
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
    }
    GW_APPEND(queued, waiting->ops);
    *queued = (queued_op){.name = Py_NewRef(op->name),
                          .end = waiting->terms.size,
                          .flags = op->has_keywords ? GW_OP_KEYWORDS : 0,
                          .result_count = op->result_count};
    waiting->writes |= op->writes;
    self->total_op_count++;
    return waiting->terms.failed ? gw_no_memory() : 0;
}

int gw_queue_append(gw_op_queue *queue, const gw_remote_op *op) {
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
            each->is_prefetched = each->handle->is_prefetched;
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
            gw_put_token(&writer->builder.ops, token);
        }
        gw_builder_end_op(&writer->builder, op->result_count);
        start = op->end;
    }
    return 0;
}

static PyObject *write_program(const batch *self, uint32_t parameter_count,
                               PyObject *load_context) {
    gw_op_writer writer = {
        .builder = {.parameter_count = parameter_count, .value_count = parameter_count}};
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

static int list_slots(const batch *self, PyObject *inputs, PyObject *kept, PyObject *prefetched) {
    for (size_t i = 0; i < self->slots.count; i++) {
        const slot *each = &self->slots.items[i];
        if (each->upload != NULL) {
            GW_CHECK(PyList_Append(inputs, each->upload));
        } else if (!each->is_result || each->is_kept) {
            GW_OWNED *number = PyLong_FromUnsignedLongLong(each->number);
            GW_REQUIRE(number);
            GW_CHECK(PyList_Append(each->is_result ? kept : inputs, number));
            GW_CHECK(each->is_prefetched ? PyList_Append(prefetched, number) : 0);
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
    GW_OWNED *prefetched = kept == NULL ? NULL : PyList_New(0);
    if (prefetched == NULL || list_slots(self, inputs, kept, prefetched) < 0) {
        return NULL;
    }
    GW_OWNED *released = gw_tuple_of((const int64_t *)self->released.items, self->released.count);
    GW_OWNED *program =
        released == NULL ? NULL : write_program(self, parameter_count, load_context);
    return program == NULL
               ? NULL
               : GW_PACK(OpBatch, .program = gw_steal(&program), .inputs = gw_steal(&inputs),
                         .kept = gw_steal(&kept), .released = gw_steal(&released),
                         .prefetched = gw_steal(&prefetched),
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
    PyObject *server = NULL;
    unsigned long long number = 0;
    unsigned access = 0;
    if (!PyArg_ParseTuple(arguments, "OKI", &server, &number, &access)) {
        return NULL;
    }
    gw_handle *handle = make_handle(self, server, number, access);
    if (handle != NULL) {
        handle->is_stored = true;
    }
    return (PyObject *)handle;
}

static PyObject *queue_new(PyTypeObject *type, PyObject *Py_UNUSED(arguments),
                           PyObject *Py_UNUSED(keywords)) {
    gw_op_queue *self = (gw_op_queue *)PyType_GenericAlloc(type, 0);
    if (self != NULL) {
        self->batch_number = 1;
        self->last_handle = FIRST_HANDLE;
    }
    return (PyObject *)self;
}

static void queue_dealloc(gw_op_queue *self) {
    release_batch(&self->waiting);
    gw_free_instance((PyObject *)self);
}

int gw_queue_init(PyObject *module) {
    static PyMemberDef handle_members[] = {
        {"server", T_OBJECT_EX, offsetof(gw_handle, server), READONLY, "Where the tensor is."},
        {"number", T_ULONGLONG, offsetof(gw_handle, number), READONLY, "Its name there."},
        {"access", T_UINT, offsetof(gw_handle, access), 0, "What may be done with it."},
        {"is_weight", T_BOOL, offsetof(gw_handle, is_weight), READONLY,
         "Whether it is a parameter or a buffer of the served module."},
        {0},
    };
    static PyType_Slot handle_slots[] = {
        {Py_tp_doc, "A server's tensor, which is released when this dies."},
        {Py_tp_dealloc, handle_dealloc},
        {Py_tp_members, handle_members},
        {0},
    };
    static PyType_Spec handle_spec = {"gradwire._C.Handle", sizeof(gw_handle), 0,
                                      Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
                                      handle_slots};
    static PyMethodDef methods[] = {
        {"take", (PyCFunction)queue_take, METH_O, "Empties the queue into an op record."},
        {"reserve", (PyCFunction)queue_reserve, METH_O, "The first of so many new numbers."},
        {"handle", (PyCFunction)queue_handle, METH_VARARGS, "For a tensor that the server has."},
        {0},
    };
    static PyMemberDef members[] = {
        {"op_count", T_PYSSIZET, offsetof(gw_op_queue, waiting.ops.count), READONLY,
         "How many ops wait."},
        {"total_op_count", T_ULONGLONG, offsetof(gw_op_queue, total_op_count), READONLY,
         "How many ops it has ever had, which is the number of the next."},
        {"stream_after", T_PYSSIZET, offsetof(gw_op_queue, stream_after), 0,
         "With so many ops waiting, the callback has the server send them. With 0 it never does."},
        {"released_count", T_PYSSIZET, offsetof(gw_op_queue, waiting.released.count), READONLY,
         "How many stored tensors have died since the queue was last taken."},
        {"writes", T_BOOL, offsetof(gw_op_queue, waiting.writes), READONLY,
         "Whether a waiting op changes a tensor."},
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
    static PyType_Spec spec = {"gradwire._C.OpQueue", sizeof(gw_op_queue), 0, Py_TPFLAGS_DEFAULT,
                               slots};
    GW_REQUIRE(gw_state.types.handle = gw_add_type(module, &handle_spec));
    GW_REQUIRE(gw_state.types.op_queue = gw_add_type(module, &spec));
    return 0;
}
