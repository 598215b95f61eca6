/* Holds a device to the host's results before it is trusted with a tensor. */

#include "cuda/device.h"
#include "kernels/kernels.h"

enum {
    /* More than two segments, ending in a short group and a short mask byte. */
    SAMPLE_COUNT = 2 * GW_SEGMENT_ELEMENTS + 3 * GW_GROUP_ELEMENTS + 5,
    /* Enough for the widest elements and for their workspace. */
    SAMPLE_AREA = 32 * SAMPLE_COUNT,
    /* Enough to go around the ring. */
    TRANSFER_SIZE = (GW_RING_CHUNKS + 1) * GW_PINNED_SIZE + 5,
};

/* Three areas of equal size on the host, and two on the device. */
typedef struct {
    gw_queue queue;
    uint8_t *elements;
    uint8_t *expected;
    uint8_t *found;
    uint8_t *device_elements;
    uint8_t *workspace;
    gw_error *error;
} bench;

static gw_status run_check(gw_status (*check)(const bench *), gw_queue queue, size_t area,
                           gw_error *error) {
    uint8_t *device_memory = NULL;
    GW_TRY(GW_DRIVER(queue.device, error, allocate, &device_memory, 2 * area));
    uint8_t *memory = malloc(3 * area);
    gw_status status = GW_FAIL(error, GW_MEMORY, "out of memory");
    if (memory != NULL) {
        status = check(&(bench){queue, memory, memory + area, memory + 2 * area, device_memory,
                                device_memory + area, error});
    }
    free(memory);
    gw_error ignored;
    (void)GW_DRIVER(queue.device, &ignored, wait_for_stream, queue.stream);
    (void)GW_DRIVER(queue.device, &ignored, free, device_memory);
    return status;
}

static uint32_t scramble(uint64_t number) {
    number = (number + 1) * 0x9E3779B97F4A7C15ULL;
    return (uint32_t)(((number ^ (number >> 29)) * 0xBF58476D1CE4E5B9ULL) >> 32);
}

static void fill_with_noise(uint8_t *bytes, size_t size) {
    for (size_t index = 0; index < size; index++) {
        bytes[index] = (uint8_t)scramble(index);
    }
}

static gw_status check_transfers(const bench *self) {
    fill_with_noise(self->elements, TRANSFER_SIZE);
    GW_TRY(gw_copy_to_device(self->queue, self->workspace, self->elements, TRANSFER_SIZE,
                             self->error));
    GW_TRY(gw_copy_to_host(self->queue, self->found, self->workspace, TRANSFER_SIZE, self->error));
    if (memcmp(self->found, self->elements, TRANSFER_SIZE) != 0) {
        return GW_FAIL(self->error, GW_DEVICE, "bytes changed on their way to the device and back");
    }
    return GW_OK;
}

/* Noise, a third of it zeros. For a lossy codec, the second half is groups of like magnitude, from
 * subnormal to huge, and the last elements are the special values. */
static void fill_sample(uint8_t *elements, gw_coding coding) {
    static const uint32_t specials[] = {GW_SIGN_BIT, GW_INFINITY_BITS,
                                        GW_SIGN_BIT | GW_INFINITY_BITS, GW_NAN_BITS | 1};
    const size_t width = gw_dtype_size(coding.dtype);
    fill_with_noise(elements, coding.count * width);
    for (uint64_t index = 0; index < coding.count; index++) {
        const uint64_t from_end = coding.count - 1 - index;
        if (gw_codec_is_lossy(coding.codec) && from_end < GW_COUNT_OF(specials)) {
            gw_store_float(elements, index, coding.dtype, specials[from_end]);
        } else if (scramble(~index) % 3 == 0) {
            memset(elements + index * width, 0, width);
        } else if (gw_codec_is_lossy(coding.codec) && index >= coding.count / 2) {
            const uint32_t exponent = (uint32_t)(index / GW_GROUP_ELEMENTS % 63 * 4);
            gw_store_float(elements, index, coding.dtype,
                           (scramble(index) & 0x81FFFFFF) + (exponent << 23));
        }
    }
}

static gw_status compare(const bench *self, gw_coding coding, const uint8_t *device_bytes,
                         const uint8_t *expected, uint64_t size) {
    GW_TRY(gw_copy_to_host(self->queue, self->found, device_bytes, size, self->error));
    if (memcmp(self->found, expected, size) != 0) {
        return GW_FAIL(self->error, GW_DEVICE,
                       "the %s kernels and the CPU give different bytes for %s",
                       gw_codec_name(coding.codec), gw_dtype_name(coding.dtype));
    }
    return GW_OK;
}

static gw_status check_coding(const bench *self, gw_coding coding) {
    const uint64_t raw_size = coding.count * gw_dtype_size(coding.dtype);
    const uint64_t mask_size = gw_mask_size(coding);
    uint8_t *block = self->expected;
    fill_sample(self->elements, coding);
    if (mask_size != 0) {
        memset(block, 0, mask_size);
        gw_mask_of(block, self->elements, coding.count, gw_dtype_size(coding.dtype));
    }
    const uint64_t run_size = gw_run_size(coding, block);
    gw_encode_run(coding, block + mask_size, run_size, block, self->elements);

    uint64_t size = 0;
    GW_TRY(gw_copy_to_device(self->queue, self->device_elements, self->elements, raw_size,
                             self->error));
    GW_TRY(gw_device_encode(self->queue, coding, self->workspace, self->device_elements, &size,
                            self->error));
    if (size != mask_size + run_size) {
        return GW_FAIL(self->error, GW_DEVICE, "the %s kernels and the CPU give different sizes",
                       gw_codec_name(coding.codec));
    }
    GW_TRY(compare(self, coding, self->workspace, block, size));

    /* Otherwise a lossless decoder that did nothing would pass. */
    memset(self->found, 0xFF, raw_size);
    GW_TRY(
        gw_copy_to_device(self->queue, self->device_elements, self->found, raw_size, self->error));
    GW_TRY(gw_device_decode(self->queue, coding, self->device_elements, self->workspace, size,
                            self->error));
    gw_decode_run(coding, self->elements, block, block + mask_size, run_size);
    return compare(self, coding, self->device_elements, self->elements, raw_size);
}

static gw_status check_kernels(const bench *self) {
    static const gw_codec codecs[] = {GW_CODEC_SPARSE, GW_CODEC_FP16, GW_CODEC_BF16, GW_CODEC_INT8};
    static const gw_dtype dtypes[] = {GW_UINT8,   GW_FLOAT16, GW_BFLOAT16,
                                      GW_FLOAT32, GW_FLOAT64, GW_COMPLEX128};
    for (size_t codec = 0; codec < GW_COUNT_OF(codecs); codec++) {
        for (size_t dtype = 0; dtype < GW_COUNT_OF(dtypes); dtype++) {
            if (gw_codec_takes(codecs[codec], dtypes[dtype])) {
                GW_TRY(check_coding(self, (gw_coding){codecs[codec], dtypes[dtype], SAMPLE_COUNT}));
            }
        }
    }
    return GW_OK;
}

gw_status gw_check_transfers(gw_queue queue, gw_error *error) {
    return run_check(check_transfers, queue, TRANSFER_SIZE, error);
}

gw_status gw_check_kernels(gw_queue queue, gw_error *error) {
    return run_check(check_kernels, queue, SAMPLE_AREA, error);
}
