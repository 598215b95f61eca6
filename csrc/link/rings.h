/* A stream between two processes of one host, through a ring of shared memory for each direction.
 *
 * Bytes are copied in by their sender and out by their receiver, both at once, and are parsed only
 * after that. So nothing that a peer does to the memory can change what has been received. Of what
 * else it holds, each side reads only the peer's two counts, and refuses any that cannot be.
 *
 * The connection's socket stays. It tells of the peer's end, and a byte on it wakes a reader that
 * has gone to sleep. A writer that finds its ring full sleeps on a futex. Only Linux has this. */
#pragma once

#include "link/transport.h"

typedef struct gw_ring_side gw_ring_side;

typedef struct {
    gw_ring_side *own;  /* Shared. */
    gw_ring_side *peer; /* Shared. */
    uint8_t *bytes;     /* Shared. */
    uint32_t position;  /* This side's own count of the bytes that it has moved, modulo 2^32. */
} gw_ring;

typedef struct {
    void *mapping; /* NULL until they are opened. */
    uint32_t size; /* Of each ring: a power of two. */
    int socket;
    gw_ring in;
    gw_ring out;
    bool is_in_long_body;
    gw_transport
        transport; /* It points to this struct, which must therefore not move once opened. */
} gw_rings;

/* Returns the descriptor of new memory with two rings of this size, all of it allocated, or -1. */
int gw_rings_create(uint32_t size);

/* Maps such memory, unless its owner could make a touch of it fault. The two sides differ in
 * `is_creator`. The caller keeps both descriptors, and the socket's must outlive the rings. */
bool gw_rings_open(gw_rings *rings, int memory, int socket, bool is_creator);

void gw_rings_close(gw_rings *rings);
