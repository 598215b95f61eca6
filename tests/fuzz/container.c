/* The input is a header and then metadata. The sizes and checksums are repaired, data is made up
 * to fit, and the message is read from memory and from a stream, down to its storages. */
#include "fuzz.h"

#include "base/checked.h"
#include "codecs/block.h"
#include "container/data.h"
#include "container/pattern.h"
#include "kernels/kernels.h"
#include "message/metadata.h"

static void read_header(gw_bytes input) {
    const size_t size = gw_min(input.size, GW_HEADER_SIZE);
    uint8_t *bytes = exact_repeat(input, size);
    gw_header header;
    gw_error error;
    const gw_status unrepaired = gw_header_read((gw_bytes){bytes, size}, &header, &error);
    EXPECT(unrepaired == GW_OK || unrepaired == GW_FORMAT);
    if (size == GW_HEADER_SIZE) {
        const uint32_t checksum = gw_crc32c(0, bytes, size - GW_CHECKSUM_SIZE);
        memcpy(bytes + size - GW_CHECKSUM_SIZE, &checksum, GW_CHECKSUM_SIZE);
    }
    if (gw_header_read((gw_bytes){bytes, size}, &header, &error) == GW_OK) {
        const uint64_t message_size = gw_message_size(&header);
        EXPECT(message_size > header.metadata_size && message_size > header.data_size);
        EXPECT(gw_header_check_size(&header, message_size, &error) == GW_OK);
        EXPECT(gw_header_check_size(&header, message_size - 1, &error) == GW_FORMAT);
    }
    free(bytes);
}

/* The reader relies on this when it makes a tensor over its storage. */
static void check_tensor(const gw_tables *tables, const gw_tensor *tensor) {
    const int64_t *sizes = &tables->numbers.items[tensor->sizes];
    long double last = (long double)tensor->offset;
    for (uint32_t i = 0; i < tensor->rank; i++) {
        if (sizes[i] == 0) {
            return;
        }
        last += (long double)(sizes[i] - 1) * (long double)sizes[tensor->rank + i];
    }
    EXPECT((last + 1) * gw_dtype_size(tensor->dtype) <=
           (long double)tables->storages.items[tensor->storage].size);
}

/* What is read can be written, and writing it again changes nothing. */
static void check_rewriting(const gw_metadata *metadata, gw_header header) {
    gw_buffer first = {0};
    gw_buffer second = {0};
    gw_metadata again = {0};
    gw_error error;
    gw_metadata_write(&metadata->tables, &metadata->sections, &header, &first);
    EXPECT(gw_metadata_read(&header, first.data, &fuzz_limits, &again, &error) == GW_OK);
    gw_metadata_write(&again.tables, &again.sections, &header, &second);
    EXPECT(first.size == second.size && memcmp(first.data, second.data, first.size) == 0);
    gw_metadata_release(&again);
    gw_buffer_release(&first);
    gw_buffer_release(&second);
}

static gw_status trickle(void *context, uint8_t *memory, size_t size, size_t *moved) {
    gw_bytes *rest = context;
    *moved = gw_min(gw_min(size, rest->size), 1 + (rest->size % 50000));
    memcpy(memory, rest->data, *moved);
    *rest = (gw_bytes){rest->data + *moved, rest->size - *moved};
    return GW_OK;
}

/* Reads the blocks into `spans`, both ways. */
static void read_data(const gw_header *header, const gw_span *spans, size_t count, gw_bytes input) {
    static uint8_t stage[GW_STAGE_SIZE];
    uint8_t *region = exact_repeat(input, header->data_size);
    uint8_t *trailer = exact_zeros(gw_trailer_size(header));
    uint8_t *checksums = exact_zeros(gw_signature_offset(header));
    gw_data data = {.spans = spans,
                    .span_count = count,
                    .size = header->data_size,
                    .checksums = trailer,
                    .region = region};
    gw_error error;
    const gw_chunks chunks = {0, gw_round_up(data.size, GW_CHUNK_SIZE) / GW_CHUNK_SIZE};
    EXPECT(gw_data_read(&data, chunks, &error) == GW_OK);
    gw_trailer_seal(header, trailer);

    gw_bytes rest = {region, header->data_size};
    gw_stream stream = {.move = trickle, .context = &rest, .stage = stage, .size = rest.size};
    data.checksums = checksums;
    data.stream = &stream;
    EXPECT(gw_data_read(&data, chunks, &error) == GW_OK && rest.size == 0);
    EXPECT(gw_trailer_check(header, trailer, checksums, &error) == GW_OK);
    for (size_t i = 0; i < count; i++) {
        EXPECT(memcmp(spans[i].memory, region + spans[i].position, spans[i].size) == 0);
    }
    free(region);
    free(trailer);
    free(checksums);
}

