/* The keys of a message's top-level dict, and the choice among its entries. */
#include "binding/message/reader.h"

#include "binding/program/program.h"

static PyObject *key_of(const gw_entry *entry) {
    gw_term_reader reader = {.cursor = gw_cursor_over(entry->terms)};
    return entry->has_plain_key ? gw_read_term(&reader) : Py_NewRef(Py_Ellipsis);
}

static int select_entries(gw_message *self, gw_entries *found, PyObject *choose, bool graph) {
    GW_RAISE_IF(self->consumed || self->subset.object.size > 0, PyExc_ValueError,
                "entries are selected once, before the data is read");
    GW_CHECK(GW_RUN(gw_list_entries, &self->metadata, found));
    GW_RAISE_IF(!found->is_dict, PyExc_TypeError,
                "only= takes entries of a dict, and this file holds something else");
    GW_OWNED *keys = PyList_New(0);
    GW_REQUIRE(keys);
    for (size_t i = 0; i < found->entries.count; i++) {
        GW_CHECK(gw_append(keys, key_of(&found->entries.items[i])));
    }
    GW_OWNED *chosen = GW_CALL(choose, keys);
    GW_REQUIRE(chosen);
    for (size_t i = 0; i < found->entries.count; i++) {
        const int is_chosen = gw_to_truth(PySequence_GetItem(chosen, (Py_ssize_t)i));
        GW_CHECK(is_chosen);
        found->entries.items[i].is_chosen = is_chosen;
    }
    const int result =
        GW_RUN(gw_take_subset, &self->header, &self->metadata, found, graph, &self->subset);
    /* Half a subset could leave a tensor's chunks unread. */
    self->consumed = result < 0;
    return result;
}

PyObject *gw_message_select(gw_message *self, PyObject *arguments) {
    PyObject *choose = NULL;
    int graph = 0;
    int can_seek = 0;
    GW_REQUIRE_OR_NULL(PyArg_ParseTuple(arguments, "Opp", &choose, &graph, &can_seek));
    self->can_seek = can_seek;
    gw_entries found = {0};
    const int result = select_entries(self, &found, choose, graph);
    GW_RELEASE(found.entries);
    return result < 0 ? NULL : PyBool_FromLong(self->subset.needs_graph);
}
