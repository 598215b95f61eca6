#include "container/pattern.h"

#include "base/checked.h"

#include <string.h>

typedef struct {
    uint64_t count;
    uint64_t stride;
} axis;

static axis axis_at(const gw_tables *tables, const gw_pattern *pattern, uint32_t index) {
    const int64_t *pair = &tables->numbers.items[pattern->axes + (2 * index)];
    return (axis){(uint64_t)pair[0], (uint64_t)pair[1]};
}

/* The axes that move through memory, by increasing stride. Returns their number. */
static uint32_t sorted_axes(const gw_tables *tables, const gw_tensor *tensor,
                            axis axes[GW_MAX_AXES]) {
    const int64_t *sizes = &tables->numbers.items[tensor->sizes];
    const int64_t *strides = sizes + tensor->rank;
    uint32_t count = 0;
    for (uint32_t i = tensor->rank; i-- > 0 && count < GW_MAX_AXES;) {
        if (sizes[i] == 1 || strides[i] == 0) {
            continue;
        }
        const axis next = {(uint64_t)sizes[i], (uint64_t)strides[i] * gw_dtype_size(tensor->dtype)};
        uint32_t place = count++;
        for (; place > 0 && axes[place - 1].stride > next.stride; place--) {
            axes[place] = axes[place - 1];
        }
        axes[place] = next;
    }
    return count;
}

gw_status gw_pattern_of(gw_tables *tables, const gw_tensor *tensor, gw_pattern *pattern,
                        gw_error *error) {
    axis axes[GW_MAX_AXES];
    const uint32_t count = sorted_axes(tables, tensor, axes);
    uint64_t run = gw_dtype_size(tensor->dtype);
    uint32_t first = 0;
    /* An axis whose steps touch or overlap only lengthens the run. */
    for (; first < count && axes[first].stride <= run; first++) {
        run += (axes[first].count - 1) * axes[first].stride;
    }
    *pattern = (gw_pattern){run, count - first, (uint32_t)tables->numbers.count};
    for (; first < count; first++) {
        int64_t *pair = GW_EXTEND(tables->numbers, 2);
        if (pair == NULL) {
            return GW_OUT_OF_MEMORY(error);
        }
        pair[0] = (int64_t)axes[first].count;
        pair[1] = (int64_t)axes[first].stride;
    }
    return GW_OK;
}

bool gw_pattern_measure(const gw_tables *tables, const gw_pattern *pattern, uint64_t *size,
                        uint64_t *extent) {
    *size = pattern->run;
    *extent = pattern->run;
    for (uint32_t i = 0; i < pattern->axis_count; i++) {
        const axis next = axis_at(tables, pattern, i);
        uint64_t reach = 0;
        if (next.count < 2 || !gw_multiply(*size, next.count, size) ||
            !gw_multiply(next.count - 1, next.stride, &reach) || !gw_add(*extent, reach, extent)) {
            return false;
        }
    }
    return pattern->run > 0;
}

bool gw_patterns_equal(const gw_tables *tables, const gw_pattern *left, const gw_pattern *right) {
    return left->run == right->run && left->axis_count == right->axis_count &&
           memcmp(&tables->numbers.items[left->axes], &tables->numbers.items[right->axes],
                  sizeof(int64_t) * 2 * left->axis_count) == 0;
}

static inline void copy_runs_of(size_t run, uint64_t count, uint8_t *target, uint64_t target_step,
                                const uint8_t *source, uint64_t source_step) {
    for (uint64_t i = 0; i < count; i++) {
        memcpy(target + (i * target_step), source + (i * source_step), run);
    }
}

/* A constant size lets the compiler turn the copy of one element into a move. */
static void copy_runs(size_t run, uint64_t count, uint8_t *target, uint64_t target_step,
                      const uint8_t *source, uint64_t source_step) {
    switch (run) {
    case 2:
        copy_runs_of(2, count, target, target_step, source, source_step);
        break;
    case 4:
        copy_runs_of(4, count, target, target_step, source, source_step);
        break;
    case 8:
        copy_runs_of(8, count, target, target_step, source, source_step);
        break;
    default:
        copy_runs_of(run, count, target, target_step, source, source_step);
    }
}

/* Copies what the first `depth` axes span, and returns its packed size. */
static uint64_t copy_axes(const gw_tables *tables, const gw_pattern *pattern, uint32_t depth,
                          bool gather, uint8_t *target, const uint8_t *source) {
    const axis outer = depth == 0 ? (axis){1, 0} : axis_at(tables, pattern, depth - 1);
    if (depth <= 1) {
        copy_runs(pattern->run, outer.count, target, gather ? pattern->run : outer.stride, source,
                  gather ? outer.stride : pattern->run);
        return outer.count * pattern->run;
    }
    uint64_t packed = 0;
    for (uint64_t i = 0; i < outer.count; i++) {
        const uint64_t spread = i * outer.stride;
        packed += copy_axes(tables, pattern, depth - 1, gather, target + (gather ? packed : spread),
                            source + (gather ? spread : packed));
    }
    return packed;
}

void gw_pattern_gather(const gw_tables *tables, const gw_pattern *pattern, const uint8_t *spread,
                       uint8_t *packed) {
    copy_axes(tables, pattern, pattern->axis_count, true, packed, spread);
}

void gw_pattern_scatter(const gw_tables *tables, const gw_pattern *pattern, const uint8_t *packed,
                        uint8_t *spread) {
    copy_axes(tables, pattern, pattern->axis_count, false, spread, packed);
}