static void place_block(const gw_tables *tables, const gw_block *block, const uint8_t *stored,
                        uint8_t *storage) {
    if (block->codec == GW_CODEC_RAW) {
        gw_pattern_scatter(tables, &block->pattern, stored, storage + block->offset);
    } else if (!gw_codecs[block->codec].is_zstd) {
        const gw_coding coding = {block->codec, block->dtype,
                                  block->size / gw_dtype_size(block->dtype)};
        uint8_t *decoded = exact_zeros(block->size);
        gw_error error;
        if (gw_decode_block(coding, decoded, stored, block->stored_size, NULL, &error) == GW_OK) {
            gw_pattern_scatter(tables, &block->pattern, decoded, storage + block->offset);
        }
        free(decoded);
    }
}

static void read_storages(const gw_header *header, const gw_tables *tables, gw_bytes input) {
    gw_span *spans = (gw_span *)exact_zeros(tables->blocks.count * sizeof *spans);
    for (size_t i = 0; i < tables->blocks.count; i++) {
        const gw_block *block = &tables->blocks.items[i];
        spans[i] = (gw_span){.position = block->position,
                             .size = block->stored_size,
                             .memory = exact_zeros(block->stored_size)};
    }
    read_data(header, spans, tables->blocks.count, input);
    for (size_t i = 0; i < tables->storages.count; i++) {
        const gw_storage *storage = &tables->storages.items[i];
        uint8_t *memory = exact_zeros(storage->size);
        for (uint32_t j = 0; j < storage->block_count; j++) {
            const size_t index = storage->first_block + j;
            place_block(tables, &tables->blocks.items[index], spans[index].memory, memory);
            free(spans[index].memory);
        }
        free(memory);
    }
    free(spans);
}

static void read_message(gw_bytes input, bool is_signed) {
    gw_header header = {.is_signed = is_signed,
                        .metadata_size = gw_round_up(input.size, GW_ALIGNMENT)};
    uint8_t *bytes = exact_zeros(header.metadata_size);
    memcpy(bytes, input.data, input.size);
    header.metadata_checksum = gw_crc32c(0, bytes, header.metadata_size);

    /* A first reading tells the size that the data must have. */
    gw_metadata metadata = {0};
    gw_error error;
    gw_status status = gw_metadata_read(&header, bytes, &fuzz_limits, &metadata, &error);
    if (status == GW_FORMAT && gw_place_blocks(&metadata.tables, &header.data_size)) {
        gw_metadata_release(&metadata);
        metadata = (gw_metadata){0};
        status = gw_metadata_read(&header, bytes, &fuzz_limits, &metadata, &error);
    }
    EXPECT(status == GW_OK || status == GW_FORMAT || status == GW_LIMIT);
    if (status == GW_OK && gw_message_size(&header) <= fuzz_limits.message_bytes) {
        for (size_t i = 0; i < metadata.tables.tensors.count; i++) {
            if (metadata.tables.tensors.items[i].layout == GW_STRIDED) {
                check_tensor(&metadata.tables, &metadata.tables.tensors.items[i]);
            }
        }
        check_rewriting(&metadata, header);
        read_storages(&header, &metadata.tables, input);
    }
    gw_metadata_release(&metadata);
    free(bytes);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    read_header((gw_bytes){data, size});
    if (size > GW_HEADER_SIZE) {
        read_message((gw_bytes){data + GW_HEADER_SIZE, size - GW_HEADER_SIZE}, size % 2 == 0);
    }
    return 0;
}
