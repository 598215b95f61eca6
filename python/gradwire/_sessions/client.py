"""A client's session with a server, over as many connections as it takes."""

import collections
import contextlib
import dataclasses
import functools
import queue
import secrets
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from gradwire._sessions import requests
from gradwire._sessions.exactly_once import MOST_UNANSWERED, ClientState
from gradwire._sessions.requests import Attach, Attached, Request
from gradwire._sessions.ssh import NoWorker, SshAddress
from gradwire._transport import frames, handshake, sockets
from gradwire._transport.address import Address
from gradwire._transport.connection import Connection
from gradwire._transport.demultiplexer import Box, FrameDemultiplexer
from gradwire._transport.frames import Body, Frame, Kind
from gradwire._transport.settings import Settings
from gradwire.errors import Error, LimitError, LinkError, LinkTimeout

T = TypeVar("T")
Accept = Callable[[Connection, Frame], T]

_SHORTEST_PAUSE = 0.01
_REDIAL_PAUSE = 0.25
# A request that loses its connection this often is taken to be the cause.
_MOST_LOSSES = 20
_GAVE_UP = "had given up waiting for this client"
_REPLY, _FAILURE = int(Kind.REPLY), int(Kind.FAILURE)


class SessionEnded(LinkError):
    """The server has ended this session, and has dropped its state."""

    had_no_effect = False
    """The request never ran."""
    restarted = False
    """What the request did there has ended with the server's process."""


@dataclasses.dataclass
class ServerStatus:
    """What a client has heard from a server, over all its sessions."""

    instance: str | None = None
    version: int = 0
    # The version that a restarted server has not come back to.
    lost_version: int | None = None


class Pending:
    """A request that has no answer yet. Nobody waits for it if it has no box."""

    __slots__ = ("body", "box", "number", "request", "send_error", "sent_at")

    def __init__(self, request: Request, body: Body, box: Box | None) -> None:
        self.request, self.body, self.box = request, body, box
        self.number, self.sent_at = 0, 0.0
        self.send_error: Error | None = None


