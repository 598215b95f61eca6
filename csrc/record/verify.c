#include "record/verify.h"

#include "base/dtype.h"
#include "base/layout.h"

/* Results and parameters cost their writer no bytes, so their number needs a cap of its own. */
enum {
    VALUES_PER_OP = 16
};

/* What the terms at hand may refer to. */
typedef struct {
    gw_program *program; /* NULL outside a program. */
    uint32_t tensor_count;
    bool *tensors_seen;
    uint64_t depth;
} scope;

/* Returns GW_FORMAT unless the condition holds. The other arguments are those of printf. */
#define EXPECT(condition, ...)                                                                     \
    GW_RETURN_IF(!(condition),                                                                     \
                 GW_FAIL(verifier->error, GW_FORMAT, "malformed message: " __VA_ARGS__))

static gw_status verify_program(gw_verifier *verifier, gw_bytes bytes, scope inside);

static gw_status verify_index(gw_verifier *verifier, const char *what, uint64_t index,
                              uint64_t count) {
    EXPECT(index < count, "it refers to %s %" PRIu64 " where only %" PRIu64 " are defined", what,
           index, count);
    return GW_OK;
}

static gw_status verify_token(gw_verifier *verifier, const gw_token *token, const uint8_t *end,
                              scope inside) {
    switch (token->tag) {
    case GW_TERM_TENSOR:
        GW_TRY(verify_index(verifier, "tensor", token->number, inside.tensor_count));
        if (inside.tensors_seen != NULL) {
            inside.tensors_seen[token->number] = true;
        }
        return GW_OK;
    case GW_TERM_VALUE:
        EXPECT(inside.program != NULL, "it refers to a value outside any program");
        GW_TRY(verify_index(verifier, "value", token->number, inside.program->last_uses.count));
        inside.program->last_uses.items[token->number] = end;
        return GW_OK;
    case GW_TERM_DTYPE:
        return verify_index(verifier, "dtype", token->number, GW_DTYPE_COUNT);
    case GW_TERM_LAYOUT:
        return verify_index(verifier, "layout", token->number, GW_LAYOUT_COUNT);
    case GW_TERM_MEMORY_FORMAT:
        return verify_index(verifier, "memory format", token->number, GW_MEMORY_FORMAT_COUNT);
    case GW_TERM_PROGRAM: {
        GW_CLEANUP(gw_program_release) gw_program nested = {0};
        return verify_program(verifier, token->bytes,
                              (scope){.program = &nested, .depth = inside.depth + 1});
    }
    default:
        return GW_OK;
    }
}

static gw_status verify_term(gw_verifier *verifier, gw_cursor *cursor, scope inside) {
    GW_FAIL_IF(inside.depth > GW_MAX_NESTING, verifier->error, GW_LIMIT,
               "the message is nested more than %d deep, which no limit allows", GW_MAX_NESTING);
    GW_TRY(GW_CHECK_LIMIT(verifier->limits, nesting, inside.depth, verifier->error));
    const gw_token token = gw_take_token(cursor);
    EXPECT(!cursor->failed, "a term is cut short or has an unknown tag");
    GW_TRY(verify_token(verifier, &token, cursor->next, inside));
    inside.depth++;
    for (uint64_t left = gw_token_children(&token); left > 0; left--) {
        GW_TRY(verify_term(verifier, cursor, inside));
    }
    return GW_OK;
}

static gw_status verify_term_of(gw_verifier *verifier, gw_cursor *cursor, scope inside,
                                gw_tag expected, const char *what) {
    gw_cursor ahead = *cursor;
    EXPECT(gw_take_token(&ahead).tag == expected, "an op's %s have the wrong tag", what);
    return verify_term(verifier, cursor, inside);
}

static gw_status verify_last_term(gw_verifier *verifier, gw_cursor *cursor, scope inside) {
    GW_TRY(verify_term(verifier, cursor, inside));
    EXPECT(cursor->left == 0, "%zu bytes follow a term", cursor->left);
    return GW_OK;
}

