/* The keys of a message's top-level dict, and the choice among its entries. */
#include "binding/message/reader.h"

#include "binding/program/program.h"

static PyObject *key_of(const gw_entry *entry) {
    gw_term_reader reader = {.cursor = gw_cursor_over(entry->terms)};
    return entry->has_plain_key ? gw_read_term(&reader) : Py_NewRef(Py_Ellipsis);
}

static PyObject *list_keys(const gw_message *self, gw_entries *found) {
    GW_CHECK_OR_NULL(GW_RUN(gw_list_entries, &self->metadata, found));
    GW_OWNED *keys = found->is_dict ? PyList_New(0) : Py_NewRef(Py_None);
    for (size_t i = 0; keys != NULL && i < found->entries.count; i++) {
        GW_CHECK_OR_NULL(gw_append(keys, key_of(&found->entries.items[i])));
    }
    return gw_steal(&keys);
}

PyObject *gw_message_keys(PyObject *object, PyObject *Py_UNUSED(none)) {
    gw_entries found = {0};
    PyObject *keys = list_keys((gw_message *)object, &found);
    GW_RELEASE(found.entries);
    return keys;
}

static int select_entries(gw_message *self, gw_entries *found, PyObject *chosen, bool graph) {
    GW_CHECK(GW_RUN(gw_list_entries, &self->metadata, found));
    GW_RAISE_IF(!found->is_dict || (size_t)PyList_Size(chosen) != found->entries.count ||
                    self->consumed || self->subset.object.size > 0,
                PyExc_ValueError, "expected a flag for each key of an unread dict, once");
    for (size_t i = 0; i < found->entries.count; i++) {
        found->entries.items[i].is_chosen = PyList_GetItem(chosen, (Py_ssize_t)i) == Py_True;
    }
    const int result =
        GW_RUN(gw_take_subset, &self->header, &self->metadata, found, graph, &self->subset);
    /* Half a subset could leave a tensor's chunks unread. */
    self->consumed = result < 0;
    return result;
}

PyObject *gw_message_select(PyObject *object, PyObject *arguments) {
    gw_message *self = (gw_message *)object;
    PyObject *chosen = NULL;
    int graph = 0;
    int can_seek = 0;
    GW_REQUIRE_OR_NULL(
        PyArg_ParseTuple(arguments, "O!pp", &PyList_Type, &chosen, &graph, &can_seek));
    self->can_seek = can_seek;
    gw_entries found = {0};
    const int result = select_entries(self, &found, chosen, graph);
    GW_RELEASE(found.entries);
    return result < 0 ? NULL : PyBool_FromLong(self->subset.needs_graph);
}
