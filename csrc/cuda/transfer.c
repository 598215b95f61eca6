/* The chunked pipeline between device memory and a handler on the host. */

#include "cuda/device.h"

typedef struct {
    gw_device *device;
    void *stream;
    gw_ring *ring;
    uint8_t *address;
    uint64_t size;
    gw_piece_handler handle;
    void *context;
    gw_error *error;
} transfer;

static void free_ring(gw_device *device, gw_ring *ring) {
    gw_error ignored;
    for (size_t slot = 0; slot < GW_RING_CHUNKS && ring->events[slot] != NULL; slot++) {
        (void)GW_DRIVER(device, &ignored, destroy_event, ring->events[slot]);
    }
    if (ring->memory != NULL) {
        (void)GW_DRIVER(device, &ignored, free_pinned, ring->memory);
    }
    free(ring);
}

static gw_status fill_ring(gw_device *device, gw_ring *ring, gw_error *error) {
    const size_t size = (size_t)GW_RING_CHUNKS * GW_PINNED_SIZE;
    GW_TRY(GW_DRIVER(device, error, allocate_pinned, (void **)&ring->memory, size, 0));
    for (size_t slot = 0; slot < GW_RING_CHUNKS; slot++) {
        GW_TRY(
            GW_DRIVER(device, error, create_event, &ring->events[slot], GW_EVENT_WITHOUT_TIMING));
    }
    return GW_OK;
}

static gw_status take_ring(gw_device *device, gw_ring **taken, gw_error *error) {
    pthread_mutex_lock(&device->rings_lock);
    gw_ring *ring = device->idle_rings;
    if (ring != NULL) {
        device->idle_rings = ring->next;
    }
    pthread_mutex_unlock(&device->rings_lock);
    if (ring == NULL) {
        ring = calloc(1, sizeof *ring);
        GW_TRY_MEMORY(ring, error);
        const gw_status status = fill_ring(device, ring, error);
        if (status != GW_OK) {
            free_ring(device, ring);
            return status;
        }
    }
    *taken = ring;
    return GW_OK;
}

/* Rings are kept as long as the device: pinning takes milliseconds, and a handler's caller may
 * still hold a view of a chunk. There are as many as there have been transfers at once. */
static void return_ring(gw_device *device, gw_ring *ring) {
    pthread_mutex_lock(&device->rings_lock);
    ring->next = device->idle_rings;
    device->idle_rings = ring;
    pthread_mutex_unlock(&device->rings_lock);
}

static uint8_t *pinned_of(const transfer *self, uint64_t chunk) {
    return self->ring->memory + chunk % GW_RING_CHUNKS * GW_PINNED_SIZE;
}

static size_t size_of(const transfer *self, uint64_t chunk) {
    return gw_min(GW_PINNED_SIZE, self->size - chunk * GW_PINNED_SIZE);
}

static gw_status mark_queued(const transfer *self, uint64_t chunk) {
    void *event = self->ring->events[chunk % GW_RING_CHUNKS];
    return GW_DRIVER(self->device, self->error, record_event, event, self->stream);
}

static gw_status wait_for(const transfer *self, uint64_t chunk) {
    void *event = self->ring->events[chunk % GW_RING_CHUNKS];
    return GW_DRIVER(self->device, self->error, wait_for_event, event);
}

static gw_status download_chunks(const transfer *self) {
    const uint64_t chunks = gw_parts(self->size, GW_PINNED_SIZE);
    uint64_t queued = 0;
    for (uint64_t chunk = 0; chunk < chunks; chunk++) {
        for (; queued < gw_min(chunk + GW_RING_CHUNKS, chunks); queued++) {
            GW_TRY(GW_DRIVER(self->device, self->error, download, pinned_of(self, queued),
                             self->address + queued * GW_PINNED_SIZE, size_of(self, queued),
                             self->stream));
            GW_TRY(mark_queued(self, queued));
        }
        GW_TRY(wait_for(self, chunk));
        GW_TRY(self->handle(self->context, pinned_of(self, chunk), size_of(self, chunk)));
    }
    return GW_OK;
}

static gw_status upload_chunks(const transfer *self) {
    const uint64_t chunks = gw_parts(self->size, GW_PINNED_SIZE);
    for (uint64_t chunk = 0; chunk < chunks; chunk++) {
        if (chunk >= GW_RING_CHUNKS) {
            GW_TRY(wait_for(self, chunk - GW_RING_CHUNKS));
        }
        GW_TRY(self->handle(self->context, pinned_of(self, chunk), size_of(self, chunk)));
        GW_TRY(GW_DRIVER(self->device, self->error, upload, self->address + chunk * GW_PINNED_SIZE,
                         pinned_of(self, chunk), size_of(self, chunk), self->stream));
        GW_TRY(mark_queued(self, chunk));
    }
    return wait_for(self, chunks - 1);
}

static gw_status run(gw_status (*move_chunks)(const transfer *), gw_queue queue, uint8_t *address,
                     uint64_t size, gw_piece_handler handle, void *context, gw_error *error) {
    if (size == 0) {
        return GW_OK;
    }
    gw_ring *ring;
    GW_TRY(take_ring(queue.device, &ring, error));
    const transfer self = {queue.device, queue.stream, ring, address, size, handle, context, error};
    const gw_status status = move_chunks(&self);
    if (status != GW_OK) {
        /* Copies may still be queued, and the next transfer must not meet them in the ring. */
        gw_error ignored;
        (void)GW_DRIVER(queue.device, &ignored, wait_for_stream, queue.stream);
    }
    return_ring(queue.device, ring);
    return status;
}

gw_status gw_download(gw_queue queue, const uint8_t *source, uint64_t size, gw_piece_handler handle,
                      void *context, gw_error *error) {
    return run(download_chunks, queue, (uint8_t *)source, size, handle, context, error);
}

gw_status gw_upload(gw_queue queue, uint8_t *target, uint64_t size, gw_piece_handler handle,
                    void *context, gw_error *error) {
    return run(upload_chunks, queue, target, size, handle, context, error);
}

static gw_status store_chunk(void *context, uint8_t *chunk, size_t size) {
    uint8_t **cursor = context;
    memcpy(*cursor, chunk, size);
    *cursor += size;
    return GW_OK;
}

static gw_status fetch_chunk(void *context, uint8_t *chunk, size_t size) {
    const uint8_t **cursor = context;
    memcpy(chunk, *cursor, size);
    *cursor += size;
    return GW_OK;
}

gw_status gw_copy_to_host(gw_queue queue, void *target, const uint8_t *source, uint64_t size,
                          gw_error *error) {
    uint8_t *cursor = target;
    return gw_download(queue, source, size, store_chunk, &cursor, error);
}

gw_status gw_copy_to_device(gw_queue queue, uint8_t *target, const void *source, uint64_t size,
                            gw_error *error) {
    const uint8_t *cursor = source;
    return gw_upload(queue, target, size, fetch_chunk, &cursor, error);
}