static gw_status define_values(gw_verifier *verifier, gw_program *program, uint32_t count) {
    verifier->value_count += count;
    GW_TRY(GW_CHECK_LIMIT(verifier->limits, ops, verifier->value_count / VALUES_PER_OP,
                          verifier->error));
    return GW_EXTEND(program->last_uses, count) ? GW_OK : GW_OUT_OF_MEMORY(verifier->error);
}

static bool flags_agree(uint32_t flags) {
    const bool both_modes = (flags & GW_OP_GRAD_ON) && (flags & GW_OP_GRAD_OFF);
    return !both_modes && (!(flags & GW_OP_VIEW) || (flags & GW_OP_GIVEN));
}

static gw_status verify_op(gw_verifier *verifier, gw_cursor *cursor, scope inside, gw_op *op) {
    op->name = (uint32_t)gw_take_below(cursor, inside.program->names.count);
    op->flags = (uint32_t)gw_take_below(cursor, GW_OP_FLAG_LIMIT);
    EXPECT(!cursor->failed && flags_agree(op->flags), "an op has an unknown name or flag");
    op->terms.data = cursor->next;
    GW_TRY(verify_term_of(verifier, cursor, inside, GW_TERM_TUPLE, "arguments"));
    if (op->flags & GW_OP_KEYWORDS) {
        GW_TRY(verify_term_of(verifier, cursor, inside, GW_TERM_DICT, "keywords"));
    }
    if (op->flags & GW_OP_GIVEN) {
        GW_TRY(verify_term(verifier, cursor, inside));
    }
    op->terms.size = (size_t)(cursor->next - op->terms.data);
    op->result_count = (uint32_t)gw_take_below(cursor, GW_NO_INDEX);
    EXPECT(!cursor->failed, "an op's results are cut short");
    return define_values(verifier, inside.program, op->result_count);
}

static gw_status verify_program(gw_verifier *verifier, gw_bytes bytes, scope inside) {
    gw_program *program = inside.program;
    gw_cursor cursor = gw_cursor_over(bytes);
    program->parameter_count = (uint32_t)gw_take_below(&cursor, GW_NO_INDEX);
    const uint32_t name_count = gw_take_count(&cursor);
    GW_TRY(GW_CHECK_LIMIT(verifier->limits, ops, name_count, verifier->error));
    GW_TRY_MEMORY(GW_EXTEND(program->names, name_count), verifier->error);
    for (uint32_t i = 0; i < name_count; i++) {
        program->names.items[i] = gw_take_bytes(&cursor);
    }
    const uint32_t op_count = gw_take_count(&cursor);
    EXPECT(!cursor.failed, "a program is cut short");
    verifier->op_count += op_count;
    GW_TRY(GW_CHECK_LIMIT(verifier->limits, ops, verifier->op_count, verifier->error));
    GW_TRY(define_values(verifier, program, program->parameter_count));
    GW_TRY_MEMORY(GW_EXTEND(program->ops, op_count), verifier->error);
    for (uint32_t i = 0; i < op_count; i++) {
        GW_TRY(verify_op(verifier, &cursor, inside, &program->ops.items[i]));
    }
    program->outputs = (gw_bytes){cursor.next, cursor.left};
    return verify_last_term(verifier, &cursor, inside);
}

gw_status gw_verify_term(gw_verifier *verifier, gw_bytes bytes, bool *tensors_seen) {
    gw_cursor cursor = gw_cursor_over(bytes);
    const scope inside = {.tensor_count = verifier->tensor_count, .tensors_seen = tensors_seen};
    return verify_last_term(verifier, &cursor, inside);
}

gw_status gw_verify_program(gw_verifier *verifier, gw_bytes bytes, gw_program *program) {
    return verify_program(verifier, bytes,
                          (scope){.program = program, .tensor_count = verifier->tensor_count});
}
