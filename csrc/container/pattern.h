/* The bytes that a strided tensor touches, so that a small view costs only its own. */
#ifndef GW_CONTAINER_PATTERN_H
#define GW_CONTAINER_PATTERN_H

#include "container/tables.h"

/* The pattern of a tensor that has elements. Its axes are added to `tables->numbers`. */
GW_CHECKED gw_status gw_pattern_of(gw_tables *tables, const gw_tensor *tensor, gw_pattern *pattern,
                                   gw_error *error);

/* `size` is the bytes of all runs, and `extent` the distance from the first to the end of the
 * last. False if the pattern is empty, or on overflow. */
GW_CHECKED bool gw_pattern_measure(const gw_tables *tables, const gw_pattern *pattern,
                                   uint64_t *size, uint64_t *extent);

bool gw_patterns_equal(const gw_tables *tables, const gw_pattern *left, const gw_pattern *right);

void gw_pattern_gather(const gw_tables *tables, const gw_pattern *pattern, const uint8_t *spread,
                       uint8_t *packed);
void gw_pattern_scatter(const gw_tables *tables, const gw_pattern *pattern, const uint8_t *packed,
                        uint8_t *spread);

#endif