class ClientSession:
    """Any thread may submit requests and wait for them. A thread of its own sends heartbeats."""

    def __init__(
        self,
        target: Address | Connection,
        settings: Settings,
        status: ServerStatus,
        service: str = handshake.REMOTE,
    ) -> None:
        self._service = service
        self.peer = target.peer if isinstance(target, Connection) else str(target)
        # Those of the latest reply.
        self.flags = 0
        self.ending: str | None = None
        self._id = secrets.token_hex(16)
        self._address = target if isinstance(target, Address) else None
        self._settings, self._status = settings, status
        self._state: ClientState[Pending] = ClientState()
        # Whoever holds it is bounded by a timeout. It keeps requests in the order of their numbers.
        self._sending = threading.Lock()
        self._posted: collections.deque[Request] = collections.deque()
        self._heard_at = self._progress_at = time.monotonic()
        self._arriving: Pending | None = None
        self._last_run = 1 << 63
        self._restarted = False
        if isinstance(target, Connection):
            target.send(Kind.ATTACH, fields=requests.pack_greeting(Attach(self._id, False, [])))
            self._frames = self._demultiplex(target)
        else:
            dial = functools.partial(self._dial, False)
            connection, attached = sockets.keep_trying(dial, target, settings)
            self._frames = self._demultiplex(connection)
            self._note_instance(attached)
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()

    # Requests.

    def submit(self, request: Request, body: Body = b"", *, awaited: bool = True) -> Pending:
        """Sends a request. If it is `awaited`, the caller goes on to `wait`."""
        pending = Pending(request, body, Box() if awaited else None)
        if type(body) is not bytes or len(body) > self._frames.connection.peer_max_size:
            self._frames.connection.check_size(body)
        if len(self._state.unanswered) >= MOST_UNANSWERED:
            raise LimitError(f"{MOST_UNANSWERED} requests to {self.peer} are unanswered")
        try:
            with self._sending:
                if self._posted:
                    self._send_posted()
                self._issue(pending)
        except BaseException:
            self._abandon(pending)
            if pending.sent_at == 0 and self._address is not None:
                # It may have a number and not have left. The next connection sends it.
                self._frames.connection.abort("a request was interrupted")
            raise
        if self._posted:
            self._flush_posted()
        return pending

    def post(self, request: Request) -> None:
        """For finalizers, which can interrupt any code of any thread. It never waits or fails."""
        if self.ending is None:
            self._posted.append(request)
            self._flush_posted()

    def _flush_posted(self) -> None:
        # Unlike a call of `acquire`, a `with` statement cannot lose the lock to Ctrl-C.
        while self._posted and not self._sending.locked():
            with self._sending:
                self._send_posted()

    def _send_posted(self) -> None:
        while self._posted:
            self._issue(Pending(self._posted.popleft(), b"", None))

    def _issue(self, pending: Pending) -> None:
        pending.number = self._state.issue(pending)
        self._transmit(pending)

    def _transmit(self, pending: Pending) -> None:
        """A failure is left for whoever waits, since answers may still be there to read."""
        kind, fields = requests.pack(pending.request, self._state.take_acknowledgements())
        pending.send_error = None
        try:
            self._frames.connection.send(kind, pending.number, 0, fields, pending.body)
        except LinkError as error:
            pending.send_error = error.with_traceback(None)
        pending.sent_at = time.monotonic()

    @property
    def backlog(self) -> int:
        return len(self._state.unanswered)

    @property
    def peer_max_size(self) -> int:
        return self._frames.connection.peer_max_size

    @property
    def has_send_error(self) -> bool:
        """Whether the latest request could not be sent. A wait resumes the session."""
        pendings = list(self._state.unanswered.values())
        return bool(pendings) and pendings[-1].send_error is not None

    def poll(self) -> None:
        """Reads the answers that have come. A failure is left for whoever waits."""
        with contextlib.suppress(Error):
            self._frames.poll()

    def wait(self, pending: Pending, accept: Accept[T]) -> T:
        """Returns what `accept` makes of the reply."""
        assert pending.box is not None
        losses = 0
        try:
            while True:
                wire = self._frames
                read = functools.partial(self._read_answer, wire.connection, accept)
                try:
                    answer = wire.take(pending.box, self._next_look(pending), read)
                except Error as error:
                    if pending.number not in self._state.unanswered:
                        raise
                    losses += 1
                    self._recover(wire, pending, pending.send_error or error, losses)
                    continue
                if answer is not None:
                    return answer[0]
                self._check_silence(wire, pending)
        finally:
            if pending.number in self._state.unanswered:
                self._abandon(pending)

    def _read_answer(self, connection: Connection, accept: Accept[T], frame: Frame) -> tuple[T]:
        was_streaming = isinstance(frame.body, int)
        try:
            if frame.kind == _FAILURE:
                raise frames.unpack_failure(frame.fields, self.peer)
            result = accept(connection, frame)
            was_streaming = False
            return (result,)
        finally:
            if not (was_streaming and connection.closed):
                self._state.note_answer(frame.number)
                self._heard_at = self._progress_at = time.monotonic()

    def _abandon(self, pending: Pending) -> None:
        """Its caller has left, and may change the tensors that its body borrows."""
        box, pending.box = pending.box, None
        if box:
            self._state.note_answer(pending.number)
        elif not isinstance(pending.request, requests.RunOps):
            pending.request, pending.body = requests.Sync(), b""

    def _sort(self, connection: Connection, frame: Frame) -> Box | None:
        self._heard_at = now = time.monotonic()
        if frame.kind != _REPLY and not (frame.kind == _FAILURE and frame.number):
            if frame.kind == Kind.HEARTBEAT and frame.flags & frames.QUEUE_MOVED:
                self._progress_at = now
            elif frame.kind != Kind.ATTACHED:
                connection.handle_control_frame(frame)
            return None
        pending = self._state.unanswered.get(frame.number)
        if pending is None or pending.box:
            return None
        self._progress_at = now
        if frame.kind == _REPLY:
            if len(frame.fields) < requests.WEIGHTS_VERSION.size:
                raise connection.violated("its reply lacks the weights' version")
            self.flags = frame.flags
            (self._status.version,) = requests.WEIGHTS_VERSION.unpack_from(frame.fields)
        if (box := pending.box) is not None:
            self._arriving = pending if isinstance(frame.body, int) else None
            return box
        self._state.note_answer(frame.number)
        return None

    # Silence and lost connections.

    def _next_look(self, pending: Pending) -> float:
        timeout = self._settings.timeout
        deadline = max(self._progress_at, pending.sent_at) + timeout
        if self._address is None:
            return deadline
        return min(deadline, max(self._heard_at, pending.sent_at) + timeout / 2)

    def _check_silence(self, wire: FrameDemultiplexer, pending: Pending) -> None:
        """A server at work sends heartbeats. With none, it is the connection that may be dead."""
        now, timeout, arriving = time.monotonic(), self._settings.timeout, self._arriving
        is_unread = arriving and arriving.number in self._state.unanswered and arriving.box == Box()
        if is_unread and wire.is_reading:
            # Another thread is reading a long answer, which has a deadline of its own.
            self._heard_at = self._progress_at = now
        if now >= max(self._progress_at, pending.sent_at) + timeout:
            raise LinkTimeout(f"{self.peer} did not answer in {timeout:g} s")
        if now >= self._next_look(pending) and wire is self._frames:
            pending.send_error = LinkTimeout(f"{self.peer} did not answer in {timeout:g} s")
            wire.connection.abort(f"{self.peer} has gone silent")

    def _recover(
        self, wire: FrameDemultiplexer, pending: Pending, cause: Error, losses: int
    ) -> None:
        """Returns once the session goes on over a new connection."""
        # Silence has taken half the timeout to notice.
        seconds = self._settings.timeout / (2 if isinstance(cause, LinkTimeout) else 1)
        deadline, problem = time.monotonic() + seconds, None
        pause = _SHORTEST_PAUSE * (losses - 1)
        while losses <= _MOST_LOSSES and time.monotonic() + pause < deadline:
            time.sleep(pause)
            try:
                self._resume(wire, cause, deadline)
            except (OSError, handshake.Busy, handshake.CutOff, LinkTimeout) as error:
                problem, pause = error, min(2 * pause + _SHORTEST_PAUSE, _REDIAL_PAUSE)
                continue
            if self.ending is None or pending.box:
                return
            if self._address is None and isinstance(cause, LinkTimeout):
                raise cause
            ended = SessionEnded(self.ending)
            ended.had_no_effect, ended.restarted = pending.number > self._last_run, self._restarted
            raise ended
        kind = LinkTimeout if isinstance(cause, LinkTimeout) else LinkError
        why = problem or f"it was lost {losses} times"
        raise kind(f"{cause}, and the session could not be resumed ({why})") from None

    def _resume(self, lost: FrameDemultiplexer, cause: Error, deadline: float) -> None:
        """One attempt, after which the session has a new connection or has ended."""
        with self._sending:
            if lost is not self._frames or self.ending is not None:
                return
            goodbye = lost.connection.goodbye
            lost.connection.abort(str(cause))
            if goodbye is not None:
                self._last_run = goodbye.number
                return self._end(f"{self.peer}: {frames.reason_of(goodbye)}")
            if self._address is None:
                return self._end(str(cause))
            try:
                connection, attached = self._dial(True, deadline)
            except NoWorker:
                return self._end(f"the worker at {self.peer} has ended")
            if not attached.known:
                connection.abort("the session has ended")
                self._restarted = attached.instance != self._status.instance
                fate = "has restarted" if self._restarted else _GAVE_UP
                return self._end(f"the connection to {self.peer} was lost, and the server {fate}")
            self._frames = self._demultiplex(connection)
            self._heard_at = self._progress_at = time.monotonic()
            for pending in list(self._state.unanswered.values()):
                pending.send_error = None
            for _, pending in self._state.to_send_again(attached.received):
                self._transmit(pending)

    def _dial(self, resumes: bool, deadline: float) -> tuple[Connection, Attached]:
        assert self._address is not None
        # A stall inside a frame must leave time to resume.
        settings = dataclasses.replace(self._settings, timeout=self._settings.timeout / 2)
        if isinstance(self._address, SshAddress):
            connection, deadline = self._address.connect(settings, deadline, resumes)
        else:
            connection = sockets.open_connection(self._address, settings, self._service, deadline)
        try:
            attach = Attach(self._id, resumes, list(self._state.unanswered))
            connection.send(Kind.ATTACH, fields=requests.pack_greeting(attach))
            fields = handshake.expect(connection, Kind.ATTACHED, deadline)
            return connection, requests.unpack_greeting(Attached, fields)
        except BaseException as error:
            connection.abort("the handshake failed")
            if type(error) is LinkError:
                raise handshake.CutOff(str(error)) from None
            raise

    def _demultiplex(self, connection: Connection) -> FrameDemultiplexer:
        return FrameDemultiplexer(connection, self._sort, MOST_UNANSWERED)

    def _note_instance(self, attached: Attached) -> None:
        status = self._status
        restarted = status.instance not in (None, attached.instance)
        if restarted and status.lost_version is None and attached.first_version < status.version:
            status.lost_version = status.version
        status.instance = attached.instance

    # The end.

    def _end(self, reason: str) -> None:
        self.ending = self.ending or reason
        self._tasks.put(None)

    def close(self, reason: str, says_goodbye: bool = True) -> None:
        """Without a goodbye, the server keeps the session as it would for a lost client."""
        self._end(reason)
        connection = self._frames.connection
        if says_goodbye:
            connection.post(Kind.GOODBYE)
        with contextlib.suppress(TimeoutError, OSError, ValueError):
            if self._address is None and not connection.closed:
                connection.stream.deliver()
        connection.abort(reason)

    def disown(self) -> None:
        """In the child of a fork."""
        self.ending = f"the session with {self.peer} belongs to the parent process"
        self._sending = threading.Lock()

    def run_soon(self, task: Callable[[], None]) -> None:
        """On the session's own thread. A finalizer may call this."""
        self._tasks.put(task)

    # Between requests.

    def keep_alive(self, when_idle: Callable[[], None]) -> None:
        """The loop of the session's own thread, which calls `when_idle` after each heartbeat.

        It lets the server tell a slow or idle client from a frozen one, and resumes in time.
        """
        pause, unheard, beat_at = _SHORTEST_PAUSE, 0, 0.0
        while self.ending is None:
            with contextlib.suppress(queue.Empty):
                if (task := self._tasks.get(timeout=pause)) is not None:
                    task()
                del task
                continue
            wire = self._frames
            # Over a process group, the server's HELLO may be yet to come.
            pause = max((wire.connection.peer_timeout or 0) / 4, _SHORTEST_PAUSE)
            try:
                wire.poll()
                unheard = unheard + 1 if self._heard_at < beat_at and not wire.is_reading else 0
                if unheard >= 2 and self._address is not None:
                    raise LinkTimeout(f"{self.peer} has gone silent")
                if wire.connection.peer_timeout is not None:
                    beat_at = time.monotonic()
                    self._beat(wire.connection)
                    when_idle()
            except Error as error:
                unheard = 0
                pause = self._resume_idle(wire, error, pause)

    def _beat(self, connection: Connection) -> None:
        if self._sending.acquire(blocking=False):
            try:
                acknowledged = requests.pack_numbers(self._state.take_acknowledgements())
                with contextlib.suppress(LinkError):  # The next poll finds out why.
                    connection.send(Kind.HEARTBEAT, fields=acknowledged)
            finally:
                self._sending.release()
            self._flush_posted()

    def _resume_idle(self, lost: FrameDemultiplexer, cause: Error, interval: float) -> float:
        """Returns the pause before the next look."""
        with self._sending:
            if lost is self._frames and not (self.flags & requests.HOLDS_STATE or self.backlog):
                self._last_run = 0
                self._end(str(cause))
                lost.connection.abort(str(cause))
        # By then the server has given the session up. The next request finds that out.
        if time.monotonic() - self._heard_at > 8 * interval:
            return interval
        with contextlib.suppress(OSError, Error):
            self._resume(lost, cause, time.monotonic() + min(self._settings.timeout / 2, 5.0))
        return min(interval, _REDIAL_PAUSE)
