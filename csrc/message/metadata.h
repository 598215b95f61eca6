/* A message's metadata: the sections that join the container's tables to the op record.
 * docs/format.md specifies the bytes.
 *
 * The container knows tensors and no terms, and the record knows terms and only the number of
 * tensors. Here they meet: the object is a term that refers to rows of the tensor table, and the
 * graph is a program whose outputs take the places of some rows. Reading checks each section and
 * those references, so later code can use a gw_metadata without further checks. */
#pragma once

#include "container/header.h"
#include "container/tables.h"
#include "record/program.h"

/* A reader must know each even section, and skips the odd ones that it does not know. */
enum {
    GW_SECTION_END = 0,
    GW_SECTION_STORAGES = 2,
    GW_SECTION_TENSORS = 4,
    GW_SECTION_OBJECT = 6,
    GW_SECTION_NAMES = 8,
    GW_SECTION_SKEWS = 9,
    GW_SECTION_GRAPH = 10,
    GW_SECTION_NOTES = 11,
};

/* How the graph was made. */
typedef enum {
    GW_CAPTURE_LIFTED,
    GW_CAPTURE_RECORDED,
    GW_CAPTURE_COUNT,
} gw_capture_method;

/* The sections beside the tables, already encoded. The last two may be empty. */
typedef struct {
    gw_bytes object;
    gw_bytes graph;
    gw_bytes notes;
} gw_sections;

/* Metadata that the verifier has accepted. It borrows the bytes that it was read from. */
typedef struct {
    gw_tables tables;
    gw_sections sections;
    bool *in_object;                  /* For each tensor: whether decoding the object needs it. */
    gw_capture_method capture_method; /* With `graph`, if there is a graph section. */
    gw_program graph;
} gw_metadata;

/* Appends the padded metadata to `encoded`, and sets its size and checksum in `header`. */
void gw_metadata_write(const gw_tables *tables, const gw_sections *sections, gw_header *header,
                       gw_buffer *encoded);

/* `bytes` holds `header->metadata_size` bytes. `metadata` starts zeroed, and must be released
 * whatever the outcome. */
GW_CHECKED gw_status gw_metadata_read(const gw_header *header, const uint8_t *bytes,
                                      const gw_limits *limits, gw_metadata *metadata,
                                      gw_error *error);

/* `marks` has a flag for each tensor. Sets those of all that the marked ones refer to. */
GW_CHECKED gw_status gw_mark_dependencies(const gw_tables *tables, bool *marks, gw_error *error);

void gw_metadata_release(gw_metadata *metadata);
