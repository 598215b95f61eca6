"""The byte streams of sockets, plain and under TLS. `_C.Channel` frames them."""

import contextlib
import fcntl
import os
import select
import socket
import ssl
import struct
import sys
import termios
import threading
import time
from typing import Protocol

# The most that is handed to TLS in one call: it holds the lock that reading needs too.
_TLS_PIECE = 256 * 1024
_SO_NWRITE = 0x1024  # From macOS's <sys/socket.h>. Python does not export it.


def _unsent_bytes(connected: socket.socket) -> int:
    """Those that the peer has not acknowledged."""
    if sys.platform == "darwin":
        return connected.getsockopt(socket.SOL_SOCKET, _SO_NWRITE)
    return int.from_bytes(fcntl.ioctl(connected, termios.TIOCOUTQ, bytes(4)), sys.byteorder)


class Stream(Protocol):
    """What a connection needs of any transport.

    With `descriptor` at -1, it must also be a `_contract.PythonStream`.
    """

    descriptor: int

    def deliver(self) -> int:
        """Waits until the peer has what was written, and returns how many bytes it left without.

        It is a TimeoutError if the peer takes none for the timeout.
        """

    def sleep_when_idle(self, seconds: float) -> None:
        """Lets a wait to read last this long before it looks at signals and deadlines."""

    def abort(self) -> None:
        """Gives up on undelivered bytes and lets the peer know. Safe from any thread."""

    def close(self) -> None:
        """Delivers what it can, unless aborted, and frees everything."""


def deliver_and_abort(stream: Stream) -> None:
    try:
        with contextlib.suppress(TimeoutError):
            stream.deliver()
    finally:
        stream.abort()


def shut_down(connected: socket.socket) -> None:
    """Below any TLS, whose state another thread may be using."""
    with contextlib.suppress(OSError):
        socket.socket.shutdown(connected, socket.SHUT_RDWR)


class SocketStream:
    def __init__(self, connected: socket.socket, timeout: float) -> None:
        self.descriptor = connected.fileno()
        self.socket = connected
        self._linger = timeout if connected.family != socket.AF_UNIX else 0.0
        self._process = os.getpid()

    def sleep_when_idle(self, seconds: float) -> None:
        interval = struct.pack("ll", *divmod(int(seconds * 1e6) + 1, 1_000_000))
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, interval)

    def abort(self) -> None:
        self._linger = 0.0
        shut_down(self.socket)

    def close(self) -> None:
        # Forked children, such as a DataLoader's, share the socket. They must not end it, nor
        # keep it open once this process is done with it.
        with self.socket:
            if self._process == os.getpid():
                deliver_and_abort(self)

    def deliver(self) -> int:
        """TCP drops unsent bytes if more come in after a close. A Unix socket has none."""
        if not self._linger:
            return 0
        least, deadline = 1 << 63, 0.0
        failure = select.poll()
        failure.register(self.socket, select.POLLHUP)
        while True:
            unsent = _unsent_bytes(self.socket)
            if unsent == 0 or failure.poll(1):
                return _unsent_bytes(self.socket)
            if unsent < least:
                least, deadline = unsent, time.monotonic() + self._linger
            elif time.monotonic() >= deadline:
                raise TimeoutError


class TlsStream(SocketStream):
    """OpenSSL allows one call at a time on a connection, so waits happen outside it."""

    def __init__(self, connected: ssl.SSLSocket, timeout: float) -> None:
        super().__init__(connected, timeout)
        connected.setblocking(False)
        self.descriptor = -1
        self._tls = connected
        # A finalizer may write while its own thread is between two calls.
        self._lock = threading.RLock()
        self._idle_seconds = 0.0

    def sleep_when_idle(self, seconds: float) -> None:
        self._idle_seconds = seconds

    def read(self, target: memoryview) -> int:
        moved = 0
        with self._lock, contextlib.suppress(ssl.SSLWantReadError, ssl.SSLWantWriteError):
            moved = self._tls.recv_into(target[:_TLS_PIECE])
            if moved == 0:
                raise ConnectionError("the connection was closed")
        return moved

    def write(self, source: memoryview) -> int:
        with self._lock, contextlib.suppress(ssl.SSLWantReadError, ssl.SSLWantWriteError):
            return self._tls.send(source[:_TLS_PIECE])
        return 0

    def wait(self, readable: bool, writable: bool, seconds: float) -> None:
        watched = select.poll()
        watched.register(self._tls, select.POLLIN * readable | select.POLLOUT * writable)
        watched.poll(1000 * (seconds if writable else max(seconds, self._idle_seconds)))
