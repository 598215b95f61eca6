#include "link/transport.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/uio.h>

/* Older macOS lacks this flag. Python ignores SIGPIPE unless a program has asked for it. */
#ifndef MSG_NOSIGNAL
#define MSG_NOSIGNAL 0
#endif

/* macOS refuses a call for 2 GiB or more, where Linux moves a part. */
#define LARGEST_CALL ((size_t)1 << 30)

static gw_status fail_with_errno(gw_error *error) {
    return GW_FAIL(error, GW_CLOSED, "the connection failed (%s)", strerror(errno));
}

static gw_status account(ssize_t result, size_t *moved, gw_error *error) {
    *moved = result > 0 ? (size_t)result : 0;
    return result >= 0 || errno == EAGAIN || errno == EINTR ? GW_OK : fail_with_errno(error);
}

static gw_status read_socket(void *context, gw_io_span target, bool wait, size_t *moved,
                             gw_error *error) {
    const size_t size = gw_min(target.size, LARGEST_CALL);
    const ssize_t result = recv(*(const int *)context, target.data, size, wait ? 0 : MSG_DONTWAIT);
    GW_FAIL_IF(result == 0, error, GW_CLOSED, "the connection was closed");
    return account(result, moved, error);
}

static gw_status write_socket(void *context, const gw_io_span spans[2], size_t *moved,
                              gw_error *error) {
    /* Only the second span can be large. */
    struct iovec parts[] = {{spans[0].data, spans[0].size},
                            {spans[1].data, gw_min(spans[1].size, LARGEST_CALL)}};
    const struct msghdr message = {.msg_iov = parts, .msg_iovlen = 2};
    return account(sendmsg(*(const int *)context, &message, MSG_DONTWAIT | MSG_NOSIGNAL), moved,
                   error);
}

static gw_status wait_for_socket(void *context, bool or_readable, gw_error *error) {
    struct pollfd watched = {*(const int *)context, or_readable ? POLLOUT | POLLIN : POLLOUT, 0};
    const bool failed = poll(&watched, 1, GW_TRANSPORT_SLICE_MS) < 0 && errno != EINTR;
    return failed ? fail_with_errno(error) : GW_OK;
}

gw_status gw_socket_transport(gw_transport *stream, int *descriptor, gw_error *error) {
    /* A blocking socket with a short timeout waits and reads in one system call. */
    const struct timeval slice = {.tv_usec = GW_TRANSPORT_SLICE_MS * 1000L};
    /* macOS waits for room to write in spite of MSG_DONTWAIT, so that wait is cut short. */
    const struct timeval moment = {.tv_usec = 1000};
    const int flags = fcntl(*descriptor, F_GETFL);
    if (flags < 0 || fcntl(*descriptor, F_SETFL, flags & ~O_NONBLOCK) < 0 ||
        setsockopt(*descriptor, SOL_SOCKET, SO_RCVTIMEO, &slice, sizeof slice) < 0 ||
        setsockopt(*descriptor, SOL_SOCKET, SO_SNDTIMEO, &moment, sizeof moment) < 0) {
        return fail_with_errno(error);
    }
    *stream = (gw_transport){descriptor, read_socket, write_socket, wait_for_socket, .sums = false};
    return GW_OK;
}
