/* Tensor layouts and their wire numbers. Numbers are only ever appended. */
#pragma once

typedef enum {
    GW_STRIDED,
    GW_SPARSE_COO,
    GW_SPARSE_CSR,
    GW_SPARSE_CSC,
    GW_SPARSE_BSR,
    GW_SPARSE_BSC,
    GW_LAYOUT_COUNT,
} gw_layout;

_Static_assert(GW_SPARSE_BSC == 5, "layout numbers are part of the format");

/* torch's name for it. */
static inline const char *gw_layout_name(gw_layout layout) {
    static const char *const names[GW_LAYOUT_COUNT] = {
        "strided", "sparse_coo", "sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc",
    };
    return names[layout];
}

/* How many strided tensors make up a sparse one: its indices, and then its values. */
static inline unsigned gw_layout_parts(gw_layout layout) {
    if (layout == GW_STRIDED) {
        return 0;
    }
    return layout == GW_SPARSE_COO ? 2 : 3;
}
