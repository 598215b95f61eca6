"""Carries a message's device memory from GPU to GPU, beside the stream that carries the rest.

NCCL runs a communicator's transfers in order, so each direction has its own. A transfer starts only
once gloo has told the receiver its size: a kernel that waits for an absent peer blocks the GPU.
"""

import contextlib
import dataclasses
import datetime
import queue
import threading
from collections.abc import Callable
from typing import Any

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
# How many transfers may wait to leave.
_SEND_WINDOW = 64


@dataclasses.dataclass(frozen=True)
class Backend:
    device: torch.device
    # Takes a store, a rank, a size and a timeout.
    make_group: Callable[..., Any]


def backend_of(group: dist.ProcessGroup | None) -> Backend | None:
    if "nccl" not in dist.get_backend(group) or not torch.cuda.is_available():
        return None
    return Backend(torch.device("cuda", torch.cuda.current_device()), dist.ProcessGroupNCCL)


class NcclTransport:
    """A `TensorTransport`."""

    def __init__(
        self, backend: Backend, store: Store, place: int, timeout: float, limits: Limits
    ) -> None:
        self.device = backend.device
        self._backend, self._store, self._place = backend, store, place
        self._timeout, self._max_size = timeout, limits.message_bytes
        self._groups: dict[int, Any] = {}
        self._outgoing: queue.SimpleQueue[torch.Tensor | None] = queue.SimpleQueue()
        self._incoming: queue.SimpleQueue[torch.Tensor | None] = queue.SimpleQueue()
        self._aborted = False
        self._sent_all = threading.Event()
        self._received_all = threading.Event()
        self._send_room = threading.Semaphore(_SEND_WINDOW)
        # One more, for the size that ends the lane.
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

    def run_sender(self, control: Any) -> None:
        def announce(size: int) -> None:
            control.send([torch.tensor([size], device="cpu")], peer, _SIZE_TAG).wait(UNTIL_ABORTED)

        peer = 1 - self._place
        self._take_own_stream()
        while (memory := self._outgoing.get()) is not None:
            announce(len(memory))
            self._lane_from(self._place).send([memory], peer, 0).wait()
            self._synchronize()
            del memory
            self._send_room.release()
        if not self._aborted:
            announce(0)
        self._sent_all.set()

    def run_receiver(self, control: Any) -> None:
        peer, size = 1 - self._place, torch.zeros(1, dtype=torch.int64, device="cpu")
        self._take_own_stream()
        while self._receive_room.acquire() and not self._aborted:
            control.recv([size], peer, _SIZE_TAG).wait(UNTIL_ABORTED)
            if int(size) == 0:
                break
            if not 0 < int(size) <= self._max_size:
                raise LimitError(f"{int(size)} bytes of device memory pass the limits=")
            memory = torch.empty(int(size), dtype=torch.uint8, device=self.device)
            self._lane_from(peer).recv([memory], peer, 0).wait()
            self._synchronize()
            self._incoming.put(memory)
            del memory
        self._received_all.set()

    def abort(self) -> None:
        self._aborted = True
        self._sent_all.set()
        self._received_all.set()
        self._outgoing.put(None)
        self._incoming.put(None)
        self._send_room.release()
        self._receive_room.release()
        for group in list(self._groups.values()):
            with contextlib.suppress(RuntimeError):
                group.abort()

    def _take_own_stream(self) -> None:
        """Before the thread allocates: memory freed on the user's stream may still be in use."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            torch.cuda.set_stream(torch.cuda.Stream(self.device))

    def _lane_from(self, sender: int) -> Any:
        """Made at first use, on the thread that uses it."""
        if sender not in self._groups:
            store = PrefixStore(f"lane{sender}", self._store.clone())
            self._groups[sender] = self._backend.make_group(store, self._place, 2, UNTIL_ABORTED)
        return self._groups[sender]

    def _synchronize(self) -> None:
        """Memory changes threads, and so CUDA streams, only when no work on it is queued."""
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()
