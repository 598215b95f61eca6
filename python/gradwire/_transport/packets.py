"""The two directions of a byte stream over gloo, as packets.

Starting a transfer in gloo never blocks, so the stream's user does that itself. But gloo says that
one has finished only to a wait, which nothing can interrupt. So each direction has a thread for the
waits that may be long, and a quick exchange wakes neither: sends are waited for later, several at
once, and a reader sees from its memory that a packet has come.
"""

import collections
import datetime
import mmap
import os
import queue
import select
import struct
import threading
import time
from typing import Any

import torch

from gradwire._transport.nccl import UNTIL_ABORTED

# A packet is its payload's size, the payload and a stamp. An empty one ends the stream.
_WORD = struct.Struct("<Q")
_START = _WORD.size
_PAYLOAD = 1 << 20
# Times a packet's number, it gives a stamp that the bytes of earlier packets are unlikely to hold.
_STAMP_FACTOR = 0x9E3779B97F4A7C15
_TAG = 0
# How many packets may wait to be sent, and to be read.
_WINDOW, _READ_WINDOW = 16, 28
# A sender that ran further ahead would copy into memory that has left the cache.
_BYTES_AHEAD = 4 << 20
# gloo sends a packet only once it has heard that there is memory for it.
_POSTED = 4
# A payload up to this size joins the packet before it, so that small frames do not fill the window.
_SMALL = 64 << 10
# While a peer keeps answering within this time, the reader stays awake.
_SPIN_SECONDS = 1e-3
# The thread takes over from a reader that has stayed away for this long.
_AWAY_SECONDS = 0.02


def _stamp(number: int) -> int:
    return number * _STAMP_FACTOR & (1 << 64) - 1


def _failure(error: Exception) -> str:
    return f"the connection failed ({error})"


class _Packet:
    def __init__(self) -> None:
        # Small payloads leave most of its pages untouched.
        self.memory = memoryview(mmap.mmap(-1, _PAYLOAD + 2 * _START, access=mmap.ACCESS_COPY))
        self.tensors = [torch.frombuffer(self.memory, dtype=torch.uint8)]
        self.work: Any = None
        # memory[start:end] is the payload, or what has yet to be read of it.
        self.start = self.end = _START


class Outbox:
    """`changed` is notified when there is room again, and at the end."""

    def __init__(self, peer: int, changed: threading.Condition) -> None:
        self.ending: str | None = None
        self._peer, self._changed = peer, changed
        self._group: Any = None
        # It keeps packets in the order of their stamps.
        self._posting = threading.RLock()
        self._count = 0
        self._unposted: collections.deque[_Packet] = collections.deque()
        self._posted: collections.deque[_Packet] = collections.deque()
        self._spare: list[_Packet] = []
        self._calls: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._written_bytes = self._sent_bytes = 0

    @property
    def unsent_bytes(self) -> int:
        return self._written_bytes - self._sent_bytes

    @property
    def is_blocked(self) -> bool:
        is_full = len(self._unposted) + len(self._posted) >= _WINDOW
        is_ahead = self._group is not None and self.unsent_bytes >= _BYTES_AHEAD
        return (is_full or is_ahead) and self.ending is None

    def write(self, source: memoryview) -> int:
        if self.is_blocked:
            return 0
        if self.ending is not None:
            raise ConnectionError(self.ending)
        # Bytes that gloo refuses count as written and not sent, so only the next write raises.
        size = self._add(source[:_PAYLOAD])
        # A large packet's memory should come back while it is still in the cache.
        if size > _SMALL or len(self._posted) >= _WINDOW // 2:
            self._calls.put(None)
        return size

    def finish(self) -> None:
        self._add(memoryview(b""))
        self._calls.put(None)

    def end(self, reason: str) -> None:
        with self._changed:
            self.ending = self.ending or reason
            self._changed.notify_all()
        self._calls.put(None)

    def _add(self, payload: memoryview) -> int:
        with self._posting:
            packet = self._spare.pop() if self._spare else _Packet()
            packet.end = _START + (size := len(payload))
            self._count += 1
            self._written_bytes += size
            _WORD.pack_into(packet.memory, 0, size)
            packet.memory[_START : packet.end] = payload
            _WORD.pack_into(packet.memory, packet.end, _stamp(self._count))
            self._unposted.append(packet)
            self._post()
        return size

    def _post(self) -> None:
        while self._unposted and self._group is not None and self.ending is None:
            packet = self._unposted.popleft()
            # Slicing a tensor is an op, which the modes of the user's thread would see.
            used = torch.frombuffer(packet.memory, dtype=torch.uint8, count=packet.end + _START)
            try:
                packet.work = self._group.send([used], self._peer, _TAG)
            except RuntimeError as error:
                return self.end(_failure(error))
            self._posted.append(packet)

    def run(self, group: Any) -> None:
        """The thread. A failure leaves the other direction, which may have packets to be read."""
        with self._posting:
            self._group = group
            self._post()
        try:
            while self._posted or self.ending is None:
                self._take_back()
                if self.ending is None:
                    self._calls.get()
        except RuntimeError as error:
            self.end(_failure(error))

    def _take_back(self) -> None:
        while self._posted:
            self._posted[0].work.wait(UNTIL_ABORTED)
            with self._changed:
                packet = self._posted.popleft()
                self._sent_bytes += packet.end - _START
                self._spare.append(packet)
                self._changed.notify_all()


