"""One client's session: reads its requests, over one connection after another, and answers."""

import collections
import functools
import logging
import threading
import time
from typing import Any

from gradwire._sessions import requests
from gradwire._sessions.exactly_once import ServerState
from gradwire._sessions.request_queue import Job, RequestQueue
from gradwire._sessions.requests import Attach, Attached, Request
from gradwire._sessions.service import Executor
from gradwire._transport import frames
from gradwire._transport.connection import Connection
from gradwire._transport.frames import Body, Frame, Kind
from gradwire.errors import Error, LimitError, LinkError, LinkTimeout

logger = logging.getLogger("gradwire.link")

# So much fits in a socket's buffers, and is sent without waiting for the client.
_SENT_AT_ONCE = 32 << 10
_REPLY = int(Kind.REPLY)


# What `Connection.send` takes: the kind, number, flags, fields and body of a frame.
_Answer = tuple[int, int, int, bytes, Body]


class ServerSession:
    def __init__(self, executor: Executor, queue: RequestQueue) -> None:
        self.holdings = executor.new_holdings()
        self.connection: Connection | None = None
        self.has_ended = False
        # The server is stopping: it lets steps finish, and takes no new call.
        self.is_closing = False
        self.active_at = time.monotonic()
        self.holds_state = False
        self._executor, self._queue = executor, queue
        self._peer, self._peer_max_size = "", 0
        self._lock = threading.Lock()
        self._state: ServerState[_Answer] = ServerState()
        self._outbox: collections.deque[_Answer] = collections.deque()
        self._flushing = threading.Lock()
        self._is_reading = self._is_deaf = False
        self._told_at, self._told_moves = 0.0, 0
        # A request for ops that has failed. Those sent before the client knew may rest on it.
        self._failed_ops = 0

    @property
    def is_at_work(self) -> bool:
        is_answering = self.connection is not None and (self._outbox or self._flushing.locked())
        return bool(self._state.running or self._is_reading or is_answering)

    # Connections.

    def attach(self, connection: Connection, attach: Attach, instance: str) -> bool:
        """Moves the session to this connection, unless it has ended."""
        with self._lock:
            if self.has_ended or self.holdings.displaced:
                return False
            first_version = self._executor.first_version
            attached = Attached(True, self._state.received, instance, first_version)
            connection.send(Kind.ATTACHED, fields=requests.pack_greeting(attached))
            old, self.connection = self.connection, connection
            self._peer, self._peer_max_size = connection.peer, connection.peer_max_size
            self._outbox = collections.deque(self._state.to_send_again(attach.unanswered))
            self.holdings.is_connected, self.active_at = True, time.monotonic()
        if old is not None:
            old.abort("the client has moved to another connection")
        return True

    def detach(self, connection: Connection) -> None:
        connection.abort("the server has ended the connection")
        with self._lock:
            if self.connection is connection:
                self.connection, self.holdings.is_connected = None, False
                self.active_at = time.monotonic()

    def end(self, reason: str, *, only_if_idle: bool = False) -> threading.Thread | None:
        """Frees what it holds. Returns the thread that is telling the client, if it can be told."""
        with self._lock:
            if self.has_ended or (only_if_idle and (self.is_at_work or self.holds_state)):
                return None
            connection, self.connection, self.has_ended = self.connection, None, True
            self.holdings.is_connected = False
            self._state.answers.clear()
            goodbye = Kind.GOODBYE, self._state.received, reason.encode()
        self._queue.enqueue(Job(functools.partial(self._executor.forget, self.holdings), bool))  # type: ignore[arg-type]
        if connection is None or connection.closed:
            return None
        thread = threading.Thread(
            target=connection.end_with, args=goodbye, name="gradwire-goodbye", daemon=True
        )
        thread.start()
        return thread

    # Reading.

    def read_requests(self, connection: Connection, poll_seconds: float) -> None:
        """Returns once the connection is of no more use, and raises if it was lost."""
        timeout = self._executor.settings.timeout
        self._flush(True)
        heard_at = time.monotonic()
        while not connection.closed:
            try:
                frame = connection.receive(poll_seconds)
            except Error:
                if connection.goodbye is not None:
                    self.end("")
                if self.has_ended:
                    return
                raise
            if frame is not None:
                self._handle(connection, frame)
                del frame
                heard_at = time.monotonic()
            elif time.monotonic() - heard_at >= timeout and self.connection is connection:
                silence = f"the client was silent for {timeout:g} s"
                if not self._executor.outlives(self.holdings, 0) and (
                    thread := self.end(f"the server has ended the session: {silence}")
                ):
                    thread.join(poll_seconds)
                raise LinkTimeout(silence)
        if not self.has_ended:
            raise LinkError(f"the connection to {connection.peer} has failed")

    def _handle(self, connection: Connection, frame: Frame) -> None:
        if (parsed := requests.unpack(frame)) is None:
            if frame.kind == Kind.HEARTBEAT:
                with self._lock:
                    self._state.acknowledge(requests.unpack_numbers(frame.fields))
                connection.post(Kind.HEARTBEAT)
            connection.note_aside(frame)
            return
        request, acknowledged = parsed
        if self.is_closing:
            self._is_deaf |= type(request) is requests.Call
            if self._is_deaf:
                return
        number, failure, holdings = frame.number, None, self.holdings
        body: Any = None
        self._is_reading, self._told_at = True, time.monotonic()
        try:
            try:
                body = connection.read_body(frame, self._executor.decode, holdings, request)
            except Exception as error:
                if connection.closed:
                    raise
                failure = self._failure(number, error)
            with self._lock:
                # They are freed after this request's answer has left.
                read = self._state.acknowledge(acknowledged)
                if self.connection is not connection or not self._state.admit(number):
                    return
        finally:
            self._is_reading = False
        turn, client = self._executor.admit(holdings, number, request, body)
        run = functools.partial(self._run, number, request, body, failure)
        self._queue.submit(Job(run, self._flush, turn, client))
        del read

    # Answering.

    def _failure(self, number: int, error: BaseException) -> _Answer:
        logger.warning(
            "a request of %s failed: %s", self._peer, error, exc_info=not isinstance(error, Error)
        )
        return Kind.FAILURE, number, 0, frames.pack_failure(error), b""

    def _run(self, number: int, request: Request, body: Any, answer: _Answer | None) -> None:
        executor, holdings, after, interrupt = self._executor, self.holdings, None, None
        self._told_moves = self._queue.moves
        try:
            if answer is None:
                if self._failed_ops in self._state.answers and type(request) is requests.RunOps:
                    raise LinkError("an earlier op on a remote tensor has failed")
                flags, reply, after = executor.run(holdings, number, request, body)
                size = len(reply) if type(reply) is bytes else frames.size_of(reply)
                if size > self._peer_max_size:
                    raise self._too_large(number, size)
                flags |= executor.flags_of(holdings)
                version = requests.WEIGHTS_VERSION.pack(executor.version)
                answer = _REPLY, number, flags, version, reply
        except BaseException as error:  # The module's `sys.exit` must not end this thread.
            answer = self._failure(number, error)
            interrupt = error if isinstance(error, KeyboardInterrupt) else None
        if answer[0] != _REPLY:
            self._failed_ops = number if type(request) is requests.RunOps else self._failed_ops
            flags, size, after = executor.flags_of(holdings), _SENT_AT_ONCE, None
        self.holds_state = bool(flags & requests.HOLDS_STATE)
        with self._lock:
            self._state.note_answer(number, answer)
            self._outbox.append(answer)
        # The client has read all before it, so this one cannot keep the executor waiting.
        if size < _SENT_AT_ONCE and len(self._state.answers) == 1:
            self._flush(True)
        self.active_at = time.monotonic()
        if after is not None:
            after()
        if interrupt is not None:
            raise interrupt

    def _too_large(self, number: int, size: int) -> LimitError:
        self._executor.run(self.holdings, number, requests.Free(number), None)
        return LimitError(
            f"the answer has {size} bytes, and the client's limits= allow {self._peer_max_size}"
        )

    def _flush(self, may_wait: bool) -> None:
        """Sends the answers in the order in which they were made. One that fails stays kept."""
        if self._outbox and not may_wait:
            kept = list(self._state.answers.values())
            if sum(frames.size_of(each[-1]) + 64 for each in kept) > _SENT_AT_ONCE:
                return threading.Thread(
                    target=self._flush, args=(True,), name="gradwire-answer", daemon=True
                ).start()
        while self._outbox and self._flushing.acquire(False):
            try:
                with self._lock:
                    connection = self.connection
                    answer = self._outbox.popleft() if self._outbox else None
                if connection is not None and answer is not None:
                    connection.send(*answer)
            except Error:
                pass  # The reader finds that the connection has failed.
            finally:
                self._flushing.release()

    def reassure(self, now: float) -> None:
        """Tells a client that waits that the server is there, and whether its queue has moved."""
        connection = self.connection
        if connection is None or not (self._state.running or self._is_reading):
            return
        interval = min(connection.peer_timeout or 0, self._executor.settings.timeout / 2) / 3
        if now - self._told_at >= interval:
            queue = self._queue
            has_moved = self._is_reading or queue.moves != self._told_moves or not queue.is_busy
            self._told_at, self._told_moves = now, queue.moves
            connection.post(Kind.HEARTBEAT, 0, frames.QUEUE_MOVED * has_moved)
