"""Frames to and from one peer, over any transport. It knows nothing of what they carry."""

import collections
import contextlib
import mmap
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from gradwire import _C
from gradwire.errors import Error, LimitError, LinkError, LinkTimeout
from gradwire.link import protocol
from gradwire.link.protocol import Frame
from gradwire.link.streams import Stream

T = TypeVar("T")

Source = bytes | mmap.mmap | _C.Channel


class StreamedBody(Protocol):
    """A body too large to be worth copying into one piece."""

    @property
    def size(self) -> int: ...

    def write(self, file: _C.Channel, /) -> None: ...


Body = bytes | StreamedBody

_connections: "weakref.WeakSet[Connection]" = weakref.WeakSet()


def _disown_after_fork() -> None:
    """A frame from a child, even a finalizer's, would land inside one of its parent's."""
    for connection in _connections:
        connection.disown()


os.register_at_fork(after_in_child=_disown_after_fork)


class Connection:
    """Any thread may send. Its user sees to it that one thread receives at a time."""

    def __init__(self, stream: Stream, peer: str, timeout: float) -> None:
        self.peer = peer
        self.timeout = timeout
        # These two come with the peer's HELLO.
        self.peer_timeout: float | None = None
        self.peer_max_size = 1 << 63
        self.said_goodbye = False
        self._stream = stream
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

    def note_hello(self, members: dict[str, Any]) -> None:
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
        self.check_size(body)
        if not self._writing.acquire(timeout=self.timeout):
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
                if frame is None or protocol.GOODBYE < frame[0] < protocol.FIRST_OPTIONAL:
                    return frame
                if not self._absorb(frame):
                    return frame
            except BaseException as error:
                raise self._broken_by(error) from error.__cause__
            if (seconds := deadline - time.monotonic()) <= 0:
                return None

    def _absorb(self, frame: Frame) -> bool:
        """Acts on a frame that is about the connection itself, and says whether it was."""
        kind, _, _, fields, _ = frame
        if kind == protocol.GOODBYE:
            self.said_goodbye = True
            raise LinkError("the peer closed the link")
        if kind == protocol.HELLO and self.peer_timeout is None:
            self.note_hello(protocol.unpack_json(fields))
            return False
        return kind > protocol.HEARTBEAT

    def read_body(self, frame: Frame, decode: Callable[[Source], T]) -> T:
        """Decodes the body of a frame. A body that fails to decode leaves the connection open."""
        body = frame[4]
        try:
            return decode(self._channel if isinstance(body, int) else body)
        except BaseException as error:
            if isinstance(error, LinkError) or not isinstance(error, Exception):
                raise self._broken_by(error) from error.__cause__
            raise

    def detach(self, frame: Frame) -> Frame:
        """Reads the body of the frame just received, for it to be decoded later."""
        if not isinstance(frame[4], int):
            return frame
        try:
            # Its pages are taken as the bytes come, and not on the peer's word.
            body = mmap.mmap(-1, frame[4], access=mmap.ACCESS_COPY)
            self._channel.readinto(body)
        except BaseException as error:
            raise self._broken_by(error) from error.__cause__
        return (*frame[:4], body)

    def failed_by_peer(self, frame: Frame) -> LinkError:
        message = str(protocol.unpack_failure(frame[3], self.peer))
        self.abort(message)
        return LinkError(message)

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
