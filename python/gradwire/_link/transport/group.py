"""A byte stream to another rank of a torch.distributed job.

A wait in gloo ignores Ctrl-C, and when it times out it breaks every connection of its group. So a
link has a gloo group of its own, for two, and threads do the waiting. The user's group only names
the ranks and lends its store: its collectives never queue behind a link, or fail with one.
"""

import collections
import contextlib
import datetime
import os
import queue
import secrets
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore  # type: ignore[attr-defined]

from gradwire._link.settings import Settings
from gradwire._link.transport import handshake, nccl
from gradwire._link.transport.connection import Connection
from gradwire._link.transport.nccl import UNTIL_ABORTED, NcclTransport, Store

# A packet is its payload's size in 8 bytes, and then the payload. An empty one ends the stream.
_PREFIX = 8
_PAYLOAD = 1 << 20
# How many packets may wait in each direction.
_WINDOW = 16
# A payload up to this size joins the packet before it, so that small frames do not fill the window.
_SMALL = 64 << 10
_DATA_TAG, _UNUSED_TAG = 0, 1

# By group, how many links this process has made to each rank. The store cannot do the counting,
# because torchrun keeps it when it restarts the processes.
_link_counts: "weakref.WeakKeyDictionary[Any, collections.Counter[int]]" = (
    weakref.WeakKeyDictionary()
)
_counting = threading.Lock()


class _Packet:
    def __init__(self, capacity: int) -> None:
        self.memory = memoryview(bytearray(_PREFIX + capacity))
        self.tensor = torch.frombuffer(self.memory, dtype=torch.uint8)
        # Of a received packet: memory[start:end] has yet to be read.
        self.start = self.end = 0


def connect_to_rank(
    rank: int, group: dist.ProcessGroup | None, settings: Settings
) -> tuple[Connection, Settings]:
    if settings.token or settings.tls:
        raise TypeError("token= and tls= do not apply to a process group")
    store, place = _pair_store(rank, group)
    tensors = None
    if backend := nccl.backend_of(group):
        tensors = NcclTransport(backend, place, settings.timeout, settings.limits)
        settings = settings.with_nccl(backend.device)
    stream = GroupStream(store, place, settings.timeout, tensors)
    connection = Connection(stream, f"rank {rank}", settings.timeout, tensors)
    connection.accept_bodies(settings.limits.message_bytes)
    handshake.say_hello(connection, settings)
    return connection, settings


def _pair_store(rank: int, group: dist.ProcessGroup | None) -> tuple[Store, int]:
    """Where the next link with global `rank` meets it, and this side's place, 0 or 1."""
    if not dist.is_initialized():
        raise ValueError("call torch.distributed.init_process_group before Link.from_group")
    group = group or dist.group.WORLD
    assert group is not None
    own, members = dist.get_rank(), dist.get_process_group_ranks(group)
    if rank == own or rank not in members:
        raise ValueError(f"rank {own} cannot link to rank {rank} in a group of ranks {members}")
    # A store has one socket, on which a wait for this peer would hold up everyone else.
    shared: Store = group.get_group_store()
    store = shared.clone()
    with _counting:
        counts = _link_counts.setdefault(group, collections.Counter())
        number = counts[rank] = counts[rank] + 1
    prefix = f"gradwire/{min(own, rank)}/{max(own, rank)}/{number}"
    return PrefixStore(prefix, store), int(own > rank)


