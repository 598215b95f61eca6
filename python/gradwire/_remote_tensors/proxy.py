"""A server or a worker as one client sees it: its queue of ops, its session and its failures."""

import abc
import collections
import functools
import gc
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from gradwire import _C, _torch
from gradwire._contract import OpBatch, RemoteOpPlan
from gradwire._format import codecs
from gradwire._links import bodies
from gradwire._remote_tensors import (
    backends,
    batches,
    call_planner,
    dispatch,
    failures,
    operators,
    optimizers,
    placement,
    planner,
    uploads,
)
from gradwire._remote_tensors.aliases import Aliases
from gradwire._remote_tensors.failures import Failure
from gradwire._remote_tensors.tensor import Flag, LocalCopy, RemoteTensor, is_on
from gradwire._sessions import lifetime, requests
from gradwire._sessions.client import Accept, ClientSession, Pending
from gradwire._sessions.requests import Request, StepPart
from gradwire._transport import frames
from gradwire._transport.connection import Connection
from gradwire._transport.frames import Body, Frame
from gradwire._transport.settings import Settings
from gradwire.errors import Error, FormatError

T = TypeVar("T")
OnSubmit = Callable[[ClientSession, Pending], object]

_PIECE_BYTES = 8 << 20
# Past either, the client waits. The server's unread answers must fit in a socket's buffer.
_MOST_BACKLOG, _MOST_BYTES_IN_FLIGHT = 128, 64 << 20
_POLL_BACKLOG = 16
# A frame's header, and about what its fields take.
_FRAME_BYTES = 48
_MOST_RESULTS = 1 << 20
_MOST_THREADS = 256


class _OpFailed(Exception):
    """Carries a reply's Failure out of the code that reads the reply."""


