/* The bytes that a strided tensor touches, so that a small view costs only its own. */
#pragma once

#include "container/tables.h"

typedef struct {
    uint64_t count;
    uint64_t stride; /* In bytes. */
} gw_axis;

static inline gw_axis gw_pattern_axis(const gw_tables *tables, const gw_pattern *pattern,
                                      uint32_t index) {
    const int64_t *pair = &tables->numbers.items[pattern->axes + (2 * index)];
    return (gw_axis){(uint64_t)pair[0], (uint64_t)pair[1]};
}

/* Adds a slower axis to a pattern whose axes are the last of `tables->numbers`. */
GW_CHECKED gw_status gw_pattern_add_axis(gw_tables *tables, gw_pattern *pattern, gw_axis axis,
                                         gw_error *error);

/* The pattern of a tensor that has elements. Its axes are added to `tables->numbers`. */
GW_CHECKED gw_status gw_pattern_of(gw_tables *tables, const gw_tensor *tensor, gw_pattern *pattern,
                                   gw_error *error);

/* `size` is the bytes of all runs, and `extent` the distance from the first to the end of the
 * last. False if the pattern is empty, or on overflow. */
GW_CHECKED bool gw_pattern_measure(const gw_tables *tables, const gw_pattern *pattern,
                                   uint64_t *size, uint64_t *extent);

bool gw_patterns_equal(const gw_tables *tables, const gw_pattern *left, const gw_pattern *right);

/* Whether each axis steps over all that the faster ones span, so that no byte comes twice. */
bool gw_pattern_is_nested(const gw_tables *tables, const gw_pattern *pattern);

/* Closes the gaps of a tensor whose pattern is nested, in its strides and in `pattern`. Its bytes
 * keep their order, and elements that were one stay one. With `keeps_gaps`, a narrow gap is left
 * wherever there was one. */
GW_CHECKED gw_status gw_pattern_compact(gw_tables *tables, const gw_tensor *tensor, bool keeps_gaps,
                                        gw_pattern *pattern, gw_error *error);

void gw_pattern_gather(const gw_tables *tables, const gw_pattern *pattern, const uint8_t *spread,
                       uint8_t *packed);
void gw_pattern_scatter(const gw_tables *tables, const gw_pattern *pattern, const uint8_t *packed,
                        uint8_t *spread);

/* Copies a pattern's bytes to the same places in `target`, in a time that its extent bounds. False
 * if memory runs out. */
GW_CHECKED bool gw_pattern_copy(const gw_tables *tables, const gw_pattern *pattern,
                                const uint8_t *source, uint8_t *target);
