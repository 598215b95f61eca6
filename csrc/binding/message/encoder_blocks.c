/* Chooses each block's codec, and finds the span that will supply its stored bytes. */
#include "binding/message/encoder.h"

#include "container/pattern.h"

/* One block, while its span is being found. */
typedef struct {
    gw_encoder *encoder;
    gw_block *block;
    gw_span *span;
    gw_relay_context *relay_context;
} pending_block;

/* Consumes a tensor of bytes, keeps it as long as the encoder, and makes it the span's memory. */
static int use_tensor(const pending_block *self, PyObject *bytes) {
    GW_CHECK(gw_append(self->encoder->kept, bytes));
    gw_tensor_info info;
    GW_CHECK(gw_inspect_tensor(bytes, &info));
    self->span->memory = gw_memory_at(info.address);
    return 0;
}

/* Blocks are padded, so a codec has to save a whole unit of alignment to save anything. */
static bool saves_space(const gw_block *block, uint64_t stored_size) {
    return gw_round_up(stored_size, GW_ALIGNMENT) < gw_round_up(block->size, GW_ALIGNMENT);
}

static gw_coding coding_with(const gw_block *block, gw_codec codec) {
    gw_coding coding = gw_block_coding(block);
    coding.codec = codec;
    return coding;
}

static bool may_save_space(const gw_block *block, gw_codec codec) {
    const gw_coding coding = coding_with(block, codec);
    if (codec == GW_CODEC_RAW || !gw_codec_takes(codec, block->dtype)) {
        return false;
    }
    return saves_space(block, gw_codecs[codec].is_lossy ? gw_run_size(coding, NULL)
                                                        : gw_mask_size(coding) + 1);
}

/* Gives the block this codec if that makes it smaller, and returns whether it did. */
static bool adopt(gw_block *block, gw_codec codec, uint64_t stored_size) {
    if (!saves_space(block, stored_size)) {
        return false;
    }
    block->codec = codec;
    block->stored_size = stored_size;
    return true;
}

static int gather(const pending_block *self, const gw_pattern *pattern) {
    const gw_block *block = self->block;
    uint8_t *target = gw_scratch_in(self->encoder->kept, block->size);
    GW_REQUIRE(target);
    PyThreadState *thread = gw_release_gil_for(block->size);
    gw_pattern_gather(&self->encoder->tables, pattern, self->span->memory, target);
    gw_restore_gil(thread);
    self->span->memory = target;
    return 0;
}

static int compress(const pending_block *self) {
    GW_OWNED *module = PyImport_ImportModule(GW_ZSTD_MODULE);
    GW_REQUIRE(module);
    GW_OWNED *raw =
        gw_memoryview_of((PyObject *)self->encoder, self->span->memory, self->block->size, false);
    GW_REQUIRE(raw);
    const gw_dtype dtype = self->block->dtype;
    const int width = gw_codec_takes(GW_CODEC_ZSTD_PLANES, dtype) ? (int)gw_dtype_size(dtype) : 0;
    GW_OWNED *result = GW_INVOKE_FORMAT(module, ZstdModule, compress, "(Oi)", raw, width);
    GW_REQUIRE(result);
    char *bytes = NULL;
    Py_ssize_t size = 0;
    int has_planes = 0;
    GW_REQUIRE(PyArg_ParseTuple(result, "y#p", &bytes, &size, &has_planes));
    if (!adopt(self->block, has_planes ? GW_CODEC_ZSTD_PLANES : GW_CODEC_ZSTD, (uint64_t)size)) {
        return 0;
    }
    self->span->memory = (uint8_t *)bytes;
    return gw_append(self->encoder->kept, gw_steal(&result));
}

static gw_status relay_coded(const gw_span *span, uint64_t offset, uint64_t size,
                             gw_piece_handler handle, void *context, gw_error *Py_UNUSED(error)) {
    return gw_coder_emit(span->context, offset, size, handle, context);
}

static int code_on_host(const pending_block *self, gw_codec codec) {
    if (codec == GW_CODEC_RAW || gw_codecs[codec].is_zstd) {
        return codec == GW_CODEC_RAW ? 0 : compress(self);
    }
    gw_coder *coder = &self->relay_context->coder;
    GW_CHECK(GW_RUN_WITHOUT_GIL(codec == GW_CODEC_SPARSE ? self->block->size : 0, gw_coder_start,
                                coder, coding_with(self->block, codec), self->span->memory,
                                gw_torch_parallel_for));
    if (adopt(self->block, codec, coder->size)) {
        self->span->relay = relay_coded;
        self->span->context = coder;
    } else {
        gw_coder_release(coder);
    }
    return 0;
}

static int code_on_device(const pending_block *self, PyObject *device, gw_codec codec) {
    const gw_coding coding = coding_with(self->block, codec);
    uint8_t *address = NULL;
    GW_OWNED *workspace = gw_allocate_on(device, gw_device_workspace(coding), 0, &address);
    GW_REQUIRE(workspace);
    uint64_t size = 0;
    GW_CHECK(GW_RUN_WITHOUT_GIL(GW_MAY_WAIT, gw_device_encode, self->relay_context->queue, coding,
                                address, self->span->memory, &size));
    return adopt(self->block, codec, size) ? use_tensor(self, gw_steal(&workspace)) : 0;
}

