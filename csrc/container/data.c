#include "container/data.h"

#include "base/array.h"
#include "container/header.h"
#include "kernels/kernels.h"

#include <stdatomic.h>

enum {
    GAP_PIECE_SIZE = 4096,
};

typedef struct {
    const gw_data *data;
    gw_chunks chunks;
    bool writes;
    gw_error *error; /* Of the first thread to fail, as is the status. */
    _Atomic gw_status status;
} transfer;

/* One thread's way through a range of chunks. */
typedef struct {
    const transfer *job;
    uint64_t position;
    uint32_t checksum; /* Of the current chunk, up to the position. */
    gw_error error;
} walk;

/* `memory` is NULL for bytes of a region that are read only to be checksummed. */
static gw_status move_within_chunk(walk *self, uint8_t *memory, size_t size) {
    const gw_data *data = self->job->data;
    if (data->stream != NULL && !self->job->writes) {
        return gw_stream_read_summed(data->stream, memory, size, &self->checksum, &self->error);
    }
    if (data->stream != NULL && data->stream->move_summed != NULL) {
        return gw_stream_write_summed(data->stream, memory, size, &self->checksum, &self->error);
    }
    if (data->stream != NULL) {
        /* `move_piece` writes these bytes, together with those of other chunks. */
        self->checksum = gw_crc32c(self->checksum, memory, size);
    } else if (self->job->writes) {
        self->checksum =
            gw_copy_crc32c(self->checksum, data->region + self->position, memory, size);
    } else if (memory == NULL) {
        self->checksum = gw_crc32c(self->checksum, data->region + self->position, size);
    } else {
        self->checksum = (data->is_cold ? gw_copy_crc32c_uncached : gw_copy_crc32c)(
            self->checksum, memory, data->region + self->position, size);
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
    gw_stream *stream = self->job->data->stream;
    if (stream == NULL || memory == NULL || stream->move_summed != NULL) {
        return move_across_chunks(self, memory, size);
    }
    const size_t piece_size = stream->piece_size == 0 ? GW_FILE_PIECE_SIZE : stream->piece_size;
    for (size_t done = 0, part = 0; done < size; done += part) {
        part = gw_min(size - done, piece_size - (stream->position % piece_size));
        GW_TRY(move_across_chunks(self, memory + done, part));
        if (self->job->writes) {
            GW_TRY(gw_stream_write(stream, memory + done, part, &self->error));
        }
    }
    return GW_OK;
}

static gw_status move_gap(walk *self, uint64_t end) {
    static const uint8_t zeros[GAP_PIECE_SIZE];
    uint8_t discarded[GAP_PIECE_SIZE];
    if (!self->job->writes && self->job->data->stream == NULL && self->position < end) {
        return move_piece(self, NULL, end - self->position);
    }
    uint8_t *memory = self->job->writes ? (uint8_t *)zeros : discarded;
    while (self->position < end) {
        GW_TRY(move_piece(self, memory, gw_min(end - self->position, GAP_PIECE_SIZE)));
    }
    return GW_OK;
}

static gw_status move_until(walk *self, uint64_t end) {
    const gw_data *data = self->job->data;
    const gw_span *spans = data->spans;
    size_t next =
        GW_FIRST_WHERE(i, data->span_count, spans[i].position + spans[i].size > self->position);
    for (; next < data->span_count && spans[next].position < end; next++) {
        const gw_span *span = &spans[next];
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

static gw_status run(transfer *job) {
    gw_run_tasks(job->data->stream == NULL ? job->data->parallel_for : NULL,
                 job->chunks.end - job->chunks.begin, move_chunks, job);
    return job->status;
}

gw_status gw_data_write(const gw_data *data, gw_error *error) {
    const gw_chunks all = {0, gw_round_up(data->size, GW_CHUNK_SIZE) / GW_CHUNK_SIZE};
    return run(&(transfer){data, all, true, error, GW_OK});
}

gw_status gw_data_read(const gw_data *data, gw_chunks chunks, gw_error *error) {
    return run(&(transfer){data, chunks, false, error, GW_OK});
}

bool gw_data_has_relays(const gw_data *data) {
    for (size_t i = 0; i < data->span_count; i++) {
        if (data->spans[i].relay != NULL) {
            return true;
        }
    }
    return false;
}
