/* Element types and their wire numbers. Numbers are only ever appended. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* X(constant, torch's name, bytes an element) */
#define GW_DTYPES(X)                                                                               \
    X(GW_UINT8, "uint8", 1)                                                                        \
    X(GW_INT8, "int8", 1)                                                                          \
    X(GW_INT16, "int16", 2)                                                                        \
    X(GW_INT32, "int32", 4)                                                                        \
    X(GW_INT64, "int64", 8)                                                                        \
    X(GW_FLOAT16, "float16", 2)                                                                    \
    X(GW_FLOAT32, "float32", 4)                                                                    \
    X(GW_FLOAT64, "float64", 8)                                                                    \
    X(GW_COMPLEX32, "complex32", 4)                                                                \
    X(GW_COMPLEX64, "complex64", 8)                                                                \
    X(GW_COMPLEX128, "complex128", 16)                                                             \
    X(GW_BOOL, "bool", 1)                                                                          \
    X(GW_BFLOAT16, "bfloat16", 2)                                                                  \
    X(GW_UINT16, "uint16", 2)                                                                      \
    X(GW_UINT32, "uint32", 4)                                                                      \
    X(GW_UINT64, "uint64", 8)                                                                      \
    X(GW_FLOAT8_E5M2, "float8_e5m2", 1)                                                            \
    X(GW_FLOAT8_E4M3FN, "float8_e4m3fn", 1)                                                        \
    X(GW_FLOAT8_E5M2FNUZ, "float8_e5m2fnuz", 1)                                                    \
    X(GW_FLOAT8_E4M3FNUZ, "float8_e4m3fnuz", 1)                                                    \
    X(GW_FLOAT8_E8M0FNU, "float8_e8m0fnu", 1)                                                      \
    X(GW_FLOAT4_E2M1FN_X2, "float4_e2m1fn_x2", 1)                                                  \
    X(GW_BITS1X8, "bits1x8", 1)                                                                    \
    X(GW_BITS2X4, "bits2x4", 1)                                                                    \
    X(GW_BITS4X2, "bits4x2", 1)                                                                    \
    X(GW_BITS8, "bits8", 1)                                                                        \
    X(GW_BITS16, "bits16", 2)                                                                      \
    X(GW_UINT1, "uint1", 1)                                                                        \
    X(GW_UINT2, "uint2", 1)                                                                        \
    X(GW_UINT3, "uint3", 1)                                                                        \
    X(GW_UINT4, "uint4", 1)                                                                        \
    X(GW_UINT5, "uint5", 1)                                                                        \
    X(GW_UINT6, "uint6", 1)                                                                        \
    X(GW_UINT7, "uint7", 1)                                                                        \
    X(GW_INT1, "int1", 1)                                                                          \
    X(GW_INT2, "int2", 1)                                                                          \
    X(GW_INT3, "int3", 1)                                                                          \
    X(GW_INT4, "int4", 1)                                                                          \
    X(GW_INT5, "int5", 1)                                                                          \
    X(GW_INT6, "int6", 1)                                                                          \
    X(GW_INT7, "int7", 1)

#define GW_DTYPE_CONSTANT(constant, name, size) constant,
typedef enum {
    GW_DTYPES(GW_DTYPE_CONSTANT) GW_DTYPE_COUNT
} gw_dtype;
#undef GW_DTYPE_CONSTANT

_Static_assert(GW_BFLOAT16 == 12 && GW_INT7 == 40, "dtype numbers are part of the format");

const char *gw_dtype_name(gw_dtype dtype);
uint32_t gw_dtype_size(gw_dtype dtype);

/* Whether it is a floating-point or a complex type. */
bool gw_dtype_is_differentiable(gw_dtype dtype);
