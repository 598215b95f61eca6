"""The proxy of a served module: its description, its current session, and its steps."""

import contextlib
from collections.abc import Iterable
from typing import Any, TypeVar

from gradwire._remote_tensors import operators
from gradwire._remote_tensors.proxy import OnSubmit, Proxy
from gradwire._remote_tensors.tensor import is_on, update_copies
from gradwire._serving.description import Description, Training
from gradwire._sessions import lifetime, requests
from gradwire._sessions.client import Accept, ClientSession, ServerStatus, SessionEnded
from gradwire._sessions.requests import Call, CountFor, ReadTensors, RunOp, RunOps, Step, StepPart
from gradwire._transport.address import Address
from gradwire._transport.connection import Connection
from gradwire._transport.frames import Body
from gradwire._transport.settings import Settings
from gradwire.errors import FormatError, GraphError, LinkError

T = TypeVar("T")

# How often a request that had no effect moves on to a new session.
_MOST_SESSIONS = 8
# These run the served module, or read or write its weights.
_USES_WEIGHTS = (Call, RunOps, RunOp, ReadTensors, Step)
_CHANGES_NOTHING = (RunOps, ReadTensors, requests.Describe)


class ServerProxy(Proxy):
    ending = None
    """A new session takes the place of one that has ended."""

    def __init__(self, target: Address | Connection, settings: Settings) -> None:
        peer = target.peer if isinstance(target, Connection) else str(target)
        super().__init__(peer, settings, remembers_uploads=False)
        self.target, self.status = target, ServerStatus()
        self.description: Description | None = None
        # The instance of the server that the description is of.
        self._described: str | None = "none"
        self._closed_by_user, self._ops_before_step = False, 0
        # The count of ops that had run, and the next handle's number, when a session last ended.
        self._ops_lost = self._handles_lost = 0
        self.step_is_due = False
        """Whether its own optimizer has had gradients since it last stepped."""
        self.has_kept_gradients = False
        """Whether a backward has added to the `.grad` of parameters that nothing trains."""
        self.stepped_together: set[int] = set()
        """The ids of the sealed parameters that the latest backward gave gradients."""
        self.unfinished_passes: set[int] = set()
        """For `Remote.step`: the backward passes that began to add gradients and did not finish."""
        self.awaits_manual_step = False
        """Whether the client's optimizer has stepped since the latest backward."""
        if isinstance(target, Connection):
            # A link's server is already listening for signs of life.
            self._start_session()

    runs = staticmethod(operators.runs_on_a_server)

    @property
    def takes_local_operands(self) -> bool:  # type: ignore[override]
        """Outside a step, the client's own tensors stay on the client."""
        return bool(self.step_part)

    def _describe_failure(self, op_name: str, op_number: int, problem: str) -> str:
        return f"{op_name} failed on the server at {self.peer}: {problem}"

    def before_replacing_weight(self) -> None:
        raise GraphError(
            "assigning to a served weight's .data, or changing its shape, would not reach the "
            "server: write with .data.copy_(value)"
        )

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
            description = Description.from_plain(self.request(requests.Describe()))
        return description.irregular_keys

    # Sessions.

    def _start_session(self) -> ClientSession:
        self._session = ClientSession(self.target, self.settings, self.status)
        self._closed_by_user = False
        lifetime.keep_alive(self, self._session)
        return self._session

    def _live_session(self) -> ClientSession:
        session = self._session
        if session and session.ending is None and self._described == self.status.instance:
            return session
        for _ in range(_MOST_SESSIONS - 1):
            with contextlib.suppress(SessionEnded):
                return self._renew_session()
        return self._renew_session()

    def _renew_session(self) -> ClientSession:
        """Replaces a session that has ended, but first reports what was lost with it."""
        if (session := self._session) is not None and session.ending is not None:
            if isinstance(self.target, Connection):
                raise LinkError(session.ending)
            self._session = None
            self._ops_lost, self._handles_lost = self._confirmed_ops, self.queue.reserve(1)
            if self._written_ops > self._confirmed_ops:
                self._confirmed_ops = self._sent_ops
                raise LinkError(f"{session.ending}, so the last write may not have been applied")
            if session.flags & requests.HOLDS_BUFFERS and not self._closed_by_user:
                raise LinkError(
                    f"{session.ending}. The buffers that this client's calls had updated there are "
                    "lost, and the next call starts from the served ones"
                )
        session = self._session or self._start_session()
        if self._described != self.status.instance:
            self._read_description(session)
        return session

    def any_lost(self, values: Iterable[Any]) -> bool:
        """Whether any of these is a tensor that the server dropped with an earlier session."""
        handles = (each._handle for each in values if is_on(self, each))
        older = (x for x in handles if x.number < self._handles_lost and not x.memory.is_weight)
        # An op that was still queued then has made its result in the present session.
        return bool(self._handles_lost) and any(x.made_by <= self._ops_lost for x in older)

    def _read_description(self, session: ClientSession) -> None:
        found = Description.from_plain(session.wait(session.submit(requests.Describe()), self.read))
        known = self.description
        if known is not None and (known.has_trained_tensors or found.has_trained_tensors):
            if not known.has_same_tensors(found):
                raise LinkError(
                    f"{self.peer} has restarted, and serves other parameters than this Remote "
                    "has: make a new Remote"
                )
            found = found._replace(tensors=known.tensors)
        self.description, self._described = known if known == found else found, self.status.instance
        self.queue.memory_limit = found.memory_limit

    # Requests.

    def _session_for(self, request: requests.Request) -> ClientSession:
        session = self._live_session()
        if self.status.lost_version is not None and isinstance(request, _USES_WEIGHTS):
            raise LinkError(
                f"{self.peer} has restarted with older weights than this client has used. Load a "
                "state dict or a checkpoint that fits it, or make a new Remote to use it as it is"
            )
        return session

    def has_lost_steps(self) -> bool:
        """Whether the server has restarted with older weights than this client has used."""
        self.count_steps(CountFor.COMPARING)  # Only a request finds out about a restart.
        return self.status.lost_version is not None

    def _may_send_without_waiting(self) -> bool:
        """The server may end a session that holds nothing at any time."""
        session = self._session
        return bool(session and not session.ending and session.flags & requests.HOLDS_STATE)

    def _exchange(
        self,
        request: requests.Request,
        body: Body,
        accept: Accept[T],
        session: ClientSession | None,
        on_submit: OnSubmit | None,
    ) -> T:
        """A request that needs no particular session, and had no effect, moves on to a new one."""
        if session is not None and session.ending is not None:
            raise LinkError(f"{session.ending}, and with it what this needs there")
        has_exited = self._closed_by_user and self.after_close is not None
        self.change_count += not (has_exited or isinstance(request, _CHANGES_NOTHING))
        tries_left, written_ops = 0 if session else _MOST_SESSIONS, self._written_ops
        while True:
            try:
                return super()._exchange(request, body, accept, session, on_submit)
            except SessionEnded as ended:
                # A server of a chain may have passed the request on before it died.
                is_chain = self.description is not None and self.description.is_chain
                harmless = ended.had_no_effect or (ended.restarted and not is_chain)
                if not (tries_left and harmless):
                    raise LinkError(str(ended)) from None
                tries_left, self._written_ops = tries_left - 1, written_ops

    def post(self, request: requests.Request) -> None:
        """For what matters only to the present session. It never waits or fails."""
        if (session := self._session) is not None:
            session.post(request)

    def synchronize(self) -> None:
        """Returns once the server has made every write, or raises what failed."""
        if self.queue.writes or self._written_ops > self._confirmed_ops:
            self.wait()

    # Steps.

    def begin_step(self, writes: bool) -> None:
        """A step that will write to the weights first makes sure that this client may."""
        with self._lock:
            session = self._session
            is_writer = session and not session.ending and session.flags & requests.IS_WRITER
            if writes and not is_writer:
                self.flush(wait=True, part=StepPart.BEFORE)
            elif self.queue.writes:
                self.flush()  # What was written before the step must not be undone with it.
            self.step_part, self._ops_before_step = StepPart.UNFINISHED, self.queue.total_op_count

    def end_step(self, failed: bool) -> None:
        """It waits, so that every later call of any client sees the step."""
        with self._lock:
            self.step_part = StepPart.NONE
            if self.queue.writes or self._written_ops > self._ops_before_step:
                self.flush(wait=True, part=StepPart.FAILED if failed else StepPart.LAST)

    def count_steps(self, purpose: CountFor) -> list[tuple[int, int]]:
        """For each optimizer of the chain, its steps and the checksum of its server's buffers."""
        if purpose != CountFor.SAVING:
            self._forget_failed_step()
        counts: Any = self.request(requests.CountSteps(purpose))
        pairs = (type(each) is tuple and [*map(type, each)] == [int, int] for each in counts or ())
        if not isinstance(counts, list) or not all(pairs):
            raise FormatError(f"{self.peer} did not send its counts of steps")
        has_optimizer = self.describe().training in (Training.AUTO, Training.MANUAL)
        if purpose == CountFor.ACCEPTING:
            self.status.lost_version = None
        elif purpose == CountFor.SAVING and self.status.lost_version and has_optimizer:
            counts[:1] = [(self.status.lost_version, 0)]
        return counts

    def random_states(self) -> Any:
        """Those of the servers that this client trains, from here down. None if it trains none."""
        is_trained = self.describe().training == Training.CLIENT
        return self.request(requests.RandomStates(False)) if is_trained else None

    def set_random_states(self, states: Any) -> None:
        if states is not None and self.describe().training == Training.CLIENT:
            self.ask(requests.RandomStates(True), states)

    def _forget_failed_step(self) -> None:
        """Ops for weights that a restart has lost would stand in the way of loading new ones."""
        with self._lock:
            if self._session is not None and self._session.ending is not None:
                self._written_ops = 0
            self._live_session()
            if self.status.lost_version is not None:
                self._drop_queue()

    # The end.

    def close(self) -> None:
        """Waits for the last write, and ends the session."""
        with self._lock:
            try:
                self.synchronize()
                if self.after_close is not None:
                    # A spawned server ends now, and state dicts that are alive need their values.
                    with contextlib.suppress(LinkError):
                        update_copies(list(self.entries.values()))
            finally:
                self._closed_by_user, self._written_ops = True, 0
                if self._session is not None:
                    self._session.close(f"the Remote of {self.peer} was closed")

    def renew_after_fork(self) -> None:
        """A child is another client."""
        super().renew_after_fork()
        self._closed_by_user, self._written_ops = True, 0
