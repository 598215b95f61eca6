#include "container/data.h"

#include "base/checked.h"
#include "container/header.h"
#include "kernels/kernels.h"

#include <string.h>
#include <sys/mman.h>

enum {
    HUGE_PAGE_SIZE = 2 << 20,
    GAP_PIECE_SIZE = 4096,
};

typedef enum {
    STORE,
    FETCH,
    WRITE,
    READ,
} direction;

typedef struct {
    const gw_data *data;
    direction direction;
    uint8_t *region;   /* To store and fetch. */
    gw_stream *stream; /* To write and read. */
    gw_error *error;
} transfer;

/* Moves one piece, which is a gap if its memory is NULL, and continues `checksum` over it. */
static gw_status move_piece(const transfer *job, gw_span piece, uint32_t *checksum) {
    static const uint8_t zeros[GAP_PIECE_SIZE];
    uint8_t discarded[GAP_PIECE_SIZE];
    const uint8_t *source = piece.memory == NULL ? zeros : piece.memory;
    uint8_t *target = piece.memory == NULL ? discarded : piece.memory;
    switch (job->direction) {
    case STORE:
        *checksum = gw_copy_crc32c(*checksum, job->region + piece.position, source, piece.size);
        break;
    case FETCH:
        source = job->region + piece.position;
        *checksum = piece.memory == NULL ? gw_crc32c(*checksum, source, piece.size)
                                         : gw_copy_crc32c(*checksum, target, source, piece.size);
        break;
    case WRITE:
        *checksum = gw_crc32c(*checksum, source, piece.size);
        return gw_stream_write(job->stream, source, piece.size, job->error);
    case READ:
        GW_TRY(gw_stream_read(job->stream, target, piece.size, job->error));
        *checksum = gw_crc32c(*checksum, target, piece.size);
        break;
    }
    return GW_OK;
}

static size_t first_span_ending_after(const gw_data *data, uint64_t position) {
    size_t low = 0;
    for (size_t high = data->span_count; low < high;) {
        const size_t middle = low + ((high - low) / 2);
        if (data->spans[middle].position + data->spans[middle].size <= position) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

static gw_status move_chunk(const transfer *job, uint64_t chunk) {
    const gw_data *data = job->data;
    gw_span piece = {.position = chunk * GW_CHUNK_SIZE};
    const uint64_t end = gw_min(piece.position + GW_CHUNK_SIZE, data->size);
    size_t next = first_span_ending_after(data, piece.position);
    uint32_t checksum = 0;
    for (; piece.position < end; piece.position += piece.size) {
        const uint64_t start = next < data->span_count ? data->spans[next].position : end;
        if (piece.position < start) {
            const uint64_t gap = gw_min(start, end) - piece.position;
            piece.memory = NULL;
            piece.size = job->direction == FETCH ? gap : gw_min(gap, GAP_PIECE_SIZE);
        } else {
            const gw_span *span = &data->spans[next++];
            piece.memory = span->memory + (piece.position - start);
            piece.size = gw_min(start + span->size, end) - piece.position;
        }
        GW_TRY(move_piece(job, piece, &checksum));
    }
    memcpy(data->checksums + (chunk * GW_CHECKSUM_SIZE), &checksum, GW_CHECKSUM_SIZE);
    return GW_OK;
}

static gw_status move_chunks(const transfer *job, uint64_t begin, uint64_t end) {
    for (uint64_t chunk = begin; chunk < end; chunk++) {
        GW_TRY(move_chunk(job, chunk));
    }
    return GW_OK;
}

static uint64_t chunk_count(const gw_data *data) {
    return gw_round_up(data->size, GW_CHUNK_SIZE) / GW_CHUNK_SIZE;
}

/* Only a stream can fail. */
static void copy_chunks(int64_t begin, int64_t end, void *job) {
    (void)move_chunks(job, (uint64_t)begin, (uint64_t)end);
}

static void copy(transfer job, gw_parallel_for parallel_for) {
    const int64_t count = (int64_t)chunk_count(job.data);
    if (parallel_for != NULL && count > 1) {
        parallel_for(count, copy_chunks, &job);
    } else {
        copy_chunks(0, count, &job);
    }
}

void gw_data_store(const gw_data *data, uint8_t *region, gw_parallel_for parallel_for) {
    copy((transfer){.data = data, .direction = STORE, .region = region}, parallel_for);
}

void gw_data_fetch(const gw_data *data, const uint8_t *region, gw_parallel_for parallel_for) {
    copy((transfer){.data = data, .direction = FETCH, .region = (uint8_t *)region}, parallel_for);
}

gw_status gw_data_write(const gw_data *data, gw_stream *stream, gw_error *error) {
    return move_chunks(&(transfer){data, WRITE, NULL, stream, error}, 0, chunk_count(data));
}

gw_status gw_data_read(const gw_data *data, gw_stream *stream, gw_error *error) {
    return move_chunks(&(transfer){data, READ, NULL, stream, error}, 0, chunk_count(data));
}

void gw_prefer_huge_pages(void *memory, size_t size) {
#ifdef MADV_HUGEPAGE
    const size_t lead = gw_round_up((uintptr_t)memory, HUGE_PAGE_SIZE) - (uintptr_t)memory;
    if (size >= lead + HUGE_PAGE_SIZE) {
        /* Advice only: the copy is right without it. */
        (void)madvise((char *)memory + lead, (size - lead) / HUGE_PAGE_SIZE * HUGE_PAGE_SIZE,
                      MADV_HUGEPAGE);
    }
#else
    (void)memory;
    (void)size;
#endif
}
