/* Seals an encoder, and writes its message to memory or to a file. */
#include "binding/message/encoder.h"

#include "container/pages.h"
#include "message/metadata.h"

static int lay_out_data(gw_encoder *self, gw_codec codec) {
    const bool has_graph = self->graph.size > 0;
    for (size_t i = 0; has_graph && i < self->sources.count; i++) {
        if (self->tables.tensors.items[i].flags & GW_TENSOR_IN_AUTOGRAD) {
            self->sources.items[i].keeps_strides = true;
        }
    }
    GW_CLEANUP(gw_origins_release) gw_origins origins = {0};
    const gw_plan_options options = {.keeps_alignment = has_graph, .keeps_gaps = self->keeps_gaps};
    GW_CHECK(GW_RUN(gw_plan_storages, &self->tables, self->sources.items, options, &origins));
    GW_CHECK(gw_prepare_spans(self, &origins, codec));
    GW_REQUIRE_MEMORY(gw_place_blocks(&self->tables, &self->header.data_size));
    for (size_t i = 0; i < self->spans.count; i++) {
        self->spans.items[i].position = self->tables.blocks.items[i].position;
        self->spans.items[i].size = self->tables.blocks.items[i].stored_size;
    }
    return 0;
}

int gw_seal(gw_encoder *self, gw_codec codec) {
    static const uint8_t room_for_header[GW_HEADER_SIZE];
    gw_put_raw(&self->head, room_for_header, sizeof room_for_header);
    GW_CHECK(lay_out_data(self, codec));
    const gw_sections sections = {gw_buffer_bytes(&self->object), gw_buffer_bytes(&self->graph),
                                  gw_buffer_bytes(&self->notes)};
    gw_metadata_write(&self->tables, &sections, &self->header, &self->head);
    GW_REQUIRE_MEMORY(!self->head.failed && !self->graph.failed);
    gw_header_write(self->header, self->head.data);
    self->trailer = malloc(gw_trailer_size(&self->header));
    return self->trailer == NULL ? gw_no_memory() : 0;
}

PyObject *gw_encoder_seal(gw_encoder *self, PyObject *arguments) {
    const char *id = NULL;
    Py_ssize_t id_size = 0;
    int is_signed = 0;
    unsigned codec = GW_CODEC_RAW;
    GW_REQUIRE_OR_NULL(PyArg_ParseTuple(arguments, "y#pI", &id, &id_size, &is_signed, &codec));
    GW_RAISE_IF_OR_NULL(
        codec >= GW_CODEC_COUNT || id_size != GW_ID_SIZE || self->head.size > 0, PyExc_ValueError,
        "an encoder is sealed once, with a known codec and an id of %d bytes", GW_ID_SIZE);
    self->header.is_signed = is_signed;
    memcpy(self->header.id, id, GW_ID_SIZE);
    GW_CHECK_OR_NULL(gw_seal(self, (gw_codec)codec));
    return PyLong_FromUnsignedLongLong(gw_message_size(&self->header));
}

static int check_ready(const gw_encoder *self, PyObject *signer) {
    GW_RAISE_IF(self->trailer == NULL || self->header.is_signed != (signer != Py_None),
                PyExc_ValueError, "the encoder is not sealed, or not for this signer");
    return 0;
}

/* Writes the data region to a stream or, if that is NULL, to memory. */
static gw_status write_data(const gw_encoder *self, gw_stream *stream, uint8_t *region,
                            uint8_t *checksums, gw_error *error) {
    const gw_data data = {self->spans.items,
                          self->spans.count,
                          self->header.data_size,
                          checksums,
                          stream,
                          region,
                          .parallel_for = gw_torch_parallel_for};
    PyThreadState *thread = gw_release_gil_to_move(&data);
    const gw_status status = gw_data_write(&data, error);
    gw_restore_gil(thread);
    return status;
}

/* The signer has seen every byte before the signature. */
static int sign(const gw_encoder *self, PyObject *signer, uint8_t *trailer) {
    GW_OWNED *signature = GW_INVOKE_NO_ARGS(signer, Signer, digest);
    GW_REQUIRE(signature);
    GW_RAISE_IF(!PyBytes_Check(signature) || PyBytes_Size(signature) != GW_SIGNATURE_SIZE,
                PyExc_ValueError, "a signature has %d bytes", GW_SIGNATURE_SIZE);
    memcpy(trailer + gw_signature_offset(&self->header), PyBytes_AsString(signature),
           GW_SIGNATURE_SIZE);
    return 0;
}

static int fill(const gw_encoder *self, PyObject *bytes, PyObject *signer) {
    uint8_t *start = (uint8_t *)PyBytes_AsString(bytes);
    uint8_t *trailer = start + self->head.size + self->header.data_size;
    gw_prefer_huge_pages(start, gw_message_size(&self->header));
    memcpy(start, self->head.data, self->head.size);
    GW_CHECK(GW_RUN(write_data, self, NULL, start + self->head.size, trailer));
    if (signer != Py_None) {
        const size_t size = (size_t)(trailer - start) + gw_signature_offset(&self->header);
        GW_OWNED *signed_part = gw_memoryview_of(bytes, start, size, false);
        GW_REQUIRE(signed_part);
        GW_CHECK(gw_discard(GW_INVOKE(signer, Signer, update, signed_part)));
        GW_CHECK(sign(self, signer, trailer));
    }
    gw_trailer_seal(&self->header, trailer);
    return 0;
}

PyObject *gw_encoder_to_bytes(gw_encoder *self, PyObject *signer) {
    GW_CHECK_OR_NULL(check_ready(self, signer));
    GW_OWNED *bytes = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)gw_message_size(&self->header));
    return bytes == NULL || fill(self, bytes, signer) < 0 ? NULL : gw_steal(&bytes);
}

static gw_status write_message(gw_encoder *self, PyObject *signer, gw_error *error) {
    gw_stream *stream = &self->file.stream;
    const uint64_t checksums_size = gw_signature_offset(&self->header);
    GW_TRY(gw_stream_write(stream, self->head.data, self->head.size, error));
    GW_TRY(write_data(self, stream, NULL, self->trailer, error));
    GW_TRY(gw_stream_write(stream, self->trailer, checksums_size, error));
    if (signer != NULL) {
        GW_TRY(gw_stream_flush(stream, error));
        GW_RETURN_IF(sign(self, signer, self->trailer) < 0, GW_CALLBACK);
    }
    gw_trailer_seal(&self->header, self->trailer);
    GW_TRY(gw_stream_write(stream, self->trailer + checksums_size,
                           gw_trailer_size(&self->header) - checksums_size, error));
    return gw_stream_flush(stream, error);
}

PyObject *gw_encoder_write(gw_encoder *self, PyObject *arguments) {
    PyObject *file = NULL;
    PyObject *signer = NULL;
    GW_REQUIRE_OR_NULL(PyArg_ParseTuple(arguments, "OO", &file, &signer));
    GW_CHECK_OR_NULL(check_ready(self, signer));
    signer = signer == Py_None ? NULL : signer;
    GW_CHECK_OR_NULL(gw_file_open(&self->file, file, true, signer, (PyObject *)self));
    GW_CHECK_OR_NULL(GW_RUN(write_message, self, signer));
    Py_RETURN_NONE;
}
