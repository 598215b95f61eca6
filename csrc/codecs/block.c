#include "codecs/block.h"

#include "kernels/table.h"

/* Both count bytes of elements. A run's coded bytes fit in RUN_SIZE too, and in the L1 cache. */
enum {
    RUN_SIZE = 16 << 10,
    TASK_SIZE = 1 << 20
};

_Static_assert(RUN_SIZE / 16 % GW_RUN_ALIGNMENT == 0, "runs of the widest elements are aligned");

static uint64_t width_of(gw_coding coding) {
    return gw_dtype_size(coding.dtype);
}

static uint64_t task_count(gw_coding coding) {
    return gw_round_up(coding.count * width_of(coding), TASK_SIZE) / TASK_SIZE;
}

static uint64_t first_of_task(gw_coding coding, int64_t task) {
    return gw_min((uint64_t)task * TASK_SIZE / width_of(coding), coding.count);
}

static gw_coding with_count(gw_coding coding, uint64_t count) {
    coding.count = count;
    return coding;
}

static const uint8_t *mask_from(gw_coding coding, const uint8_t *mask, uint64_t first) {
    return coding.codec == GW_CODEC_SPARSE ? mask + first / 8 : NULL;
}

static void make_mask(int64_t begin, int64_t end, void *context) {
    const gw_coder *coder = context;
    const uint64_t width = width_of(coder->coding);
    const uint64_t first = first_of_task(coder->coding, begin);
    gw_kernels()->mask_of(coder->mask + first / 8, coder->elements + first * width,
                          first_of_task(coder->coding, end) - first, width);
}

gw_status gw_coder_start(gw_coder *coder, gw_coding coding, const uint8_t *elements,
                         gw_parallel_for parallel_for, gw_error *error) {
    *coder = (gw_coder){.coding = coding, .elements = elements};
    const uint64_t mask_size = gw_mask_size(coding);
    if (mask_size > 0) {
        coder->mask = calloc(mask_size, 1);
        GW_TRY_MEMORY(coder->mask, error);
        gw_run_tasks(parallel_for, task_count(coding), make_mask, coder);
    }
    coder->size = mask_size + gw_run_size(coding, coder->mask);
    return GW_OK;
}

gw_status gw_coder_emit(const gw_coder *coder, uint64_t offset, uint64_t size,
                        gw_piece_handler handle, void *context) {
    const gw_coding coding = coder->coding;
    const uint64_t width = width_of(coding);
    const uint64_t end = offset + size;
    uint64_t position = gw_mask_size(coding);
    if (offset < position) {
        GW_TRY(handle(context, coder->mask + offset, gw_min(position, end) - offset));
    }
    _Alignas(64) uint8_t coded[RUN_SIZE];
    for (uint64_t first = 0; first < coding.count && position < end; first += RUN_SIZE / width) {
        const gw_coding run = with_count(coding, gw_min(RUN_SIZE / width, coding.count - first));
        const uint8_t *mask = mask_from(coding, coder->mask, first);
        const uint64_t run_size = gw_run_size(run, mask);
        const uint64_t from = gw_max(position, offset);
        const uint64_t to = gw_min(position + run_size, end);
        if (from < to) {
            gw_encode_run(run, coded, run_size, mask, coder->elements + first * width);
            GW_TRY(handle(context, coded + (from - position), to - from));
        }
        position += run_size;
    }
    return GW_OK;
}

void gw_coder_release(gw_coder *coder) {
    free(coder->mask);
    coder->mask = NULL;
}

typedef struct {
    gw_coding coding;
    uint8_t *elements;
    const uint8_t *stored;
    uint64_t size;
} decoding;

static void decode_tasks(int64_t begin, int64_t end, void *context) {
    const decoding *job = context;
    const gw_coding coding = job->coding;
    const uint64_t first = first_of_task(coding, begin);
    const gw_coding run = with_count(coding, first_of_task(coding, end) - first);
    const uint64_t skipped = gw_run_size(with_count(coding, first), job->stored);
    const uint64_t position = gw_min(gw_mask_size(coding) + skipped, job->size);
    gw_decode_run(run, job->elements + first * width_of(coding),
                  mask_from(coding, job->stored, first), job->stored + position,
                  job->size - position);
}

gw_status gw_decode_block(gw_coding coding, uint8_t *elements, const uint8_t *stored, uint64_t size,
                          gw_parallel_for parallel_for, gw_error *error) {
    GW_TRY(gw_check_mask(coding, stored, size, error));
    gw_run_tasks(parallel_for, task_count(coding), decode_tasks,
                 &(decoding){coding, elements, stored, size});
    return GW_OK;
}
