"""Sorts a link's frames among those who wait for them.

There is no reading thread, whose hand-over would double a small step's time on the wire. Whoever
waits reads: its own frame straight from the stream, and those of others into their boxes.
"""

import collections
import contextlib
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from gradwire._link.protocol import frames as protocol
from gradwire._link.protocol.frames import Frame
from gradwire._link.transport.connection import Connection
from gradwire.errors import Error, LimitError

T = TypeVar("T")
Box = collections.deque[Frame]

# No frame has this number, so its box stays empty.
_NOBODY = -1
_ANSWERS = (protocol.GRADIENT, protocol.RELEASE, protocol.FAILURE)


class Mailboxes:
    """The box named None is for messages; a numbered one is for the answers to that message."""

    def __init__(self, connection: Connection, capacity: int) -> None:
        self._connection = connection
        self._capacity = capacity
        self._boxes: dict[int | None, Box] = {None: Box(), _NOBODY: Box()}
        self._abandoned: set[int] = set()
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._reading = False
        self._followers = 0

    def open_box(self, number: int) -> None:
        self._boxes[number] = collections.deque()

    def close_box(self, number: int) -> None:
        self._boxes.pop(number, None)

    def abandon_box(self, number: int) -> None:
        """Called by a finalizer, so it takes no lock."""
        box = self._boxes.pop(number, None)
        if box is not None and not (box and protocol.is_last_answer(box[-1])):
            self._abandoned.add(number)

    def tidy(self) -> None:
        """Discards the answers that nobody waits for, which a side that only sends would hoard."""
        if self._abandoned:
            # A failure is remembered by the connection, for the next wait to report.
            with contextlib.suppress(Error):
                self.take(_NOBODY, 0.0, bool)

    def take(self, name: int | None, deadline: float, accept: Callable[[Frame], T]) -> T | None:
        """Gives a box's next frame to `accept`, or returns None at the deadline."""
        box = self._boxes[name]
        with self._lock:
            while self._reading and not box:
                self._followers += 1
                try:
                    if not self._changed.wait(deadline - time.monotonic()):
                        return None
                finally:
                    self._followers -= 1
            frame = box.popleft() if box else None
            if frame is None:
                self._reading = True
        if frame is not None:
            return accept(frame)
        try:
            frame = self._read_for(box, deadline)
            return None if frame is None else accept(frame)
        finally:
            with self._lock:
                self._reading = False
                if self._followers:
                    self._changed.notify_all()

    def _read_for(self, box: Box, deadline: float) -> Frame | None:
        connection = self._connection
        # Past the deadline it takes what has already come, but a flood cannot keep it here.
        overtime = self._capacity
        while overtime:
            seconds = deadline - time.monotonic()
            frame = connection.receive(seconds)
            if frame is None:
                break
            other = self._box_for(frame)
            if other is box:
                return frame
            if other is not None:
                self._file(other, frame)
            overtime -= seconds <= 0
        return None

    def _box_for(self, frame: Frame) -> Box | None:
        kind, number = frame[0], frame[2]
        if kind == protocol.MESSAGE:
            return self._boxes[None]
        if kind == protocol.FAILURE and number == 0:
            raise self._connection.failed_by_peer(frame)
        if kind in _ANSWERS:
            if self._abandoned and protocol.is_last_answer(frame):
                self._abandoned.discard(number)
            return self._boxes.get(number)
        self._connection.note_aside(frame)
        return None

    def _file(self, box: Box, frame: Frame) -> None:
        if len(box) >= self._capacity:
            error = LimitError(
                f"{self._connection.peer} sent more than {self._capacity} messages ahead of "
                "those received: raise Limits(pending=)"
            )
            self._connection.abort(str(error))
            raise error
        frame = self._connection.detach(frame)
        with self._lock:
            box.append(frame)
            self._changed.notify_all()
