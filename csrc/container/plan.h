/* Decides which storages and blocks carry a set of tensors: those whose memory overlaps share a
 * storage, and each byte that a tensor touches is sent once. A view with wide gaps is given compact
 * strides if nothing depends on its own. */
#pragma once

#include "container/regions.h"

/* Where a block's bytes come from. */
typedef struct {
    uint64_t address;
    gw_pattern pattern; /* It differs from the block's if the tensor was made compact. */
    uint32_t tensor;    /* One whose memory holds them. */
    /* A block with pieces takes only their bytes from its origin, and is zero between them. */
    size_t first_piece;
    size_t piece_count;
} gw_origin;

typedef struct {
    uint64_t offset; /* In its block. */
    gw_pattern pattern;
} gw_piece;

typedef struct {
    GW_ARRAY(gw_origin) blocks;
    GW_ARRAY(gw_piece) pieces;
} gw_origins;

static inline void gw_origins_release(gw_origins *origins) {
    GW_RELEASE(origins->blocks);
    GW_RELEASE(origins->pieces);
}

/* Kernels round differently at different alignments, and with and without gaps. */
typedef struct {
    bool keeps_alignment; /* Align as in memory, not as within the tensor's storage. */
    bool keeps_gaps;      /* Narrowed, in every compact view. Otherwise only in autograd's. */
} gw_plan_options;

/* Fills in the storages and blocks, and each strided tensor's storage, offset and anchor.
 * `sources` has an item for each tensor, and `origins` gets one for each block. The caller
 * releases it, whatever the outcome. */
GW_CHECKED gw_status gw_plan_storages(gw_tables *tables, const gw_source *sources,
                                      gw_plan_options options, gw_origins *origins,
                                      gw_error *error);
