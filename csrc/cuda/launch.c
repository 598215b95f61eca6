/* The kernel launches that make up each codec. */
#include "cuda/device.h"

enum {
    BLOCK_THREADS = 256,
    MAX_BLOCKS = 1 << 16
};

/* Room for the largest block that `coding` can give, rounded so that ranks can follow. */
static uint64_t block_capacity(gw_coding coding) {
    const uint64_t size = coding.codec == GW_CODEC_SPARSE
                              ? gw_mask_size(coding) + coding.count * gw_dtype_size(coding.dtype)
                              : gw_run_size(coding, NULL);
    return gw_round_up(size, sizeof(uint64_t));
}

static uint64_t segments_of(gw_coding coding) {
    return gw_parts(coding.count, GW_SEGMENT_ELEMENTS);
}

uint64_t gw_device_workspace(gw_coding coding) {
    if (coding.codec != GW_CODEC_SPARSE) {
        return block_capacity(coding);
    }
    return block_capacity(coding) + (segments_of(coding) + 1) * sizeof(uint64_t) +
           gw_parts(coding.count, GW_WORD_ELEMENTS) * sizeof(uint16_t);
}

static gw_job job_for(gw_coding coding, uint8_t *workspace, uint8_t *elements) {
    gw_job job = {
        .elements = elements,
        .coded = workspace,
        .count = coding.count,
        .width = gw_dtype_size(coding.dtype),
        .dtype = coding.dtype,
        .cast_dtype = gw_codecs[coding.codec].cast,
        .mask_size = gw_mask_size(coding),
        .kept = coding.count,
    };
    if (coding.codec == GW_CODEC_SPARSE) {
        job.segment_ranks = (void *)(workspace + block_capacity(coding));
        job.word_ranks = (void *)(job.segment_ranks + segments_of(coding) + 1);
    }
    return job;
}

static gw_status launch(gw_queue queue, gw_kernel kernel, gw_job job, uint64_t threads,
                        gw_error *error) {
    if (threads == 0) {
        return GW_OK;
    }
    job.threads = threads;
    void *arguments[] = {&job};
    const unsigned blocks = (unsigned)gw_min(gw_parts(threads, BLOCK_THREADS), MAX_BLOCKS);
    return GW_DRIVER(queue.device, error, launch, queue.device->kernels[kernel], blocks, 1, 1,
                     BLOCK_THREADS, 1, 1, 0, queue.stream, arguments, NULL);
}

static gw_status rank(gw_queue queue, gw_coding coding, gw_job job, gw_error *error) {
    GW_TRY(launch(queue, gw_rank_words_kernel, job, segments_of(coding), error));
    return launch(queue, gw_rank_segments_kernel, job, 1, error);
}

static gw_status encode_sparse(gw_queue queue, gw_coding coding, gw_job job, uint64_t *size,
                               gw_error *error) {
    GW_TRY(launch(queue, gw_make_mask_kernel, job, job.mask_size, error));
    GW_TRY(rank(queue, coding, job, error));
    GW_TRY(launch(queue, gw_pack_kernel, job, job.count, error));
    uint64_t kept = 0;
    const uint8_t *total = (const uint8_t *)(job.segment_ranks + segments_of(coding));
    GW_TRY(gw_copy_to_host(queue, &kept, total, sizeof kept, error));
    GW_FAIL_IF(kept > job.count, error, GW_DEVICE,
               "the sparse kernels count more elements than there are");
    *size = job.mask_size + kept * job.width;
    return GW_OK;
}

gw_status gw_device_encode(gw_queue queue, gw_coding coding, uint8_t *workspace,
                           const uint8_t *elements, uint64_t *size, gw_error *error) {
    const gw_job job = job_for(coding, workspace, (uint8_t *)elements);
    if (coding.codec == GW_CODEC_SPARSE) {
        return encode_sparse(queue, coding, job, size, error);
    }
    *size = gw_run_size(coding, NULL);
    if (coding.codec == GW_CODEC_INT8) {
        GW_TRY(launch(queue, gw_make_steps_kernel, job, gw_parts(job.count, GW_GROUP_ELEMENTS),
                      error));
        return launch(queue, gw_quantize_kernel, job, job.count, error);
    }
    return launch(queue, gw_narrow_kernel, job, job.count, error);
}

gw_status gw_device_decode(gw_queue queue, gw_coding coding, uint8_t *elements, uint8_t *workspace,
                           uint64_t size, gw_error *error) {
    gw_job job = job_for(coding, workspace, elements);
    if (coding.codec == GW_CODEC_SPARSE) {
        job.kept = (size - job.mask_size) / job.width;
        GW_TRY(rank(queue, coding, job, error));
        return launch(queue, gw_unpack_kernel, job, job.count, error);
    }
    const gw_kernel kernel = coding.codec == GW_CODEC_INT8 ? gw_dequantize_kernel : gw_widen_kernel;
    return launch(queue, kernel, job, job.count, error);
}
