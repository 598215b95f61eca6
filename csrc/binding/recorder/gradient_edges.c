/* How the recorder keeps replay's gradient edges equal to the real ones. */
#include "binding/recorder/logging.h"

/* Replay gives the slot's value this very edge, by itself, at this point. */
static int accept_edge(gw_recorder *self, uint32_t slot, const gw_observed_edge *seen) {
    self->slots.items[slot].edge = seen->edge;
    self->settled = slot;
    GW_CHECK(gw_remember(&self->nodes, seen->node_key, 0));
    GW_CHECK(gw_remember(&self->edge_indices, seen->edge, (uint32_t)self->edges.count));
    GW_APPEND(edge, self->edges)
    *edge = (gw_replayed_edge){.value = self->slots.items[slot].value,
                               .position = (uint32_t)self->ops.count};
    return 0;
}

/* The tensor's base, if it is also its base in replay. Otherwise None. */
static PyObject *replayed_base(const gw_recorder *self, uint32_t index, PyObject *tensor) {
    const gw_slot *slot = &self->slots.items[index];
    if (slot->base == GW_NO_INDEX ||
        self->slots.items[slot->base].generation != slot->base_generation) {
        Py_RETURN_NONE;
    }
    GW_OWNED *base = GW_GET(tensor, _base);
    if (base != NULL && gw_find_slot(self, base) != slot->base) {
        Py_RETURN_NONE;
    }
    return gw_steal(&base);
}

int gw_base_is_replayed(const gw_recorder *self, uint32_t slot, PyObject *tensor) {
    GW_OWNED *base = replayed_base(self, slot, tensor);
    GW_REQUIRE(base);
    if (base == Py_None) {
        return 0;
    }
    gw_observed_edge seen;
    GW_CHECK(gw_observe_edge(base, &seen));
    Py_XDECREF(seen.node);
    return seen.edge == self->slots.items[self->slots.items[slot].base].edge;
}

static int rebind(gw_recorder *self, uint32_t index, const gw_observed_edge *seen) {
    gw_slot *slot = &self->slots.items[index];
    const size_t terms_start = self->terms.size;
    gw_put_tagged(&self->terms, GW_TERM_VALUE, slot->value);
    uint64_t sequence = 0;
    GW_CHECK(gw_next_sequence(&sequence));
    GW_CHECK(gw_renew_value(self, &slot->value));
    GW_APPEND(op, self->ops)
    *op = (gw_logged_op){
        .terms_start = terms_start,
        .terms_size = self->terms.size - terms_start,
        .first_result = slot->value,
        .result_count = 1,
        .sequence = sequence,
        .node = seen->node_key,
        .output = seen->output,
    };
    slot->edge = seen->edge;
    slot->base = GW_NO_INDEX;
    slot->generation++;
    self->rebound = true;
    return self->terms.failed ? gw_no_memory() : 0;
}

/* Whether a node was made after all that the log has so far. */
static bool is_newest(const gw_recorder *self, uint64_t sequence) {
    return (self->ops.count == 0 || sequence >= self->ops.items[self->ops.count - 1].sequence) &&
           (self->edges.count == 0 ||
            sequence >= self->edges.items[self->edges.count - 1].sequence);
}

/* Autograd makes a view a new node whenever its base has changed, and will in replay too. When it
 * does decides the order of sums, so a node that was asked for earlier is left to the lifter. */
int gw_reconcile(gw_recorder *self, uint32_t slot, PyObject *tensor, const gw_observed_edge *seen) {
    const gw_key old_edge = self->slots.items[slot].edge;
    const bool may_renew =
        seen->node != NULL && gw_is_native(seen->node) && old_edge != GW_UNKNOWN_EDGE;
    const int renews = may_renew ? gw_base_is_replayed(self, slot, tensor) : 0;
    GW_CHECK(renews);
    if (renews && is_newest(self, seen->sequence)) {
        GW_CHECK(accept_edge(self, slot, seen));
        gw_replayed_edge *edge = &self->edges.items[self->edges.count - 1];
        edge->renewed = seen->node_key;
        edge->sequence = seen->sequence;
        return 0;
    }
    /* An op that writes to the view itself renews it at once. */
    return renews && old_edge == GW_NO_EDGE ? accept_edge(self, slot, seen)
                                            : rebind(self, slot, seen);
}

static bool is_argument_edge(const gw_recorder *self, gw_key edge, size_t *hint) {
    /* Edges come in the order of the arguments, so the search begins after the last hit. */
    const size_t count = self->argument_edges.count;
    for (size_t i = 0; i < count; i++) {
        const size_t position = (*hint + i) % count;
        if (self->argument_edges.items[position] == edge) {
            *hint = position;
            return true;
        }
    }
    return false;
}