class Proxy(abc.ABC):
    """A handle's `proxy`. It holds no weight, so it dies with the last of its tensors."""

    takes_local_operands = True
    """Whether an op that writes nothing may upload local tensors of several elements."""
    change_count = 0
    """It increases whenever anything but this client's ops may have changed a tensor."""
    step_part = StepPart.NONE
    _device_type = "cpu"
    _session: ClientSession | None = None
    found_inf: Tensor | None = None
    """Where a GradScaler has noted an overflow, if it has unscaled gradients on this server."""

    def __init__(self, peer: str, settings: Settings, remembers_uploads: bool) -> None:
        self.peer, self.settings = peer, settings
        self.queue = _C.OpQueue()
        self.uploads, self.aliases = uploads.UploadCache(self.queue, remembers_uploads), Aliases()
        self.queue.catches_calls = self.runs(operators.SETTING)
        self.entries: weakref.WeakValueDictionary[_C.Memory, LocalCopy] = (
            weakref.WeakValueDictionary()
        )
        self.sent_bytes = self.received_bytes = self.round_trips = 0
        self.after_close: Callable[[], object] | None = None
        # It keeps batches and requests in the order in which they were made.
        self._lock = threading.RLock()
        # A batch waits here until it is sent, so that Ctrl-C cannot lose it. The server passes
        # over one that comes twice.
        self._unsent: collections.deque[OpBatch] = collections.deque()
        self._queued_bytes = self._bytes_in_flight = 0
        # How many ops have been sent, how many up to the latest write, and how many have run.
        self._sent_ops = self._written_ops = self._confirmed_ops = 0
        self._cleared_failure = 0
        self._programs = batches.SentPrograms(self.queue.catches_calls)
        dispatch.install()
        optimizers.follow_steps()
        lifetime.add(self)

    # What differs between a served module and a worker.

    @staticmethod
    @abc.abstractmethod
    def runs(name: str) -> bool:
        """Whether the server's list has this op."""

    @property
    @abc.abstractmethod
    def ending(self) -> str | None:
        """Why none of this client's tensors can be read any more."""

    @abc.abstractmethod
    def _session_for(self, request: Request) -> ClientSession:
        """The session to send a request on. It raises if there is none."""

    @abc.abstractmethod
    def _may_send_without_waiting(self) -> bool: ...

    @abc.abstractmethod
    def _describe_failure(self, op_name: str, op_number: int, problem: str) -> str: ...

    @abc.abstractmethod
    def before_replacing_weight(self) -> None:
        """For an assignment to a weight's `.data`."""

    @abc.abstractmethod
    def close(self) -> None: ...

    @property
    def device_type(self) -> str:
        """That of the worker's device."""
        return self._device_type

    @device_type.setter
    def device_type(self, name: str) -> None:
        self._device_type, self.queue.sends_calls_whole = name, name != "cpu"

    def note_modules(self, roots: Iterable[nn.Module]) -> None:
        """MultiheadAttention leaves its fast path for tensors with a `__torch_function__`, and in
        an encoder with a padding mask, that changes the result."""
        modules = (each for root in roots for each in root.modules())
        self.queue.keeps_fast_paths |= any(isinstance(x, nn.MultiheadAttention) for x in modules)

    # What the callback in C asks.

    make_plan = planner.make_plan
    plan_call = call_planner.plan_call
    place = placement.place
    copy_for_reading = placement.copy_for_reading
    upload = uploads.upload

    def check_write(self, memory: _C.Memory) -> None:
        if memory.has_local_alias:
            self.aliases.check_remote_write(memory)

    def draw_seed(self) -> float:
        """For a draw on the server. As a float, it is no part of a plan's key."""
        return float(torch.randint(1 << 53, (), device=_torch.CPU))

    def send_setting(self, getter: backends.Getter, value: Any) -> None:
        if self.runs(operators.SETTING):
            plan = RemoteOpPlan(operators.SETTING, (), None, may_fail=False)
            _C.queue_op(self.queue, self, plan, backends.describe(getter, value), None)
        self.queue.sent_settings[getter] = value

    def make_room(self, op_name: str, size: int) -> None:
        """Frees cached uploads and garbage cycles, and raises if the op still does not fit."""
        queue = self.queue
        for free in (self.uploads.clear, gc.collect):
            free()
            if queue.used_bytes + size <= queue.memory_limit:
                return
        self.confirm_ops()  # An earlier op's failure comes first.
        subject = self._describe_failure(
            operators.readable_name(op_name), queue.total_op_count, "it"
        )
        raise failures.out_of_memory(subject, queue.used_bytes + size, queue.memory_limit)

    def stream(self) -> None:
        """Sends the queue, and waits only if the server is far behind or the connection lost."""
        with self._lock:
            self.flush()
            if (session := self._session) is None:
                return
            if session.backlog % _POLL_BACKLOG == 0 or self._bytes_in_flight > _PIECE_BYTES:
                session.poll()
                self._bytes_in_flight *= session.backlog > 1
            is_behind = session.backlog >= _MOST_BACKLOG or session.has_send_error
            if is_behind or self._bytes_in_flight >= _MOST_BYTES_IN_FLIGHT:
                self.wait()

    # Sending ops.

    @property
    def piece_bytes(self) -> int:
        """The most bytes of a tensor that one message carries."""
        largest = _PIECE_BYTES if self._session is None else self._session.peer_max_size // 4
        return max(min(_PIECE_BYTES, largest), 16)

    def note_upload(self, size: int) -> None:
        self._queued_bytes += size
        if self._queued_bytes >= self.piece_bytes:
            self.stream()

    def encode(self, value: Any) -> Body:
        with _torch.unobserved():
            return bodies.encode(value, self.settings, codecs.lossless_part(self.settings.codec))[0]

    def flush(self, wait: bool = False, part: StepPart | None = None) -> None:
        """Sends the queue. With `wait`, it returns once every op has run."""
        with self._lock:
            if wait or self.queue.op_count or self.queue.released_count:
                # No line of Python comes between these two, at which Ctrl-C could be raised.
                self._unsent.extend(map(self.queue.take, [planner.Unresolved]))
                self._queued_bytes = 0
            while self._unsent:
                is_last = len(self._unsent) == 1
                self._send_batch(wait and is_last, (is_last and part) or self.step_part)

    def _send_batch(self, wait: bool, part: StepPart) -> None:
        batch = self._unsent[0]
        request = requests.RunOps(batch.first_op, part, self.queue.has_written_weights)
        body = self._programs.pack(batch, synchronizes=wait or not self._may_send_without_waiting())

        def note_sent(*_: object) -> None:
            self._programs.note_sent(batch, body)
            self._sent_ops = batch.first_op + batch.program.op_count
            self._written_ops = self._sent_ops if batch.writes else self._written_ops
            if self._unsent and self._unsent[0] is batch:
                self._unsent.popleft()

        try:
            if wait or (batch.program.op_count and not self._may_send_without_waiting()):
                self._exchange(request, self.encode(tuple(body)), self.read, None, note_sent)
                return
            # A session that has ended has no handles left to release.
            session = self._session_for(request) if batch.program.op_count else self._session
            if session is not None and (batch.program.op_count or session.ending is None):
                self._submit(session, request, self.encode(tuple(body)), False)
            note_sent()
        except Error as error:
            if self._unsent and self._unsent[0] is batch:
                self._cancel(batch.first_op, functools.partial(type(error), *error.args))
                self.queue.raise_failure()
            raise

    def _drop_queue(self) -> None:
        self.queue.take(planner.Unresolved)
        self._unsent.clear()

    def wait(self) -> None:
        """Returns once the server has run every op, or raises for the one that failed."""
        self.queue.raise_failure()
        self.flush(wait=True)

    def confirm_ops(self) -> None:
        """The same, but it does not wait for ops that cannot fail."""
        self.queue.raise_failure()
        if self.queue.fallible_op_count > self._confirmed_ops:
            self.flush(wait=True)

    def tidy(self) -> None:
        """While the client idles, lets the server free what the client has dropped."""
        if self.queue.released_count and not self.step_part and self._lock.acquire(blocking=False):
            try:
                # This thread never waits, and so is never the one that hears of a failure.
                if self._may_send_without_waiting():
                    self.flush()
            finally:
                self._lock.release()

    # Requests.

    def request(
        self,
        request: Request,
        body: Body = b"",
        accept: Accept[T] | None = None,
        *,
        session: ClientSession | None = None,
        on_submit: OnSubmit | None = None,
    ) -> T:
        """Sends the queue and then the request, and waits. `_session_for` chooses by default."""
        self.queue.raise_failure()
        if self.queue.op_count or self.queue.released_count or self._unsent:
            self.flush()
        return self._exchange(request, body, accept or self.read, session, on_submit)

    def ask(self, request: Request, value: Any) -> Any:
        return self.request(request, self.encode(value))

    def _submit(self, session: ClientSession, request: Request, body: Body, awaited: bool) -> Any:
        size = frames.size_of(body) + _FRAME_BYTES
        self.sent_bytes += size
        self.received_bytes += _FRAME_BYTES
        self._bytes_in_flight += size
        return session.submit(request, body, awaited=awaited)

    def _exchange(
        self,
        request: Request,
        body: Body,
        accept: Accept[T],
        session: ClientSession | None,
        on_submit: OnSubmit | None,
    ) -> T:
        """One round trip. Other threads may send while it waits, unless the caller has the lock."""
        with self._lock:
            session = session or self._session_for(request)
            pending, sent_ops = self._submit(session, request, body, True), self._sent_ops
            self.round_trips += 1
        if on_submit is not None:
            on_submit(session, pending)
            sent_ops = self._sent_ops if type(request) is requests.RunOps else sent_ops

        def accept_unless_failed(connection: Connection, frame: Frame) -> T:
            self.received_bytes += frame.body if isinstance(frame.body, int) else len(frame.body)
            if frame.flags & requests.OP_FAILED:
                raise _OpFailed(Failure(*self.read(connection, frame)))
            return accept(connection, frame)

        try:
            answer = session.wait(pending, accept_unless_failed)
        except _OpFailed as failed:
            failure = failed.args[0]
        else:
            self._confirmed_ops, self._bytes_in_flight = max(self._confirmed_ops, sent_ops), 0
            if len(self.queue.op_counts) > _MOST_THREADS and sent_ops == self.queue.total_op_count:
                self.queue.op_counts.clear()
            self.queue.raise_failure()
            return answer
        raise self._clear(session, failure)

    def read(self, connection: Connection, frame: Frame) -> Any:
        """An `Accept` for a reply whose body has no gradients to return."""
        if not frame.body:
            return None
        context = self.settings.context_for_gradients(_torch.CPU)
        with _torch.unobserved():
            return connection.read_body(frame, bodies.decode, self.settings, context, None)

    def read_tensors(self, numbers: Sequence[int]) -> list[Tensor | None]:
        """None stands for a tensor that the server does not have."""
        tensors = self.ask(requests.ReadTensors(), list(numbers))
        if not isinstance(tensors, list) or len(tensors) != len(numbers):
            raise FormatError(f"{self.peer} did not send the tensors that were asked for")
        return tensors

    def fetch(self, numbers: Sequence[int]) -> list[Tensor]:
        self.aliases.check_local_writes()
        tensors = [each for each in self.read_tensors(numbers) if isinstance(each, Tensor)]
        if len(tensors) < len(numbers):
            raise failures.lost_tensor(self.peer)
        return tensors

    def run_op(self, name: str, args: Any, kwargs: Any) -> Any:
        self.aliases.check_local_writes()
        request = requests.RunOp(self.queue.reserve(_MOST_RESULTS), self.step_part)
        return self.ask(request, (name, args, kwargs))

    def as_entry(self, alias: RemoteTensor) -> RemoteTensor:
        """Makes a weight's `detach()` an entry of a state dict, from which the client computes.

        A tied weight's entries share one local copy, since savers tell ties by their addresses.
        """
        copy = self.entries.get(alias._handle.memory)
        if copy is None or copy.handle is not alias._handle:
            copy = self.entries[alias._handle.memory] = LocalCopy(alias)
        alias._local_copy = copy
        return alias

    # Failures.

    def upload_lent_copies(self) -> None:
        """Other code may have written to the memory that it was lent, as through NumPy."""
        for tensor in list(self.live_tensors()):
            if (copy := tensor._local_copy) and copy.is_lent and copy.is_current:
                placement.write_back(tensor, copy.view_for(tensor))

    def live_tensors(self) -> Iterator[RemoteTensor]:
        """Every tensor of this server's that is alive in this process."""
        found = {id(each): each for each in (reference() for reference in self.queue.tensors[:])}
        return (each for each in found.values() if is_on(self, each))

    def _cancel(self, first_op: int, make_error: Callable[[], BaseException]) -> None:
        """The ops from this one on will never run. Each thread that issued one gets the error."""
        next_op = self.queue.cancel(first_op, make_error)
        while self._unsent:
            for number in self._unsent.popleft().released:
                # This handle dies at once, so the next batch releases its tensor again.
                self.queue.handle(self, number, 0, 0)
        self.uploads.clear()
        self.queue.sent_settings.clear()
        self._programs.clear()
        self._sent_ops = self._confirmed_ops = next_op
        for tensor in self.live_tensors():
            if first_op < tensor._handle.made_by <= next_op:
                tensor._handle.flags |= Flag.LOST

    def _clear(self, session: ClientSession, failure: Failure) -> Error:
        """Lets the server run ops again. Returns the error for this thread."""
        message = self._describe_failure(failure.op_name, failure.op_number, failure.message)
        make_error = functools.partial(failures.make_error, failure.cause, message)
        with self._lock:
            # Several threads may be told of one failure.
            if failure.serial != self._cleared_failure:
                self._cancel(failure.op_number, make_error)
                self._submit(session, requests.ClearFailure(failure.serial), b"", False)
                self._cleared_failure = failure.serial
        self.queue.raise_failure()
        return make_error()

    # The end.

    def __del__(self) -> None:
        lifetime.close_soon(self, self._session)

    def renew_after_fork(self) -> None:
        """The session stays the parent's."""
        self._lock, self.after_close = threading.RLock(), None
        self._drop_queue()
        if self._session is not None:
            self._session.disown()


for _method in (Proxy.stream, Proxy.request, Proxy.make_room, Proxy.copy_for_reading):
    _torch.never_compile(_method)
