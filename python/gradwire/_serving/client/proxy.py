"""A server as one client sees it: its description, its queue of ops, and the session of the day."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor

from gradwire import _C, _torch
from gradwire._links import bodies
from gradwire._remote_tensors import served_placement, served_planner
from gradwire._remote_tensors.tensor import UNRESOLVED
from gradwire._serving.description import Description, Training
from gradwire._sessions import lifetime, requests
from gradwire._sessions.client import (
    Accept,
    ClientSession,
    Pending,
    ServerStatus,
    SessionEnded,
    ignore_reply,
)
from gradwire._sessions.requests import CountFor, Request, StepPart
from gradwire._transport.address import Address
from gradwire._transport.connection import Connection
from gradwire._transport.frames import Body, Frame
from gradwire._transport.settings import Settings
from gradwire.errors import FormatError, LinkError

T = TypeVar("T")

# The queue is sent, and waited for, once it holds this much from home.
_MOST_UPLOAD_BYTES = 16 << 20
# Past this many requests in flight, one that nobody would wait for is waited for.
_MOST_BACKLOG = 64
# How often a request that had no effect moves on to a new session.
_MOST_SESSIONS = 8
# These run the served module, or read or write its weights.
_USES_WEIGHTS = (requests.Call, requests.RunOps, requests.ApplyGradients)


class ServerProxy:
    """The `TensorServer` of one Remote. It holds no tensor of its own, so it dies with the last."""

    def __init__(self, target: Address | Connection, settings: Settings) -> None:
        self.target, self.settings = target, settings
        self.queue = _C.OpQueue()
        self.status = ServerStatus()
        self.description: Description | None = None
        # It keeps ops and requests in the order in which they were made.
        self._lock = threading.RLock()
        self._session: ClientSession | None = None
        # The instance of the server that the description is of.
        self._described: str | None = "none"
        self._closed_by_user = False
        self._changes = self._upload_bytes = 0
        self._singles: dict[int, Tensor] = {}
        self.in_step = False
        self._step_is_open = False
        # Whether its own optimizer has had gradients since it last stepped.
        self.step_is_due = False
        # For `Remote.close`. A proxy that is only dropped leaves a spawned server to its copies.
        self.after_close: Callable[[], object] = bool
        lifetime.add(self)
        if isinstance(target, Connection):
            # A link's server is already listening for signs of life.
            self._start_session()

    @property
    def peer(self) -> str:
        return self.target.peer if isinstance(self.target, Connection) else str(self.target)

    @property
    def holds_buffers(self) -> bool:
        return self._session is not None and bool(self._session.flags & requests.HOLDS_BUFFERS)

    def describe(self) -> Description:
        """Connects, if it never has."""
        if self.description is None:
            with self._lock:
                self._live_session()
        assert self.description is not None
        return self.description

    def irregular_keys(self) -> list[str]:
        """As of now, since a forward may have made or resized a buffer."""
        description = self.describe()
        if description.training == Training.CLIENT and any(x.buffers for x in description.layers):
            description = Description.from_plain(self.request(requests.Describe(), b"", self.read))
        return description.irregular_keys

    # Sessions.

    def _start_session(self) -> ClientSession:
        when_idle = lifetime.tidier(self)
        self._session = ClientSession(self.target, self.settings, self.status, when_idle)
        self._closed_by_user = False
        lifetime.close_all_at_exit()
        self._session.start_heartbeat()
        return self._session

    def _live_session(self) -> ClientSession:
        session = self._session
        if session and session.ending is None and self._described == self.status.instance:
            return session
        for tries_left in reversed(range(_MOST_SESSIONS)):
            session = self._session
            if session is not None and session.ending is not None:
                if isinstance(self.target, Connection):
                    raise LinkError(session.ending)
                self._session = None
                if session.flags & requests.HOLDS_BUFFERS and not self._closed_by_user:
                    raise LinkError(
                        f"{session.ending}. The buffers that this client's calls had updated "
                        "there are lost, and the next call starts from the served ones"
                    )
            session = self._session or self._start_session()
            if self.description is not None and self._described == self.status.instance:
                return session
            try:
                self._read_description(session)
                return session
            except SessionEnded:
                if not tries_left:
                    raise
        raise AssertionError

    def _read_description(self, session: ClientSession) -> None:
        found = Description.from_plain(session.wait(session.submit(requests.Describe()), self.read))
        known = self.description
        if known is not None and (known.tensors or found.tensors):
            if not known.has_same_tensors(found):
                raise LinkError(
                    f"{self.peer} has restarted, and serves other parameters than this Remote "
                    "has: make a new Remote"
                )
            found = found._replace(tensors=known.tensors)
        self.description, self._described = known if known == found else found, self.status.instance

    def read(self, connection: Connection, frame: Frame) -> Any:
        """An `Accept` for a reply whose body has no gradients to return."""
        context = self.settings.context_for_gradients(_torch.CPU)
        return connection.read_body(frame, bodies.decode, self.settings, context, None)

    # Requests.

    def request(
        self,
        request: Request,
        body: Body = b"",
        accept: Accept[T] = ignore_reply,
        *,
        session: ClientSession | None = None,
        on_submit: Callable[[ClientSession, Pending], None] | None = None,
    ) -> T:
        """Sends the queue and then the request, and waits. Without `session`, any will do."""
        tries_left = 0 if session else _MOST_SESSIONS
        try:
            while True:
                with self._lock:
                    if session is not None and session.ending is not None:
                        raise LinkError(f"{session.ending}, and with it what this needs there")
                    used = session or self._live_session()
                    if self.status.lost_version is not None and isinstance(request, _USES_WEIGHTS):
                        raise self._lost_steps()
                    is_ops = type(request) is requests.RunOps
                    if not is_ops and (self.queue.op_count or self.queue.released_count):
                        self._send_queue()
                        used = session or self._live_session()
                    self._changes += not is_ops
                    pending = used.submit(request, body)
                if on_submit is not None:
                    on_submit(used, pending)
                try:
                    return used.wait(pending, accept)
                except SessionEnded as ended:
                    # A server of a chain may have passed the request on before it died.
                    is_chain = self.description is not None and self.description.is_chain
                    harmless = ended.had_no_effect or (ended.restarted and not is_chain)
                    if not (tries_left and harmless):
                        raise LinkError(str(ended)) from None
                    tries_left -= 1
        finally:
            if self.status.failure is not None:
                self._report_failure()

    def post(self, request: Request) -> None:
        """For what matters only to the present session. It never waits or fails."""
        if (session := self._session) is not None:
            session.post(request)

    def _report_failure(self) -> None:
        failure, self.status.failure = self.status.failure, None
        if failure is not None:
            raise failure

    def _lost_steps(self) -> LinkError:
        return LinkError(
            f"{self.peer} has restarted with older weights than this client has used. Load a "
            "state dict or a checkpoint that fits it, or make a new Remote to use it as it is"
        )

    # The queue.

    make_plan = staticmethod(served_planner.make_plan)
    place = staticmethod(served_placement.place)
    upload = served_placement.upload

    @property
    def change_count(self) -> int:
        self._changes += self.queue.writes
        return self._changes

    def _take_queue(
        self, part: StepPart, fetched: Sequence[int] = (), gradients: list[int] | None = None
    ) -> tuple[requests.RunOps, Body, list[int]]:
        if part == StepPart.NONE and self.in_step:
            part = StepPart.UNFINISHED
        matters = bool(self.queue.op_count or part)
        if self.queue.writes:
            self._changes += 1
            self._singles = {}
            self._step_is_open = part == StepPart.UNFINISHED
        self._upload_bytes = 0
        program, inputs, kept, released, singles, _ = self.queue.take(UNRESOLVED)
        wanted = list(dict.fromkeys([*fetched, *singles])) if fetched else []
        with _torch.unobserved():
            body, _ = bodies.encode(
                (program, inputs, kept, released, wanted, gradients), self.settings, None
            )
        return requests.RunOps(part, matters), body, wanted

    def _send_queue(
        self, part: StepPart = StepPart.NONE, gradients: list[int] | None = None, wait: bool = False
    ) -> None:
        """It waits only if it must, so that a step costs no round trip."""
        with self._lock:
            request, body, _ = self._take_queue(part, gradients=gradients)
            session = self._session
            if session is None or session.ending is not None:
                if request.matters or wait:
                    self.request(request, body)
                return
            # The server may end a session that holds nothing at any time, and may refuse a writer.
            is_writing = part == StepPart.LAST and gradients is None
            needed = requests.IS_WRITER if is_writing else requests.HOLDS_STATE
            is_safe = bool(session.flags & needed) and self.status.lost_version is None
            if wait or session.backlog >= _MOST_BACKLOG or (request.matters and not is_safe):
                if request.matters or self.status.lost_version is None:
                    self.request(request, body)
            elif session.submit(request, body, awaited=False).send_error and request.matters:
                self.request(requests.Sync(), session=session)

    def synchronize(self) -> None:
        """Returns once the server has done all that was asked of it, or raises what failed."""
        session = self._session
        if self.queue.writes:
            self._send_queue(wait=True)
        elif session is not None and session.ending is None and session.has_unconfirmed_ops:
            self.request(requests.Sync(), session=session)
        self._report_failure()

    def fetch(self, numbers: Sequence[int]) -> list[Tensor]:
        singles = self._singles
        if not self.queue.writes and all(number in singles for number in numbers):
            return [singles[number].clone() for number in numbers]
        # The lock is held while it waits, lest a later op overtake these on a new session.
        with self._lock:
            request, body, wanted = self._take_queue(StepPart.NONE, numbers)
            tensors = self.request(request, body, self.read)
            if not isinstance(tensors, list) or [*map(type, tensors)] != [Tensor] * len(wanted):
                raise FormatError(f"{self.peer} did not send the tensors that were asked for")
            found = dict(zip(wanted, tensors, strict=True))
            self._singles = {number: found[number] for number in found.keys() - numbers}
        return [found[number] for number in numbers]

    def note_upload(self, size: int) -> None:
        self._upload_bytes += size
        if self._upload_bytes >= _MOST_UPLOAD_BYTES:
            self.send_uploads()

    def send_uploads(self) -> None:
        if self._upload_bytes:
            self._send_queue(wait=True)

    def tidy(self) -> None:
        """While the client idles, lets the server free what the client has dropped."""
        if self.queue.released_count and self._lock.acquire(blocking=False):
            try:
                if not (self.in_step or self.queue.op_count):
                    self._send_queue()
            finally:
                self._lock.release()

    # Steps.

    def begin_step(self) -> None:
        """What was written before the step must not be undone with it."""
        with self._lock:
            if self.queue.writes and self.describe().training == Training.CLIENT:
                self._send_queue()
            self.in_step, self._step_is_open = True, False

    def end_step(self, failed: bool) -> None:
        with self._lock:
            self.in_step = False
            if self.queue.writes or self._step_is_open:
                self._step_is_open = False
                self._send_queue(StepPart.FAILED if failed else StepPart.LAST)

    def step_server(self, gradients: list[int], wait: bool = False) -> None:
        """Makes its optimizer step. Each of its tensors has the handle of a gradient here, or 0."""
        self._send_queue(StepPart.LAST, gradients, wait)
        self._step_is_open = self.step_is_due = False

    def count_steps(self, purpose: CountFor) -> list[tuple[int, int]]:
        """For each optimizer of the chain, its steps and the checksum of its server's buffers."""
        if purpose != CountFor.SAVING:
            with self._lock:
                self._forget_failed_step()
        counts = self.request(requests.CountSteps(purpose), accept=self.read)
        if not isinstance(counts, list) or not all(
            type(each) is tuple and [*map(type, each)] == [int, int] for each in counts
        ):
            raise FormatError(f"{self.peer} did not send its counts of steps")
        has_optimizer = self.describe().training in (Training.AUTO, Training.MANUAL)
        if purpose == CountFor.ACCEPTING:
            self.status.lost_version = None
        elif purpose == CountFor.SAVING and self.status.lost_version and has_optimizer:
            counts[:1] = [(self.status.lost_version, 0)]
        return counts

    def random_states(self) -> Any:
        """Those of the servers that this client trains, from here down. None if it trains none."""
        if self.describe().training != Training.CLIENT:
            return None
        body, _ = bodies.encode(None, self.settings, None)
        return self.request(requests.RandomStates(False), body, self.read)

    def set_random_states(self, states: Any) -> None:
        if states is not None and self.describe().training == Training.CLIENT:
            self.request(requests.RandomStates(True), bodies.encode(states, self.settings, None)[0])

    def _forget_failed_step(self) -> None:
        """Ops for weights that a restart has lost would stand in the way of loading new ones."""
        self._live_session()
        if self.status.lost_version is not None:
            self._take_queue(StepPart.NONE)

    # The end.

    def close(self) -> None:
        """Waits for the last step, and ends the session."""
        with self._lock:
            try:
                self.synchronize()
            finally:
                self._closed_by_user = True
                if self._session is not None:
                    self._session.close(f"the Remote of {self.peer} was closed")
                # A step that is still unconfirmed is what `synchronize` has just raised for.
                self.status.failure = None

    def __del__(self) -> None:
        lifetime.close_soon(self, self._session)

    def renew_after_fork(self) -> None:
        """A child is another client."""
        self._lock, self.status.failure, self._closed_by_user = threading.RLock(), None, True
        self.queue.take(UNRESOLVED)
        if self._session is not None:
            self._session.disown()
