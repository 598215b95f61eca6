/* The CUDA launcher and pipeline, on the stand-in driver.
 * Usage: cuda DRIVER CUBIN_FOR_SM_80 CUBIN_FOR_SM_90 */
#include "check.h"
#include "host_driver.h"

#include "cuda/device.h"

enum {
    LARGEST = 8 * GW_PINNED_SIZE,
    THREADS = 12
};

static const char *driver;
static _Thread_local gw_error error;
static uint8_t original[LARGEST];

#define SUCCEED(call) CHECK((call) == GW_OK, "%s", error.message)
#define FAIL_WITH(call, text)                                                                      \
    CHECK((call) == GW_DEVICE && strstr(error.message, text), "%s", error.message)

static gw_queue open_queue(void) {
    gw_queue queue = {.stream = &driver};
    SUCCEED(gw_device_open(driver, 0, &queue.device, &error));
    return queue;
}

static void check_idle(void) {
    CHECK(host_driver_pending() == 0, "work is left in the queue");
}

static void round_trip(gw_queue queue, size_t size) {
    uint8_t *on_device = calloc(1, size + 1);
    uint8_t *back = calloc(1, size + 1);
    CHECK(on_device != NULL && back != NULL, "%zu bytes", size);
    SUCCEED(gw_copy_to_device(queue, on_device, original, size, &error));
    CHECK(memcmp(on_device, original, size) == 0 && on_device[size] == 0, "upload of %zu", size);
    SUCCEED(gw_copy_to_host(queue, back, on_device, size, &error));
    CHECK(memcmp(back, original, size) == 0 && back[size] == 0, "download of %zu", size);
    free(on_device);
    free(back);
}

static void test_every_size_uses_one_ring(void) {
    const gw_queue queue = open_queue();
    host_driver_pinnings = 0;
    round_trip(queue, 0);
    for (size_t chunks = 0; chunks < LARGEST / GW_PINNED_SIZE; chunks++) {
        round_trip(queue, chunks * GW_PINNED_SIZE + 1);
        round_trip(queue, (chunks + 1) * GW_PINNED_SIZE);
    }
    CHECK(host_driver_pinnings == 1, "%ld", (long)host_driver_pinnings);
    CHECK(host_driver_last_stream == queue.stream, "the work went to another stream");
    check_idle();
}

typedef struct {
    size_t calls;
    size_t overlapped;
    size_t failing_call;
} tally;

static gw_status count_chunk(void *context, uint8_t *chunk, size_t size) {
    (void)chunk;
    (void)size;
    tally *seen = context;
    seen->overlapped += host_driver_pending() > 0;
    return ++seen->calls == seen->failing_call ? GW_CALLBACK : GW_OK;
}

static void test_handlers_overlap_copies_and_may_fail(void) {
    static uint8_t on_device[LARGEST];
    const size_t chunks = LARGEST / GW_PINNED_SIZE;
    const gw_queue queue = open_queue();
    for (size_t failing = 0; failing <= chunks; failing++) {
        const gw_status expected = failing == 0 ? GW_OK : GW_CALLBACK;
        tally down = {.failing_call = failing};
        tally up = down;
        CHECK(gw_download(queue, on_device, LARGEST, count_chunk, &down, &error) == expected, "%zu",
              failing);
        CHECK(host_driver_pending() == 0, "a download left copies in flight");
        CHECK(gw_upload(queue, on_device, LARGEST, count_chunk, &up, &error) == expected, "%zu",
              failing);
        CHECK(host_driver_pending() == 0, "an upload left copies in flight");
        CHECK(down.calls == (failing == 0 ? chunks : failing) && up.calls == down.calls, "%zu",
              failing);
        CHECK(failing != 0 || (down.overlapped == chunks - 1 && up.overlapped == chunks - 1),
              "%zu down, %zu up", down.overlapped, up.overlapped);
    }
    check_idle();
}

static void *round_trips(void *queue) {
    for (size_t round = 0; round < 3; round++) {
        round_trip(*(gw_queue *)queue, LARGEST / 2 + round);
    }
    return NULL;
}

static void test_threads_share_a_device(void) {
    gw_queue queue = open_queue();
    pthread_t threads[THREADS];
    for (size_t index = 0; index < THREADS; index++) {
        CHECK(pthread_create(&threads[index], NULL, round_trips, &queue) == 0, "%zu", index);
    }
    for (size_t index = 0; index < THREADS; index++) {
        pthread_join(threads[index], NULL);
    }
    check_idle();
}

static void test_each_driver_call_may_fail(void) {
    static uint8_t on_device[LARGEST];
    static uint8_t back[LARGEST];
    for (int call = 1;; call++) {
        const gw_queue queue = open_queue();
        host_driver_calls_to_failure = call;
        const long resources = host_driver_resources;
        gw_status status = gw_copy_to_device(queue, on_device, original, LARGEST, &error);
        status =
            status == GW_OK ? gw_copy_to_host(queue, back, on_device, LARGEST, &error) : status;
        /* A ring is pinned memory and its events. One that could not be completed is freed. */
        const long added = host_driver_resources - resources;
        CHECK(added == 0 || added == 1 + GW_RING_CHUNKS, "%ld leaked at call %d", added, call);
        const bool was_reached = host_driver_calls_to_failure == 0;
        host_driver_calls_to_failure = 0;
        check_idle();
        if (!was_reached) {
            SUCCEED(status);
            return;
        }
        FAIL_WITH(status, "injected failure");
    }
}

static void test_what_is_missing_is_named(void) {
    gw_device *device;
    FAIL_WITH(gw_device_open("libabsent.so", 0, &device, &error), "libabsent.so");
    FAIL_WITH(gw_device_open("libm.so.6", 0, &device, &error), "has no cuInit");
    FAIL_WITH(gw_device_open(driver, 1, &device, &error), "get_device");
    check_idle();
}

static void test_kernels_load(int capability, const char *path) {
    static _Alignas(8) char image[1 << 22];
    FILE *file = fopen(path, "rb");
    CHECK(file != NULL, "cannot open %s", path);
    CHECK(fread(image, 1, sizeof image, file) < sizeof image, "%s is too large", path);
    (void)fclose(file);
    const gw_queue queue = open_queue();
    host_driver_capability = capability;
    int reported = 0;
    SUCCEED(gw_device_capability(queue.device, &reported, &error));
    CHECK(reported == capability, "%d", reported);
    SUCCEED(gw_device_load_kernels(queue.device, image, &error));
    check_idle();
}

int main(int count, char **arguments) {
    CHECK(count == 4, "usage: cuda DRIVER CUBIN_FOR_SM_80 CUBIN_FOR_SM_90");
    driver = arguments[1];
    fill_random(original, LARGEST);
    test_every_size_uses_one_ring();
    test_handlers_overlap_copies_and_may_fail();
    test_threads_share_a_device();
    test_each_driver_call_may_fail();
    test_what_is_missing_is_named();
    test_kernels_load(80, arguments[2]);
    test_kernels_load(90, arguments[3]);
    return 0;
}
