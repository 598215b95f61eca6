/* The verifier of terms and programs. What it accepts can be decoded with no further checks on
 * tags, counts and indices, and every value is defined before its use, so there is no cycle. */
#pragma once

#include "base/limits.h"
#include "record/program.h"

/* Set the first three fields and zero the rest. One verifier serves a whole message, so that
 * nested programs count against the same limits. */
typedef struct {
    const gw_limits *limits;
    gw_error *error;
    uint32_t tensor_count;
    uint64_t op_count;
    uint64_t value_count;
} gw_verifier;

/* `bytes` must be exactly one term. `tensors_seen`, if not NULL, has a flag for each tensor, and
 * those that the term refers to are set. */
GW_CHECKED gw_status gw_verify_term(gw_verifier *verifier, gw_bytes bytes, bool *tensors_seen);

/* `program` starts zeroed, and must be released whatever the outcome. */
GW_CHECKED gw_status gw_verify_program(gw_verifier *verifier, gw_bytes bytes, gw_program *program);
