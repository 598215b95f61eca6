"""A byte stream to another rank of a torch.distributed job.

A wait in gloo ignores Ctrl-C, and when it times out it breaks every connection of its group. So a
link has a gloo group of its own, for two, and threads do any waiting (`packets`). The user's group
only names the ranks and lends its store: its collectives never queue behind a link, or fail with
one.
"""

import contextlib
import datetime
import itertools
import os
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore  # type: ignore[attr-defined]

from gradwire._transport import handshake, nccl
from gradwire._transport.connection import Connection
from gradwire._transport.nccl import NcclTransport, Store
from gradwire._transport.packets import Inbox, Outbox
from gradwire._transport.settings import Settings
from gradwire._transport.streams import deliver_and_abort

_UNUSED_TAG = 1

# By group, how many links this process has made to each rank. The store cannot do the counting,
# because torchrun keeps it when it restarts the processes.
_link_counts = weakref.WeakKeyDictionary[Any, dict[int, Iterator[int]]]()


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
    connection.channel.set_max_body_size(settings.limits.message_bytes)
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
    store: Store = group.get_group_store()
    number = next(_link_counts.setdefault(group, {}).setdefault(rank, itertools.count(1)))
    prefix = f"gradwire/{min(own, rank)}/{max(own, rank)}/{number}"
    return PrefixStore(prefix, store.clone()), int(own > rank)


class GroupStream:
    descriptor = -1

    def __init__(
        self, store: Store, place: int, timeout: float, tensors: NcclTransport | None
    ) -> None:
        self._tensors, self._peer, self._timeout = tensors, 1 - place, timeout
        self._process = os.getpid()
        self._group: Any = None
        self._lock = threading.RLock()  # A finalizer may write, on any thread.
        self._changed = threading.Condition(self._lock)
        self._aborted = False
        self._outbox = Outbox(self._peer, self._changed)
        self._inbox = Inbox(self._peer, self._lock, self._changed, timeout)
        self.read, self.write = self._inbox.read, self._outbox.write
        self._threads: list[threading.Thread] = []
        self._start(self._run_sender, store, place)

    def wait(self, readable: bool, writable: bool, seconds: float) -> None:
        inbox, outbox = self._inbox, self._outbox
        if readable and not writable and inbox.spin():
            return
        with self._lock:
            ready = (readable and inbox.has_bytes) or (writable and not outbox.is_blocked)
            if not ready and inbox.ending is None:
                if readable:
                    inbox.call_thread()
                self._changed.wait(seconds)

    def sleep_when_idle(self, seconds: float) -> None:
        """A server has only one such stream, and polls it."""

    def abort(self) -> None:
        self._aborted = True
        self._end("the link was closed")
        if self._tensors is not None:
            self._tensors.abort()
        # A group that is stored after this finds that the stream has ended.
        if (group := self._group) is not None:
            # Only a wait that times out makes gloo drop its connection and wake the other waits.
            with contextlib.suppress(RuntimeError):
                never = group.recv([torch.empty(1)], self._peer, _UNUSED_TAG)
                never.wait(datetime.timedelta(milliseconds=1))

    def close(self) -> None:
        if self._process != os.getpid():
            return
        # The garbage collector may close a link from one of its own threads.
        if threading.current_thread() in self._threads:
            self.abort()
        else:
            deliver_and_abort(self)
        # A thread that came back from gloo while the interpreter exits would abort the process.
        for thread in self._threads:
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(1.0)

    def deliver(self) -> int:
        """The peer answers the empty packet by dropping the connection, having read all before."""
        if not self._aborted:
            if self._tensors is not None:
                self._tensors.drain()
            self._outbox.finish()
            with self._lock:
                self._inbox.call_thread()
                unsent = self._outbox.unsent_bytes
                while not self._changed.wait_for(lambda: self._outbox.ending, self._timeout):
                    if unsent == (unsent := self._outbox.unsent_bytes):
                        raise TimeoutError
        # Its thread has yet to count what was sent, and no longer waits for any of it.
        if self._threads[0] is not threading.current_thread():
            self._threads[0].join(1.0)
        return self._outbox.unsent_bytes

    def _check(self) -> None:
        if self._inbox.ending is not None:
            raise ConnectionError(self._inbox.ending)

    def _end(self, reason: str) -> None:
        self._inbox.end(reason)
        self._outbox.end(reason)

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

    def _run_sender(self, store: Store, place: int) -> None:
        store = self._meet_peer(store, place)
        timeout = datetime.timedelta(seconds=max(self._timeout, 10.0))
        self._group = dist.ProcessGroupGloo(store, place, 2, timeout)
        self._check()
        self._start(self._run_receiver)
        if self._tensors is not None:
            self._start(self._tensors.run_sender, self._group, store)
            self._start(self._tensors.run_receiver, self._group, store)
        self._outbox.run(self._group)

    def _run_receiver(self) -> None:
        self._inbox.run(self._group)
        if self._tensors is not None:
            self._tensors.finish_receiving()
        self._end("the connection was closed")
        self.abort()
