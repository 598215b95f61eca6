/* The Column type: finds the message that holds each row, and the row's bytes in its storage. */
#include "binding/message/column.h"

#include "container/pattern.h"

/* The rows that one message adds to a column. */
typedef struct {
    gw_message *message; /* Owned. */
    const gw_storage *storage;
    uint64_t first_row; /* In the column. */
    uint64_t count;
    uint64_t start; /* These two are bytes in the storage: of its first row, and between rows. */
    uint64_t stride;
    gw_pattern row; /* The bytes of one row, in row-major order. */
} part;

typedef struct {
    PyObject_HEAD
    GW_ARRAY(part) parts;
    uint64_t count;
    uint64_t row_size;
    gw_decoded_piece piece; /* Kept between calls, for rows that are read in order. */
} column;

static void column_dealloc(column *self) {
    for (size_t i = 0; i < self->parts.count; i++) {
        Py_DECREF(self->parts.items[i].message);
    }
    GW_RELEASE(self->parts);
    Py_XDECREF(self->piece.bytes);
    gw_free_instance((PyObject *)self);
}

static int describe_row(gw_tables *tables, const gw_tensor *tensor, gw_pattern *row) {
    const uint64_t width = gw_dtype_size(tensor->dtype);
    *row = (gw_pattern){.run = width, .axes = (uint32_t)tables->numbers.count};
    for (uint32_t i = tensor->rank - 1; i > 0; i--) {
        const int64_t count = tables->numbers.items[tensor->sizes + i];
        const uint64_t stride =
            (uint64_t)tables->numbers.items[tensor->sizes + tensor->rank + i] * width;
        if (count < 2 || (row->axis_count == 0 && stride == row->run)) {
            row->run *= (uint64_t)count;
        } else {
            GW_CHECK(GW_RUN(gw_pattern_add_axis, tables, row, (gw_axis){(uint64_t)count, stride}));
        }
    }
    return 0;
}

static PyObject *column_append(column *self, PyObject *arguments) {
    gw_message *message = NULL;
    unsigned index = 0;
    GW_REQUIRE_OR_NULL(
        PyArg_ParseTuple(arguments, "O!I", gw_state.types.message, &message, &index));
    gw_tables *tables = &message->metadata.tables;
    const gw_tensor *tensor = index < tables->tensors.count ? &tables->tensors.items[index] : NULL;
    GW_RAISE_IF_OR_NULL(tensor == NULL || tensor->layout != GW_STRIDED || tensor->rank == 0 ||
                            message->pieces.items == NULL,
                        PyExc_ValueError, "expected a tensor with rows, in a located message");
    const uint64_t width = gw_dtype_size(tensor->dtype);
    part next = {message,
                 &tables->storages.items[tensor->storage],
                 .first_row = self->count,
                 .count = (uint64_t)tables->numbers.items[tensor->sizes],
                 .start = tensor->offset * width,
                 .stride = (uint64_t)tables->numbers.items[tensor->sizes + tensor->rank] * width};
    if (next.count == 0) {
        Py_RETURN_NONE;
    }
    GW_CHECK_OR_NULL(describe_row(tables, tensor, &next.row));
    uint64_t size = 0;
    uint64_t extent = 0;
    uint64_t count = 0;
    GW_RAISE_IF_OR_NULL(
        (next.row.run > 0 && !gw_pattern_measure(tables, &next.row, &size, &extent)) ||
            (self->count > 0 && size != self->row_size) || !gw_add(self->count, next.count, &count),
        gw_state.errors.format, "malformed message: its rows are too large or many");
    GW_RAISE_IF_OR_NULL(size > 0 && next.storage->block_count == 0, gw_state.errors.format,
                        "a tensor has no values, as on the meta device");
    part *place = GW_PUSH(self->parts);
    GW_RETURN_IF(place == NULL, PyErr_NoMemory());
    *place = next;
    Py_INCREF((PyObject *)message);
    self->count = count;
    self->row_size = size;
    Py_RETURN_NONE;
}

