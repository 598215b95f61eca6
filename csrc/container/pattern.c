#include "container/pattern.h"

#include "container/header.h"

enum {
    NARROWEST_VECTOR = 16
};

/* The axes that move through memory, by increasing stride. Returns their number. */
static uint32_t sorted_axes(const gw_tables *tables, const gw_tensor *tensor,
                            gw_axis axes[GW_MAX_AXES]) {
    const int64_t *sizes = &tables->numbers.items[tensor->sizes];
    const int64_t *strides = sizes + tensor->rank;
    uint32_t count = 0;
    for (uint32_t i = tensor->rank; i-- > 0 && count < GW_MAX_AXES;) {
        if (sizes[i] == 1 || strides[i] == 0) {
            continue;
        }
        const gw_axis next = {(uint64_t)sizes[i],
                              (uint64_t)strides[i] * gw_dtype_size(tensor->dtype)};
        uint32_t place = count++;
        for (; place > 0 && axes[place - 1].stride > next.stride; place--) {
            axes[place] = axes[place - 1];
        }
        axes[place] = next;
    }
    return count;
}

gw_status gw_pattern_add_axis(gw_tables *tables, gw_pattern *pattern, gw_axis axis,
                              gw_error *error) {
    int64_t *pair = GW_EXTEND(tables->numbers, 2);
    GW_TRY_MEMORY(pair, error);
    pair[0] = (int64_t)axis.count;
    pair[1] = (int64_t)axis.stride;
    pattern->axis_count++;
    return GW_OK;
}

/* Whether `outer` only slides a window along `inner`, as unfold does. */
static bool slides_along(gw_axis outer, gw_axis inner) {
    return outer.stride % inner.stride == 0 && outer.stride / inner.stride < inner.count;
}

gw_status gw_pattern_of(gw_tables *tables, const gw_tensor *tensor, gw_pattern *pattern,
                        gw_error *error) {
    gw_axis axes[GW_MAX_AXES];
    const uint32_t count = sorted_axes(tables, tensor, axes);
    uint64_t run = gw_dtype_size(tensor->dtype);
    uint32_t first = 0;
    /* An axis whose steps touch or overlap only lengthens the run. */
    for (; first < count && axes[first].stride <= run; first++) {
        run += (axes[first].count - 1) * axes[first].stride;
    }
    *pattern = (gw_pattern){run, 0, (uint32_t)tables->numbers.count};
    while (first < count) {
        gw_axis next = axes[first++];
        for (; first < count && slides_along(axes[first], next); first++) {
            next.count += (axes[first].count - 1) * (axes[first].stride / next.stride);
        }
        GW_TRY(gw_pattern_add_axis(tables, pattern, next, error));
    }
    return GW_OK;
}

