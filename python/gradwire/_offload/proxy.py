"""The proxy of a worker: it has one session, and streams its ops."""

import contextlib
import weakref
from collections import Counter, deque
from typing import Any

from gradwire import _C, _torch
from gradwire._remote_tensors import failures, operators
from gradwire._remote_tensors.proxy import Proxy
from gradwire._remote_tensors.tensor import Geometry, RemoteTensor, is_blank, make_remote
from gradwire._sessions import lifetime, requests
from gradwire._sessions.client import ClientSession, ServerStatus, SessionEnded
from gradwire._sessions.requests import Request
from gradwire._transport import handshake
from gradwire._transport.address import Address
from gradwire._transport.settings import Settings
from gradwire.errors import Error, GraphError, LinkError

# After a wait the worker is idle, so the first batch is short. Each batch has a fixed cost.
_FIRST_BATCH, _LONGEST_BATCH = 24, 512
_MOST_MARKS = 1 << 15
_FIRST_RESERVATION = 16 << 20
_ADVICE = (
    "\nThe ops after it have not run. With offload(..., synchronous=True), an op raises where it "
    "is called."
)


class WorkerProxy(Proxy):
    _session: ClientSession

    def __init__(self, address: Address, settings: Settings, synchronous: bool) -> None:
        super().__init__(str(address), settings, remembers_uploads=True)
        self.is_unreachable, self._is_synchronous = False, synchronous
        # From each of these ops on, the named module was running.
        self.marks: deque[tuple[int, str | None]] = deque(maxlen=_MOST_MARKS)
        # By "file:line": the round trips, and the bytes that had moved since the previous one.
        self.waits: Counter[str] = Counter()
        self.sent_by_line: Counter[str] = Counter()
        self.received_by_line: Counter[str] = Counter()
        # The open Offloads that use this session.
        self.offloads: weakref.WeakSet[Any] = weakref.WeakSet()
        # The weights that the worker has read or kept itself, and those that have no values yet.
        self.shared_memories: weakref.WeakSet[_C.Memory] = weakref.WeakSet()
        self.blank_names: weakref.WeakKeyDictionary[_C.Memory, str] = weakref.WeakKeyDictionary()
        # A named session has these two.
        self.outlives_client = False
        self.after_wait: weakref.WeakMethod[Any] | None = None
        self.memory_limit, self.device_type = 0, "cpu"
        self._session = ClientSession(address, settings, ServerStatus(), handshake.WORKER)
        lifetime.keep_alive(self, self._session)

    def start(self) -> None:
        self.memory_limit, self.device_type = self.request(requests.Describe())
        self.queue.memory_limit = min(_FIRST_RESERVATION, self.memory_limit)

    runs = staticmethod(operators.runs_on_a_worker)

    @property
    def ending(self) -> str | None:
        return self._session.ending

    def _session_for(self, request: Request) -> ClientSession:
        if self.ending is not None:
            raise LinkError(
                f"{self.ending}, so this tensor is gone. To go on, offload the modules again and "
                "load a checkpoint"
            )
        return self._session

    def _may_send_without_waiting(self) -> bool:
        return not self._is_synchronous

    def tell(self, request: Request, value: Any) -> None:
        """Sends the queue and then a request, and does not wait for the answer."""
        with self._lock:
            super().stream()
            self._submit(self._session_for(request), request, self.encode(value), False)

    def reserve(self, size: int, subject: str | None = None) -> bool:
        """Tells the worker before the session grows, so that it evicts kept weights in time.

        The queue's `memory_limit` is what the worker has been told. If so many more bytes would
        pass the session's limit, it returns False, or with a `subject` it raises.
        """
        if (needed := self.queue.used_bytes + size) > self.queue.memory_limit:
            self.queue.memory_limit = min(needed * 9 // 8, self.memory_limit)
            self._session.post(requests.Reserve(self.queue.memory_limit))
        if needed > self.memory_limit and subject is not None:
            raise failures.out_of_memory(f"{subject} on {self.peer}", needed, self.memory_limit)
        return needed <= self.memory_limit

    def expect(self, geometry: Geometry) -> RemoteTensor:
        """A tensor with a new handle, to which the caller's next request will give values."""
        handle = self.queue.handle(self, self.queue.reserve(1), 0, geometry.end)
        return make_remote(handle, geometry)

    def make_room(self, op: Any, size: int) -> None:
        if not self.reserve(size):
            super().make_room(op, size)

    def place(self, call: Any) -> Any:
        try:
            return super().place(call)
        except GraphError as error:
            blank = (each._handle.memory for each in call.tensors if is_blank(each))
            if names := list(filter(None, map(self.blank_names.get, blank))):
                raise GraphError(f"{names[0]} has no values. {error}") from None
            raise

    def stream(self) -> None:
        queue = self.queue
        if self.ending is None or queue.writes or queue.fallible_op_count > self._sent_ops:
            queue.stream_after = 1 if self.ending else min(2 * queue.stream_after, _LONGEST_BATCH)
            super().stream()
        else:
            # These are views. One of an output can still be read from that output's local copy.
            self._drop_queue()

    def _exchange(self, *arguments: Any) -> Any:
        try:
            answer = super()._exchange(*arguments)
        except LinkError as error:
            self.is_unreachable = not isinstance(error, GraphError)
            if isinstance(error, SessionEnded):
                raise LinkError(f"{error}, so the offloaded tensors are gone") from None
            raise
        finally:
            self._count_wait()
            is_streaming = self.ending is None and not self._is_synchronous
            self.queue.stream_after = _FIRST_BATCH if is_streaming else 1
        self.is_unreachable = False
        if len(self.marks) > 1 and self._confirmed_ops == self.queue.total_op_count:
            latest = self.marks[-1]
            self.marks.clear()
            self.marks.append(latest)
        if self.after_wait is not None and (method := self.after_wait()) is not None:
            method()
        return answer

    def _count_wait(self) -> None:
        """The call stack is read only for the report, and decides nothing."""
        line = "{}:{}".format(*_torch.user_line() or ("gradwire", 0))
        self.waits[line] += 1
        self.sent_by_line[line] += self.sent_bytes - self.sent_by_line.total()
        self.received_by_line[line] += self.received_bytes - self.received_by_line.total()

    def _describe_failure(self, op_name: str, op_number: int, problem: str) -> str:
        labels = [label for first, label in self.marks.copy() if first <= op_number]
        where = f"in {labels[-1]}" if labels and labels[-1] else "outside any module's forward"
        advice = _ADVICE if not self._is_synchronous and op_number < self._sent_ops else ""
        return f"{op_name} failed on the worker at {self.peer}, {where}: {problem}{advice}"

    def before_replacing_weight(self) -> None:
        self.wait()  # If the new values could not be made, the old ones must not be lost.
        self.queue.has_written_weights = True

    def close(self) -> None:
        """Ends the session and every tensor on the worker, unless the worker is to keep it."""
        if self.outlives_client and self.ending is None and not self.is_unreachable:
            with contextlib.suppress(Error):
                self.wait()  # The last step may still be in the queue.
        if self._session is not None:
            self._session.close(f"the Offload to {self.peer} was closed", not self.outlives_client)
        self.queue.stream_after = 1
        self.uploads.close()
        self.aliases.clear()
        if self.after_close is not None:
            self.after_close()

    def renew_after_fork(self) -> None:
        super().renew_after_fork()
        self.queue.stream_after = 1