static PyObject *pack_on_device(const pending_block *self, const gw_origin *origin) {
    const gw_encoder *encoder = self->encoder;
    const gw_pattern *pattern = &origin->pattern;
    const uint64_t start = origin->address - encoder->sources.items[origin->tensor].storage_address;
    return PyObject_CallFunction(gw_state.torch.pack_block, "OKKN",
                                 encoder->entries.items[origin->tensor].tensor,
                                 (unsigned long long)start, (unsigned long long)pattern->run,
                                 gw_tuple_of(&encoder->tables.numbers.items[pattern->axes],
                                             2 * (size_t)pattern->axis_count));
}

/* Copies a block's pieces into zeros. The bytes between them belong to no tensor of the message,
 * and must not be sent. */
static int join_pieces(const pending_block *self, const gw_piece *pieces, size_t count) {
    const uint64_t size = self->block->size;
    uint8_t *target = gw_scratch_in(self->encoder->kept, size);
    GW_REQUIRE(target);
    PyThreadState *thread = gw_release_gil_for(size);
    memset(target, 0, size);
    bool copied = true;
    for (const gw_piece *piece = pieces; copied && piece < pieces + count; piece++) {
        copied = gw_pattern_copy(&self->encoder->tables, &piece->pattern,
                                 self->span->memory + piece->offset, target + piece->offset);
    }
    gw_restore_gil(thread);
    self->span->memory = target;
    return copied ? 0 : gw_no_memory();
}

static int prepare_block(const pending_block *self, const gw_origins *origins,
                         const gw_origin *origin, gw_codec codec) {
    codec = may_save_space(self->block, codec) ? codec : GW_CODEC_RAW;
    self->span->memory = gw_memory_at(origin->address);
    if (self->encoder->sources.items[origin->tensor].device.size > 0) {
        GW_OWNED *packed = pack_on_device(self, origin);
        GW_OWNED *device = packed == NULL ? NULL : GW_GET(packed, device);
        GW_REQUIRE(device);
        /* Pieces are joined on the host. */
        const int has_queue =
            origin->piece_count > 0 ? 0 : gw_find_queue(device, codec, &self->relay_context->queue);
        GW_CHECK(has_queue);
        GW_CHECK(use_tensor(self, has_queue ? gw_steal(&packed) : GW_CALL_METHOD(packed, cpu)));
        if (has_queue) {
            self->span->relay = gw_relay_download;
            self->span->context = &self->relay_context->queue;
            return codec == GW_CODEC_RAW ? 0 : code_on_device(self, device, codec);
        }
    } else if (origin->pattern.axis_count > 0) {
        GW_CHECK(gather(self, &origin->pattern));
    }
    if (origin->piece_count > 0) {
        GW_CHECK(
            join_pieces(self, &origins->pieces.items[origin->first_piece], origin->piece_count));
    }
    return code_on_host(self, codec);
}

static void mark_exact(const gw_tables *tables, uint32_t row, bool *exact) {
    const gw_tensor *tensor = &tables->tensors.items[row];
    if (tensor->layout == GW_STRIDED) {
        exact[tensor->storage] = true;
    }
    for (unsigned i = 0; i < gw_layout_parts(tensor->layout); i++) {
        exact[tables->tensors.items[tensor->parts[i]].storage] = true;
    }
}

/* Marks the storages that hold more than activations of one dtype. Blocks may overlap, so a lossy
 * codec has to leave all of such a storage alone. */
static void find_exact_storages(const gw_encoder *self, bool *exact) {
    const gw_tables *tables = &self->tables;
    for (uint32_t row = 0; row < tables->tensors.count; row++) {
        const gw_tensor *tensor = &tables->tensors.items[row];
        const gw_source *source = &self->sources.items[row];
        if (source->named || source->role == GW_ROLE_WEIGHT) {
            mark_exact(tables, row, exact);
            if (tensor->flags & GW_TENSOR_HAS_GRAD) {
                mark_exact(tables, tensor->grad, exact);
            }
        } else if (tensor->layout == GW_STRIDED) {
            const gw_storage *storage = &tables->storages.items[tensor->storage];
            exact[tensor->storage] |=
                storage->block_count > 0 &&
                tables->blocks.items[storage->first_block].dtype != tensor->dtype;
        }
    }
}

int gw_prepare_spans(gw_encoder *self, const gw_origins *origins, gw_codec codec) {
    const gw_tables *tables = &self->tables;
    GW_REQUIRE_MEMORY(GW_EXTEND(self->spans, origins->blocks.count));
    GW_REQUIRE_MEMORY(GW_EXTEND(self->relay_contexts, origins->blocks.count));
    GW_SCOPED bool *exact = NULL;
    if (gw_codecs[codec].is_lossy) {
        GW_REQUIRE_MEMORY(exact = gw_allocate(tables->storages.count, sizeof(bool)));
        find_exact_storages(self, exact);
    }
    for (size_t index = 0; index < tables->storages.count; index++) {
        const gw_storage *storage = &tables->storages.items[index];
        for (size_t i = storage->first_block; i < storage->first_block + storage->block_count;
             i++) {
            const pending_block next = {self, &tables->blocks.items[i], &self->spans.items[i],
                                        &self->relay_contexts.items[i]};
            GW_CHECK(prepare_block(&next, origins, &origins->blocks.items[i],
                                   exact != NULL && exact[index] ? GW_CODEC_RAW : codec));
        }
    }
    return 0;
}
