/* Byte-level kernels: CRC32C, masks, casts, quantisation and byte planes.
 *
 * scalar.c is the reference for each kernel, and defines its result to the bit. Each instruction
 * set has a file that overwrites those entries of a gw_kernel_table (table.h) that it does
 * faster. dispatch.c asks the processor what it has when the library is loaded, and keeps every
 * table that it can run, so that tests can compare each with the reference. The functions below,
 * and the codecs, use the fastest.
 *
 * A kernel allocates nothing, cannot fail, and may run on any thread. The caller owns all
 * memory. */
#pragma once

#include "base/status.h"

/* Continues the CRC32C `crc` (0 to begin) over `size` bytes. */
uint32_t gw_crc32c(uint32_t crc, const void *data, size_t size);

/* Copies `size` bytes, and continues `crc` over them in the same pass. */
uint32_t gw_copy_crc32c(uint32_t crc, void *target, const void *source, size_t size);

/* The same for a target that is not in the cache, and too large to stay there. It spares the
 * processor from reading the target before writing it. */
uint32_t gw_copy_crc32c_uncached(uint32_t crc, void *target, const void *source, size_t size);
