/* The op record: a flat list of ops over numbered values. docs/format.md specifies the bytes.
 *
 * A program's parameters are its first values, and each op's results take the next numbers. An
 * op is a name, flags and terms (term.h), which hold its arguments and refer to earlier values
 * by number. Nothing here knows what a name means.
 *
 * The binding writes programs. The verifier (verify.h) is the only
 * way from bytes to a gw_program, which borrows those bytes. It also finds each value's last
 * use, so that replay can free it there. */
#pragma once

#include "base/array.h"
#include "record/term.h"

enum {
    GW_OP_GRAD_ON = 1, /* With neither of these two, an op runs in its caller's grad mode. */
    GW_OP_GRAD_OFF = 2,
    GW_OP_GIVEN = 4,     /* Its results are given: running it only makes its autograd node. */
    GW_OP_VIEW = 8,      /* Its given results become autograd views of its input. */
    GW_OP_KEYWORDS = 16, /* It has keyword arguments. */
    GW_OP_FLAG_LIMIT = 32,
};

/* All bytes are borrowed from the encoded program. */
typedef struct {
    uint32_t name;
    uint32_t flags;
    uint32_t result_count;
    gw_bytes terms; /* The arguments, then the keywords and the given results if flagged. */
} gw_op;

/* A program that the verifier has accepted. It borrows the bytes that it was read from. */
typedef struct {
    uint32_t parameter_count;
    GW_ARRAY(gw_bytes) names;
    GW_ARRAY(gw_op) ops;
    gw_bytes outputs; /* One term. */
    /* For each value, the end of the last token that refers to it, or NULL if none does. */
    GW_ARRAY(const uint8_t *) last_uses;
} gw_program;

void gw_program_release(gw_program *program);
