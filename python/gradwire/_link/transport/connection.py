"""Frames to and from one peer, over any transport. It knows nothing of what they carry."""

import collections
import contextlib
import math
import mmap
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from gradwire import _C
from gradwire._link.protocol import frames as protocol
from gradwire._link.protocol.frames import Body, Frame, TwoParts
from gradwire._link.transport.streams import Stream
from gradwire.errors import Error, LimitError, LinkError, LinkTimeout

if TYPE_CHECKING:
    from gradwire._link.transport.nccl import Lanes

T = TypeVar("T")

_connections: "weakref.WeakSet[Connection]" = weakref.WeakSet()


def _disown_after_fork() -> None:
    """A frame from a child, even a finalizer's, would land inside one of its parent's."""
    for connection in _connections:
        connection.disown()


os.register_at_fork(after_in_child=_disown_after_fork)


class Connection:
    """Any thread may send. Its user sees to it that one thread receives at a time."""

    def __init__(
        self, stream: Stream, peer: str, timeout: float, lanes: "Lanes | None" = None
    ) -> None:
        self.peer = peer
        self.timeout = timeout
        # These two come with the peer's HELLO.
        self.peer_timeout: float | None = None
        self.peer_max_size = 1 << 63
        self.said_goodbye = False
        self.last_heartbeat = -math.inf
        self._stream = stream
        self._lanes = lanes
        # No body is accepted before the handshake has ended.
        self._channel = _C.Channel(stream, stream.descriptor, timeout, 0)
        self._close_channel = weakref.finalize(self, self._channel.close)
        self._writing = threading.Lock()
        self._posted: collections.deque[tuple[int, int, int]] = collections.deque()
        # Text, because an exception would keep its frames and their tensors alive.
        self._ending: str | None = None
        self._send_failure: str | None = None
        _connections.add(self)

    @property
    def closed(self) -> bool:
        return self._ending is not None

    def accept_bodies(self, max_size: int) -> None:
        self._channel.set_max_body_size(max_size)

    def note_hello(self, fields: bytes) -> None:
        members = protocol.unpack_json(fields)
        versions, timeout, size = (members.get(key) for key in ("versions", "timeout", "max_size"))
        if not isinstance(versions, list) or not any(v in versions for v in protocol.VERSIONS):
            raise LinkError(
                f"one side speaks link protocol {protocol.VERSIONS}, and the other {versions}"
            )
        if not (isinstance(timeout, int | float) and 0 < timeout <= 1e9 and isinstance(size, int)):
            raise LinkError("the HELLO frame lacks a valid timeout or max_size")
        self.peer_timeout, self.peer_max_size = timeout, size

    def check_size(self, body: Body) -> None:
        size = len(body) if isinstance(body, bytes) else body.size
        if size > self.peer_max_size:
            raise LimitError(
                f"the message has {size} bytes, and the limits= of {self.peer} "
                f"allow {self.peer_max_size}"
            )

    def send(
        self, kind: int, number: int = 0, flags: int = 0, fields: bytes = b"", body: Body = b""
    ) -> None:
        if not isinstance(body, bytes) or len(body) > self.peer_max_size:
            self.check_size(body)
        if not self._writing.acquire(True, self.timeout):
            raise LinkTimeout(f"another thread kept the link to {self.peer} for {self.timeout:g} s")
        try:
            if self._posted:
                self._write_posted()
            self._write(kind, number, flags, fields, body)
        finally:
            self._writing.release()
        if self._posted:
            self._flush_posted()

    def post(self, kind: int, number: int = 0, flags: int = 0) -> None:
        """Sends a bare frame, now or right after the one being sent, and ignores failure.

        It is for finalizers, which can interrupt any code of any thread.
        """
        if self._ending is None and self._send_failure is None:
            self._posted.append((kind, number, flags))
            self._flush_posted()

    def _flush_posted(self) -> None:
        while self._posted and self._writing.acquire(blocking=False):
            try:
                self._write_posted()
            except Error:
                self._posted.clear()
            finally:
                self._writing.release()

    def _write_posted(self) -> None:
        while self._posted:
            self._write(*self._posted.popleft(), b"", b"")

    def _write(self, kind: int, number: int, flags: int, fields: bytes, body: Body) -> None:
        if failure := self._ending or self._send_failure:
            raise LinkError(failure)
        try:
            if isinstance(body, bytes):
                self._channel.send(kind, flags, number, fields, body)
            elif isinstance(body, TwoParts):
                assert self._lanes is not None
                self._lanes.send(body.memory)
                rows = b"".join(map(protocol.ROW.pack, body.rows))
                self._channel.send(protocol.DEVICE_MEMORY, 0, 0, rows, b"")
                self._channel.send(kind, flags, number, fields, bytes(body.message))
            else:
                self._channel.send(kind, flags, number, fields, body.size)
                body.write(self._channel)
        except LinkTimeout as error:
            raise self._broken_by(error) from None
        except LinkError as error:
            # What the peer sent before it left can still be read.
            self._send_failure = self._ending or f"{self.peer}: {error}"
            raise LinkError(self._send_failure) from None
        except BaseException as error:
            raise self._broken_by(error) from error.__cause__

    def receive(self, seconds: float) -> Frame | None:
        """The next frame for the layer above, or None if none begins in time."""
        if self._ending is not None:
            raise LinkError(self._ending)
        deadline = time.monotonic() + seconds
        while True:
            try:
                frame = self._channel.receive(seconds)
                if frame is None or protocol.GOODBYE < frame[0] < protocol.DEVICE_MEMORY:
                    return frame
                if frame[0] == protocol.DEVICE_MEMORY and self._lanes is not None:
                    return self._receive_two_parts(self._lanes, frame[3])
                if not self._absorb(frame):
                    return frame
            except BaseException as error:
                raise self._broken_by(error) from error.__cause__
            if (seconds := deadline - time.monotonic()) <= 0:
                return None

    def _receive_two_parts(self, lanes: "Lanes", fields: bytes) -> Frame:
        if len(fields) % protocol.ROW.size:
            raise LinkError("the fields of a DEVICE_MEMORY frame are not whole rows")
        rows = [row for (row,) in protocol.ROW.iter_unpack(fields)]
        memory, frame = lanes.receive(), self._channel.receive(self.timeout)
        if frame is None:
            raise LinkTimeout(f"the peer stopped sending for {self.timeout:g} s inside a message")
        body = frame[4]
        return (
            *frame[:4],
            TwoParts(self._read(body) if isinstance(body, int) else body, rows, memory),
        )

    def _read(self, size: int) -> mmap.mmap:
        # Its pages are taken as the bytes come, and not on the peer's word.
        body = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        self._channel.readinto(body)
        return body

    def _absorb(self, frame: Frame) -> bool:
        """Acts on a frame that is about the connection itself, and says whether it was."""
        kind = frame[0]
        if kind == protocol.GOODBYE:
            self.said_goodbye = True
            raise LinkError("the peer closed the link")
        if kind == protocol.HEARTBEAT:
            self.last_heartbeat = time.monotonic()
        return kind >= protocol.HEARTBEAT

    def read_body(self, frame: Frame, decode: Callable[..., T], *arguments: Any) -> T:
        """Returns `decode(source, *arguments)`. If that fails, the connection stays open."""
        body = frame[4]
        try:
            return decode(self._channel if isinstance(body, int) else body, *arguments)
        except BaseException as error:
            if isinstance(error, LinkError) or not isinstance(error, Exception):
                raise self._broken_by(error) from error.__cause__
            raise

    def detach(self, frame: Frame) -> Frame:
        """Reads the body of the frame just received, for it to be decoded later."""
        if not isinstance(frame[4], int):
            return frame
        try:
            body = self._read(frame[4])
        except BaseException as error:
            raise self._broken_by(error) from error.__cause__
        return (*frame[:4], body)

    def failed_by_peer(self, frame: Frame) -> LinkError:
        message = str(protocol.unpack_failure(frame[3], self.peer))
        self.abort(message)
        return LinkError(message)

    def note_aside(self, frame: Frame) -> None:
        """For a frame that its receiver does not act on. Over a process group, nobody waits for
        the peer's HELLO, so it comes by here."""
        if frame[0] != protocol.HELLO or self.peer_timeout is not None:
            raise self.violated(frame)
        try:
            self.note_hello(frame[3])
        except LinkError as error:
            raise self._broken_by(error) from None

    def violated(self, frame: Frame) -> BaseException:
        return self._broken_by(LinkError(f"it sent an unexpected frame of kind {frame[0]}"))

    def _broken_by(self, error: BaseException) -> BaseException:
        """Ends the connection, whose place in the stream is lost, and returns what to raise."""
        if not isinstance(error, Error):
            self.abort(f"the link to {self.peer} was closed by a {type(error).__name__}")
            return error
        message = self._ending or f"{self.peer}: {error}"
        self.abort(message)
        return type(error)(message)

    def abort(self, reason: str) -> None:
        if self._ending is None:
            self._ending = reason
            self._stream.abort()
        self._close_channel()

    def close(self, *, goodbye: bool = True) -> None:
        """Delivers what was sent, and ends the connection."""
        if self._ending is None:
            if goodbye:
                self.post(protocol.GOODBYE)
            self._ending = self._ending or f"the link to {self.peer} is closed"
        self._close_channel()

    def refuse(self, error: BaseException, **more: object) -> None:
        """Tells the peer why the connection ends, if it can be told."""
        with contextlib.suppress(Error):
            self.send(protocol.FAILURE, fields=protocol.pack_failure(error, **more))
        self.close(goodbye=False)

    def disown(self) -> None:
        self._ending = f"the link to {self.peer} belongs to the parent process"
        self._writing = threading.Lock()
        self._close_channel()
