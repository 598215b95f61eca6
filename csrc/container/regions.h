/* Where a writer's tensors lie in its memory, and which of them have to stay together. */
#pragma once

#include "container/tables.h"

/* What the writer knows of a tensor of the tables. */
typedef struct {
    uint64_t address; /* Of its first element. 0 if it has no memory. */
    uint64_t storage_address;
    gw_bytes device; /* Equal devices have equal pointers. */
    /* Copy-on-write clones have one address until one is written to, and are separate tensors all
     * the same. For such a tensor this is the address of its storage object, and otherwise 0. */
    uintptr_t lazy_storage;
    gw_role role;
    bool hollow;        /* Only its place matters, not its values. */
    bool named;         /* The reader may supply it, so others in its memory are anchored to it. */
    bool by_reference;  /* The reader must supply it. */
    bool keeps_strides; /* A graph or a view refers to it, so it cannot be made compact. */
} gw_source;

/* The memory of one tensor. */
typedef struct {
    uintptr_t space; /* Its device or its lazy storage. Addresses compare only within one. */
    uint64_t start;
    uint64_t end;
    gw_pattern pattern;
    uint64_t size;
    uint64_t lane; /* Regions in different lanes never share a storage. Most are in lane 0. */
    uint32_t tensor;
    uint32_t element_size;
    bool named;
    bool alone; /* It is known to share no byte with another. */
    bool loose; /* It is alone among wide gaps, and gets a storage of its own. */
    bool sent;
} gw_region;

typedef GW_ARRAY(gw_region) gw_regions;

/* The regions of the tensors that have memory, sorted into groups. `sources` has an item for each
 * tensor. The caller releases `regions`, whatever the outcome. */
GW_CHECKED gw_status gw_find_regions(gw_tables *tables, const gw_source *sources,
                                     gw_regions *regions, gw_error *error);

/* How many regions, from `first` on, share its storage. */
size_t gw_group_size(const gw_regions *regions, size_t first);

/* The first region of those with the widest elements. */
const gw_region *gw_widest_region(const gw_region *group, size_t count);

/* Whether `size` bytes that are spread over `extent` waste enough memory to be worth moving. */
bool gw_has_wide_gaps(uint64_t size, uint64_t extent);
