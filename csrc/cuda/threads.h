/* What one thread of each CUDA kernel does. Threads share no memory and never wait for each other,
 * so this is plain C, and a loop on the host runs the very same code. That gives up some of the
 * GPU's bandwidth, which is tens of times that of the bus that the bytes cross next. */
#pragma once

#include "kernels/element.h"

#define GW_DEVICE_KERNELS(X)                                                                       \
    X(gw_make_mask)                                                                                \
    X(gw_rank_words)                                                                               \
    X(gw_rank_segments)                                                                            \
    X(gw_pack)                                                                                     \
    X(gw_unpack) X(gw_narrow) X(gw_widen) X(gw_make_steps) X(gw_quantize) X(gw_dequantize)

enum {
    GW_WORD_ELEMENTS = 64,
    GW_SEGMENT_WORDS = 128,
    GW_SEGMENT_ELEMENTS = GW_SEGMENT_WORDS * GW_WORD_ELEMENTS
};

/* The one argument of every kernel. The pointers are to device memory. */
typedef struct {
    uint64_t threads;
    uint8_t *elements;
    uint8_t *coded;
    uint64_t count;
    uint64_t width;
    gw_dtype dtype;
    gw_dtype cast_dtype;
    /* For "sparse". An element's rank is the number of kept elements before it. */
    uint64_t mask_size;
    uint64_t kept;           /* No value at or past this rank is touched. */
    uint64_t *segment_ranks; /* One for each segment, and then the total. */
    uint16_t *word_ranks;    /* Counted from the start of the word's segment. */
} gw_job;

static inline uint64_t gw_parts(uint64_t count, uint64_t part) {
    return (count + part - 1) / part;
}

static inline uint64_t gw_mask_word(const gw_job *job, uint64_t word) {
    uint64_t bits;
    memcpy(&bits, job->coded + 8 * word, sizeof bits);
    return bits;
}

/* An element that is not kept has a rank that no value has. */
static inline uint64_t gw_rank_of(const gw_job *job, uint64_t index) {
    if (!gw_mask_bit(job->coded, index)) {
        return job->kept;
    }
    const uint64_t word = index / GW_WORD_ELEMENTS;
    const uint64_t earlier = gw_mask_word(job, word) & ((1ULL << (index % GW_WORD_ELEMENTS)) - 1);
    return job->segment_ranks[index / GW_SEGMENT_ELEMENTS] + job->word_ranks[word] +
           gw_count_bits(earlier);
}

static inline uint8_t *gw_value_at(const gw_job *job, uint64_t rank) {
    return job->coded + job->mask_size + rank * job->width;
}

static inline uint8_t *gw_group_of(const gw_job *job, uint64_t index) {
    return job->coded + index / GW_GROUP_ELEMENTS * GW_GROUP_BYTES;
}

static inline uint8_t *gw_code_of(const gw_job *job, uint64_t index) {
    return gw_group_of(job, index) + GW_STEP_BYTES + index % GW_GROUP_ELEMENTS;
}

static inline void gw_make_mask_thread(const gw_job *job, uint64_t byte) {
    job->coded[byte] = gw_mask_byte(job->elements, byte, job->count, job->width);
}

/* Leaves the segment's own count after its place, for gw_rank_segments to sum. */
static inline void gw_rank_words_thread(const gw_job *job, uint64_t segment) {
    const uint64_t words = gw_parts(job->count, GW_WORD_ELEMENTS);
    const uint64_t first = segment * GW_SEGMENT_WORDS;
    uint32_t rank = 0;
    for (uint64_t word = first; word < first + GW_SEGMENT_WORDS && word < words; word++) {
        job->word_ranks[word] = (uint16_t)rank;
        rank += gw_count_bits(gw_mask_word(job, word));
    }
    job->segment_ranks[segment + 1] = rank;
}

static inline void gw_rank_segments_thread(const gw_job *job, uint64_t only_thread) {
    (void)only_thread;
    uint64_t rank = 0;
    job->segment_ranks[0] = 0;
    for (uint64_t segment = 1; segment <= gw_parts(job->count, GW_SEGMENT_ELEMENTS); segment++) {
        rank += job->segment_ranks[segment];
        job->segment_ranks[segment] = rank;
    }
}

static inline void gw_pack_thread(const gw_job *job, uint64_t index) {
    const uint64_t rank = gw_rank_of(job, index);
    if (rank < job->kept) {
        memcpy(gw_value_at(job, rank), job->elements + index * job->width, job->width);
    }
}

static inline void gw_unpack_thread(const gw_job *job, uint64_t index) {
    uint8_t *element = job->elements + index * job->width;
    const uint64_t rank = gw_rank_of(job, index);
    if (rank < job->kept) {
        memcpy(element, gw_value_at(job, rank), job->width);
    } else {
        memset(element, 0, job->width);
    }
}

static inline void gw_narrow_thread(const gw_job *job, uint64_t index) {
    gw_store_float(job->coded, index, job->cast_dtype,
                   gw_load_float(job->elements, index, job->dtype));
}

static inline void gw_widen_thread(const gw_job *job, uint64_t index) {
    gw_store_float(job->elements, index, job->dtype,
                   gw_load_float(job->coded, index, job->cast_dtype));
}

static inline void gw_make_steps_thread(const gw_job *job, uint64_t group) {
    const uint64_t first = group * GW_GROUP_ELEMENTS;
    const uint64_t end =
        job->count - first < GW_GROUP_ELEMENTS ? job->count : first + GW_GROUP_ELEMENTS;
    const float step = gw_step_of_group(job->elements, first, end, job->dtype);
    memcpy(gw_group_of(job, first), &step, GW_STEP_BYTES);
}

static inline void gw_quantize_thread(const gw_job *job, uint64_t index) {
    const float step = gw_read_step(gw_group_of(job, index));
    *gw_code_of(job, index) =
        (uint8_t)gw_quantize_element(gw_load_float(job->elements, index, job->dtype), step);
}

static inline void gw_dequantize_thread(const gw_job *job, uint64_t index) {
    const float step = gw_read_step(gw_group_of(job, index));
    gw_store_float(job->elements, index, job->dtype,
                   gw_dequantize_element((int8_t)*gw_code_of(job, index), step));
}
