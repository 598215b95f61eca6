/* A Column reads rows of one entry of a file's messages, and nothing else of the file.
 *
 * It is an index of parts, one for each message. A read goes down three levels, each of which
 * turns a range of bytes into ranges of the next:
 *
 *   column_type.c     rows of a tensor   -> bytes of its storage
 *   column_blocks.c   bytes of a storage -> stored bytes of its blocks, decoded a piece at a time
 *   column_file.c     stored bytes       -> the file, with each chunk verified on its first use
 *
 * The file is read with pread and is not mapped, since a mapped file that shrinks kills the process
 * that reads it. pread has no position, so threads and forked processes can share a descriptor. */
#pragma once

#include "binding/message/reader.h"

/* The piece of a block that was decoded last. */
typedef struct {
    PyObject *bytes; /* A bytearray, or NULL. */
    const gw_block *block;
    uint64_t start; /* These two count the block's decoded bytes. */
    uint64_t end;
} gw_decoded_piece;

/* One call's state. The GIL is released while the file is read, so no two calls share one. */
typedef struct {
    int descriptor;
    uint64_t stamp; /* From the time at which the file was last written to. It is never 0. */
    gw_message *message;
    gw_decoded_piece piece;
} gw_row_reader;

int gw_stamp_of(int descriptor, uint64_t *stamp);

/* Each copies `size` bytes from `start` to `target`: of the data region, and of a storage that has
 * a block. */
int gw_read_data(const gw_row_reader *reader, uint64_t start, uint64_t size, uint8_t *target);
int gw_read_storage(gw_row_reader *reader, const gw_storage *storage, uint64_t start, uint64_t size,
                    uint8_t *target);
