/* Reads a message's header, metadata and data from its source, and checks them. */
#include "binding/message/reader.h"

#include "binding/program/program.h"
#include "container/pages.h"

static bool is_buffer(const gw_message *self) {
    return self->buffer.obj != NULL;
}

/* `available` is the size of the source, or negative if that is not known. */
static gw_status read_header(gw_message *self, int64_t available, gw_error *error) {
    gw_bytes start = {self->buffer.buf, (size_t)self->buffer.len};
    uint8_t bytes[GW_HEADER_SIZE];
    if (!is_buffer(self)) {
        start.data = bytes;
        self->file.stream.size = GW_HEADER_SIZE;
        GW_TRY(gw_stream_read_some(&self->file.stream, bytes, GW_HEADER_SIZE, &start.size));
        if (start.size == 0) {
            PyErr_SetNone(gw_state.errors.end_of_stream);
            return GW_CALLBACK;
        }
    }
    GW_TRY(gw_header_read(start, &self->header, error));
    self->file.stream.size = gw_message_size(&self->header);
    self->is_all_here = available >= 0;
    return available < 0 ? GW_OK : gw_header_check_size(&self->header, (uint64_t)available, error);
}

/* Copies bytes from a position in the message. A file must stand at that position. */
static gw_status read_bytes(gw_message *self, uint64_t position, uint8_t *target, uint64_t size,
                            gw_error *error) {
    if (!is_buffer(self)) {
        return gw_stream_read(&self->file.stream, target, size, error);
    }
    memcpy(target, (const uint8_t *)self->buffer.buf + position, size);
    return GW_OK;
}

static gw_status copy_metadata(gw_message *self, const gw_limits *limits, gw_error *error) {
    GW_TRY(GW_CHECK_LIMIT(limits, message_bytes, gw_message_size(&self->header), error));
    const uint64_t size = self->header.metadata_size;
    self->metadata_bytes = malloc(size + 1);
    self->trailer = malloc(2 * gw_trailer_size(&self->header));
    GW_FAIL_IF(self->metadata_bytes == NULL || self->trailer == NULL, error, GW_LIMIT,
               "there is not enough memory for the message's metadata");
    return read_bytes(self, GW_HEADER_SIZE, self->metadata_bytes, size, error);
}

PyObject *gw_message_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    static char *names[] = {"source", "limits", "size", NULL};
    PyObject *source = NULL;
    PyObject *limits_object = NULL;
    long long available = -1;
    GW_REQUIRE_OR_NULL(PyArg_ParseTupleAndKeywords(arguments, keywords, "OO|L", names, &source,
                                                   &limits_object, &available));
    gw_limits limits;
    GW_CHECK_OR_NULL(gw_limits_from(limits_object, &limits));
    GW_OWNED *object = PyType_GenericAlloc(type, 0);
    gw_message *self = (gw_message *)object;
    GW_REQUIRE_OR_NULL(self);
    self->source = Py_NewRef(source);
    self->limits = Py_NewRef(limits_object);
    GW_REQUIRE_OR_NULL(self->kept = PyList_New(0));
    GW_CHECK_OR_NULL(PyObject_CheckBuffer(source)
                         ? PyObject_GetBuffer(source, &self->buffer, PyBUF_SIMPLE)
                         : gw_file_open(&self->file, source, false, NULL, object));
    GW_CHECK_OR_NULL(GW_RUN(read_header, self, is_buffer(self) ? self->buffer.len : available));
    GW_CHECK_OR_NULL(GW_RUN(copy_metadata, self, &limits));
    GW_CHECK_OR_NULL(GW_RUN_WITHOUT_GIL(self->header.metadata_size, gw_metadata_read, &self->header,
                                        self->metadata_bytes, &limits, &self->metadata));
    return gw_steal(&object);
}

