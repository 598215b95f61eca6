/* The container: the part of a message that holds tensors. docs/format.md specifies the bytes.
 *
 * A message is a header, metadata, a data region and a trailer of checksums (header.h). The
 * metadata holds the tables below. A tensor is a strided view of a storage. A storage is zeros,
 * overwritten by its blocks. A block is a run of bytes in the data region, and says where in its
 * storage they belong.
 *
 * A writer lists its tensors, plan.h derives the storages and blocks from where they lie in
 * memory, and data.h copies the blocks and checksums them in one pass. A reader checks the
 * header, and then every row of the tables, before it takes any memory for tensors. It then runs
 * the same copy the other way.
 *
 * A gw_tables owns its arrays. Names and devices in it are borrowed, and so is all tensor
 * memory. */
#pragma once

#include "base/array.h"
#include "base/buffer.h"
#include "base/layout.h"
#include "base/limits.h"
#include "codecs/codec.h"

/* What a block's bytes disclose. Where tensors share bytes, the lowest role names them. */
typedef enum {
    GW_ROLE_WEIGHT,
    GW_ROLE_VALUE,
    GW_ROLE_GRADIENT,
    GW_ROLE_INPUT,
    GW_ROLE_SAVED,
    GW_ROLE_DRAW,
    GW_ROLE_COUNT,
} gw_role;

_Static_assert(GW_ROLE_DRAW == 5, "roles are part of the format");

enum {
    GW_TENSOR_REQUIRES_GRAD = 1 << 0, /* A leaf that requires grad. */
    GW_TENSOR_HISTORY = 1 << 1,       /* It had a grad_fn. */
    GW_TENSOR_PARAMETER = 1 << 2,
    GW_TENSOR_HAS_GRAD = 1 << 3,
    GW_TENSOR_HAS_BASE = 1 << 4,
    GW_TENSOR_HAS_ANCHOR = 1 << 5,
    GW_TENSOR_RETAINS_GRAD = 1 << 6,
    GW_TENSOR_FROZEN = 1 << 7, /* A view that takes no in-place op. */
    GW_TENSOR_CONJUGATE = 1 << 8,
    GW_TENSOR_NEGATIVE = 1 << 9,
    GW_TENSOR_COALESCED = 1 << 10,
    GW_TENSOR_GRAD_DTYPE = 1 << 11, /* The notes have it. */
    GW_TENSOR_FLAG_LIMIT = 1 << 12,
    GW_TENSOR_IN_AUTOGRAD = GW_TENSOR_REQUIRES_GRAD | GW_TENSOR_HISTORY | GW_TENSOR_PARAMETER,
};

enum {
    GW_NAME_FROM_MODEL = 1, /* It came from model=, not from names=. */
    GW_NAME_ALIAS = 2,      /* A further name of a tied parameter. */
    GW_NAME_FLAG_LIMIT = 4,
};

enum {
    GW_MAX_PARTS = 3,
    GW_MAX_AXES = 60, /* An axis has two steps or more, and no size passes 2^60. */
};

/* A run of `run` bytes, repeated along `axis_count` axes, the fastest first. */
typedef struct {
    uint64_t run;
    uint32_t axis_count;
    uint32_t axes; /* Index in `numbers` of a count and a stride in bytes for each axis. */
} gw_pattern;

typedef struct {
    uint64_t size;
    gw_bytes device; /* As torch prints it. Empty for the CPU. */
    uint32_t first_block;
    uint32_t block_count;
    uint32_t skew; /* If its tensors were unaligned under a graph, its address modulo 64. Else 0. */
} gw_storage;

typedef struct {
    gw_role role;
    gw_dtype dtype;
    gw_codec codec;
    uint64_t stored_size;
    uint64_t offset; /* In the storage. */
    gw_pattern pattern;
    /* These follow from the above. */
    uint64_t size;     /* Once decoded. */
    uint64_t position; /* In the data region. */
} gw_block;

typedef struct {
    uint32_t flags;
    gw_dtype dtype;
    gw_layout layout;
    uint32_t rank;
    uint32_t sizes;   /* Index in `numbers` of the sizes, and then the strides if it is strided. */
    uint32_t storage; /* With `offset`, in elements, if it is strided. */
    uint64_t offset;
    uint32_t parts[GW_MAX_PARTS]; /* If it is sparse. */
    uint32_t grad;                /* Each of these three holds only with its flag. */
    uint32_t base;                /* The tensor that it is an autograd view of. */
    uint32_t anchor;              /* The named tensor in whose memory it lies. */
} gw_tensor;

typedef struct {
    uint32_t tensor;
    uint32_t flags;
    gw_bytes name;
    gw_bytes digest; /* If not empty, it stands in for the tensor's bytes. */
} gw_name;

/* Zeroed, the tables are empty. They borrow every gw_bytes. */
typedef struct {
    GW_ARRAY(gw_storage) storages;
    GW_ARRAY(gw_block) blocks;
    GW_ARRAY(gw_tensor) tensors;
    GW_ARRAY(gw_name) names;
    GW_ARRAY(int64_t) numbers;
} gw_tables;

/* The bytes from a strided tensor's first element to the end of its last. False on overflow. */
GW_CHECKED bool gw_tensor_extent(const gw_tables *tables, const gw_tensor *tensor,
                                 uint64_t *extent);

/* Gives each block its position, and yields the size of the data region. False on overflow. */
GW_CHECKED bool gw_place_blocks(gw_tables *tables, uint64_t *data_size);

/* Whether a block's bytes are stored just as they lie in its storage. */
static inline bool gw_block_is_plain(const gw_block *block) {
    return block->codec == GW_CODEC_RAW && block->pattern.axis_count == 0;
}

static inline gw_coding gw_block_coding(const gw_block *block) {
    return (gw_coding){block->codec, block->dtype, block->size / gw_dtype_size(block->dtype)};
}

void gw_tables_release(gw_tables *tables);

void gw_write_storages(const gw_tables *tables, gw_buffer *section);
void gw_write_tensors(const gw_tables *tables, gw_buffer *section);
void gw_write_names(const gw_tables *tables, gw_buffer *section);
/* Writes nothing if no storage has a skew. */
void gw_write_skews(const gw_tables *tables, gw_buffer *section);

/* These verify as they read, and each relies on the one before. */
GW_CHECKED gw_status gw_read_storages(gw_tables *tables, gw_bytes section, const gw_limits *limits,
                                      gw_error *error);
GW_CHECKED gw_status gw_read_tensors(gw_tables *tables, gw_bytes section, const gw_limits *limits,
                                     gw_error *error);
GW_CHECKED gw_status gw_read_names(gw_tables *tables, gw_bytes section, const gw_limits *limits,
                                   gw_error *error);
GW_CHECKED gw_status gw_read_skews(gw_tables *tables, gw_bytes section, gw_error *error);
