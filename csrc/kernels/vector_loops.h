/* The kernels that are written once for all vector instruction sets. avx2.c and neon.c define the
 * operations that each of the four headers lists, and then include this one. */
#pragma once

#include "kernels/float_loops.h"
#include "kernels/mask_loops.h"
#include "kernels/plane_loops.h"
#include "kernels/tile_loops.h"

void gw_use_vector_loops(gw_kernel_table *table) {
    build_orders();
    table->mask_of = mask_of;
    table->count_bits = count_bits;
    table->pack = pack;
    table->unpack = unpack;
    table->cast = cast;
    table->quantize = quantize;
    table->dequantize = dequantize;
    table->encode_tiles = encode_tiles;
    table->decode_tiles = decode_tiles;
    table->split_planes = split_planes;
    table->join_planes = join_planes;
}
