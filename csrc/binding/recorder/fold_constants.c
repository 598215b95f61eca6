/* Folding: a value that needs no gradient is sent in place of an input that holds more. This saves
 * bytes, and keeps data that the receiver does not need from being disclosed.
 *
 * `table[:32]` is logged as a slice of the whole table. The log keeps no result, so the ops that
 * lead to a folded value are run again here, on the sender, when a program is written.
 *
 * A value is folded if it has fewer elements than the largest tensor that would have to travel for
 * it, or if its op leaves out elements whatever its size, as a lookup or a mask does. A sum or a
 * product of two sources is folded too: sending `x` and `noise` for `x + noise` would disclose `x`.
 *
 * An input is "named" if `model=` or `names=` gives it a name, so that the receiver may use its own
 * copy. A named weight that a layer reads whole is therefore no reason to fold.
 *
 * A logged op with no name is a rebinding (op_log.h), which only changes a value's gradient edge.
 */
#include "binding/recorder/recorder.h"

/* What follows from the ops so far, for a value or for a memory. */
typedef struct {
    uint64_t source_elements; /* Of the largest tensor that would travel only for its sake. */
    uint32_t source; /* An unnamed input or a folded value whose data it holds, plus 1. Or 0. */
    bool has_gradient;
    bool is_named;       /* It is a named input, or is made of one alone. */
    bool follows_weight; /* A named input took part in making it. */
    /* Only for a memory: */
    bool is_seen;
    uint64_t elements; /* Of the first value in it. A memory's `source` is also that value's. */
    size_t writes_end; /* The index of the last op that writes to it, plus 1. */
} origin;

typedef struct {
    gw_selection *selection;
    origin *values;
    origin *memories;
} marker;

static uint32_t memory_of(const gw_selection *self, uint32_t value) {
    return self->recorder->values.items[value].memory;
}

/* What an op's arguments have between them. */
typedef struct {
    uint64_t source_elements;
    uint64_t unnamed_source_elements;
    uint32_t count; /* Of its tensors. */
    uint32_t first; /* The value of its first tensor, or GW_NO_INDEX. */
    uint64_t first_source_elements;
    uint32_t source; /* The first that any of them has. */
    bool has_named;  /* One of its tensors is. */
    bool follows_weight;
    bool sources_differ; /* Having none differs from having one. */
    bool is_named;       /* Its only tensor is. */
    bool has_gradient;
} arguments;

static arguments read_arguments(const marker *self, const gw_logged_op *op) {
    arguments found = {.first = GW_NO_INDEX};
    gw_cursor cursor = gw_cursor_over(gw_terms_of(self->selection->recorder, op));
    while (cursor.left > 0) {
        const gw_token token = gw_take_token(&cursor);
        if (token.tag != GW_TERM_VALUE) {
            continue;
        }
        const uint32_t index = (uint32_t)token.number;
        const origin *value = &self->values[index];
        const origin *memory = &self->memories[memory_of(self->selection, index)];
        const uint64_t elements = (self->selection->marks[index] & GW_MARK_APART)
                                      ? value->source_elements
                                      : gw_max(value->source_elements, memory->source_elements);
        found.source_elements = gw_max(found.source_elements, elements);
        found.unnamed_source_elements =
            gw_max(found.unnamed_source_elements, value->is_named ? 0 : elements);
        found.sources_differ |= found.count > 0 && found.source != value->source;
        found.source = found.source != 0 ? found.source : value->source;
        found.has_named |= value->is_named;
        found.follows_weight |= value->is_named || value->follows_weight;
        found.is_named = found.count++ == 0 && value->is_named;
        found.has_gradient |= op->has_edges && (value->has_gradient || memory->has_gradient);
        if (found.first == GW_NO_INDEX) {
            found.first = index;
            found.first_source_elements = elements;
        }
    }
    return found;
}

/* An op that makes a smaller result of several tensors, and is no lookup or mask, is taken for a
 * layer such as a matrix product. The sizes of its named weights then do not count. */