bool gw_pattern_measure(const gw_tables *tables, const gw_pattern *pattern, uint64_t *size,
                        uint64_t *extent) {
    *size = pattern->run;
    *extent = pattern->run;
    for (uint32_t i = 0; i < pattern->axis_count; i++) {
        const gw_axis next = gw_pattern_axis(tables, pattern, i);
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

bool gw_pattern_is_nested(const gw_tables *tables, const gw_pattern *pattern) {
    uint64_t extent = pattern->run;
    for (uint32_t i = 0; i < pattern->axis_count; i++) {
        const gw_axis next = gw_pattern_axis(tables, pattern, i);
        if (next.stride < extent) {
            return false;
        }
        extent += (next.count - 1) * next.stride;
    }
    return true;
}

/* The narrowest gap that keeps each row at its old offset within a SIMD vector, since a kernel's
 * rounding depends on that. Vectors wider than a row do not matter, and a row of one element is
 * never loaded as a vector. */
static uint64_t narrow_gap(uint64_t row_size, uint64_t old_stride, uint64_t element_size) {
    if (row_size == element_size) {
        return element_size;
    }
    uint64_t vector_size = GW_ALIGNMENT;
    while (vector_size > gw_max(row_size, NARROWEST_VECTOR)) {
        vector_size /= 2;
    }
    return 1 + ((old_stride - row_size - 1) % vector_size);
}

gw_status gw_pattern_compact(gw_tables *tables, const gw_tensor *tensor, bool keeps_gaps,
                             gw_pattern *pattern, gw_error *error) {
    /* The levels are the elements of a run, and then the axes. */
    const uint64_t element_size = gw_dtype_size(tensor->dtype);
    gw_axis levels[GW_MAX_AXES + 1] = {{pattern->run / element_size, element_size}};
    uint64_t new_strides[GW_MAX_AXES + 1] = {element_size};
    const uint32_t top = pattern->axis_count;
    gw_pattern compact = {pattern->run, 0, (uint32_t)tables->numbers.count};
    for (uint32_t i = 1; i <= top; i++) {
        const gw_axis below = levels[i - 1];
        levels[i] = gw_pattern_axis(tables, pattern, i - 1);
        new_strides[i] = below.count * new_strides[i - 1];
        if (!keeps_gaps) {
            compact.run *= levels[i].count;
            continue;
        }
        if (levels[i].stride != below.count * below.stride) {
            new_strides[i] += narrow_gap(new_strides[i], levels[i].stride, element_size);
        }
        GW_TRY(gw_pattern_add_axis(tables, &compact, (gw_axis){levels[i].count, new_strides[i]},
                                   error));
    }
    *pattern = compact;
    int64_t *strides = &tables->numbers.items[tensor->sizes + tensor->rank];
    for (uint32_t i = 0; i < tensor->rank; i++) {
        const uint64_t stride = (uint64_t)strides[i] * element_size;
        uint32_t level = top;
        while (level > 0 && levels[level].stride > stride) {
            level--;
        }
        /* Only a dimension of size 1 can have a stride that is no step of its level. matmul
         * looks at even those, so with gaps it stays one. */
        const gw_axis axis = levels[level];
        const uint64_t steps = gw_min(gw_round_up(stride, axis.stride) / axis.stride, axis.count);
        const bool is_off_step = keeps_gaps && stride != steps * axis.stride;
        strides[i] = (int64_t)((steps * new_strides[level] / element_size) + is_off_step);
    }
    return GW_OK;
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

/* Copies what the first `depth` axes span, and returns its packed size. On a side that is packed,
 * the runs follow each other. On one that is not, they lie where the pattern says. */
static uint64_t copy_axes(const gw_tables *tables, const gw_pattern *pattern, uint32_t depth,
                          uint8_t *target, bool packs, const uint8_t *source, bool unpacks) {
    const gw_axis outer =
        depth == 0 ? (gw_axis){1, 0} : gw_pattern_axis(tables, pattern, depth - 1);
    if (depth <= 1) {
        copy_runs(pattern->run, outer.count, target, packs ? pattern->run : outer.stride, source,
                  unpacks ? pattern->run : outer.stride);
        return outer.count * pattern->run;
    }
    uint64_t packed = 0;
    for (uint64_t i = 0; i < outer.count; i++) {
        const uint64_t spread = i * outer.stride;
        packed += copy_axes(tables, pattern, depth - 1, target + (packs ? packed : spread), packs,
                            source + (unpacks ? packed : spread), unpacks);
    }
    return packed;
}

void gw_pattern_gather(const gw_tables *tables, const gw_pattern *pattern, const uint8_t *spread,
                       uint8_t *packed) {
    copy_axes(tables, pattern, pattern->axis_count, packed, true, spread, false);
}

void gw_pattern_scatter(const gw_tables *tables, const gw_pattern *pattern, const uint8_t *packed,
                        uint8_t *spread) {
    copy_axes(tables, pattern, pattern->axis_count, spread, false, packed, true);
}

/* Each pass over the marks doubles the steps that have been taken along an axis. */
static void mark_bytes(const gw_tables *tables, const gw_pattern *pattern, uint8_t *marks) {
    uint64_t end = pattern->run;
    memset(marks, 1, end);
    for (uint32_t index = 0; index < pattern->axis_count; index++) {
        const gw_axis axis = gw_pattern_axis(tables, pattern, index);
        for (uint64_t done = 1; done < axis.count; done *= 2) {
            const uint64_t shift = gw_min(done, axis.count - done) * axis.stride;
            for (uint64_t i = end; i-- > 0;) {
                marks[i + shift] |= marks[i];
            }
            end += shift;
        }
    }
}

bool gw_pattern_copy(const gw_tables *tables, const gw_pattern *pattern, const uint8_t *source,
                     uint8_t *target) {
    uint64_t size = 0;
    uint64_t extent = 0;
    if (!gw_pattern_measure(tables, pattern, &size, &extent)) {
        return false;
    }
    if (size <= extent) {
        copy_axes(tables, pattern, pattern->axis_count, target, false, source, false);
        return true;
    }
    /* Runs that overlap may be any number, however little they span. */
    GW_SCOPED uint8_t *marks = gw_allocate(extent, 1);
    if (marks == NULL) {
        return false;
    }
    mark_bytes(tables, pattern, marks);
    for (uint64_t i = 0; i < extent; i++) {
        target[i] = marks[i] ? source[i] : target[i];
    }
    return true;
}
