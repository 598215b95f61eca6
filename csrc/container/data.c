#include "container/data.h"

#include "container/header.h"
#include "kernels/kernels.h"

#include <stdatomic.h>

enum {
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
    gw_chunks chunks;
    direction direction;
    uint8_t *region;   /* To store and fetch. */
    gw_stream *stream; /* To write and read. */
    gw_error *error;   /* Of the first thread to fail, as is the status. */
    _Atomic gw_status status;
} transfer;

/* One thread's way through a range of chunks. */
typedef struct {
    const transfer *job;
    uint64_t position;
    uint32_t checksum; /* Of the current chunk, up to the position. */
    gw_error error;
} walk;

/* `memory` is NULL for bytes that are fetched only to be checksummed. */
static gw_status move_within_chunk(walk *self, uint8_t *memory, size_t size) {
    const transfer *job = self->job;
    switch (job->direction) {
    case STORE:
        self->checksum = gw_copy_crc32c(self->checksum, job->region + self->position, memory, size);
        break;
    case FETCH:
        self->checksum = memory == NULL
                             ? gw_crc32c(self->checksum, job->region + self->position, size)
                             : (job->data->is_cold ? gw_copy_crc32c_uncached : gw_copy_crc32c)(
                                   self->checksum, memory, job->region + self->position, size);
        break;
    case WRITE:
        if (job->stream->move_summed != NULL) {
            return gw_stream_write_summed(job->stream, memory, size, &self->checksum, &self->error);
        }
        self->checksum = gw_crc32c(self->checksum, memory, size);
        break;
    case READ:
        return gw_stream_read_summed(job->stream, memory, size, &self->checksum, &self->error);
    }
    return GW_OK;
}

static gw_status move_across_chunks(walk *self, uint8_t *memory, size_t size) {
    const gw_data *data = self->job->data;
    for (size_t done = 0; done < size;) {
        const uint64_t chunk = self->position / GW_CHUNK_SIZE;
        const uint64_t chunk_end = gw_min((chunk + 1) * GW_CHUNK_SIZE, data->size);
        const size_t part = gw_min(size - done, chunk_end - self->position);
        GW_TRY(move_within_chunk(self, memory == NULL ? NULL : memory + done, part));
        done += part;
        self->position += part;
        if (self->position == chunk_end) {
            memcpy(data->checksums + (chunk * GW_CHECKSUM_SIZE), &self->checksum, GW_CHECKSUM_SIZE);
            self->checksum = 0;
        }
    }
    return GW_OK;
}

static gw_status move_piece(void *context, uint8_t *memory, size_t size) {
    walk *self = context;
    gw_stream *stream = self->job->stream;
    if (stream == NULL || memory == NULL || stream->move_summed != NULL) {
        return move_across_chunks(self, memory, size);
    }
    const size_t piece_size = stream->piece_size == 0 ? GW_FILE_PIECE_SIZE : stream->piece_size;
    for (size_t done = 0, part = 0; done < size; done += part) {
        part = gw_min(size - done, piece_size - (stream->position % piece_size));
        GW_TRY(move_across_chunks(self, memory + done, part));
        if (self->job->direction == WRITE) {
            GW_TRY(gw_stream_write(stream, memory + done, part, &self->error));
        }
    }
    return GW_OK;
}

static gw_status move_gap(walk *self, uint64_t end) {
    static const uint8_t zeros[GAP_PIECE_SIZE];
    uint8_t discarded[GAP_PIECE_SIZE];
    if (self->job->direction == FETCH && self->position < end) {
        return move_piece(self, NULL, end - self->position);
    }
    uint8_t *memory = self->job->direction == READ ? discarded : (uint8_t *)zeros;
    while (self->position < end) {
        GW_TRY(move_piece(self, memory, gw_min(end - self->position, GAP_PIECE_SIZE)));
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

static gw_status move_until(walk *self, uint64_t end) {
    const gw_data *data = self->job->data;
    for (size_t next = first_span_ending_after(data, self->position);
         next < data->span_count && data->spans[next].position < end; next++) {
        const gw_span *span = &data->spans[next];
        GW_TRY(move_gap(self, span->position));
        const uint64_t offset = self->position - span->position;
        const uint64_t size = gw_min(span->size - offset, end - self->position);
        GW_TRY(span->relay == NULL
                   ? move_piece(self, span->memory + offset, size)
                   : span->relay(span, offset, size, move_piece, self, &self->error));
    }
    return move_gap(self, end);
}

static void move_chunks(int64_t begin, int64_t end, void *context) {
    transfer *job = context;
    walk self;
    self.job = job;
    self.position = (job->chunks.begin + (uint64_t)begin) * GW_CHUNK_SIZE;
    self.checksum = 0;
    const gw_status status = move_until(
        &self, gw_min((job->chunks.begin + (uint64_t)end) * GW_CHUNK_SIZE, job->data->size));
    gw_status none_yet = GW_OK;
    if (status != GW_OK && atomic_compare_exchange_strong(&job->status, &none_yet, status)) {
        *job->error = self.error;
    }
}

static gw_chunks all_chunks(const gw_data *data) {
    return (gw_chunks){0, gw_round_up(data->size, GW_CHUNK_SIZE) / GW_CHUNK_SIZE};
}

static gw_status run(transfer *job, gw_parallel_for parallel_for) {
    gw_run_tasks(parallel_for, job->chunks.end - job->chunks.begin, move_chunks, job);
    return job->status;
}

gw_status gw_data_store(const gw_data *data, uint8_t *region, gw_parallel_for parallel_for,
                        gw_error *error) {
    return run(&(transfer){data, all_chunks(data), STORE, region, NULL, error, GW_OK},
               parallel_for);
}

gw_status gw_data_fetch(const gw_data *data, gw_chunks chunks, const uint8_t *region,
                        gw_parallel_for parallel_for, gw_error *error) {
    return run(&(transfer){data, chunks, FETCH, (uint8_t *)region, NULL, error, GW_OK},
               parallel_for);
}

gw_status gw_data_write(const gw_data *data, gw_stream *stream, gw_error *error) {
    return run(&(transfer){data, all_chunks(data), WRITE, NULL, stream, error, GW_OK}, NULL);
}

gw_status gw_data_read(const gw_data *data, gw_chunks chunks, gw_stream *stream, gw_error *error) {
    return run(&(transfer){data, chunks, READ, NULL, stream, error, GW_OK}, NULL);
}

bool gw_data_has_relays(const gw_data *data) {
    for (size_t i = 0; i < data->span_count; i++) {
        if (data->spans[i].relay != NULL) {
            return true;
        }
    }
    return false;
}
