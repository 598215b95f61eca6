#include "message/metadata.h"

#include "kernels/kernels.h"
#include "record/verify.h"

static void put_section(gw_buffer *encoded, uint64_t tag, gw_bytes section) {
    if (section.size > 0) {
        gw_put_number(encoded, tag);
        gw_put_bytes(encoded, section);
    }
}

static void put_table(gw_buffer *encoded, uint64_t tag, const gw_tables *tables, size_t row_count,
                      void (*write)(const gw_tables *, gw_buffer *)) {
    if (row_count == 0) {
        return;
    }
    GW_CLEANUP(gw_buffer_release) gw_buffer section = {0};
    write(tables, &section);
    put_section(encoded, tag, gw_buffer_bytes(&section));
    encoded->failed |= section.failed;
}

void gw_metadata_write(const gw_tables *tables, const gw_sections *sections, gw_header *header,
                       gw_buffer *encoded) {
    static const uint8_t padding[GW_ALIGNMENT];
    const size_t start = encoded->size;
    put_table(encoded, GW_SECTION_STORAGES, tables, tables->storages.count, gw_write_storages);
    put_table(encoded, GW_SECTION_TENSORS, tables, tables->tensors.count, gw_write_tensors);
    put_section(encoded, GW_SECTION_OBJECT, sections->object);
    put_table(encoded, GW_SECTION_NAMES, tables, tables->names.count, gw_write_names);
    put_table(encoded, GW_SECTION_SKEWS, tables, tables->storages.count, gw_write_skews);
    put_section(encoded, GW_SECTION_GRAPH, sections->graph);
    put_section(encoded, GW_SECTION_NOTES, sections->notes);
    const size_t size = encoded->size - start;
    header->metadata_size = gw_round_up(size, GW_ALIGNMENT);
    gw_put_raw(encoded, padding, header->metadata_size - size);
    if (!encoded->failed) {
        header->metadata_checksum = gw_crc32c(0, encoded->data + start, header->metadata_size);
    }
}

gw_status gw_mark_dependencies(const gw_tables *tables, bool *marks, gw_error *error) {
    GW_SCOPED uint32_t *pending = gw_allocate(tables->tensors.count, sizeof *pending);
    GW_TRY_MEMORY(pending, error);
    size_t count = 0;
    for (uint32_t i = 0; i < tables->tensors.count; i++) {
        if (marks[i]) {
            pending[count++] = i;
        }
    }
    while (count > 0) {
        const gw_tensor *tensor = &tables->tensors.items[pending[--count]];
        const uint32_t links[] = {tensor->grad,     tensor->base,     tensor->anchor,
                                  tensor->parts[0], tensor->parts[1], tensor->parts[2]};
        const size_t link_count =
            GW_COUNT_OF(links) - GW_MAX_PARTS + gw_layout_parts(tensor->layout);
        for (size_t i = 0; i < link_count; i++) {
            if (links[i] != GW_NO_INDEX && !marks[links[i]]) {
                marks[links[i]] = true;
                /* A row is added only once, so there is room. */
                pending[count++] = links[i];
            }
        }
    }
    return GW_OK;
}

static gw_status read_object(gw_metadata *metadata, gw_verifier *verifier) {
    metadata->in_object = gw_allocate(metadata->tables.tensors.count, sizeof(bool));
    GW_TRY_MEMORY(metadata->in_object, verifier->error);
    GW_TRY(gw_verify_term(verifier, metadata->sections.object, metadata->in_object));
    return gw_mark_dependencies(&metadata->tables, metadata->in_object, verifier->error);
}

/* A graph's outputs are a dict from the index of a tensor to what takes its place. */
static bool outputs_are_tensors(const gw_metadata *metadata) {
    gw_cursor cursor = gw_cursor_over(metadata->graph.outputs);
    const gw_token dict = gw_take_token(&cursor);
    if (dict.tag != GW_TERM_DICT) {
        return false;
    }
    for (uint64_t i = 0; i < dict.number; i++) {
        const gw_token key = gw_take_token(&cursor);
        const uint64_t index = (uint64_t)gw_unzigzag(key.number);
        const gw_tag result = gw_take_token(&cursor).tag;
        if (key.tag != GW_TERM_INTEGER || index >= metadata->tables.tensors.count ||
            (result != GW_TERM_VALUE && result != GW_TERM_TENSOR)) {
            return false;
        }
    }
    return true;
}

