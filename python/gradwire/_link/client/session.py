"""A client's connection to a server: one request at a time, and signs of life between them."""

import contextlib
import functools
import itertools
import threading
import time
import weakref
from collections.abc import Callable
from typing import TypeVar

from gradwire._link.protocol import frames as protocol
from gradwire._link.protocol.frames import Body, Frame
from gradwire._link.transport import handshake
from gradwire._link.transport.connection import Connection
from gradwire.errors import Error, LinkTimeout

T = TypeVar("T")

_SHORTEST_PAUSE = 0.01


def _keep_beating(reference: "weakref.ref[Session]", done: threading.Event) -> None:
    """Lets the server tell a slow or idle client, whose graphs it keeps, from a frozen one."""
    pause = _SHORTEST_PAUSE
    while not done.wait(pause):
        session = reference()
        if session is None or session.connection.closed:
            return
        pause = session.beat()
        del session


class Session:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.numbers = itertools.count(1)
        self._lock = threading.Lock()
        self._last_beat = time.monotonic()
        done = threading.Event()
        weakref.finalize(self, done.set)
        beating = functools.partial(_keep_beating, weakref.ref(self), done)
        threading.Thread(target=beating, name="gradwire-heartbeat", daemon=True).start()

    def beat(self) -> float:
        """Sends a heartbeat if one is due, and returns the seconds until it should be called again.

        The server's timeout comes with its HELLO, which over a process group may be yet to come.
        """
        connection = self.connection
        if connection.peer_timeout is None:
            with self._lock, contextlib.suppress(Error):
                if connection.peer_timeout is None and (frame := connection.receive(0.0)):
                    connection.note_aside(frame)
            return _SHORTEST_PAUSE
        interval = max(connection.peer_timeout / 4, _SHORTEST_PAUSE)
        if (left := self._last_beat + interval - time.monotonic()) > 0:
            return left
        connection.post(protocol.HEARTBEAT)
        self._last_beat = time.monotonic()
        return interval

    def request(
        self,
        kind: int,
        number: int,
        flags: int,
        fields: bytes,
        body: Body,
        accept: Callable[[Frame], T],
    ) -> T:
        """Returns what `accept` makes of the reply. Only an error of the server's own leaves the
        connection open: after any other, a late reply could be taken for the next one."""
        connection = self.connection
        if not self._lock.acquire(timeout=connection.timeout):
            raise LinkTimeout(f"another thread kept {connection.peer} for {connection.timeout:g} s")
        try:
            frame = self._exchange(kind, number, flags, fields, body)
            if frame[0] == protocol.FAILURE:
                raise protocol.unpack_failure(frame[3], connection.peer)
            return accept(frame)
        finally:
            self._lock.release()

    def _exchange(self, kind: int, number: int, flags: int, fields: bytes, body: Body) -> Frame:
        connection = self.connection
        if connection.peer_timeout is None:
            handshake.expect(connection, protocol.HELLO, time.monotonic() + connection.timeout)
        connection.check_size(body)
        try:
            connection.send(kind, number, flags, fields, body)
            frame = connection.receive(connection.timeout)
            if frame is None:
                raise LinkTimeout(f"{connection.peer} did not answer in {connection.timeout:g} s")
            if frame[0] == protocol.FAILURE and frame[2] == 0:
                raise connection.failed_by_peer(frame)
            if frame[0] not in (protocol.REPLY, protocol.FAILURE) or frame[2] != number:
                raise connection.violated(frame)
        except BaseException as error:
            connection.abort(f"the connection was lost to {type(error).__name__}: {error}")
            raise
        return frame
