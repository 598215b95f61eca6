#include "codecs/codec.h"

#include "kernels/element.h"
#include "kernels/table.h"
#include "kernels/tile.h"

_Static_assert(GW_RUN_ALIGNMENT % GW_GROUP_ELEMENTS == 0, "a run holds whole groups");
_Static_assert(GW_RUN_ALIGNMENT % GW_TILE_ELEMENTS == 0, "a run holds whole tiles");

const gw_codec_traits gw_codecs[GW_CODEC_COUNT] = {
    [GW_CODEC_RAW] = {"raw", .runs_on_device = true},
    [GW_CODEC_SPARSE] = {"sparse", .runs_on_device = true},
    [GW_CODEC_ZSTD] = {"zstd", .is_zstd = true},
    [GW_CODEC_FP16] = {"fp16", .is_lossy = true, .runs_on_device = true, .cast = GW_FLOAT16},
    [GW_CODEC_BF16] = {"bf16", .is_lossy = true, .runs_on_device = true, .cast = GW_BFLOAT16},
    [GW_CODEC_INT8] = {"int8", .is_lossy = true, .runs_on_device = true},
    [GW_CODEC_ROT8] = {"rot8", .is_lossy = true, .tile_bits = 8},
    [GW_CODEC_ROT4] = {"rot4", .is_lossy = true, .tile_bits = 4},
    [GW_CODEC_ZSTD_PLANES] = {"zstd-planes", .is_zstd = true},
};

bool gw_codec_takes(gw_codec codec, gw_dtype dtype) {
    const bool is_wide = dtype == GW_FLOAT32 || dtype == GW_FLOAT64;
    if (codec == GW_CODEC_INT8 || codec == GW_CODEC_ZSTD_PLANES || gw_codecs[codec].tile_bits > 0) {
        return is_wide || dtype == GW_FLOAT16 || dtype == GW_BFLOAT16;
    }
    return is_wide || !gw_codecs[codec].is_lossy;
}

uint64_t gw_mask_size(gw_coding coding) {
    if (coding.codec != GW_CODEC_SPARSE) {
        return 0;
    }
    return gw_round_up((coding.count + 7) / 8, GW_MASK_ALIGNMENT);
}

uint64_t gw_run_size(gw_coding run, const uint8_t *mask) {
    switch (run.codec) {
    case GW_CODEC_SPARSE:
        return gw_kernels()->count_bits(mask, run.count) * gw_dtype_size(run.dtype);
    case GW_CODEC_FP16:
    case GW_CODEC_BF16:
        return 2 * run.count;
    case GW_CODEC_INT8:
        return run.count + (run.count + GW_GROUP_ELEMENTS - 1) / GW_GROUP_ELEMENTS * GW_STEP_BYTES;
    case GW_CODEC_ROT8:
    case GW_CODEC_ROT4:
        return (run.count + GW_TILE_ELEMENTS - 1) / GW_TILE_ELEMENTS *
               gw_tile_bytes(gw_codecs[run.codec].tile_bits);
    default:
        return run.count * gw_dtype_size(run.dtype);
    }
}

void gw_encode_run(gw_coding run, uint8_t *coded, uint64_t size, const uint8_t *mask,
                   const uint8_t *elements) {
    const uint64_t width = gw_dtype_size(run.dtype);
    if (run.codec == GW_CODEC_SPARSE) {
        gw_kernels()->pack(coded, size / width, mask, elements, run.count, width);
    } else if (run.codec == GW_CODEC_INT8) {
        gw_kernels()->quantize(coded, elements, run.dtype, run.count);
    } else if (gw_codecs[run.codec].tile_bits > 0) {
        gw_kernels()->encode_tiles(coded, gw_codecs[run.codec].tile_bits, elements, run.dtype,
                                   run.count);
    } else {
        gw_kernels()->cast(coded, gw_codecs[run.codec].cast, elements, run.dtype, run.count);
    }
}

void gw_decode_run(gw_coding run, uint8_t *elements, const uint8_t *mask, const uint8_t *coded,
                   uint64_t size) {
    const uint64_t width = gw_dtype_size(run.dtype);
    if (run.codec == GW_CODEC_SPARSE) {
        gw_kernels()->unpack(elements, mask, coded, size / width, run.count, width);
    } else if (run.codec == GW_CODEC_INT8) {
        gw_kernels()->dequantize(elements, run.dtype, coded, run.count);
    } else if (gw_codecs[run.codec].tile_bits > 0) {
        gw_kernels()->decode_tiles(elements, run.dtype, coded, gw_codecs[run.codec].tile_bits,
                                   run.count);
    } else {
        gw_kernels()->cast(elements, run.dtype, coded, gw_codecs[run.codec].cast, run.count);
    }
}

gw_status gw_check_coding(gw_coding coding, uint64_t stored_size, gw_error *error) {
    const char *name = gw_codecs[coding.codec].name;
    GW_FAIL_IF(!gw_codec_takes(coding.codec, coding.dtype), error, GW_FORMAT,
               "the %s codec cannot store %s", name, gw_dtype_name(coding.dtype));
    uint64_t least = 1;
    uint64_t most = GW_MAX_SIZE;
    if (coding.codec == GW_CODEC_SPARSE) {
        least = gw_mask_size(coding);
        most = least + coding.count * gw_dtype_size(coding.dtype);
    } else if (!gw_codecs[coding.codec].is_zstd) {
        least = most = gw_run_size(coding, NULL);
    }
    GW_FAIL_IF(stored_size < least || stored_size > most, error, GW_FORMAT,
               "a %s block of %" PRIu64 " %s elements cannot have %" PRIu64 " bytes", name,
               coding.count, gw_dtype_name(coding.dtype), stored_size);
    return GW_OK;
}

gw_status gw_check_mask(gw_coding coding, const uint8_t *mask, uint64_t stored_size,
                        gw_error *error) {
    if (coding.codec != GW_CODEC_SPARSE) {
        return GW_OK;
    }
    const uint64_t mask_size = gw_mask_size(coding);
    for (uint64_t index = coding.count; index / 8 < mask_size; index++) {
        GW_FAIL_IF(gw_mask_bit(mask, index), error, GW_FORMAT,
                   "a sparse block's mask has a bit past its last element");
    }
    const uint64_t expected = gw_run_size(coding, mask);
    GW_FAIL_IF(expected != stored_size - mask_size, error, GW_FORMAT,
               "a sparse block's mask calls for %" PRIu64 " bytes of values, and it has %" PRIu64,
               expected, stored_size - mask_size);
    return GW_OK;
}