static uint64_t source_of_result(const gw_logged_op *op, const arguments *from, uint64_t elements) {
    const bool is_layer = from->count > 1 && elements < from->source_elements &&
                          !(op->traits & (GW_TRAIT_LOOKS_UP | GW_TRAIT_MASKS));
    return is_layer ? from->unnamed_source_elements : from->source_elements;
}

static bool holds_less(const gw_logged_op *op, const arguments *from, uint64_t elements,
                       uint64_t source_elements) {
    if (source_elements == 0 || elements == GW_NOT_A_TENSOR) {
        return false;
    }
    const bool hides = (op->traits & GW_TRAIT_MASKS) ||
                       ((op->traits & GW_TRAIT_MIXES) && from->sources_differ && !from->has_named);
    return elements < source_elements || (hides && elements == source_elements) ||
           ((op->traits & GW_TRAIT_LOOKS_UP) && from->first_source_elements > 0);
}

/* Whether the op overwrites a part of some data, as in `batch[:, 0] = 0`. A program would hold the
 * data as it was before, and no op has the whole of it as its result. */
static bool overwrites_part(const marker *self, const gw_logged_op *op, const arguments *from) {
    if (op->write_count == 0 || !(op->traits & GW_TRAIT_IGNORES_VALUES) || from->has_gradient ||
        from->first == GW_NO_INDEX) {
        return false;
    }
    const origin *memory = &self->memories[memory_of(self->selection, from->first)];
    const gw_value *values = self->selection->recorder->values.items;
    return memory->source != 0 && !memory->has_gradient &&
           values[from->first].elements < memory->elements;
}

static void note_first_value(origin *memory, const origin *value, uint64_t elements) {
    if (!memory->is_seen) {
        memory->is_seen = true;
        memory->source = value->source;
        memory->elements = elements;
    }
}

static void mark_result(marker *self, size_t index, const arguments *from, uint32_t value) {
    const gw_recorder *recorder = self->selection->recorder;
    const gw_logged_op *op = &recorder->ops.items[index];
    const uint32_t memory_index = memory_of(self->selection, value);
    const uint64_t elements = recorder->values.items[value].elements;
    origin *memory = &self->memories[memory_index];
    uint8_t *marks = self->selection->marks;
    if (from->first != GW_NO_INDEX && memory_of(self->selection, from->first) == memory_index) {
        marks[value] |= marks[from->first] & GW_MARK_APART;
    }
    /* A tensor that is written to under no_grad keeps its history. */
    const uint32_t previous = recorder->values.items[value].previous;
    const bool keeps_gradient = op->name != NULL && previous != GW_NO_INDEX &&
                                (self->values[previous].has_gradient || memory->has_gradient);
    const bool has_gradient =
        from->has_gradient || keeps_gradient || (marks[value] & GW_MARK_GRADIENT);
    /* An op such as `zeros_like` makes new memory, and takes only a shape from its argument. */
    const bool copies_no_data = (op->traits & GW_TRAIT_IGNORES_VALUES) && !memory->is_seen;
    self->values[value] =
        (origin){.source_elements = has_gradient ? 0 : source_of_result(op, from, elements),
                 .source = has_gradient || copies_no_data ? 0 : from->source,
                 .is_named = from->is_named,
                 .follows_weight = from->follows_weight,
                 .has_gradient = has_gradient};
    /* A view is stuck if a later op writes to its memory, since a folded copy would miss that
     * write. Folding it makes `dumps` give up the record and send saved tensors. A backward trace
     * has no such fallback, so there the view is left unfolded. */
    const bool is_written_later = memory->writes_end > index + 1;
    const bool is_stuck = memory->is_seen && is_written_later;
    /* A frozen layer's `out += shortcut` is left unfolded too, to keep the record usable. */
    const bool is_shortcut = (op->traits & GW_TRAIT_MIXES) && from->follows_weight &&
                             elements >= self->values[value].source_elements;
    if (op->name != NULL && holds_less(op, from, elements, self->values[value].source_elements) &&
        !(is_stuck && (recorder->tracing || is_shortcut))) {
        marks[value] |= GW_MARK_FOLDED | (memory->is_seen ? GW_MARK_APART : 0) |
                        (is_written_later ? GW_MARK_WRITTEN_LATER : 0);
        self->values[value].source_elements = (marks[value] & GW_MARK_TRAVELS) ? 0 : elements;
        self->values[value].source = self->values[value].source == 0 ? 0 : value + 1;
    }
    note_first_value(memory, &self->values[value], elements);
}