static gw_status read_graph(gw_metadata *metadata, gw_verifier *verifier) {
    gw_cursor cursor = gw_cursor_over(metadata->sections.graph);
    metadata->capture_method = (gw_capture_method)gw_take_below(&cursor, GW_CAPTURE_COUNT);
    GW_TRY(gw_verify_program(verifier, gw_take_raw(&cursor, cursor.left), &metadata->graph));
    GW_FAIL_IF(metadata->graph.parameter_count > 0 || !outputs_are_tensors(metadata),
               verifier->error, GW_FORMAT,
               "malformed message: its graph has parameters, or outputs that are not "
               "its tensors");
    return GW_OK;
}

static gw_status read_section(gw_metadata *metadata, gw_verifier *verifier, uint64_t tag,
                              gw_bytes section) {
    gw_tables *tables = &metadata->tables;
    verifier->tensor_count = (uint32_t)tables->tensors.count;
    switch (tag) {
    case GW_SECTION_STORAGES:
        return gw_read_storages(tables, section, verifier->limits, verifier->error);
    case GW_SECTION_TENSORS:
        return gw_read_tensors(tables, section, verifier->limits, verifier->error);
    case GW_SECTION_OBJECT:
        metadata->sections.object = section;
        return read_object(metadata, verifier);
    case GW_SECTION_NAMES:
        return gw_read_names(tables, section, verifier->limits, verifier->error);
    case GW_SECTION_SKEWS:
        return gw_read_skews(tables, section, verifier->error);
    case GW_SECTION_GRAPH:
        metadata->sections.graph = section;
        return read_graph(metadata, verifier);
    case GW_SECTION_NOTES:
        metadata->sections.notes = section;
        verifier->tensor_count = 0;
        return gw_verify_term(verifier, section, NULL);
    default:
        GW_FAIL_IF(tag % 2 == 0, verifier->error, GW_FORMAT,
                   "the message has a required section, number %" PRIu64
                   ", that this gradwire does not know; upgrade to a newer gradwire",
                   tag);
        return GW_OK;
    }
}

static gw_status read_sections(gw_cursor *cursor, gw_metadata *metadata, gw_verifier *verifier) {
    uint64_t previous = GW_SECTION_END;
    while (cursor->left > 0 && *cursor->next != GW_SECTION_END) {
        const uint64_t tag = gw_take_number(cursor);
        const gw_bytes section = gw_take_bytes(cursor);
        GW_FAIL_IF(cursor->failed || tag <= previous, verifier->error, GW_FORMAT,
                   "malformed message: a section is cut short, repeated or out of order");
        GW_TRY(read_section(metadata, verifier, tag, section));
        previous = tag;
    }
    for (size_t i = 0; i < cursor->left; i++) {
        GW_FAIL_IF(cursor->next[i] != 0, verifier->error, GW_FORMAT,
                   "malformed message: the padding of its metadata is not zero");
    }
    return GW_OK;
}

/* If a message of a later minor version looks malformed, it may use a new feature, so the error
 * asks for an upgrade. */
static gw_status blame_version(const gw_header *header, gw_status status, gw_error *error) {
    if (status != GW_FORMAT || header->minor <= GW_FORMAT_MINOR) {
        return status;
    }
    const gw_error cause = *error;
    return GW_FAIL(error, GW_FORMAT,
                   "the message uses a feature of format version %d.%u; upgrade to a newer "
                   "gradwire (to this one, it is: %.240s)",
                   GW_FORMAT_MAJOR, header->minor, cause.message);
}

gw_status gw_metadata_read(const gw_header *header, const uint8_t *bytes, const gw_limits *limits,
                           gw_metadata *metadata, gw_error *error) {
    GW_FAIL_IF(gw_crc32c(0, bytes, header->metadata_size) != header->metadata_checksum, error,
               GW_FORMAT, "the message is damaged: its metadata fails its checksum");
    gw_cursor cursor = gw_cursor_over((gw_bytes){bytes, header->metadata_size});
    gw_verifier verifier = {.limits = limits, .error = error};
    GW_TRY(blame_version(header, read_sections(&cursor, metadata, &verifier), error));
    GW_FAIL_IF(metadata->sections.object.size == 0, error, GW_FORMAT,
               "malformed message: it has no object");
    uint64_t data_size = 0;
    GW_FAIL_IF(!gw_place_blocks(&metadata->tables, &data_size) || data_size != header->data_size,
               error, GW_FORMAT, "malformed message: its blocks do not fill its data");
    return GW_OK;
}

void gw_metadata_release(gw_metadata *metadata) {
    gw_tables_release(&metadata->tables);
    gw_program_release(&metadata->graph);
    free(metadata->in_object);
    metadata->in_object = NULL;
}