/* Packs the bytes of a pattern. Narrow gaps are read along with them, which saves system calls. */
static int gather(gw_row_reader *reader, const gw_storage *storage, gw_pattern pattern,
                  uint64_t start, uint8_t *target) {
    if (pattern.axis_count == 0) {
        return gw_read_storage(reader, storage, start, pattern.run, target);
    }
    const gw_tables *tables = &reader->message->metadata.tables;
    uint64_t size = 0;
    uint64_t extent = 0;
    (void)!gw_pattern_measure(tables, &pattern, &size,
                              &extent); /* `column_append` has checked it. */
    if (gw_has_wide_gaps(size, extent)) {
        const gw_axis axis = gw_pattern_axis(tables, &pattern, --pattern.axis_count);
        for (uint64_t i = 0; i < axis.count; i++) {
            GW_CHECK(gather(reader, storage, pattern, start + (i * axis.stride),
                            target + (i * (size / axis.count))));
        }
        return 0;
    }
    GW_SCOPED uint8_t *spread = malloc(extent);
    GW_REQUIRE_MEMORY(spread);
    GW_CHECK(gw_read_storage(reader, storage, start, extent, spread));
    gw_pattern_gather(tables, &pattern, spread, target);
    return 0;
}

static part part_with(const column *self, uint64_t row) {
    const part *parts = self->parts.items;
    return parts[GW_FIRST_WHERE(i, self->parts.count, parts[i].first_row + parts[i].count > row)];
}

static int row_at(const column *self, PyObject *rows, Py_ssize_t position, uint64_t *row) {
    GW_OWNED *item = PySequence_GetItem(rows, position);
    GW_REQUIRE(item);
    const Py_ssize_t index = PyNumber_AsSsize_t(item, PyExc_IndexError);
    GW_REQUIRE(index != -1 || !PyErr_Occurred());
    *row = (uint64_t)index + (index < 0 ? self->count : 0);
    GW_RAISE_IF(*row >= self->count, PyExc_IndexError, "index %zd is out of range for %llu rows",
                index, (unsigned long long)self->count);
    return 0;
}

static int read_rows(const column *self, gw_row_reader *reader, PyObject *rows,
                     const gw_tensor_info *target) {
    const Py_ssize_t count = PySequence_Size(rows);
    GW_CHECK(count);
    GW_CHECK(gw_stamp_of(reader->descriptor, &reader->stamp));
    uint64_t size = 0;
    GW_RAISE_IF(!gw_multiply((uint64_t)count, self->row_size, &size) || size > target->extent ||
                    !target->on_cpu || (size > 0 && target->address == 0),
                PyExc_ValueError, "the target has no room for the rows");
    for (Py_ssize_t first = 0, end = 0; first < count; first = end) {
        uint64_t row = 0;
        GW_CHECK(row_at(self, rows, first, &row));
        const part from = part_with(self, row);
        /* Rows that follow each other in the storage are read together. */
        gw_pattern pattern = from.row;
        const bool are_joined = pattern.axis_count == 0 && from.stride == pattern.run;
        for (end = first + 1; are_joined && end < count; end++) {
            uint64_t next = 0;
            GW_CHECK(row_at(self, rows, end, &next));
            if (next != row + (uint64_t)(end - first) || next == from.first_row + from.count) {
                break;
            }
            pattern.run += from.row.run;
        }
        reader->message = from.message;
        GW_CHECK(size == 0
                     ? 0
                     : gather(reader, from.storage, pattern,
                              from.start + ((row - from.first_row) * from.stride),
                              gw_memory_at(target->address) + ((uint64_t)first * self->row_size)));
    }
    return 0;
}

static PyObject *column_read(column *self, PyObject *arguments) {
    gw_row_reader reader = {0};
    PyObject *rows = NULL;
    PyObject *tensor = NULL;
    gw_tensor_info target;
    GW_REQUIRE_OR_NULL(PyArg_ParseTuple(arguments, "iOO", &reader.descriptor, &rows, &tensor));
    GW_CHECK_OR_NULL(gw_torch_load());
    GW_CHECK_OR_NULL(gw_inspect_pointwise_result(tensor, &target));
    reader.piece = self->piece;
    self->piece = (gw_decoded_piece){0};
    const int result = read_rows(self, &reader, rows, &target);
    Py_XDECREF(self->piece.bytes); /* Another thread may have left one. */
    self->piece = reader.piece;
    return result < 0 ? NULL : Py_NewRef(Py_None);
}

static Py_ssize_t column_length(column *self) {
    return (Py_ssize_t)self->count;
}

int gw_column_init(PyObject *module) {
    static PyMethodDef methods[] = {
        GW_METHOD(column, append, METH_VARARGS, "Adds the rows of a located message's tensor."),
        GW_METHOD(column, read, METH_VARARGS, "Fills a new tensor with some rows, verified."),
        {0},
    };
    static PyType_Slot slots[] = {
        {Py_tp_doc, "The index of tensors in a file that are joined along their first dimension."},
        {Py_tp_dealloc, column_dealloc},
        {Py_tp_methods, methods},
        {Py_sq_length, column_length},
        {0},
    };
    return GW_ADD_TYPE(module, column, "Column", column, 0, slots);
}
