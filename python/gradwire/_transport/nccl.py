"""Carries a message's device memory from GPU to GPU, beside the stream that carries the rest.

NCCL may hang if two threads use communicators on one device at once, or if two processes start
their transfers in different orders. So a process runs one transfer at a time, over all its links,
and a transfer starts only once both ends have agreed over gloo that it is their next. That also
keeps a kernel from blocking the GPU while it waits for an absent peer.
"""

import contextlib
import datetime
import os
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore  # type: ignore[attr-defined]

from gradwire.errors import LimitError, LinkError, LinkTimeout
from gradwire.limits import Limits

# torch's annotations lack parts of torch.distributed.Store.
Store = Any

# Threads wait until the link is aborted; whoever waits for them keeps the deadlines.
UNTIL_ABORTED = datetime.timedelta(days=3650)

_SIZE_TAG = 2
# This one is for the lower rank's transfers, and the next for the higher's.
_TURN_TAG = 3
# How many transfers may wait to leave.
_SEND_WINDOW = 64
_BLOCKING_WAIT = "TORCH_NCCL_BLOCKING_WAIT"

_transferring = threading.Lock()


class Backend(NamedTuple):
    device: torch.device
    # Takes a store, a rank, a size and a timeout.
    make_group: Callable[..., Any]


def _group_without_watchdog(*arguments: Any) -> Any:
    """torch's watchdog ends the process when a peer is lost. A group whose waits block has none,
    and raises from the wait. Only the environment can ask for that, while the group is made."""
    before = os.environ.get(_BLOCKING_WAIT)
    os.environ[_BLOCKING_WAIT] = "1"
    try:
        return dist.ProcessGroupNCCL(*arguments)
    finally:
        if before is None:
            del os.environ[_BLOCKING_WAIT]
        else:
            os.environ[_BLOCKING_WAIT] = before


def backend_of(group: dist.ProcessGroup | None) -> Backend | None:
    # `get_backend` says "undefined" for a group that was left to choose.
    if "cuda:nccl" not in dist.get_backend_config(group) or not torch.cuda.is_available():
        return None
    return Backend(torch.device("cuda", torch.cuda.current_device()), _group_without_watchdog)


class NcclTransport:
    """Carries runs of bytes, in order. `packing` makes such a run of a message's tensors."""

    def __init__(self, backend: Backend, place: int, timeout: float, limits: Limits) -> None:
        self.device = backend.device
        self._backend, self._place, self._peer = backend, place, 1 - place
        self._timeout, self._max_size = timeout, limits.message_bytes
        self._deadline = datetime.timedelta(seconds=timeout)
        self._group: Any = None
        self._outgoing: queue.SimpleQueue[torch.Tensor | None] = queue.SimpleQueue()
        self._incoming: queue.SimpleQueue[torch.Tensor | None] = queue.SimpleQueue()
        self._aborted = False
        self._sent_all, self._received_all = threading.Event(), threading.Event()
        self._send_room = threading.Semaphore(_SEND_WINDOW)
        # One more, for the size that ends the transfers.
        self._receive_room = threading.Semaphore(limits.pending + 1)

    def send(self, memory: torch.Tensor) -> None:
        self._synchronize()
        if not self._send_room.acquire(timeout=self._timeout):
            raise LinkTimeout(f"the peer took no device memory for {self._timeout:g} s")
        self._outgoing.put(memory)

    def receive(self) -> torch.Tensor:
        try:
            memory = self._incoming.get(timeout=self._timeout)
        except queue.Empty:
            raise LinkTimeout(f"the peer sent no device memory for {self._timeout:g} s") from None
        if memory is None:
            raise LinkError("the connection ended inside a message")
        self._receive_room.release()
        return memory

    def drain(self) -> None:
        """Waits until what was queued has left. If none leaves for the timeout, a TimeoutError."""
        self._outgoing.put(None)
        queued = self._outgoing.qsize()
        while not self._sent_all.wait(self._timeout):
            if queued == (queued := self._outgoing.qsize()):
                raise TimeoutError

    def finish_receiving(self) -> None:
        """The end of the stream can overtake the last transfer, which an abort would then lose."""
        self._received_all.wait(self._timeout)

    def run_sender(self, control: Any, store: Store) -> None:
        def announce(size: int) -> None:
            sizes = [torch.tensor([size], device="cpu")]
            control.send(sizes, self._peer, _SIZE_TAG).wait(UNTIL_ABORTED)

        self._take_own_stream()
        while (memory := self._outgoing.get()) is not None:
            announce(len(memory))
            with self._turn(control, store, sender=self._place) as group:
                group.send([memory], self._peer, 0).wait(self._deadline)
            del memory
            self._send_room.release()
        if not self._aborted:
            announce(0)
        self._sent_all.set()

    def run_receiver(self, control: Any, store: Store) -> None:
        size = torch.zeros(1, dtype=torch.int64, device="cpu")
        self._take_own_stream()
        while self._receive_room.acquire() and not self._aborted:
            control.recv([size], self._peer, _SIZE_TAG).wait(UNTIL_ABORTED)
            if int(size) == 0:
                break
            if not 0 < int(size) <= self._max_size:
                raise LimitError(f"{int(size)} bytes of device memory pass the limits=")
            memory = torch.empty(int(size), dtype=torch.uint8, device=self.device)
            with self._turn(control, store, sender=self._peer) as group:
                group.recv([memory], self._peer, 0).wait(self._deadline)
            self._incoming.put(memory)
            del memory
        self._received_all.set()

    @contextlib.contextmanager
    def _turn(self, control: Any, store: Store, sender: int) -> Iterator[Any]:
        """Gives the NCCL group, while neither end runs another transfer.

        The lower rank takes its lock first, so no ring of links can wait for itself. Every wait
        under the lock has a deadline, since the process's other links wait too.
        """
        token, tag = [torch.zeros(1, dtype=torch.uint8, device="cpu")], _TURN_TAG + sender
        if self._place == 1:
            control.recv(token, self._peer, tag).wait(UNTIL_ABORTED)
        if not _transferring.acquire(timeout=self._timeout):
            raise LinkTimeout(f"other transfers kept the device for {self._timeout:g} s")
        try:
            control.send(token, self._peer, tag).wait(self._deadline)
            if self._place == 0:
                control.recv(token, self._peer, tag).wait(self._deadline)
            if self._group is None:
                own = PrefixStore("nccl", store.clone())
                self._group = self._backend.make_group(own, self._place, 2, self._deadline)
            if self._aborted:
                raise LinkError("the link was closed")
            yield self._group
            self._synchronize()
        finally:
            _transferring.release()

    def abort(self) -> None:
        self._aborted = True
        self._sent_all.set()
        self._received_all.set()
        self._outgoing.put(None)
        self._incoming.put(None)
        self._send_room.release()
        self._receive_room.release()
        if self._group is not None:
            with contextlib.suppress(RuntimeError):
                self._group.abort()

    def _take_own_stream(self) -> None:
        """Before the thread allocates: memory freed on the user's stream may still be in use."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            torch.cuda.set_stream(torch.cuda.Stream(self.device))

    def _synchronize(self) -> None:
        """Memory changes threads, and so CUDA streams, only when no work on it is queued."""
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()
