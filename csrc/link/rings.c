#include "link/rings.h"

#if defined(__linux__)

#include <errno.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <linux/magic.h>
#include <poll.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <time.h>
#include <unistd.h>

enum {
    COUNTS_SIZE = 4096,
    SMALLEST_RING = 1 << 16,
    LARGEST_RING = 1 << 26,
    /* A count moves after each piece, so that the other side can start on it. */
    PIECE_SIZE = 1 << 16,
    /* In a long body, the peer is only a piece behind or ahead, which is quicker than a sleep. */
    SPINS = 1000,
    /* A writer that must read ahead cannot be woken for that, so it looks this often. */
    READ_AHEAD_MS = 2,
};

/* A ring has one for its writer, and then one for its reader. So each line of the cache has one
 * frequent writer. */
struct gw_ring_side {
    _Alignas(128) _Atomic uint32_t count; /* Of the bytes that it has moved. */
    _Atomic uint32_t sleeps;
};

_Static_assert(sizeof(gw_ring_side) == 128, "the layout is part of the protocol");

static size_t whole_size(uint32_t size) {
    return COUNTS_SIZE + (2 * (size_t)size);
}

int gw_rings_create(uint32_t size) {
    const int memory = memfd_create("gradwire", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (memory >= 0 &&
        (posix_fallocate(memory, 0, (off_t)whole_size(size)) != 0 ||
         fcntl(memory, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) < 0)) {
        (void)close(memory);
        return -1;
    }
    return memory;
}

/* A file that can shrink, or one of huge pages that can run out, gives SIGBUS. */
static uint32_t safe_ring_size(int memory) {
    const int seals = fcntl(memory, F_GET_SEALS);
    struct statfs system;
    struct stat file;
    if (seals < 0 || !(seals & F_SEAL_SHRINK) || fstatfs(memory, &system) < 0 ||
        system.f_type != TMPFS_MAGIC || fstat(memory, &file) < 0) {
        return 0;
    }
    for (uint32_t size = SMALLEST_RING; size <= LARGEST_RING; size *= 2) {
        if ((size_t)file.st_size == whole_size(size)) {
            return size;
        }
    }
    return 0;
}

static void wake_peer(const gw_rings *rings, gw_ring *ring) {
    if (ring == &rings->in) {
        (void)syscall(SYS_futex, &ring->own->count, FUTEX_WAKE, 1, NULL, NULL, 0);
    } else {
        /* If the socket's buffer is full, a wake-up is already pending. If the socket has failed,
         * the next write finds that out. */
        (void)send(rings->socket, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
    }
}

/* Copies as much of the span as it can without waiting, out of the inbound ring or into the
 * outbound one. */
static gw_status move(gw_rings *rings, gw_ring *ring, gw_io_span span, size_t *moved,
                      gw_error *error) {
    const bool writes = ring == &rings->out;
    /* A reader may go as far as its peer has, and a writer one ring further. */
    const uint32_t lead = writes ? rings->size : 0;
    for (*moved = 0; *moved < span.size;) {
        const uint32_t available = atomic_load(&ring->peer->count) + lead - ring->position;
        GW_FAIL_IF(available > rings->size, error, GW_CLOSED,
                   "the peer has corrupted the shared memory");
        if (available == 0) {
            break;
        }
        const size_t offset = ring->position & (rings->size - 1);
        const size_t most = gw_min(rings->size - offset, PIECE_SIZE);
        const size_t piece = gw_min(gw_min(span.size - *moved, available), most);
        uint8_t *shared = ring->bytes + offset;
        uint8_t *own = span.data + *moved;
        gw_copy_summed(writes ? shared : own, writes ? own : shared, piece, span.checksum);
        *moved += piece;
        ring->position += (uint32_t)piece;
        atomic_store(&ring->own->count, ring->position);
        if (atomic_load(&ring->peer->sleeps) && atomic_exchange(&ring->peer->sleeps, 0)) {
            wake_peer(rings, ring);
        }
    }
    return GW_OK;
}

/* Reading. */

static bool is_empty(const gw_ring *ring) {
    return atomic_load(&ring->peer->count) == ring->position;
}

/* Returns whether the peer is still there. The socket's own timeout bounds the wait. */
static bool listen_for_bytes(gw_rings *rings, bool wait) {
    gw_ring *ring = &rings->in;
    for (int spins = wait && rings->is_in_long_body ? SPINS : 0; spins > 0 && is_empty(ring);
         spins--) {
        (void)sched_yield();
    }
    if (wait) {
        atomic_store(&ring->own->sleeps, 1);
    }
    uint8_t wake_ups[64];
    const ssize_t count =
        is_empty(ring) ? recv(rings->socket, wake_ups, sizeof wake_ups, wait ? 0 : MSG_DONTWAIT)
                       : 1;
    const bool is_there = count > 0 || (count < 0 && (errno == EAGAIN || errno == EINTR));
    if (wait) {
        atomic_store(&ring->own->sleeps, 0);
    }
    return is_there;
}

static gw_status read_ring(void *context, gw_io_span target, bool wait, size_t *moved,
                           gw_error *error) {
    gw_rings *rings = context;
    const bool is_there = !is_empty(&rings->in) || listen_for_bytes(rings, wait);
    /* What the peer wrote before it left can still be read. */
    GW_TRY(move(rings, &rings->in, target, moved, error));
    rings->is_in_long_body = *moved >= PIECE_SIZE;
    return *moved > 0 || is_there ? GW_OK : GW_FAIL(error, GW_CLOSED, "the connection was closed");
}

/* Writing. */

static gw_status write_ring(void *context, const gw_io_span spans[2], size_t *moved,
                            gw_error *error) {
    gw_rings *rings = context;
    struct pollfd watched = {.fd = rings->socket, .events = POLLRDHUP};
    GW_FAIL_IF(poll(&watched, 1, 0) > 0, error, GW_CLOSED, "the connection was closed");
    GW_TRY(move(rings, &rings->out, spans[0], moved, error));
    if (*moved == spans[0].size) {
        GW_TRY(move(rings, &rings->out, spans[1], moved, error));
        *moved += spans[0].size;
    }
    return GW_OK;
}

static gw_status wait_for_room(void *context, bool or_readable, gw_error *error) {
    (void)error;
    gw_rings *rings = context;
    const uint32_t when_full = rings->out.position - rings->size;
    for (int spins = SPINS; spins > 0; spins--) {
        if (atomic_load(&rings->out.peer->count) != when_full) {
            return GW_OK;
        }
        (void)sched_yield();
    }
    const struct timespec slice = {
        .tv_nsec = (or_readable ? READ_AHEAD_MS : GW_TRANSPORT_SLICE_MS) * 1000000L};
    atomic_store(&rings->out.own->sleeps, 1);
    (void)syscall(SYS_futex, &rings->out.peer->count, FUTEX_WAIT, when_full, &slice, NULL, 0);
    return GW_OK;
}

/* Opening and closing. */

bool gw_rings_open(gw_rings *rings, int memory, int socket, bool is_creator) {
    const uint32_t size = safe_ring_size(memory);
    void *mapping = size == 0 ? MAP_FAILED
                              : mmap(NULL, whole_size(size), PROT_READ | PROT_WRITE,
                                     MAP_SHARED | MAP_POPULATE, memory, 0);
    if (mapping == MAP_FAILED) {
        return false;
    }
    /* The creator writes to the first ring, and reads from the second. */
    gw_ring_side *in = (gw_ring_side *)mapping + (is_creator ? 2 : 0);
    gw_ring_side *out = (gw_ring_side *)mapping + (is_creator ? 0 : 2);
    uint8_t *bytes = (uint8_t *)mapping + COUNTS_SIZE;
    *rings = (gw_rings){.mapping = mapping, .size = size, .socket = socket};
    rings->in = (gw_ring){.own = in + 1, .peer = in, .bytes = bytes + (is_creator ? size : 0)};
    rings->out = (gw_ring){.own = out, .peer = out + 1, .bytes = bytes + (is_creator ? 0 : size)};
    rings->transport = (gw_transport){rings, read_ring, write_ring, wait_for_room, .sums = true};
    return true;
}

void gw_rings_close(gw_rings *rings) {
    if (rings->mapping != NULL) {
        (void)munmap(rings->mapping, whole_size(rings->size));
        rings->mapping = NULL;
    }
}

#else

int gw_rings_create(uint32_t size) {
    (void)size;
    return -1;
}

bool gw_rings_open(gw_rings *rings, int memory, int socket, bool is_creator) {
    (void)rings, (void)memory, (void)socket, (void)is_creator;
    return false;
}

void gw_rings_close(gw_rings *rings) {
    (void)rings;
}

#endif