const uint8_t *gw_message_region(const gw_message *self) {
    return is_buffer(self)
               ? (const uint8_t *)self->buffer.buf + GW_HEADER_SIZE + self->header.metadata_size
               : NULL;
}

/* Reads each run of selected chunks. A file that cannot seek has to read the others too. */
static gw_status move_data(gw_message *self, const gw_data *data, gw_error *error) {
    const uint64_t data_start = GW_HEADER_SIZE + self->header.metadata_size;
    const uint64_t count = gw_chunk_count(&self->header);
    const bool reads_all = self->subset.chunks == NULL || (!is_buffer(self) && !self->can_seek);
    for (gw_chunks run = {0, 0}; run.begin < count; run.begin = ++run.end) {
        while (run.end < count && (reads_all || self->subset.chunks[run.end])) {
            run.end++;
        }
        if (run.end > run.begin) {
            GW_TRY(gw_file_skip_to(&self->file, data_start + (run.begin * GW_CHUNK_SIZE)));
            GW_TRY(gw_data_read(data, run, error));
        }
    }
    return gw_file_skip_to(&self->file, data_start + data->size);
}

/* No selected tensor has a byte in these chunks, so they get the trailer's checksums unchecked. */
static void pass_unselected(const gw_message *self, uint8_t *checksums) {
    for (uint64_t i = 0; self->subset.chunks != NULL && i < gw_chunk_count(&self->header); i++) {
        if (!self->subset.chunks[i]) {
            memcpy(checksums + (i * GW_CHECKSUM_SIZE), self->trailer + (i * GW_CHECKSUM_SIZE),
                   GW_CHECKSUM_SIZE);
        }
    }
}

static gw_status fetch(gw_message *self, const gw_span *spans, size_t span_count, gw_error *error) {
    const uint64_t trailer_size = gw_trailer_size(&self->header);
    gw_data data = {spans,
                    span_count,
                    self->header.data_size,
                    self->trailer + trailer_size,
                    .stream = is_buffer(self) ? NULL : &self->file.stream,
                    .region = (uint8_t *)gw_message_region(self),
                    .parallel_for = gw_state.torch.loaded ? gw_torch_parallel_for : NULL};
    PyThreadState *thread = gw_release_gil_to_move(&data);
    data.is_cold = self->is_all_here && gw_prefer_huge_pages_under(&data);
    const gw_status status = move_data(self, &data, error);
    gw_restore_gil(thread);
    GW_TRY(status);
    GW_TRY(read_bytes(self, gw_message_size(&self->header) - trailer_size, self->trailer,
                      trailer_size, error));
    pass_unselected(self, data.checksums);
    return gw_trailer_check(&self->header, self->trailer, data.checksums, error);
}

/* False if one of them has a relay. */
static bool copy_spans(const uint8_t *region, const gw_span *spans, size_t span_count) {
    for (size_t i = 0; i < span_count; i++) {
        if (spans[i].relay != NULL) {
            return false;
        }
        memcpy(spans[i].memory, region + spans[i].position, spans[i].size);
    }
    return true;
}

int gw_message_fetch(gw_message *self, const gw_span *spans, size_t span_count) {
    GW_RAISE_IF(self->consumed, PyExc_RuntimeError, "the message's data has already been read");
    self->consumed = true;
    if (self->is_trusted && copy_spans(gw_message_region(self), spans, span_count)) {
        return 0;
    }
    return GW_RUN(fetch, self, spans, span_count);
}

PyObject *gw_decode_object(const gw_message *self, PyObject *tensors, PyObject *load_context) {
    const gw_bytes term = self->metadata.sections.object;
    if (term.size == 0) {
        Py_RETURN_NONE;
    }
    GW_OWNED *shared = PyDict_New();
    gw_term_reader reader = {.cursor = gw_cursor_over(term),
                             .tensors = tensors,
                             .shared = shared,
                             .load_context = load_context};
    return shared == NULL ? NULL : gw_read_term(&reader);
}
