"""Sorts a connection's frames among the threads that wait for them.

There is no reading thread, whose hand-over would double a small step's time on the wire. Whoever
waits reads: its own frame straight from the stream, and those of others into their boxes.
"""

import collections
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from gradwire._transport.connection import Connection
from gradwire._transport.frames import Frame
from gradwire.errors import LimitError

T = TypeVar("T")
Box = collections.deque[Frame]
# Gives the box for a frame, or None once it has dealt with the frame itself.
Sort = Callable[[Connection, Frame], Box | None]


class FrameDemultiplexer:
    def __init__(self, connection: Connection, sort: Sort, capacity: int) -> None:
        self.connection, self._sort, self._capacity = connection, sort, capacity
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._reader: object = None

    def poll(self) -> None:
        """Sorts the frames that have come, unless another thread is reading."""
        self.take(Box(), 0.0, bool)

    def take(self, box: Box, deadline: float, accept: Callable[[Frame], T]) -> T | None:
        """Gives a box's next frame to `accept`, or returns None at the deadline."""
        # Ctrl-C may come at any call, and must not leave the right to read with nobody.
        me = object()
        try:
            with self._lock:
                while self._reader is not None and not box:
                    if not self._changed.wait(deadline - time.monotonic()):
                        return None
                frame = box.popleft() if box else None
                if frame is None:
                    self._reader = me
            frame = frame or self._read_for(box, deadline)
            return None if frame is None else accept(frame)
        finally:
            if self._reader is me:
                self._reader = None
                with self._lock:
                    self._changed.notify_all()

    @property
    def is_reading(self) -> bool:
        return self._reader is not None

    def _read_for(self, box: Box, deadline: float) -> Frame | None:
        connection = self.connection
        # Past the deadline it takes what has already come, but a flood cannot keep it here.
        overtime = self._capacity
        while overtime:
            seconds = deadline - time.monotonic()
            frame = connection.receive(seconds)
            if frame is None:
                break
            other = self._sort(connection, frame)
            if other is box:
                return frame
            if other is not None:
                self._file(other, frame)
            overtime -= seconds <= 0
        return None

    def _file(self, box: Box, frame: Frame) -> None:
        if len(box) >= self._capacity:
            error = LimitError(
                f"{self.connection.peer} sent more than {self._capacity} messages ahead of "
                "those received: raise Limits(pending=)"
            )
            self.connection.abort(str(error))
            raise error
        frame = self.connection.detach(frame)
        with self._lock:
            box.append(frame)
            self._changed.notify_all()