class GroupStream:
    descriptor = -1

    def __init__(
        self, store: Store, place: int, timeout: float, tensors: NcclTransport | None
    ) -> None:
        self._tensors = tensors
        self._peer = 1 - place
        self._timeout = timeout
        self._process = os.getpid()
        self._group: Any = None
        self._changed = threading.Condition()
        self._ending: str | None = None
        self._aborted = False
        self._outgoing: queue.SimpleQueue[tuple[_Packet, int] | None] = queue.SimpleQueue()
        self._unsent = self._unsent_bytes = 0
        self._incoming: collections.deque[_Packet] = collections.deque()
        self._spare: list[_Packet] = []
        self._threads: list[threading.Thread] = []
        self._start(self._send_packets, store, place)

    def read(self, target: memoryview) -> int:
        with self._changed:
            if not self._incoming:
                self._check()
                return 0
            packet = self._incoming[0]
            moved = min(len(target), packet.end - packet.start)
            target[:moved] = packet.memory[packet.start : packet.start + moved]
            packet.start += moved
            if packet.start == packet.end:
                self._incoming.popleft()
                self._spare.append(packet)
                self._changed.notify_all()
        return moved

    def write(self, source: memoryview) -> int:
        with self._changed:
            self._check()
            if self._unsent >= _WINDOW:
                return 0
            moved = min(len(source), _PAYLOAD)
            self._unsent += 1
            self._unsent_bytes += moved
            packet = self._take_packet()
        packet.memory[:_PREFIX] = moved.to_bytes(_PREFIX, "little")
        packet.memory[_PREFIX : _PREFIX + moved] = source[:moved]
        self._outgoing.put((packet, moved))
        return moved

    def wait(self, readable: bool, writable: bool, seconds: float) -> None:
        with self._changed:
            ready = (readable and self._incoming) or (writable and self._unsent < _WINDOW)
            if not ready and self._ending is None:
                self._changed.wait(seconds)

    def sleep_when_idle(self, seconds: float) -> None:
        """A server has only one such stream, and polls it."""

    def abort(self) -> None:
        if self._process != os.getpid():
            return
        with self._changed:
            self._aborted = True
            group = self._group
        self._end("the link was closed")
        self._outgoing.put(None)
        if self._tensors is not None:
            self._tensors.abort()
        if group is not None:
            # Only a wait that times out makes gloo drop its connection and wake the other waits.
            with contextlib.suppress(RuntimeError):
                never = group.recv([torch.empty(1)], self._peer, _UNUSED_TAG)
                never.wait(datetime.timedelta(milliseconds=1))

    def close(self) -> None:
        if self._process != os.getpid():
            return
        try:
            # The garbage collector may close a link from one of its own threads.
            if threading.current_thread() not in self._threads:
                with contextlib.suppress(TimeoutError):
                    self.deliver()
        finally:
            self.abort()
        # A thread that came back from gloo while the interpreter exits would abort the process.
        for thread in self._threads:
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(1.0)

    def deliver(self) -> int:
        """The peer answers the empty packet by dropping the connection, having read all before."""
        if self._aborted:
            return self._unsent_bytes
        if self._tensors is not None:
            self._tensors.drain()
        with self._changed:
            self._unsent += 1
            packet = self._take_packet()
            packet.memory[:_PREFIX] = bytes(_PREFIX)
            self._outgoing.put((packet, 0))
            while self._ending is None:
                unsent = self._unsent
                self._changed.wait_for(lambda: self._ending is not None, self._timeout)
                if self._ending is None and self._unsent == unsent:
                    raise TimeoutError
            return self._unsent_bytes

    def _check(self) -> None:
        if self._ending is not None:
            raise ConnectionError(self._ending)

    def _take_packet(self) -> _Packet:
        return self._spare.pop() if self._spare else _Packet(_PAYLOAD)

    def _end(self, reason: str) -> None:
        with self._changed:
            self._ending = self._ending or reason
            self._changed.notify_all()

    def _start(self, loop: Callable[..., None], *arguments: Any) -> None:
        def run() -> None:
            try:
                loop(*arguments)
            except Exception as error:
                self._end(f"the connection failed ({error})")
                self.abort()

        thread = threading.Thread(target=run, name="gradwire-group", daemon=True)
        self._threads.append(thread)
        thread.start()

    def _meet_peer(self, store: Store, place: int) -> Store:
        """A part of the store that is new, though an earlier run may have left this one's keys.

        Each side shows a random name and the last that it saw, until it sees its own come back.
        """
        own, seen, echo = secrets.token_hex(8), "", ""
        own_key, peer_key = f"present/{place}", f"present/{self._peer}"
        store.set(own_key, f"{own} ")
        # Polling leaves this thread free to end, which a wait inside the store would not.
        while echo != own:
            time.sleep(0.005)
            self._check()
            if store.check([peer_key]):
                name, _, echo = store.get(peer_key).decode().partition(" ")
                if name != seen:
                    seen = name
                    store.set(own_key, f"{own} {seen}")
        return PrefixStore(seen + own if place else own + seen, store)

    def _join_peer(self, store: Store, place: int) -> None:
        timeout = datetime.timedelta(seconds=max(self._timeout, 10.0))
        group = dist.ProcessGroupGloo(store, place, 2, timeout)
        with self._changed:
            self._group = group
            self._check()

    def _send_packets(self, store: Store, place: int) -> None:
        store = self._meet_peer(store, place)
        self._join_peer(store, place)
        self._start(self._receive_packets)
        if self._tensors is not None:
            self._start(self._tensors.run_sender, self._group, store)
            self._start(self._tensors.run_receiver, self._group, store)
        while (item := self._outgoing.get()) is not None:
            packet, size = item
            sending = self._group.send([packet.tensor[: _PREFIX + size]], self._peer, _DATA_TAG)
            sending.wait(UNTIL_ABORTED)
            with self._changed:
                self._unsent -= 1
                self._unsent_bytes -= size
                self._spare.append(packet)
                self._changed.notify_all()

    def _receive_packets(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: len(self._incoming) < _WINDOW or self._aborted)
                self._check()
                packet = self._take_packet()
            self._group.recv([packet.tensor], self._peer, _DATA_TAG).wait(UNTIL_ABORTED)
            size = int.from_bytes(packet.memory[:_PREFIX], "little")
            if size == 0:
                if self._tensors is not None:
                    self._tensors.finish_receiving()
                self._end("the connection was closed")
                self.abort()
                return
            self._file(packet, size)

    def _file(self, packet: _Packet, size: int) -> None:
        if size > _PAYLOAD:
            raise ConnectionError(f"a packet claims {size} bytes")
        with self._changed:
            last = self._incoming[-1] if self._incoming else None
            if last is not None and size <= min(_SMALL, len(last.memory) - last.end):
                last.memory[last.end : last.end + size] = packet.memory[_PREFIX : _PREFIX + size]
                last.end += size
                self._spare.append(packet)
            else:
                packet.start, packet.end = _PREFIX, _PREFIX + size
                self._incoming.append(packet)
            self._changed.notify_all()
