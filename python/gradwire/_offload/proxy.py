"""A worker as one client sees it: its queue of ops, its session, and what has crossed."""

import collections
import threading
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from gradwire import _C, _torch
from gradwire._contract import OpBatch
from gradwire._links import bodies
from gradwire._offload import placement, planner, uploads
from gradwire._offload.assignments import Assignments
from gradwire._remote_tensors.tensor import UNRESOLVED
from gradwire._sessions import lifetime, requests
from gradwire._sessions.client import ClientSession, Pending, ServerStatus, SessionEnded
from gradwire._sessions.requests import Request
from gradwire._transport import frames, handshake
from gradwire._transport.address import Address
from gradwire._transport.connection import Connection
from gradwire._transport.frames import Frame
from gradwire._transport.settings import Settings
from gradwire.errors import Error, FormatError, GraphError, LimitError, LinkError

# After a wait the worker is idle, so the first batch is short. Each batch has a fixed cost.
_FIRST_BATCH, _LONGEST_BATCH = 24, 192
_PIECE_BYTES = 8 << 20
# Past either, the client waits. The worker's unread answers must fit in a socket's buffer.
_MOST_BACKLOG, _MOST_BYTES_IN_FLIGHT = 128, 64 << 20
_POLL_BACKLOG = 16
# A frame's header, and about what its fields take.
_FRAME_BYTES = 48
_MOST_RESULTS = 1 << 20
_MOST_MARKS = 1 << 15
_ADVICE = (
    "\nThe ops after it have not run. With offload(..., synchronous=True), an op raises where it "
    "is called."
)