static void mark_values(marker *self) {
    const gw_recorder *recorder = self->selection->recorder;
    uint8_t *marks = self->selection->marks;
    for (uint32_t i = 0; i < recorder->values.count; i++) {
        const gw_value *value = &recorder->values.items[i];
        /* These marks do not depend on which values are folded, so a second pass keeps them. */
        marks[i] &= GW_MARK_GRADIENT | GW_MARK_TRAVELS | GW_MARK_NAMED | GW_MARK_ERASES;
        if (value->tensor != NULL || i < recorder->parameter_count) {
            self->values[i] =
                (origin){.source_elements = (marks[i] & ~GW_MARK_NAMED) ? 0 : value->elements,
                         .source = marks[i] ? 0 : i + 1,
                         .is_named = marks[i] & GW_MARK_NAMED,
                         .has_gradient = marks[i] & GW_MARK_GRADIENT};
            note_first_value(&self->memories[value->memory], &self->values[i], value->elements);
        }
    }
    for (size_t i = 0; i < recorder->ops.count; i++) {
        const gw_logged_op *op = &recorder->ops.items[i];
        for (uint32_t j = 0; j < op->write_count; j++) {
            self->memories[recorder->writes.items[op->first_write + j]].writes_end = i + 1;
        }
    }
    for (size_t i = 0; i < recorder->ops.count; i++) {
        const gw_logged_op *op = &recorder->ops.items[i];
        const arguments from = read_arguments(self, op);
        if (op->result_count > 0 && overwrites_part(self, op, &from)) {
            marks[op->first_result] |= GW_MARK_ERASES;
        }
        for (uint32_t j = 0; j < op->write_count; j++) {
            origin *memory = &self->memories[recorder->writes.items[op->first_write + j]];
            memory->has_gradient |= from.has_gradient;
            memory->source_elements =
                memory->has_gradient ? 0 : gw_max(memory->source_elements, from.source_elements);
        }
        for (uint32_t j = 0; j < op->result_count; j++) {
            mark_result(self, i, &from, op->first_result + j);
        }
    }
}

/* How many of the selected values have all of these marks. */
static uint32_t count_needed(const gw_selection *self, unsigned marks) {
    uint32_t count = 0;
    for (uint32_t i = 0; i < self->recorder->values.count; i++) {
        count += self->needs_value[i] && (self->marks[i] & marks) == marks;
    }
    return count;
}

/* Returns 1 if a selected value is now marked as folded. */
static int mark_folds(gw_selection *selection) {
    GW_SCOPED origin *values = gw_allocate(selection->recorder->values.count, sizeof(origin));
    GW_SCOPED origin *memories = gw_allocate(selection->recorder->memories.count, sizeof(origin));
    GW_REQUIRE_MEMORY(values != NULL && memories != NULL);
    mark_values(&(marker){selection, values, memories});
    return count_needed(selection, GW_MARK_FOLDED) > 0;
}

int gw_choose_folds(gw_selection *self, gw_selector select, void *context) {
    const int folds = mark_folds(self);
    if (folds <= 0) {
        return folds;
    }
    gw_selection_clear(self);
    select(context);
    /* What is still needed is read whole, and folding its parts would only add bytes. */
    for (uint32_t i = 0; i < self->recorder->values.count; i++) {
        self->marks[i] |= self->needs_value[i] ? GW_MARK_TRAVELS : 0;
    }
    GW_CHECK(mark_folds(self));
    gw_selection_clear(self);
    select(context);
    return count_needed(self, GW_MARK_FOLDED) > 0;
}

