/* Decides the order in which lifted nodes are made again. */
#include "binding/lifter/graph.h"

static bool is_later(const gw_node *left, const gw_node *right) {
    return left->order != right->order ? left->order > right->order
                                       : left->sequence > right->sequence;
}

/* Of two nodes with equal numbers, the one that the walk found later comes first. */
static int compare_nodes(const void *left_item, const void *right_item) {
    const gw_node *left = *(const gw_node *const *)left_item;
    const gw_node *right = *(const gw_node *const *)right_item;
    const int order = is_later(left, right) - is_later(right, left);
    return order != 0 ? order : (left < right) - (left > right);
}

/* The node that an edge of `node` leads to, if that is lifted. Otherwise NULL. */
static gw_node *lifted_under(const gw_graph *graph, const gw_node *node, uint32_t position) {
    const gw_edge edge = graph->edges.items[node->first_edge + position];
    return gw_edge_output(graph, edge) == NULL ? NULL : &graph->nodes.items[edge.node];
}

/* Each thread numbers its own nodes, so a node may lead to one with a later number. Within a thread
 * only a view does, when it is renewed for the node that uses it. */
static bool crosses_threads(const gw_graph *graph) {
    for (uint32_t node = 0; node < graph->nodes.count; node++) {
        const gw_node *consumer = &graph->nodes.items[node];
        for (uint32_t i = 0; consumer->kind != GW_NODE_SPLICED && i < consumer->edge_count; i++) {
            for (const gw_node *next = lifted_under(graph, consumer, i);
                 next != NULL && is_later(next, consumer); next = lifted_under(graph, next, 0)) {
                if (!(next->op_flags & GW_LIFTED_VIEW)) {
                    return true;
                }
            }
        }
    }
    return false;
}

/* Reorders the schedule to be the reverse of the order in which the engine would run its nodes. */
static int follow_engine(gw_graph *graph) {
    GW_SCOPED gw_node **ready = (gw_node **)gw_allocate(graph->nodes.count, sizeof *ready);
    GW_REQUIRE_MEMORY(ready);
    size_t ready_count = 0;
    for (size_t i = 0; i < graph->schedule.count; i++) {
        const gw_node *node = graph->schedule.items[i];
        for (uint32_t j = 0; j < node->edge_count; j++) {
            gw_node *next = lifted_under(graph, node, j);
            if (next != NULL) {
                next->consumers++;
            }
        }
    }
    for (uint32_t i = 0; i < graph->nodes.count; i++) {
        gw_node *node = &graph->nodes.items[i];
        if (node->kind == GW_NODE_LIFTED && node->consumers == 0) {
            ready[ready_count++] = node;
        }
    }
    for (size_t place = graph->schedule.count; ready_count > 0;) {
        size_t latest = 0;
        for (size_t i = 1; i < ready_count; i++) {
            latest = is_later(ready[i], ready[latest]) ? i : latest;
        }
        const gw_node *node = graph->schedule.items[--place] = ready[latest];
        ready[latest] = ready[--ready_count];
        for (uint32_t j = 0; j < node->edge_count; j++) {
            gw_node *next = lifted_under(graph, node, j);
            if (next != NULL && --next->consumers == 0) {
                ready[ready_count++] = next;
            }
        }
    }
    return 0;
}

/* The engine runs the newest ready node first, so the order of making decides the order in which
 * gradients are summed, and with it their bits. */
int gw_schedule_nodes(gw_graph *graph) {
    for (uint32_t i = 0; i < graph->nodes.count; i++) {
        if (graph->nodes.items[i].kind == GW_NODE_LIFTED) {
            GW_APPEND(item, graph->schedule)
            *item = &graph->nodes.items[i];
        }
    }
    if (graph->schedule.count > 1) {
        qsort((void *)graph->schedule.items, graph->schedule.count, sizeof(gw_node *),
              compare_nodes);
    }
    const bool crosses = crosses_threads(graph);
    GW_GIVE_UP_IF(crosses && graph->recorder != NULL, graph, "several threads made the graph");
    return crosses ? follow_engine(graph) : 0;
}
