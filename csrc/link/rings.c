#include "link/rings.h"

#if defined(__linux__)

#include "kernels/kernels.h"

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

/* Each line of the cache has one frequent writer. */
struct gw_ring_counts {
    _Alignas(128) _Atomic uint32_t written;
    _Atomic uint32_t writer_sleeps;
    _Alignas(128) _Atomic uint32_t read;
    _Atomic uint32_t reader_sleeps;
};

_Static_assert(sizeof(gw_ring_counts) == 256, "the layout is part of the protocol");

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

bool gw_rings_open(gw_rings *rings, int memory, int socket, bool is_creator) {
    const uint32_t size = safe_ring_size(memory);
    void *mapping = size == 0 ? MAP_FAILED
                              : mmap(NULL, whole_size(size), PROT_READ | PROT_WRITE,
                                     MAP_SHARED | MAP_POPULATE, memory, 0);
    if (mapping == MAP_FAILED) {
        return false;
    }
    const gw_ring both[] = {
        {.counts = mapping, .bytes = (uint8_t *)mapping + COUNTS_SIZE},
        {.counts = (gw_ring_counts *)mapping + 1, .bytes = (uint8_t *)mapping + COUNTS_SIZE + size},
    };
    *rings = (gw_rings){.mapping = mapping,
                        .size = size,
                        .socket = socket,
                        .in = both[is_creator],
                        .out = both[!is_creator]};
    return true;
}

void gw_rings_close(gw_rings *rings) {
    if (rings->mapping != NULL) {
        (void)munmap(rings->mapping, whole_size(rings->size));
        rings->mapping = NULL;
    }
}

static gw_status refuse_counts(gw_error *error) {
    return GW_FAIL(error, GW_CLOSED, "the peer has corrupted the shared memory");
}

/* How much of `size` bytes to move next, with `available` to be had. */
static size_t next_piece(const gw_rings *rings, const gw_ring *ring, size_t size,
                         size_t available) {
    const size_t before_end = rings->size - (ring->position & (rings->size - 1));
    return gw_min(gw_min(size, available), gw_min(before_end, PIECE_SIZE));
}

static bool was_asleep(_Atomic uint32_t *sleeps) {
    return atomic_load(sleeps) != 0 && atomic_exchange(sleeps, 0) != 0;
}

static void copy(void *target, const void *source, size_t size, uint32_t *checksum) {
    if (checksum == NULL) {
        memcpy(target, source, size);
    } else {
        *checksum = gw_copy_crc32c(*checksum, target, source, size);
    }
}

/* Reading. */

static gw_status take(gw_rings *rings, uint8_t *target, size_t size, uint32_t *checksum,
                      size_t *moved, gw_error *error) {
    gw_ring *ring = &rings->in;
    for (*moved = 0; *moved < size;) {
        const uint32_t available = atomic_load(&ring->counts->written) - ring->position;
        if (available > rings->size) {
            return refuse_counts(error);
        }
        if (available == 0) {
            break;
        }
        const size_t piece = next_piece(rings, ring, size - *moved, available);
        copy(target + *moved, ring->bytes + (ring->position & (rings->size - 1)), piece, checksum);
        *moved += piece;
        ring->position += (uint32_t)piece;
        rings->is_in_long_body = piece == PIECE_SIZE || *moved > PIECE_SIZE;
        atomic_store(&ring->counts->read, ring->position);
        if (was_asleep(&ring->counts->writer_sleeps)) {
            (void)syscall(SYS_futex, &ring->counts->read, FUTEX_WAKE, 1, NULL, NULL, 0);
        }
    }
    return GW_OK;
}

static bool is_empty(const gw_ring *ring) {
    return atomic_load(&ring->counts->written) == ring->position;
}

/* Returns whether the peer is still there. The socket's own timeout bounds the wait. */
static bool listen_for_bytes(gw_rings *rings, bool wait) {
    gw_ring *ring = &rings->in;
    for (int spins = wait && rings->is_in_long_body ? SPINS : 0; spins > 0 && is_empty(ring);
         spins--) {
        (void)sched_yield();
    }
    rings->is_in_long_body = false;
    if (wait) {
        atomic_store(&ring->counts->reader_sleeps, 1);
    }
    uint8_t wake_ups[64];
    const ssize_t count =
        is_empty(ring) ? recv(rings->socket, wake_ups, sizeof wake_ups, wait ? 0 : MSG_DONTWAIT)
                       : 1;
    const bool is_there = count > 0 || (count < 0 && (errno == EAGAIN || errno == EINTR));
    if (wait) {
        atomic_store(&ring->counts->reader_sleeps, 0);
    }
    return is_there;
}

