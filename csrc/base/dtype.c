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

bool gw_dtype_is_differentiable(gw_dtype dtype) {
    return (dtype >= GW_FLOAT16 && dtype <= GW_COMPLEX128) || dtype == GW_BFLOAT16 ||
           (dtype >= GW_FLOAT8_E5M2 && dtype <= GW_FLOAT4_E2M1FN_X2);
}
