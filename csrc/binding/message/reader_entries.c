/* The keys of a message's top-level dict, and the choice among its entries. */
#include "binding/message/reader.h"

#include "binding/program/program.h"

static PyObject *key_of(const gw_entry *entry) {
    gw_term_reader reader = {.cursor = gw_cursor_over(entry->terms)};
    return entry->has_plain_key ? gw_read_term(&reader) : Py_NewRef(Py_Ellipsis);
}

PyObject *gw_message_select(gw_message *self, PyObject *arguments) {
    gw_subset *subset = &self->subset;
    PyObject *choose = NULL;
    int graph = 0;
    GW_REQUIRE_OR_NULL(PyArg_ParseTuple(arguments, "Opp", &choose, &graph, &self->can_seek));
    GW_RAISE_IF_OR_NULL(self->consumed || subset->object.size > 0, PyExc_ValueError,
                        "entries are selected once, before the data is read");
    GW_CHECK_OR_NULL(GW_RUN(gw_list_entries, &self->metadata, subset));
    GW_RAISE_IF_OR_NULL(!subset->is_dict, PyExc_TypeError,
                        "only= takes entries of a dict, and this file holds something else");
    GW_OWNED *keys = PyList_New(0);
    GW_REQUIRE_OR_NULL(keys);
    for (size_t i = 0; i < subset->entries.count; i++) {
        GW_CHECK_OR_NULL(gw_append(keys, key_of(&subset->entries.items[i])));
    }
    GW_OWNED *chosen = GW_CALL(choose, keys);
    GW_REQUIRE_OR_NULL(chosen);
    for (size_t i = 0; i < subset->entries.count; i++) {
        const int is_chosen = gw_to_truth(PySequence_GetItem(chosen, (Py_ssize_t)i));
        GW_CHECK_OR_NULL(is_chosen);
        subset->entries.items[i].is_chosen = is_chosen;
    }
    /* After a failure nothing may be read, since half a subset could leave a tensor's chunks out.
     */
    self->consumed = GW_RUN(gw_take_subset, &self->header, &self->metadata, graph, subset) < 0;
    return self->consumed ? NULL : PyBool_FromLong(subset->needs_graph);
}
