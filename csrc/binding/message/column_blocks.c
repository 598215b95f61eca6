/* Reads any range of a storage. A block that is coded or has gaps is decoded a piece at a time. */
#include "binding/message/column.h"

#include "container/pattern.h"

enum {
    PIECE_ELEMENTS = 64 * GW_RUN_ALIGNMENT,
    PLANE_ELEMENTS = 1 << 16, /* A chunk of "zstd-planes". */
};

/* A raw block need not hold whole elements of its dtype. */
static gw_coding coding_of(const gw_block *block, uint64_t size) {
    const gw_dtype dtype = block->codec == GW_CODEC_RAW ? GW_UINT8 : block->dtype;
    return (gw_coding){block->codec, dtype, size / gw_dtype_size(dtype)};
}

/* Reads the part of a block's mask for `size` decoded bytes from `start`, if it has a mask. */
static int read_mask(const gw_row_reader *reader, const gw_block *block, uint64_t start,
                     uint64_t size, uint8_t mask[PIECE_ELEMENTS / 8]) {
    const uint64_t mask_size = gw_mask_size(coding_of(block, size));
    const uint64_t position = block->position + gw_mask_size(coding_of(block, start));
    return mask_size == 0 ? 0 : gw_read_data(reader, position, mask_size, mask);
}

/* Moves a boundary past one piece of a block whose codec is written in C. */
static int pass_run(const gw_row_reader *reader, const gw_block *block, gw_boundary *boundary) {
    const uint64_t size = gw_min((uint64_t)PIECE_ELEMENTS * gw_dtype_size(block->dtype),
                                 block->size - boundary->decoded);
    uint8_t mask[PIECE_ELEMENTS / 8];
    GW_CHECK(read_mask(reader, block, boundary->decoded, size, mask));
    boundary->stored += gw_run_size(coding_of(block, size), mask);
    boundary->decoded += size;
    return 0;
}

/* Reads a little-endian field of a zstd frame. What lies past the block's end reads as zeros. */
static int take_field(const gw_row_reader *reader, const gw_block *block, gw_boundary *boundary,
                      uint64_t size, uint64_t *field) {
    const uint64_t start = gw_min(boundary->stored, block->stored_size);
    boundary->stored += size;
    *field = 0;
    return gw_read_data(reader, block->position + start, gw_min(size, block->stored_size - start),
                        (uint8_t *)field);
}

/* Moves a boundary past one zstd frame by its headers alone, which RFC 8878 specifies. After a
 * frame that does not state its size, the rest of the block is one piece. */
static int pass_frame(const gw_row_reader *reader, const gw_block *block, gw_boundary *boundary) {
    uint64_t field = 0;
    GW_CHECK(take_field(reader, block, boundary, 5, &field));
    const bool is_frame = (uint32_t)field == UINT32_C(0xFD2FB528);
    const uint64_t flags = field >> 32;
    const uint64_t has_window = (flags & 0x20) == 0;
    const uint64_t size_bytes = flags >> 6 == 0 ? !has_window : UINT64_C(1) << (flags >> 6);
    boundary->stored += has_window + ((UINT64_C(1) << (flags & 3)) >> 1); /* A dictionary's id. */
    GW_CHECK(take_field(reader, block, boundary, size_bytes, &field));
    if (!is_frame || size_bytes == 0 || field > block->size) {
        boundary->decoded = block->size;
        return 0;
    }
    boundary->decoded += field + (size_bytes == 2 ? 256 : 0);
    for (bool is_last = false; !is_last && boundary->stored < block->stored_size;) {
        GW_CHECK(take_field(reader, block, boundary, 3, &field));
        const bool repeats_one_byte = ((field >> 1) & 3) == 1;
        boundary->stored += repeats_one_byte ? 1 : field >> 3;
        is_last = field & 1;
    }
    boundary->stored += flags & 4; /* A checksum of four bytes. */
    return 0;
}

/* Lists the places at which a block can begin to be decoded, and then its end. */
static int find_pieces(const gw_row_reader *reader, const gw_block *block, gw_boundaries *found) {
    const bool is_zstd = gw_codecs[block->codec].is_zstd;
    const uint64_t unit = block->codec == GW_CODEC_ZSTD_PLANES
                              ? (uint64_t)PLANE_ELEMENTS * gw_dtype_size(block->dtype)
                              : 1;
    gw_boundary next = {0, gw_mask_size(coding_of(block, block->size))};
    while (next.decoded < block->size && next.stored <= block->stored_size) {
        if (next.decoded % unit == 0) {
            GW_APPEND(boundary, *found)
            *boundary = next;
        }
        GW_CHECK((is_zstd ? pass_frame : pass_run)(reader, block, &next));
    }
    /* zstd checks the size of what it decodes by itself. */
    GW_RAISE_IF(!is_zstd && next.stored != block->stored_size, gw_state.errors.format,
                "malformed message: a sparse block's mask does not match its values");
    GW_APPEND(end, *found)
    *end = (gw_boundary){block->size, block->stored_size};
    return 0;
}

