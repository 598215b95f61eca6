/* The input is verified as a term and as a program. What is accepted is then walked as the replay
 * loop walks it, and must keep each promise that lets that loop go without checks. */
#include "fuzz.h"

#include "base/dtype.h"
#include "base/layout.h"
#include "record/verify.h"

enum {
    TENSOR_COUNT = 64
};

typedef struct {
    const gw_program *program;
    uint32_t tensor_count;
    uint64_t defined; /* The number of values so far. */
    bool *released;   /* For each value: whether its last use has passed. */
} walk;

static void walk_program(gw_bytes bytes, uint32_t tensor_count, unsigned depth, bool must_pass);

static gw_tag walk_term(const walk *state, gw_cursor *cursor, unsigned depth) {
    const gw_token token = gw_take_token(cursor);
    EXPECT(!cursor->failed && depth <= GW_MAX_NESTING);
    EXPECT(token.tag != GW_TERM_TENSOR || token.number < state->tensor_count);
    EXPECT(token.tag != GW_TERM_DTYPE || token.number < GW_DTYPE_COUNT);
    EXPECT(token.tag != GW_TERM_LAYOUT || token.number < GW_LAYOUT_COUNT);
    EXPECT(token.tag != GW_TERM_MEMORY_FORMAT || token.number < GW_MEMORY_FORMAT_COUNT);
    if (token.tag == GW_TERM_VALUE) {
        EXPECT(token.number < state->defined && !state->released[token.number]);
        const uint8_t *last_use = state->program->last_uses.items[token.number];
        EXPECT(last_use != NULL);
        state->released[token.number] = last_use == cursor->next;
    }
    if (token.tag == GW_TERM_PROGRAM) {
        walk_program(token.bytes, 0, depth + 1, true);
    }
    for (uint64_t left = gw_token_children(&token); left > 0; left--) {
        walk_term(state, cursor, depth + 1);
    }
    return token.tag;
}

static void walk_whole_term(const walk *state, gw_bytes bytes, unsigned depth) {
    gw_cursor cursor = gw_cursor_over(bytes);
    walk_term(state, &cursor, depth);
    EXPECT(cursor.left == 0);
}

static void walk_op(walk *state, const gw_op *op, unsigned depth) {
    gw_cursor cursor = gw_cursor_over(op->terms);
    EXPECT(op->name < state->program->names.count);
    EXPECT(walk_term(state, &cursor, depth) == GW_TERM_TUPLE);
    EXPECT(!(op->flags & GW_OP_KEYWORDS) || walk_term(state, &cursor, depth) == GW_TERM_DICT);
    if (op->flags & GW_OP_GIVEN) {
        walk_term(state, &cursor, depth);
    }
    EXPECT(cursor.left == 0);
    state->defined += op->result_count;
}

static void walk_program(gw_bytes bytes, uint32_t tensor_count, unsigned depth, bool must_pass) {
    gw_error error;
    gw_verifier verifier = {.limits = &fuzz_limits, .error = &error, .tensor_count = tensor_count};
    gw_program program = {0};
    const gw_status status = gw_verify_program(&verifier, bytes, &program);
    EXPECT(status == GW_OK || (!must_pass && (status == GW_FORMAT || status == GW_LIMIT)));
    if (status == GW_OK) {
        walk state = {&program, tensor_count, program.parameter_count,
                      (bool *)exact_zeros(program.last_uses.count)};
        for (size_t i = 0; i < program.ops.count; i++) {
            walk_op(&state, &program.ops.items[i], depth);
        }
        EXPECT(state.defined == program.last_uses.count);
        walk_whole_term(&state, program.outputs, depth);
        for (size_t i = 0; i < program.last_uses.count; i++) {
            EXPECT(state.released[i] == (program.last_uses.items[i] != NULL));
        }
        free(state.released);
    }
    gw_program_release(&program);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const gw_bytes input = {data, size};
    gw_error error;
    gw_verifier verifier = {.limits = &fuzz_limits, .error = &error, .tensor_count = TENSOR_COUNT};
    bool seen[TENSOR_COUNT] = {0};
    if (gw_verify_term(&verifier, input, seen) == GW_OK) {
        walk_whole_term(&(walk){.tensor_count = TENSOR_COUNT}, input, 0);
    }
    walk_program(input, TENSOR_COUNT, 0, false);
    return 0;
}
