/* Decides which storages and blocks carry a set of tensors: those whose memory overlaps share a
 * storage, and each byte that a tensor touches is sent once. */
#ifndef GW_CONTAINER_PLAN_H
#define GW_CONTAINER_PLAN_H

#include "container/tables.h"

/* Where a tensor of the tables lies in its writer's memory. */
typedef struct {
    uint64_t address; /* Of its first element, and a multiple of its size. 0 if it has no memory. */
    uint64_t storage_address;
    gw_bytes device; /* Equal devices have equal pointers. */
    gw_role role;
    bool hollow;       /* Only its place matters, not its values. */
    bool named;        /* The reader may supply it, so others in its memory are anchored to it. */
    bool by_reference; /* The reader must supply it. */
} gw_source;

/* Where a block's bytes come from. */
typedef struct {
    uint64_t address;
    uint32_t tensor; /* One whose memory holds them. */
} gw_origin;

typedef GW_ARRAY(gw_origin) gw_origins;

/* Fills in the storages and blocks, and each strided tensor's storage, offset and anchor.
 * `sources` has an item for each tensor, and `origins` gets one for each block. Kernels round
 * differently at different alignments, so `keep_alignment` keeps each address's; otherwise it is
 * the alignment within the tensor's storage that is kept. */
GW_CHECKED gw_status gw_plan_storages(gw_tables *tables, const gw_source *sources,
                                      bool keep_alignment, gw_origins *origins, gw_error *error);

#endif