bool gw_has_stuck_fold(const gw_selection *self) {
    for (size_t i = 0; i < self->recorder->ops.count; i++) {
        const gw_logged_op *op = &self->recorder->ops.items[i];
        if (self->needs_op[i] && op->result_count > 0 &&
            (self->marks[op->first_result] & GW_MARK_ERASES)) {
            return true;
        }
    }
    return count_needed(self, GW_MARK_FOLDED | GW_MARK_APART | GW_MARK_WRITTEN_LATER) > 0;
}

/* Selects in `run` the ops that compute the folded values of `self`, and lists their inputs. */
static int select_sources(const gw_selection *self, gw_selection *run, PyObject *inputs) {
    const gw_recorder *recorder = self->recorder;
    for (size_t i = recorder->ops.count; i-- > 0;) {
        const gw_logged_op *op = &recorder->ops.items[i];
        for (uint32_t j = op->first_result; j < op->first_result + op->result_count; j++) {
            if (gw_needs_fold(self, j)) {
                gw_select_value(run, j);
            }
        }
        gw_select_op(run, i);
    }
    for (uint32_t i = 0; i < recorder->values.count; i++) {
        const gw_value *input = &recorder->values.items[i];
        if (run->needs_value[i] && input->tensor != NULL) {
            run->terms[i] = gw_value_term((uint32_t)PyList_Size(inputs));
            PyObject *values = input->snapshot != NULL ? input->snapshot : input->tensor;
            GW_CHECK(gw_append(inputs, GW_CALL_METHOD(values, detach)));
        }
    }
    return 0;
}

/* Copies an op, and adds those of its results that are folded to `outputs`. */
static int write_source(const gw_selection *self, gw_selection *run, const gw_logged_op *op,
                        gw_op_writer *writer, gw_buffer *outputs) {
    if (op->name == NULL) {
        gw_cursor cursor = gw_cursor_over(gw_terms_of(self->recorder, op));
        run->terms[op->first_result] = run->terms[gw_take_token(&cursor).number];
        return gw_write_op(writer, "aten::detach", 0, &run->terms[op->first_result], NULL);
    }
    GW_CHECK(gw_copy_op(run, op, writer));
    for (uint32_t i = op->first_result; i < op->first_result + op->result_count; i++) {
        if (gw_needs_fold(self, i)) {
            gw_token term = run->terms[i];
            const bool is_copied = self->marks[i] & GW_MARK_WRITTEN_LATER;
            GW_CHECK(is_copied ? gw_write_op(writer, "aten::clone", 0, &term, NULL) : 0);
            gw_put_token(outputs, term);
        }
    }
    return 0;
}

PyObject *gw_compute_folds(const gw_selection *self) {
    const gw_recorder *recorder = self->recorder;
    GW_OWNED *inputs = PyList_New(0);
    GW_REQUIRE_OR_NULL(inputs);
    GW_SELECTION run = {0};
    GW_OP_WRITER writer = {0};
    GW_TERMS outputs = {0};
    GW_CHECK_OR_NULL(gw_selection_init(&run, recorder));
    GW_CHECK_OR_NULL(select_sources(self, &run, inputs));
    writer.parameter_count = writer.value_count = (uint32_t)PyList_Size(inputs);
    gw_put_tagged(&outputs, GW_TERM_TUPLE, count_needed(self, GW_MARK_FOLDED));
    for (size_t i = 0; i < recorder->ops.count; i++) {
        const gw_logged_op *op = &recorder->ops.items[i];
        GW_CHECK_OR_NULL(run.needs_op[i] ? write_source(self, &run, op, &writer, &outputs) : 0);
    }
    GW_OWNED *program = gw_finish_program(&writer, &outputs, recorder->own_ops);
    GW_REQUIRE_OR_NULL(program);
    return GW_INVOKE((PyObject *)recorder, RecorderCallbacks, run, program, inputs);
}
