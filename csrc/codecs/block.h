/* Encodes and decodes whole blocks in host memory, with any codec that is written in C. */
#pragma once

#include "base/callbacks.h"
#include "codecs/codec.h"

/* A block that is encoded as it is written out, so that it never exists in memory of its own. */
typedef struct {
    gw_coding coding;
    const uint8_t *elements; /* Borrowed. */
    uint8_t *mask;
    uint64_t size;
} gw_coder;

/* Finds the block's size, which for "sparse" takes a pass over the elements. */
GW_CHECKED gw_status gw_coder_start(gw_coder *coder, gw_coding coding, const uint8_t *elements,
                                    gw_parallel_for parallel_for, gw_error *error);

/* Hands on the block's `size` bytes from `offset`. Several threads may do so at once. */
GW_CHECKED gw_status gw_coder_emit(const gw_coder *coder, uint64_t offset, uint64_t size,
                                   gw_piece_handler handle, void *context);

void gw_coder_release(gw_coder *coder);

/* Decodes a block that has passed gw_check_coding. It stays in bounds even if another process
 * changes `stored` meanwhile. */
GW_CHECKED gw_status gw_decode_block(gw_coding coding, uint8_t *elements, const uint8_t *stored,
                                     uint64_t size, gw_parallel_for parallel_for, gw_error *error);
