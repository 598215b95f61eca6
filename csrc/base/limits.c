#include "base/limits.h"

gw_status gw_check_limit(const char *name, uint64_t limit, uint64_t needed, gw_error *error) {
    GW_FAIL_IF(needed > limit, error, GW_LIMIT,
               "the message needs %s=%" PRIu64 " or more, and the limit is %" PRIu64
               "; if you trust it, raise the limit with limits=gradwire.Limits(%s=...)",
               name, needed, limit, name);
    return GW_OK;
}
