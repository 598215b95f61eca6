/* The input is a dtype, a count and bytes, which are tried both as a stored block and as elements.
 * FUZZ_CODECS, in the environment, names some codecs; without it, the input goes through each.
 * Of zstd, only the byte planes are here: the rest is the zstandard package's. */
#include "fuzz.h"

#include "base/checked.h"
#include "codecs/block.h"
#include "kernels/element.h"
#include "kernels/table.h"

enum {
    PREFIX_SIZE = 4
};

static gw_status append(void *context, uint8_t *piece, size_t size) {
    gw_put_raw(context, piece, size);
    return GW_OK;
}

/* The processor's kernels must decode any block to the bytes that the scalar ones do. */
static void compare_with_scalar(gw_coding coding, const uint8_t *stored, uint64_t size,
                                const uint8_t *decoded) {
    const uint64_t width = gw_dtype_size(coding.dtype);
    const uint64_t mask_size = gw_mask_size(coding);
    uint8_t *expected = exact_zeros(coding.count * width);
    if (coding.codec == GW_CODEC_SPARSE) {
        gw_scalar_kernels.unpack(expected, stored, stored + mask_size, (size - mask_size) / width,
                                 coding.count, width);
    } else if (coding.codec == GW_CODEC_INT8) {
        gw_scalar_kernels.dequantize(expected, coding.dtype, stored, coding.count);
    } else if (gw_codecs[coding.codec].tile_bits > 0) {
        gw_scalar_kernels.decode_tiles(expected, coding.dtype, stored,
                                       gw_codecs[coding.codec].tile_bits, coding.count);
    } else {
        gw_scalar_kernels.cast(expected, coding.dtype, stored, gw_codecs[coding.codec].cast,
                               coding.count);
    }
    EXPECT(memcmp(expected, decoded, coding.count * width) == 0);
    free(expected);
}

/* The decoded elements, or NULL if the block is refused. */
static uint8_t *decode(gw_coding coding, gw_bytes block, uint64_t size) {
    gw_error error;
    if (gw_check_coding(coding, size, &error) != GW_OK) {
        return NULL;
    }
    uint8_t *stored = exact_repeat(block, size);
    uint8_t *elements = exact_zeros(coding.count * gw_dtype_size(coding.dtype));
    if (gw_decode_block(coding, elements, stored, size, NULL, &error) == GW_OK) {
        compare_with_scalar(coding, stored, size, elements);
    } else {
        free(elements);
        elements = NULL;
    }
    free(stored);
    return elements;
}

/* Tiles match the reference's, and leave each element finite, infinite or NaN as it was. */
static void check_tiles(gw_coding coding, const uint8_t *elements, gw_bytes block,
                        const uint8_t *decoded) {
    uint8_t *expected = exact_zeros(block.size);
    gw_scalar_kernels.encode_tiles(expected, gw_codecs[coding.codec].tile_bits, elements,
                                   coding.dtype, coding.count);
    EXPECT(memcmp(expected, block.data, block.size) == 0);
    free(expected);
    for (uint64_t index = 0; index < coding.count; index++) {
        const float sent = gw_float_of(gw_load_float(elements, index, coding.dtype));
        const float received = gw_float_of(gw_load_float(decoded, index, coding.dtype));
        EXPECT(isnan(sent) ? isnan(received)
                           : (isinf(sent) ? sent == received : isfinite(received)));
    }
}

static void try_planes(gw_coding coding, gw_bytes pattern) {
    const uint64_t width = gw_dtype_size(coding.dtype);
    const uint64_t size = coding.count * width;
    uint8_t *elements = exact_repeat(pattern, size);
    uint8_t *planes = exact_zeros(size);
    uint8_t *other = exact_zeros(size);
    gw_kernels()->split_planes(planes, coding.count, elements, coding.count, width);
    gw_scalar_kernels.split_planes(other, coding.count, elements, coding.count, width);
    EXPECT(memcmp(other, planes, size) == 0);
    gw_kernels()->join_planes(other, planes, coding.count, coding.count, width);
    EXPECT(memcmp(other, elements, size) == 0);
    free(other);
    free(planes);
    free(elements);
}

/* The block is emitted in two parts, as threads and checksummed chunks divide it. */
static void round_trip(gw_coding coding, gw_bytes pattern, uint8_t split) {
    const uint64_t size = coding.count * gw_dtype_size(coding.dtype);
    uint8_t *elements = exact_repeat(pattern, size);
    gw_coder coder;
    gw_buffer block = {0};
    gw_error error;
    EXPECT(gw_coder_start(&coder, coding, elements, NULL, &error) == GW_OK);
    const uint64_t middle = coder.size * split / 256;
    EXPECT(gw_coder_emit(&coder, 0, middle, append, &block) == GW_OK);
    EXPECT(gw_coder_emit(&coder, middle, coder.size - middle, append, &block) == GW_OK);
    EXPECT(block.size == coder.size);
    uint8_t *decoded = decode(coding, gw_buffer_bytes(&block), block.size);
    EXPECT(decoded != NULL);
    EXPECT(gw_codecs[coding.codec].is_lossy || memcmp(decoded, elements, size) == 0);
    if (gw_codecs[coding.codec].tile_bits > 0) {
        check_tiles(coding, elements, gw_buffer_bytes(&block), decoded);
    }
    free(decoded);
    free(elements);
    gw_buffer_release(&block);
    gw_coder_release(&coder);
}

static void try_codec(gw_codec codec, const uint8_t *prefix, gw_bytes bytes) {
    const uint64_t count = 1 + prefix[1] + (256 * (prefix[2] % 24));
    const gw_coding coding = {codec, prefix[0] % GW_DTYPE_COUNT, count};
    if (codec == GW_CODEC_ZSTD_PLANES) {
        if (gw_codec_takes(codec, coding.dtype)) {
            try_planes(coding, bytes);
        }
        return;
    }
    free(decode(coding, bytes, bytes.size));
    if (gw_codec_takes(codec, coding.dtype)) {
        /* The size is repaired, from the mask that the block will have. */
        uint8_t *mask = exact_repeat(bytes, gw_mask_size(coding));
        free(decode(coding, bytes, gw_mask_size(coding) + gw_run_size(coding, mask)));
        free(mask);
        round_trip(coding, bytes, prefix[3]);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const gw_codec codecs[] = {GW_CODEC_SPARSE,     GW_CODEC_FP16, GW_CODEC_BF16,
                                      GW_CODEC_INT8,       GW_CODEC_ROT8, GW_CODEC_ROT4,
                                      GW_CODEC_ZSTD_PLANES};
    const char *chosen = getenv("FUZZ_CODECS");
    for (size_t i = 0; size >= PREFIX_SIZE && i < GW_COUNT_OF(codecs); i++) {
        if (chosen == NULL || strstr(chosen, gw_codecs[codecs[i]].name) != NULL) {
            try_codec(codecs[i], data, (gw_bytes){data + PREFIX_SIZE, size - PREFIX_SIZE});
        }
    }
    return 0;
}