class Inbox:
    """`changed`, which has `lock`, is notified when there are bytes to read, and at the end."""

    def __init__(
        self, peer: int, lock: threading.RLock, changed: threading.Condition, timeout: float
    ) -> None:
        self.ending: str | None = None
        self._peer, self._lock, self._changed = peer, lock, changed
        self._timeout = datetime.timedelta(seconds=max(timeout, 1.0))
        self._group: Any = None
        self._posted: collections.deque[_Packet] = collections.deque()
        self._arrived: collections.deque[_Packet] = collections.deque()
        self._spare: list[_Packet] = []
        self._next_number = 1
        # The first posted packet is either the thread's to wait for, or the reader's to look at.
        self._is_threads_turn = True
        self._turn_changed = threading.Condition(lock)
        self._reader_came = False
        self._waiting_since: float | None = None
        self._came_quickly = False

    @property
    def has_bytes(self) -> bool:
        return bool(self._arrived) or self._next_has_come()

    def read(self, target: memoryview) -> int:
        with self._lock:
            if not self._arrived and self._next_has_come():
                self._take_next()
            if not self._arrived:
                if self.ending is not None:
                    raise ConnectionError(self.ending)
                return 0
            packet = self._arrived[0]
            if self._waiting_since is not None:
                is_quick = time.monotonic() - self._waiting_since < _SPIN_SECONDS
                # While large packets come, gloo's own thread has more use for the processor.
                self._came_quickly = is_quick and packet.end <= _SMALL
                self._waiting_since = None
            self._reader_came = True
            moved = min(len(target), packet.end - packet.start)
            target[:moved] = packet.memory[packet.start : packet.start + moved]
            packet.start += moved
            if packet.start == packet.end:
                self._spare.append(self._arrived.popleft())
                if len(self._arrived) == _READ_WINDOW - 1:
                    self._turn_changed.notify()
        return moved

    def spin(self) -> bool:
        """The start of a reader's wait. Returns whether a packet came without its sleeping."""
        self._reader_came = True
        if (since := self._waiting_since) is None:
            since = self._waiting_since = time.monotonic()
            with self._lock:
                self._post()
        while self._came_quickly and not self._is_threads_turn:
            if self.has_bytes:
                return True
            if time.monotonic() - since > _SPIN_SECONDS:
                break
            select.select([], [], [], 0)  # Unlike the next call, it lets go of the GIL.
            os.sched_yield()
        return False

    def call_thread(self) -> None:
        """With the lock, by whoever is about to sleep."""
        if not self._is_threads_turn:
            self._is_threads_turn = True
            self._turn_changed.notify()

    def end(self, reason: str) -> None:
        with self._lock:
            self.ending = self.ending or reason
            self._changed.notify_all()
            self._turn_changed.notify()

    def _next_has_come(self) -> bool:
        """Bytes come in order, so a packet whose stamp is there is whole."""
        with self._lock:
            if self._is_threads_turn or not self._posted:
                return False
            memory = self._posted[0].memory
            (size,) = _WORD.unpack_from(memory)
            stamp = _WORD.unpack_from(memory, _START + size)[0] if 0 < size <= _PAYLOAD else None
            return bool(stamp == _stamp(self._next_number))

    def _take_next(self) -> None:
        try:
            self._posted[0].work.wait(self._timeout)
        except RuntimeError as error:
            self._posted.clear()
            self.end(_failure(error))
        else:
            self._file_next()

    def _file_next(self) -> bool:
        """Returns False for the packet that ends the stream."""
        packet = self._posted.popleft()
        self._next_number += 1
        (size,) = _WORD.unpack_from(packet.memory)
        if size > _PAYLOAD:
            raise ConnectionError(f"a packet claims {size} bytes")
        last = self._arrived[-1] if self._arrived else None
        if last is not None and size <= min(_SMALL, len(last.memory) - last.end):
            # A finalizer that sends, and so reads ahead, must not find it half changed.
            self._arrived.pop()
            last.memory[last.end : last.end + size] = packet.memory[_START : _START + size]
            last.end += size
            self._arrived.append(last)
            self._spare.append(packet)
        elif size:
            packet.start, packet.end = _START, _START + size
            self._arrived.append(packet)
        # Posting is a message to the peer, which can wait until a small packet has its answer.
        if size > _SMALL or (size and len(self._posted) < _POSTED // 2):
            self._post()
        return bool(size)

    def _post(self) -> None:
        try:
            while len(self._posted) < _POSTED and self._group is not None:
                packet = self._spare.pop() if self._spare else _Packet()
                packet.work = self._group.recv(packet.tensors, self._peer, _TAG)
                self._posted.append(packet)
        except RuntimeError as error:
            # What came before the connection failed is still to be read.
            if not self._posted:
                self.end(_failure(error))

    def run(self, group: Any) -> None:
        """The thread. It returns at the end of the stream, and raises if that does not come."""
        with self._lock:
            self._group = group
        while True:
            with self._lock:
                self._wait_for_turn()
                self._post()
                if self.ending is not None:
                    raise ConnectionError(self.ending)
                work = self._posted[0].work
            work.wait(UNTIL_ABORTED)
            with self._lock:
                if not self._file_next():
                    self._group = None
                    return
                self._is_threads_turn = not self._reader_came
                self._changed.notify_all()

    def _wait_for_turn(self) -> None:
        while self.ending is None and not self._is_threads_turn:
            self._reader_came = False
            self._turn_changed.wait(_AWAY_SECONDS)
            self._is_threads_turn |= not self._reader_came
        self._turn_changed.wait_for(lambda: len(self._arrived) < _READ_WINDOW or self.ending)