class WorkerProxy:
    """The `TensorServer` of one Offload."""

    _session: ClientSession | None = None

    def __init__(self, address: Address, settings: Settings, synchronous: bool) -> None:
        self.peer = str(address)
        self.sent_bytes = self.received_bytes = self.round_trips = 0
        self.has_written = self.is_unreachable = False
        self.queue = _C.OpQueue()
        self.queue.stream_after = 1 if synchronous else _FIRST_BATCH
        self.uploads = uploads.UploadCache()
        self.weight_numbers: set[int] = set()
        self.assignments = Assignments()
        # From each of these ops on, the named module was running.
        self.marks: collections.deque[tuple[int, str | None]] = collections.deque(
            maxlen=_MOST_MARKS
        )
        self.after_close: Callable[[], object] = bool
        self._settings, self._is_synchronous = settings, synchronous
        self._context = settings.context_for_gradients(_torch.CPU)
        # It keeps batches in the order in which they were taken.
        self._lock = threading.RLock()
        # Ctrl-C must not lose a batch. The worker passes over one that comes twice.
        self._unsent: collections.deque[OpBatch] = collections.deque()
        self._changes = self._queued_bytes = self._bytes_in_flight = 0
        self._session = ClientSession(
            address, settings, ServerStatus(), lifetime.tidier(self), handshake.WORKER
        )
        self.piece_bytes = max(min(_PIECE_BYTES, self._session.peer_max_size // 4), 16)
        lifetime.add(self)
        lifetime.close_all_at_exit()
        self._session.start_heartbeat()

    make_plan = staticmethod(planner.make_plan)
    place = placement.place
    copy_for_reading = placement.copy_for_reading
    upload = uploads.upload

    def upload_once(self, tensor: Tensor) -> Tensor:
        return self.uploads.find(self, tensor)

    @property
    def ending(self) -> str | None:
        """Why the worker has no more of this client's tensors."""
        assert self._session is not None
        return self._session.ending

    @property
    def change_count(self) -> int:
        self._changes += self.queue.writes
        return self._changes

    # Sending.

    def _submit(self, request: Request, value: Any, awaited: bool) -> Pending:
        assert self._session is not None
        with _torch.unobserved():
            body, _ = bodies.encode(value, self._settings, self._settings.codec)
        pending = self._session.submit(request, body, awaited=awaited)
        size = frames.size_of(body) + _FRAME_BYTES
        self.sent_bytes += size
        self.received_bytes += _FRAME_BYTES
        self._bytes_in_flight += size
        return pending

    def _send_queue(self) -> bool:
        """Whether the connection has taken it."""
        queue, is_taken = self.queue, True
        if queue.op_count or queue.released_count:
            self._changes += queue.writes
            self.has_written |= queue.writes
            # No line of Python comes between the two, at which Ctrl-C could be raised.
            self._unsent.extend(map(queue.take, [UNRESOLVED]))
            self._queued_bytes = 0
        if (ending := self.ending) is not None:
            self._unsent.clear()
            raise LinkError(
                f"{ending}, so this tensor is gone. To go on, offload the modules again and load a "
                "checkpoint"
            )
        while self._unsent:
            program, inputs, kept, released, _, first_op = self._unsent[0]
            request = requests.RunBatch(first_op, self.has_written)
            try:
                pending = self._submit(request, (program, inputs, kept, released), False)
            except Error:
                self._unsent.popleft()
                raise
            self._unsent.popleft()
            is_taken &= pending.send_error is None
        return is_taken

    def stream(self) -> None:
        """Sends the queue, and waits only if the worker is far behind or the connection lost."""
        session, queue = self._session, self.queue
        assert session is not None
        with self._lock:
            if self._is_synchronous or not self._send_queue():
                return self.wait()
            queue.stream_after = min(2 * queue.stream_after, _LONGEST_BATCH)
            if session.backlog % _POLL_BACKLOG == 0 or self._bytes_in_flight > self.piece_bytes:
                session.poll()
                self._bytes_in_flight *= session.backlog > 1
            if session.backlog >= _MOST_BACKLOG or self._bytes_in_flight >= _MOST_BYTES_IN_FLIGHT:
                self.wait()

    def note_upload(self, size: int) -> None:
        self._queued_bytes += size
        if self._queued_bytes >= self.piece_bytes:
            self.stream()

    def tidy(self) -> None:
        if self._lock.acquire(blocking=False):
            try:
                self._send_queue()
            finally:
                self._lock.release()

    # Waiting.

    def _read(self, connection: Connection, frame: Frame) -> tuple[int, Any]:
        self.received_bytes += frame.body if isinstance(frame.body, int) else len(frame.body)
        with _torch.unobserved():
            value = connection.read_body(frame, bodies.decode, self._settings, self._context, None)
        return frame.flags, value

    def ask(self, request: Request, value: Any) -> Any:
        """Sends the queue and the request. Returns the answer, or raises for an op that failed."""
        assert self._session is not None
        with self._lock:
            try:
                self._send_queue()
                self.round_trips += 1
                flags, answer = self._session.wait(self._submit(request, value, True), self._read)
            except LinkError as error:
                self.is_unreachable = True
                if isinstance(error, SessionEnded):
                    raise LinkError(f"{error}, so the offloaded tensors are gone") from None
                raise
            self.is_unreachable, self._bytes_in_flight = False, 0
            self.queue.stream_after = 1 if self._is_synchronous else _FIRST_BATCH
            if flags & requests.OP_FAILED:
                self.uploads.clear()  # Some may have been among the ops that did not run.
                self._submit(requests.ClearFailure(), None, False)
                raise self._explain(*answer)
            if len(self.marks) > 1 and not self.queue.op_count:
                latest = self.marks[-1]
                self.marks.clear()
                self.marks.append(latest)
            return answer

    def _explain(self, op_number: int, what: str, is_limit: bool, cause: str) -> Error:
        labels = [label for first, label in self.marks.copy() if first <= op_number]
        where = f"in {labels[-1]}" if labels and labels[-1] else "outside any module's forward"
        advice = "" if self._is_synchronous else _ADVICE
        kind = LimitError if is_limit else GraphError
        return kind(f"{what} failed on the worker at {self.peer}, {where}: {cause}{advice}")

    def wait(self) -> None:
        """Returns once the worker has run every op."""
        self.read([])

    def read(self, numbers: Sequence[int]) -> list[Tensor | None]:
        """None stands for a tensor that the worker does not have."""
        tensors = self.ask(requests.ReadTensors(), list(numbers))
        if not isinstance(tensors, list) or len(tensors) != len(numbers):
            raise FormatError(f"{self.peer} did not send the tensors that were asked for")
        return tensors

    def fetch(self, numbers: Sequence[int]) -> list[Tensor]:
        tensors = [each for each in self.read(numbers) if isinstance(each, Tensor)]
        if len(tensors) < len(numbers):
            raise GraphError(f"{self.peer}: {requests.LOST_TENSOR}")
        return tensors

    def run_op(self, name: str, args: Any, kwargs: Any) -> Any:
        self._changes += 1
        return self.ask(requests.RunOp(self.queue.reserve(_MOST_RESULTS)), (name, args, kwargs))

    # The end.

    def close(self) -> None:
        """Ends the session, and with it every tensor on the worker."""
        assert self._session is not None
        self._session.close(f"the Offload to {self.peer} was closed")
        self.queue.stream_after = 1
        self.uploads.close()
        self.after_close()

    def __del__(self) -> None:
        lifetime.close_soon(self, self._session)

    def renew_after_fork(self) -> None:
        """The tensors stay the parent's."""
        self._lock, self.after_close = threading.RLock(), bool
        self.queue.stream_after = 1
        if self._session is not None:
            self._session.disown()


_torch.never_compile(WorkerProxy.stream)
_torch.never_compile(WorkerProxy.ask)
_torch.never_compile(WorkerProxy.copy_for_reading)