/* The start of the piece that holds a decoded byte, or NULL. Its end is the boundary after it. */
static const gw_boundary *piece_at(const gw_row_reader *reader, const gw_block *block,
                                   uint64_t offset) {
    const gw_message *message = reader->message;
    gw_boundaries *known = &message->pieces.items[block - message->metadata.tables.blocks.items];
    if (known->count == 0) {
        gw_boundaries found = {0};
        const int result = find_pieces(reader, block, &found);
        /* Another thread may have found them meanwhile, and be using its own list. */
        if (result == 0 && known->count == 0) {
            *known = found;
        } else {
            GW_RELEASE(found);
        }
        GW_CHECK_OR_NULL(result);
    }
    return &known->items[GW_FIRST_WHERE(i, known->count - 2, known->items[i + 1].decoded > offset)];
}

static int decode_piece(gw_row_reader *reader, const gw_block *block, uint64_t offset) {
    const gw_boundary *start = piece_at(reader, block, offset);
    GW_REQUIRE(start);
    const uint64_t size = start[1].decoded - start->decoded;
    const uint64_t stored_size = start[1].stored - start->stored;
    GW_OWNED *stored = PyByteArray_FromStringAndSize(NULL, (Py_ssize_t)stored_size);
    GW_REQUIRE(stored);
    uint8_t *coded = (uint8_t *)PyByteArray_AsString(stored);
    GW_CHECK(gw_read_data(reader, block->position + start->stored, stored_size, coded));
    GW_OWNED *decoded = block->codec == GW_CODEC_RAW
                            ? Py_NewRef(stored)
                            : PyByteArray_FromStringAndSize(NULL, (Py_ssize_t)size);
    GW_REQUIRE(decoded);
    if (gw_codecs[block->codec].is_zstd) {
        GW_CHECK(gw_decompress(block, PyMemoryView_FromObject(stored),
                               PyMemoryView_FromObject(decoded)));
    } else if (block->codec != GW_CODEC_RAW) {
        uint8_t mask[PIECE_ELEMENTS / 8];
        GW_CHECK(read_mask(reader, block, start->decoded, size, mask));
        gw_decode_run(coding_of(block, size), (uint8_t *)PyByteArray_AsString(decoded), mask, coded,
                      stored_size);
    }
    Py_XDECREF(reader->piece.bytes);
    reader->piece = (gw_decoded_piece){gw_steal(&decoded), block, start->decoded, start[1].decoded};
    return 0;
}

/* Copies `size` of a block's decoded bytes from `offset`. */
static int read_block(gw_row_reader *reader, const gw_block *block, uint64_t offset, uint64_t size,
                      uint8_t *target) {
    if (gw_block_is_plain(block)) {
        return gw_read_data(reader, block->position + offset, size, target);
    }
    const gw_decoded_piece *piece = &reader->piece;
    for (uint64_t next = offset, end = offset + size; next < end; next = piece->end) {
        if (piece->block != block || next < piece->start || next >= piece->end) {
            GW_CHECK(decode_piece(reader, block, next));
        }
        memcpy(target + (next - offset), PyByteArray_AsString(piece->bytes) + (next - piece->start),
               gw_min(end, piece->end) - next);
    }
    return 0;
}

/* The range of a storage that is being read. */
typedef struct {
    uint64_t start;
    uint64_t end;
    uint8_t *target;
} wanted_range;

/* Copies what is wanted of the runs of `pattern`, which is the block's own or its faster axes. The
 * first run lies at `place` in the storage, and at `offset` in the block's decoded bytes. */
static int read_runs(gw_row_reader *reader, const gw_block *block, gw_pattern pattern,
                     uint64_t place, uint64_t offset, const wanted_range *wanted) {
    if (pattern.axis_count == 0) {
        const uint64_t from = gw_max(place, wanted->start);
        const uint64_t to = gw_min(place + pattern.run, wanted->end);
        return from >= to ? 0
                          : read_block(reader, block, offset + (from - place), to - from,
                                       wanted->target + (from - wanted->start));
    }
    const gw_tables *tables = &reader->message->metadata.tables;
    const gw_axis axis = gw_pattern_axis(tables, &pattern, --pattern.axis_count);
    uint64_t size = 0;
    uint64_t extent = 0;
    (void)!gw_pattern_measure(tables, &pattern, &size, &extent); /* The whole one was verified. */
    const uint64_t lead = wanted->start - gw_min(wanted->start, place + extent);
    for (uint64_t i = lead / axis.stride; i < axis.count && place + (i * axis.stride) < wanted->end;
         i++) {
        GW_CHECK(read_runs(reader, block, pattern, place + (i * axis.stride), offset + (i * size),
                           wanted));
    }
    return 0;
}

int gw_read_storage(gw_row_reader *reader, const gw_storage *storage, uint64_t start, uint64_t size,
                    uint8_t *target) {
    const gw_tables *tables = &reader->message->metadata.tables;
    const gw_block *first = &tables->blocks.items[storage->first_block];
    const bool is_covered = first->pattern.axis_count == 0 && first->offset <= start &&
                            start + size <= first->offset + first->size;
    if (!is_covered) {
        memset(target, 0, size);
    }
    const wanted_range wanted = {start, start + size, target};
    for (uint32_t i = 0; i < storage->block_count; i++) {
        /* If its axes interleave, finding the runs in a range could take a look at every run. */
        GW_RAISE_IF(!gw_pattern_is_nested(tables, &first[i].pattern), gw_state.errors.format,
                    "the rows of this view interleave in the file; "
                    "read it with gw.load, or save contiguous() of it");
        GW_CHECK(read_runs(reader, &first[i], first[i].pattern, first[i].offset, 0, &wanted));
    }
    return 0;
}
