/* Turns the stored bytes of a block that is coded or has gaps into those of its storage. */
#include "binding/message/reader.h"

#include "container/pattern.h"

int gw_decompress(const gw_block *block, PyObject *stored, PyObject *elements) {
    GW_OWNED *frames = stored;
    GW_OWNED *target = elements;
    GW_REQUIRE(frames != NULL && target != NULL);
    GW_OWNED *module = PyImport_ImportModule(GW_ZSTD_MODULE);
    GW_REQUIRE(module);
    const int width = block->codec == GW_CODEC_ZSTD_PLANES ? (int)gw_dtype_size(block->dtype) : 0;
    return gw_discard(
        GW_INVOKE_FORMAT(module, ZstdModule, decompress, "(OOi)", frames, target, width));
}

static int decode(gw_message *self, const gw_block *block, const uint8_t *stored,
                  uint8_t *elements) {
    if (gw_codecs[block->codec].is_zstd) {
        return gw_decompress(
            block, gw_memoryview_of((PyObject *)self, (uint8_t *)stored, block->stored_size, false),
            gw_memoryview_of((PyObject *)self, elements, block->size, true));
    }
    return GW_RUN_WITHOUT_GIL(block->size, gw_decode_block, gw_block_coding(block), elements,
                              stored, block->stored_size, gw_torch_parallel_for);
}

int gw_unpack_block(gw_message *self, const gw_block *block, const uint8_t *stored,
                    uint8_t *target) {
    if (block->pattern.axis_count == 0) {
        return decode(self, block, stored, target);
    }
    if (block->codec != GW_CODEC_RAW) {
        uint8_t *decoded = gw_scratch_in(self->kept, block->size);
        GW_REQUIRE(decoded);
        GW_CHECK(decode(self, block, stored, decoded));
        stored = decoded;
    }
    PyThreadState *thread = gw_release_gil_for(block->size);
    gw_pattern_scatter(&self->metadata.tables, &block->pattern, stored, target);
    gw_restore_gil(thread);
    return 0;
}

static gw_status upload_and_decode(gw_queue queue, const gw_block *block, const uint8_t *stored,
                                   uint8_t *workspace, uint8_t *target, gw_error *error) {
    const gw_coding coding = gw_block_coding(block);
    GW_TRY(gw_check_mask(coding, stored, block->stored_size, error));
    GW_TRY(gw_copy_to_device(queue, workspace, stored, block->stored_size, error));
    return gw_device_decode(queue, coding, target, workspace, block->stored_size, error);
}

int gw_unpack_block_on(PyObject *device, gw_queue queue, const gw_block *block,
                       const uint8_t *stored, uint8_t *target) {
    /* torch reuses freed memory only behind the work that its stream already has. */
    uint8_t *address = NULL;
    GW_OWNED *workspace =
        gw_allocate_on(device, gw_device_workspace(gw_block_coding(block)), 0, &address);
    GW_REQUIRE(workspace);
    return GW_RUN_WITHOUT_GIL(GW_MAY_WAIT, upload_and_decode, queue, block, stored, address,
                              target);
}
