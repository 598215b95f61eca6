/* Caps on what a message may ask of its reader. The fields are those of gradwire.Limits. */
#pragma once

#include "base/status.h"

/* Terms are read by recursion, so no setting lifts `nesting` above this. */
enum {
    GW_MAX_NESTING = 512
};

typedef struct {
    uint64_t message_bytes;
    uint64_t tensor_bytes;
    uint64_t nesting;
    uint64_t tensors;
    uint64_t ops;
} gw_limits;

GW_CHECKED gw_status gw_check_limit(const char *name, uint64_t limit, uint64_t needed,
                                    gw_error *error);

#define GW_CHECK_LIMIT(limits, field, needed, error)                                               \
    gw_check_limit(#field, (limits)->field, (needed), (error))
