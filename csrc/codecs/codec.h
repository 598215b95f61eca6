/* How the elements of a data block are stored. docs/format.md specifies the bytes.
 *
 * A coded block is a mask, which only "sparse" has, and then the coded elements. Those can be
 * made and read in independent runs that each start at a multiple of GW_RUN_ALIGNMENT elements,
 * which is how streams and threads divide a block. codec.c codes one run in memory that its
 * caller owns, and block.h drives it over a whole block. zstd is two numbers here, without
 * byte planes and with; Python drives its coding.
 *
 * To add a codec, append it to gw_codec, and give it a row of gw_codecs and its case in each
 * function of codec.c. Python takes the names from there. Its arithmetic goes in kernels/, with a
 * scalar reference. For a GPU, give it kernels in cuda/launch.c, and set its `runs_on_device`, and
 * add it to the samples in _format/devices.py. Otherwise it runs on the host. */
#pragma once

#include "base/dtype.h"
#include "base/status.h"

typedef enum {
    GW_CODEC_RAW,
    GW_CODEC_SPARSE,
    GW_CODEC_ZSTD,
    GW_CODEC_FP16,
    GW_CODEC_BF16,
    GW_CODEC_INT8,
    GW_CODEC_ROT8,
    GW_CODEC_ROT4,
    GW_CODEC_ZSTD_PLANES,
    GW_CODEC_COUNT
} gw_codec;

_Static_assert(GW_CODEC_ZSTD_PLANES == 8, "codec numbers are part of the format");

enum {
    GW_RUN_ALIGNMENT = 128,
    GW_MASK_ALIGNMENT = 16
};

/* `count` elements of `dtype`, which take at most GW_MAX_SIZE bytes, stored with `codec`. */
typedef struct {
    gw_codec codec;
    gw_dtype dtype;
    uint64_t count;
} gw_coding;

typedef struct {
    const char *name;
    bool is_lossy;
    bool is_zstd;
    bool runs_on_device; /* csrc/cuda has its kernels. */
    gw_dtype cast;       /* The dtype that "fp16" or "bf16" stores. */
    unsigned
        tile_bits; /* The size of a code of "rot8" or "rot4", or 0 for a codec without tiles. */
} gw_codec_traits;

extern const gw_codec_traits gw_codecs[GW_CODEC_COUNT];

/* Whether the format lets `codec` store `dtype`. */
bool gw_codec_takes(gw_codec codec, gw_dtype dtype);

/* The size of the block's mask, padding included. */
uint64_t gw_mask_size(gw_coding coding);

/* The size of a run, whose part of the mask starts at `mask`. Only "sparse" reads that. */
uint64_t gw_run_size(gw_coding run, const uint8_t *mask);

/* `size` bounds the access to `coded`. It is what gw_run_size gave, or more when decoding. */
void gw_encode_run(gw_coding run, uint8_t *coded, uint64_t size, const uint8_t *mask,
                   const uint8_t *elements);
void gw_decode_run(gw_coding run, uint8_t *elements, const uint8_t *mask, const uint8_t *coded,
                   uint64_t size);

/* Checks what can be known of a block before its bytes are read. */
GW_CHECKED gw_status gw_check_coding(gw_coding coding, uint64_t stored_size, gw_error *error);

/* Checks a block's mask against its size, after gw_check_coding. Every block that passes both can
 * be decoded. */
GW_CHECKED gw_status gw_check_mask(gw_coding coding, const uint8_t *mask, uint64_t stored_size,
                                   gw_error *error);
