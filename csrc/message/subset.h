/* Narrows a verified message to some entries of its top-level dict.
 *
 * The metadata is changed to that of a message with only those entries, so the code that loads it
 * needs to know just two things more: which tensors to leave out, and which chunks to read. */
#pragma once

#include "message/metadata.h"

typedef struct {
    gw_bytes terms;     /* The key, and then the value. */
    bool has_plain_key; /* It can be decoded with no tensors, no classes and no torch. */
    bool is_chosen;
} gw_entry;

/* Zeroed, it stands for the whole message. */
typedef struct {
    bool is_dict;
    gw_bytes wrapper; /* What stands before the dict, if that is the contents of an object. */
    GW_ARRAY(gw_entry) entries;

    gw_buffer object; /* The dict with only the chosen entries. */
    bool needs_graph;
    bool *tensors; /* For each: whether it is loaded. */
    bool *chunks;  /* For each chunk of the data: whether it holds bytes of those. */
} gw_subset;

/* Fills in the first three fields. The caller then marks the entries that it chooses. */
GW_CHECKED gw_status gw_list_entries(const gw_metadata *metadata, gw_subset *subset,
                                     gw_error *error);

/* With `graph`, a chosen tensor that has a history brings along all that the graph needs.
 * `subset` must last as long as `metadata`. */
GW_CHECKED gw_status gw_take_subset(const gw_header *header, gw_metadata *metadata, bool graph,
                                    gw_subset *subset, gw_error *error);

static inline bool gw_subset_has(const gw_subset *subset, size_t tensor) {
    return subset->tensors == NULL || subset->tensors[tensor];
}

void gw_subset_release(gw_subset *subset);
