#include "base/dtype.h"

#define DESCRIBE(constant, name, size) {name, size},
static const struct {
    const char *name;
    uint32_t size;
} dtypes[GW_DTYPE_COUNT] = {GW_DTYPES(DESCRIBE)};

const char *gw_dtype_name(gw_dtype dtype) {
    return dtypes[dtype].name;
}

uint32_t gw_dtype_size(gw_dtype dtype) {
    return dtypes[dtype].size;
}