static gw_status read_some(gw_rings *rings, void *target, size_t size, bool wait,
                           uint32_t *checksum, size_t *moved, gw_error *error) {
    const bool is_there = !is_empty(&rings->in) || listen_for_bytes(rings, wait);
    /* What the peer wrote before it left can still be read. */
    GW_TRY(take(rings, target, size, checksum, moved, error));
    return *moved > 0 || is_there ? GW_OK : GW_FAIL(error, GW_CLOSED, "the connection was closed");
}

static gw_status read_ring(void *context, void *target, size_t size, bool wait, size_t *moved,
                           gw_error *error) {
    return read_some(context, target, size, wait, NULL, moved, error);
}

static gw_status read_summed(void *context, void *target, size_t size, uint32_t *checksum,
                             size_t *moved, gw_error *error) {
    return read_some(context, target, size, true, checksum, moved, error);
}

/* Writing. */

static gw_status put(gw_rings *rings, const struct iovec *span, uint32_t *checksum, size_t *moved,
                     gw_error *error) {
    gw_ring *ring = &rings->out;
    for (*moved = 0; *moved < span->iov_len;) {
        const uint32_t used = ring->position - atomic_load(&ring->counts->read);
        if (used > rings->size) {
            return refuse_counts(error);
        }
        if (used == rings->size) {
            break;
        }
        const size_t piece = next_piece(rings, ring, span->iov_len - *moved, rings->size - used);
        copy(ring->bytes + (ring->position & (rings->size - 1)),
             (const uint8_t *)span->iov_base + *moved, piece, checksum);
        *moved += piece;
        ring->position += (uint32_t)piece;
        atomic_store(&ring->counts->written, ring->position);
        if (was_asleep(&ring->counts->reader_sleeps)) {
            /* If the socket's buffer is full, a wake-up is already pending. If the socket has
             * failed, the next write finds that out. */
            (void)send(rings->socket, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
        }
    }
    return GW_OK;
}

static gw_status write_some(gw_rings *rings, const struct iovec *spans, size_t count,
                            uint32_t *checksum, size_t *moved, gw_error *error) {
    struct pollfd watched = {.fd = rings->socket, .events = POLLRDHUP};
    *moved = 0;
    if (poll(&watched, 1, 0) > 0) {
        return GW_FAIL(error, GW_CLOSED, "the connection was closed");
    }
    for (size_t i = 0, part = 0; i < count && (i == 0 || part == spans[i - 1].iov_len); i++) {
        GW_TRY(put(rings, &spans[i], checksum, &part, error));
        *moved += part;
    }
    return GW_OK;
}

static gw_status write_ring(void *context, struct iovec *spans, size_t count, size_t *moved,
                            gw_error *error) {
    return write_some(context, spans, count, NULL, moved, error);
}

static gw_status write_summed(void *context, void *source, size_t size, uint32_t *checksum,
                              size_t *moved, gw_error *error) {
    return write_some(context, &(struct iovec){source, size}, 1, checksum, moved, error);
}

static gw_status wait_for_room(void *context, bool or_readable, gw_error *error) {
    (void)error;
    gw_rings *rings = context;
    gw_ring_counts *counts = rings->out.counts;
    const uint32_t when_full = rings->out.position - rings->size;
    for (int spins = SPINS; spins > 0; spins--) {
        if (atomic_load(&counts->read) != when_full) {
            return GW_OK;
        }
        (void)sched_yield();
    }
    const struct timespec slice = {
        .tv_nsec = (or_readable ? READ_AHEAD_MS : GW_TRANSPORT_SLICE_MS) * 1000000L};
    atomic_store(&counts->writer_sleeps, 1);
    (void)syscall(SYS_futex, &counts->read, FUTEX_WAIT, when_full, &slice, NULL, 0);
    return GW_OK;
}

gw_transport gw_rings_transport(gw_rings *rings) {
    return (gw_transport){rings, read_ring, write_ring, wait_for_room, read_summed, write_summed};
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

gw_transport gw_rings_transport(gw_rings *rings) {
    return (gw_transport){.context = rings};
}

void gw_rings_close(gw_rings *rings) {
    (void)rings;
}

#endif
