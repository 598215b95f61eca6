"""Makes links over sockets, from either end."""

import contextlib
import functools
import queue
import threading
import weakref
from collections.abc import Callable
from typing import Any, Unpack

from gradwire._links.link import Link
from gradwire._transport import handshake, sockets
from gradwire._transport.address import Address, AddressLike, parse_address
from gradwire._transport.connection import Connection
from gradwire._transport.settings import Options, Settings, make_settings
from gradwire.errors import LinkError, LinkTimeout


class _Backlog:
    """The peers that have been greeted, and wait for `accept`."""

    def __init__(self, most: int) -> None:
        self.ready: queue.SimpleQueue[Connection | None] = queue.SimpleQueue()
        self._admitted: weakref.WeakSet[Connection] = weakref.WeakSet()
        self._lock = threading.RLock()  # A finalizer closes, on any thread.
        self._most, self._closed = most, False

    def admit(self, connection: Connection, let_in: Callable[[], None], _: float) -> Any:
        with self._lock:
            if sum(not other.closed for other in self._admitted) >= self._most:
                raise handshake.Busy(f"it has {self._most} connections, all that its limits= allow")
            self._admitted.add(connection)
        let_in()
        return functools.partial(self._enqueue, connection)

    def _enqueue(self, connection: Connection) -> None:
        """Once it is in the queue it may be accepted, and must outlast the listener."""
        with self._lock:
            if not self._closed:
                return self.ready.put(connection)
        connection.abort("the listener is closed")

    def close(self, acceptor: sockets.Acceptor) -> None:
        acceptor.close()
        with self._lock:
            self._closed = True
        with contextlib.suppress(queue.Empty):
            while connection := self.ready.get_nowait():
                connection.abort("the listener is closed")
        self.ready.put(None)


class Listener(contextlib.AbstractContextManager["Listener"]):
    """Accepts links. `address` is where, with the port filled in if it was 0."""

    def __init__(self, address: Address, settings: Settings) -> None:
        self._backlog = _Backlog(settings.limits.connections)
        acceptor = sockets.Acceptor(address, settings, handshake.LINK, self._backlog.admit)
        self.address, self._settings = str(acceptor.address), settings
        self._close = weakref.finalize(self, self._backlog.close, acceptor)

    def accept(self, *, timeout: float | None = None) -> Link:
        """The link to the next peer. After a LinkTimeout, the call may be repeated."""
        seconds = self._settings.seconds(timeout)
        try:
            connection = self._backlog.ready.get(timeout=seconds)
        except queue.Empty:
            raise LinkTimeout(f"nobody connected to {self.address} in {seconds:g} s") from None
        if connection is None:
            self._backlog.ready.put(None)
            raise LinkError(f"the listener on {self.address} is closed")
        return Link(connection, self._settings)

    def close(self) -> None:
        """Stops listening. The links that were accepted stay open."""
        self._close()

    def __exit__(self, *exception: object) -> None:
        self.close()


def connect(address: AddressLike, **options: Unpack[Options]) -> Link:
    """Connects to a `listen`, retrying until the timeout."""
    settings, target = make_settings(**options), parse_address(address)
    attempt = functools.partial(sockets.open_connection, target, settings, handshake.LINK)
    return Link(sockets.keep_trying(attempt, target, settings), settings)


def listen(address: AddressLike = 0, **options: Unpack[Options]) -> Listener:
    """Listens for `connect`s. A bare port is on loopback, and port 0 is any free one."""
    return Listener(parse_address(address), make_settings(**options))
