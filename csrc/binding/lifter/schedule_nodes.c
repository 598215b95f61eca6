/* Decides the order in which lifted nodes are made again. */
#include "binding/lifter/graph.h"

static int compare_scheduled(const void *left_pointer, const void *right_pointer) {
    const gw_scheduled *left = left_pointer;
    const gw_scheduled *right = right_pointer;
    if (left->order != right->order) {
        return left->order < right->order ? -1 : 1;
    }
    if (left->sequence != right->sequence) {
        return left->sequence < right->sequence ? -1 : 1;
    }
    return (left->node < right->node) - (left->node > right->node);
}

static bool is_later(const gw_graph *graph, uint32_t first, uint32_t second) {
    const gw_node *left = &graph->nodes.items[first];
    const gw_node *right = &graph->nodes.items[second];
    return left->order != right->order ? left->order > right->order
                                       : left->sequence > right->sequence;
}

static bool is_lifted(const gw_graph *graph, uint32_t node) {
    return node != GW_NO_INDEX && graph->nodes.items[node].kind == GW_NODE_LIFTED;
}

/* Each thread numbers its own nodes, so a node may lead to one with a later number. Within a thread
 * only a view does, when it is renewed for the node that uses it. */
static bool crosses_threads(const gw_graph *graph) {
    for (uint32_t node = 0; node < graph->nodes.count; node++) {
        const gw_node *consumer = &graph->nodes.items[node];
        for (uint32_t i = 0; consumer->kind != GW_NODE_SPLICED && i < consumer->edge_count; i++) {
            for (uint32_t next = gw_node_edge(graph, node, i).node;
                 is_lifted(graph, next) && is_later(graph, next, node);
                 next = gw_node_edge(graph, next, 0).node) {
                if (!(graph->nodes.items[next].op_flags & GW_LIFTED_VIEW)) {
                    return true;
                }
            }
        }
    }
    return false;
}

/* Takes the node that the engine would run next. */
static uint32_t take_latest(const gw_graph *graph, uint32_t *ready, size_t *count) {
    size_t latest = 0;
    for (size_t i = 1; i < *count; i++) {
        latest = is_later(graph, ready[i], ready[latest]) ? i : latest;
    }
    const uint32_t node = ready[latest];
    ready[latest] = ready[--*count];
    return node;
}

/* Schedules the nodes in the reverse of the order in which the engine would run them. */
static int follow_engine(gw_graph *graph) {
    uint32_t *waiting = calloc(2 * graph->nodes.count, sizeof *waiting);
    GW_REQUIRE_MEMORY(waiting);
    uint32_t *ready = waiting + graph->nodes.count;
    size_t ready_count = 0;
    for (size_t i = 0; i < graph->schedule.count; i++) {
        const uint32_t node = graph->schedule.items[i].node;
        for (uint32_t j = 0; j < graph->nodes.items[node].edge_count; j++) {
            const uint32_t next = gw_node_edge(graph, node, j).node;
            if (is_lifted(graph, next)) {
                waiting[next]++;
            }
        }
    }
    for (uint32_t node = 0; node < graph->nodes.count; node++) {
        if (is_lifted(graph, node) && waiting[node] == 0) {
            ready[ready_count++] = node;
        }
    }
    for (size_t place = graph->schedule.count; ready_count > 0;) {
        const uint32_t node = take_latest(graph, ready, &ready_count);
        graph->schedule.items[--place].node = node;
        for (uint32_t j = 0; j < graph->nodes.items[node].edge_count; j++) {
            const uint32_t next = gw_node_edge(graph, node, j).node;
            if (is_lifted(graph, next) && --waiting[next] == 0) {
                ready[ready_count++] = next;
            }
        }
    }
    free(waiting);
    return 0;
}

/* The engine runs the newest ready node first, so the order of making decides the order in which
 * gradients are summed, and with it their bits. */
int gw_schedule_nodes(gw_graph *graph) {
    for (uint32_t i = 0; i < graph->nodes.count; i++) {
        const gw_node *node = &graph->nodes.items[i];
        if (node->kind == GW_NODE_LIFTED) {
            GW_APPEND(item, graph->schedule)
            *item = (gw_scheduled){node->order, node->sequence, i};
        }
    }
    if (graph->schedule.count > 1) {
        qsort(graph->schedule.items, graph->schedule.count, sizeof(gw_scheduled),
              compare_scheduled);
    }
    if (!crosses_threads(graph)) {
        return 0;
    }
    return graph->recorder != NULL ? gw_give_up_record(graph, "several threads made the graph")
                                   : follow_engine(graph);
}