/* 1 if the latest op made this node out of just the arguments that the mode saw. It did not if a
 * custom Function took the result over, or if a fallback swapped an argument for a plain copy. */
static int made_by_latest_op(const gw_recorder *self, const gw_observed_edge *seen,
                             gw_key old_edge) {
    if (seen->node == NULL || seen->edge == old_edge || !gw_is_native(seen->node)) {
        return 0;
    }
    if (gw_map_get(&self->nodes, seen->node_key) != GW_NO_INDEX) {
        return !self->writes_in_place;
    }
    /* A copy that a fallback made has no history, and so has been rebound. */
    if (!self->writes_in_place && !self->rebound) {
        return 1;
    }
    GW_OWNED *pairs = GW_GET(seen->node, next_functions);
    GW_REQUIRE(pairs);
    size_t hint = 0;
    for (Py_ssize_t i = 0; i < PyTuple_Size(pairs); i++) {
        PyObject *next = NULL;
        gw_observed_edge input = {0};
        GW_CHECK(gw_split_edge(PyTuple_GetItem(pairs, i), &next, &input.output));
        if (next == Py_None) {
            continue;
        }
        GW_CHECK(gw_find_edge_keys(next, &input));
        if (input.edge != old_edge && !is_argument_edge(self, input.edge, &hint)) {
            return 0;
        }
    }
    return 1;
}

static int can_have_history(PyObject *tensor) {
    gw_tensor_info info;
    GW_CHECK(gw_inspect_tensor(tensor, &info));
    return gw_dtype_is_differentiable(info.dtype);
}

/* 1 if replay gives the tensor its real edge. Otherwise its next use will rebind it. */
static int settle_tensor(gw_recorder *self, uint32_t slot, PyObject *tensor) {
    gw_observed_edge peeked = {0};
    uint64_t node_class = 0;
    const bool is_usual = !self->writes_in_place && !self->rebound &&
                          gw_peek_edge(tensor, &peeked, &node_class) && node_class != 0;
    if (is_usual && peeked.edge != self->slots.items[slot].edge &&
        gw_map_get(&self->native_classes, node_class) != GW_NO_INDEX) {
        return accept_edge(self, slot, &peeked) < 0 ? -1 : 1;
    }
    gw_observed_edge seen;
    GW_CHECK(gw_observe_edge(tensor, &seen));
    GW_OWNED *node = seen.node;
    const int natural = made_by_latest_op(self, &seen, self->slots.items[slot].edge);
    if (natural > 0 && is_usual && peeked.edge == seen.edge) {
        GW_CHECK(gw_remember(&self->native_classes, node_class, 0));
    }
    if (natural != 0) {
        return natural < 0 || accept_edge(self, slot, &seen) < 0 ? -1 : 1;
    }
    const int differentiable = node != NULL ? 1 : can_have_history(tensor);
    GW_CHECK(differentiable);
    self->slots.items[slot].edge = differentiable ? GW_UNKNOWN_EDGE : GW_NO_EDGE;
    return 0;
}

static int settle_slot(gw_recorder *self, uint32_t slot, bool before_view) {
    GW_OWNED *tensor = gw_slot_tensor(&self->slots.items[slot]);
    GW_REQUIRE(tensor);
    const uint32_t base_slot = self->slots.items[slot].base;
    if (!self->writes_in_place || base_slot == GW_NO_INDEX) {
        return tensor == Py_None ? 0 : settle_tensor(self, slot, tensor);
    }
    /* An in-place op on a view gives the base a new node, and the view one that follows from it. */
    GW_OWNED *base = gw_slot_tensor(&self->slots.items[base_slot]);
    GW_REQUIRE(base);
    const int natural = base == Py_None ? 0 : settle_tensor(self, base_slot, base);
    GW_CHECK(natural);
    self->slots.items[slot].edge = natural ? GW_NO_EDGE : GW_UNKNOWN_EDGE;
    /* Autograd renews a view such as `z.real` by running its ops again, and holds the view's lock
     * meanwhile. Asking for its node then would never return, so that waits for its next use. */
    if (!natural || tensor == Py_None || before_view) {
        return 0;
    }
    gw_observed_edge seen;
    GW_CHECK(gw_observe_edge(tensor, &seen));
    GW_OWNED *node = seen.node;
    return node != NULL && gw_is_native(node) ? accept_edge(self, slot, &seen) : 0;
}

int gw_settle(gw_recorder *self, bool before_view) {
    const size_t count = self->unsettled.count;
    self->unsettled.count = 0;
    self->settled = GW_NO_INDEX;
    GW_CHECK(gw_check_exposure(self));
    for (size_t i = 0; i < count; i++) {
        GW_CHECK(settle_slot(self, self->unsettled.items[i], before_view));
    }
    return 0;
}
