/* Finds the logged ops that some values depend on, and copies them into a program. */
#include "binding/recorder/recorder.h"

int gw_selection_init(gw_selection *self, const gw_recorder *recorder) {
    *self = (gw_selection){
        .recorder = recorder,
        .needs_value = gw_allocate(recorder->values.count, sizeof(bool)),
        .needs_memory = gw_allocate(recorder->memories.count, sizeof(bool)),
        .needs_op = gw_allocate(recorder->ops.count, sizeof(bool)),
        .marks = gw_allocate(recorder->values.count, sizeof(uint8_t)),
        .terms = gw_allocate(recorder->values.count, sizeof(gw_token)),
    };
    const bool has_all = self->needs_value && self->needs_memory && self->needs_op && self->marks;
    return has_all && self->terms ? 0 : gw_no_memory();
}

void gw_selection_release(gw_selection *self) {
    free(self->needs_value);
    free(self->needs_memory);
    free(self->needs_op);
    free(self->marks);
    free(self->terms);
}

void gw_selection_clear(gw_selection *self) {
    memset(self->needs_value, 0, self->recorder->values.count * sizeof(bool));
    memset(self->needs_memory, 0, self->recorder->memories.count * sizeof(bool));
    memset(self->needs_op, 0, self->recorder->ops.count * sizeof(bool));
}

void gw_select_value(gw_selection *self, uint32_t value) {
    self->needs_value[value] = true;
    if (!(self->marks[value] & GW_MARK_APART)) {
        self->needs_memory[self->recorder->values.items[value].memory] = true;
    }
}

void gw_select_terms(gw_selection *self, gw_bytes terms) {
    for (gw_cursor cursor = gw_cursor_over(terms); cursor.left > 0;) {
        const gw_token token = gw_take_token(&cursor);
        if (token.tag == GW_TERM_VALUE) {
            gw_select_value(self, (uint32_t)token.number);
        }
    }
}

bool gw_writes_needed_memory(const gw_selection *self, const gw_logged_op *op) {
    for (uint32_t i = 0; i < op->write_count; i++) {
        if (self->needs_memory[self->recorder->writes.items[op->first_write + i]]) {
            return true;
        }
    }
    return false;
}

bool gw_select_op(gw_selection *self, size_t index) {
    const gw_logged_op *op = &self->recorder->ops.items[index];
    bool needed = gw_writes_needed_memory(self, op);
    for (uint32_t i = 0; i < op->result_count; i++) {
        const uint32_t value = op->first_result + i;
        needed |= self->needs_value[value] && !(self->marks[value] & GW_MARK_FOLDED);
    }
    if (needed) {
        gw_select_terms(self, gw_terms_of(self->recorder, op));
    }
    self->needs_op[index] = needed;
    return needed;
}

void gw_copy_terms(const gw_selection *self, gw_bytes terms, gw_buffer *out) {
    for (gw_cursor cursor = gw_cursor_over(terms); cursor.left > 0;) {
        const gw_token token = gw_take_token(&cursor);
        gw_put_token(out, token.tag == GW_TERM_VALUE ? self->terms[token.number] : token);
    }
}

int gw_copy_op(gw_selection *self, const gw_logged_op *op, gw_op_writer *writer) {
    GW_CHECK(gw_begin_op(writer, op->name, op->flags));
    gw_copy_terms(self, gw_terms_of(self->recorder, op), &writer->ops);
    const uint32_t first = gw_end_op(writer, op->result_count);
    for (uint32_t i = 0; i < op->result_count; i++) {
        const uint32_t value = op->first_result + i;
        if (!gw_needs_fold(self, value)) {
            self->terms[value] = gw_value_term(first + i);
        }
    }
    return 0;
}
