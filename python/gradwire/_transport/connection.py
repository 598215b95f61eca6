"""Frames to and from one peer, over any transport. It knows nothing of what they carry."""

import collections
import contextlib
import mmap
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from gradwire import _C
from gradwire._transport import frames
from gradwire._transport.frames import Body, Frame, Kind, TwoParts
from gradwire._transport.streams import Stream
from gradwire.errors import Error, LimitError, LinkError, LinkTimeout

if TYPE_CHECKING:
    from gradwire._transport.nccl import NcclTransport

T = TypeVar("T")

# More than a frame's header and what TLS adds to it.
_FRAME_OVERHEAD = 64
# The kinds between these two need nothing of the connection, which is true of most frames.
_GOODBYE, _TENSOR_BYTES = int(Kind.GOODBYE), int(Kind.TENSOR_BYTES)
_MESSAGE, _HEARTBEAT = int(Kind.MESSAGE), int(Kind.HEARTBEAT)

_connections: "weakref.WeakSet[Connection]" = weakref.WeakSet()


def _disown_after_fork() -> None:
    """A frame from a child, even a finalizer's, would land inside one of its parent's."""
    for connection in _connections:
        connection.disown()


os.register_at_fork(after_in_child=_disown_after_fork)


class Connection:
    """Any thread may send. Its user sees to it that one thread receives at a time."""

    def __init__(
        self, stream: Stream, peer: str, timeout: float, tensors: "NcclTransport | None" = None
    ) -> None:
        self.stream, self.peer, self.timeout = stream, peer, timeout
        # These two come with the peer's HELLO.
        self.peer_timeout: float | None = None
        self.peer_max_size = 1 << 63
        self.goodbye: Frame | None = None
        # It moves the values of tensors from GPU to GPU. Without it, they go in the stream.
        self._tensors = tensors
        # No body is accepted before the handshake has ended.
        self.channel = _C.Channel(stream, stream.descriptor, timeout)
        self._close_channel = weakref.finalize(self, self.channel.close)
        self._writing = threading.Lock()
        self._posted: collections.deque[tuple[int, int, int]] = collections.deque()
        self._bytes_after_message = 1 << 63
        # Text, because an exception would keep its frames and their tensors alive.
        self._ending: str | None = None
        self._send_failure: str | None = None
        _connections.add(self)

    @property
    def closed(self) -> bool:
        return self._ending is not None

    def open_rings(self, memory: int, is_creator: bool) -> bool:
        """Whether this side could go on through this shared memory. `use_rings` decides."""
        return self.channel.open_rings(memory, is_creator)

    def note_hello(self, fields: bytes) -> None:
        members = frames.unpack_json(fields)
        versions, timeout, size = (members.get(key) for key in ("versions", "timeout", "max_size"))
        if not isinstance(versions, list) or frames.VERSION not in versions:
            raise LinkError(
                f"one side speaks link protocol {[frames.VERSION]}, and the other {versions}: "
                "install the same release of gradwire on both"
            )
        if not (isinstance(timeout, int | float) and 0 < timeout <= 1e9 and isinstance(size, int)):
            raise LinkError("the HELLO frame lacks a valid timeout or max_size")
        self.peer_timeout, self.peer_max_size = timeout, size

    def check_size(self, body: Body) -> int:
        if (size := frames.size_of(body)) > (most := self.peer_max_size):
            raise LimitError(
                f"the message has {size} bytes, and {self.peer}'s limits= allow {most}"
            )
        return size

    def send(
        self, kind: int, number: int = 0, flags: int = 0, fields: bytes = b"", body: Body = b""
    ) -> None:
        if type(body) is not bytes or (size := len(body)) > self.peer_max_size:
            size = self.check_size(body)
        if not self._writing.acquire(True, self.timeout):
            raise LinkTimeout(f"another thread kept the link to {self.peer} for {self.timeout:g} s")
        try:
            self._write(kind, number, flags, fields, body)
            sent = self._bytes_after_message + _FRAME_OVERHEAD + len(fields) + size + size // 256
            self._bytes_after_message = 0 if kind == _MESSAGE else sent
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
                while self._posted:
                    self._write(*self._posted.popleft(), b"", b"")
                    self._bytes_after_message += _FRAME_OVERHEAD
            except Error:
                self._posted.clear()
            finally:
                self._writing.release()

    def _write(self, kind: int, number: int, flags: int, fields: bytes, body: Body) -> None:
        if failure := self._ending or self._send_failure:
            raise LinkError(failure)
        try:
            if isinstance(body, bytes):
                self.channel.send(kind, flags, number, fields, body)
            elif isinstance(body, TwoParts):
                assert self._tensors is not None
                self._tensors.send(body.memory)
                rows = b"".join(map(frames.ROW.pack, body.rows))
                self.channel.send(Kind.TENSOR_BYTES, 0, 0, rows, b"")
                self.channel.send(kind, flags, number, fields, bytes(body.message))
            else:
                self.channel.send(kind, flags, number, fields, body.size)
                body.write(self.channel)
        except BaseException as error:
            if type(error) is not LinkError:
                raise self._broken_by(error) from error.__cause__
            # What the peer sent before it left can still be read.
            self._send_failure = self._ending or f"{self.peer}: {error}"
            raise LinkError(self._send_failure) from None

    def receive(self, seconds: float) -> Frame | None:
        """The next frame for the layer above, or None if none begins in time."""
        if self._ending is not None:
            raise LinkError(self._ending)
        deadline = time.monotonic() + seconds
        while True:
            try:
                frame = self.channel.receive(seconds)
                if frame is None or _GOODBYE < (kind := frame.kind) < _TENSOR_BYTES:
                    return frame
                if kind == _TENSOR_BYTES and self._tensors is not None:
                    return self._receive_two_parts(self._tensors, frame.fields)
                if kind == _GOODBYE:
                    self.goodbye = frame
                    raise LinkError(frames.reason_of(frame))
                if kind <= _HEARTBEAT:
                    return frame
            except BaseException as error:
                raise self._broken_by(error) from error.__cause__
            if (seconds := deadline - time.monotonic()) <= 0:
                return None

    def _receive_two_parts(self, tensors: "NcclTransport", fields: bytes) -> Frame:
        if len(fields) % frames.ROW.size:
            raise LinkError("the fields of a TENSOR_BYTES frame are not whole rows")
        rows = [row for (row,) in frames.ROW.iter_unpack(fields)]
        memory, frame = tensors.receive(), self.channel.receive(self.timeout)
        if frame is None:
            raise LinkTimeout(f"the peer stopped sending for {self.timeout:g} s inside a message")
        return frames.with_body(frame, TwoParts(self.detach(frame).body, rows, memory))

    def read_body(self, frame: Frame, decode: Callable[..., T], *arguments: Any) -> T:
        """Returns `decode(source, *arguments)`. If that fails, the connection stays open."""
        if not isinstance(frame.body, int):
            return decode(frame.body, *arguments)
        try:
            return decode(self.channel, *arguments)
        except BaseException as error:
            if isinstance(error, LinkError) or not isinstance(error, Exception):
                raise self._broken_by(error) from error.__cause__
            raise

    def detach(self, frame: Frame) -> Frame:
        """Reads the body of the frame just received, for it to be decoded later."""
        if not isinstance(frame.body, int):
            return frame
        try:
            # Its pages are allocated as the bytes come, so a false size costs no memory.
            self.channel.readinto(body := mmap.mmap(-1, frame.body, access=mmap.ACCESS_COPY))
            return frames.with_body(frame, body)
        except BaseException as error:
            raise self._broken_by(error) from error.__cause__

    def handle_control_frame(self, frame: Frame) -> None:
        """For a frame that no caller waits for: a heartbeat, the peer's refusal, or over a process
        group the peer's HELLO. Any other ends the connection."""
        if frame.kind == Kind.HEARTBEAT:
            return
        if frame.kind == Kind.FAILURE and frame.number == 0:
            self.abort(message := str(frames.unpack_failure(frame.fields, self.peer)))
            raise LinkError(message)
        if frame.kind != Kind.HELLO or self.peer_timeout is not None:
            raise self.violated(f"it sent an unexpected frame of kind {frame.kind}")
        try:
            self.note_hello(frame.fields)
        except LinkError as error:
            raise self._broken_by(error) from None

    def violated(self, how: str) -> BaseException:
        return self._broken_by(LinkError(how))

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
            self.stream.abort()
        self._close_channel()

    def close(self) -> None:
        """Delivers what was sent for as long as the peer reads, or raises. Then ends."""
        if self._ending is not None:
            return self.abort(self._ending)
        self.post(Kind.GOODBYE)
        stalled, self._ending = self._ending, self._ending or f"the link to {self.peer} is closed"
        try:
            lost = 0 if stalled else self.stream.deliver()
        except TimeoutError:
            stalled = f"{self.peer} read nothing for {self.timeout:g} s"
        finally:
            self.stream.abort()
            self._close_channel()
        if stalled:
            raise LinkTimeout(f"not all that was sent has been delivered: {stalled}")
        # Gradients that a peer has left without are no loss. A message that it never got is one.
        if lost > self._bytes_after_message:
            raise LinkError(f"{self.peer} left before all that was sent had been delivered")

    def end_with(self, kind: int, number: int = 0, fields: bytes = b"") -> None:
        """Delivers a last frame, if the peer can still be told, and closes."""
        try:
            with contextlib.suppress(Error, OSError, ValueError):  # Another thread may close it.
                self.send(kind, number, 0, fields)
                self.stream.deliver()
        finally:
            self.abort(f"the link to {self.peer} is closed")

    def refuse(self, error: BaseException, **more: object) -> None:
        self.end_with(Kind.FAILURE, 0, frames.pack_failure(error, **more))

    def disown(self) -> None:
        self._ending = f"the link to {self.peer} belongs to the parent process"
        self._writing = threading.Lock()
        self._close_channel()
