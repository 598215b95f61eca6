"""One client's session: reads its requests, over one connection after another, and answers."""

import collections
import functools
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import NoReturn

from gradwire._sessions import requests
from gradwire._sessions.exactly_once import ServerState
from gradwire._sessions.request_queue import Job, RequestQueue
from gradwire._sessions.requests import Attach, Attached
from gradwire._sessions.service import Reply, Service
from gradwire._sessions.threads import start_thread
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
    def __init__(self, service: Service, queue: RequestQueue) -> None:
        self.state = service.new_state()
        self.connection: Connection | None = None
        self.has_ended = False
        # The server is stopping: it lets steps finish, and takes no new call.
        self.is_closing = False
        self.active_at = time.monotonic()
        self.holds_state = False
        self._service, self._queue = service, queue
        self._peer_max_size = 0
        self._lock = threading.Lock()
        self._requests: ServerState[_Answer] = ServerState()
        self._outbox: collections.deque[_Answer] = collections.deque()
        self._flushing = threading.Lock()
        self._is_reading = self._drops_requests = False
        self._told_at, self._told_moves = 0.0, 0
        self.is_suspended = False

    @property
    def is_at_work(self) -> bool:
        is_answering = self.connection is not None and (self._outbox or self._flushing.locked())
        return bool(self._requests.running or self._is_reading or is_answering)

    # Connections.

    def attach(self, connection: Connection, attach: Attach, instance: str) -> bool:
        """Moves the session to this connection, unless it has ended."""
        with self._lock:
            if self.has_ended or self.state.displaced:
                return False
            first_version = self._service.first_version
            attached = Attached(True, self._requests.received, instance, first_version)
            connection.send(Kind.ATTACHED, fields=requests.pack_greeting(attached))
            old, self.connection = self.connection, connection
            self.state.peer, self._peer_max_size = connection.peer, connection.peer_max_size
            self._outbox = collections.deque(self._requests.to_send_again(attach.unanswered))
            self.state.is_connected, self.active_at = True, time.monotonic()
            self.is_suspended = False
        if old is not None:
            old.abort("the client has moved to another connection")
        return True

    def detach(self, connection: Connection) -> None:
        connection.abort("the server has ended the connection")
        with self._lock:
            if self.connection is connection:
                self.connection, self.state.is_connected = None, False
                self.active_at = time.monotonic()

    def end(self, reason: str, *, only_if_idle: bool = False) -> threading.Thread | None:
        """Frees what it holds. Returns the thread that is telling the client, if it can be told."""
        with self._lock:
            if self.has_ended or (only_if_idle and (self.is_at_work or self.holds_state)):
                return None
            connection, self.connection, self.has_ended = self.connection, None, True
            self.state.is_connected = False
            self._requests.answers.clear()
            goodbye = Kind.GOODBYE, self._requests.received, reason.encode()
        self._queue.enqueue(Job(functools.partial(self._service.forget, self.state)))
        if connection is None or connection.closed:
            return None
        return start_thread("goodbye", connection.end_with, *goodbye)

    def suspend(self) -> None:
        if not self.is_suspended:
            self.is_suspended = True
            self._queue.enqueue(Job(functools.partial(self._service.suspend, self.state)))

    # Reading.

    def read_requests(self, connection: Connection, poll_seconds: float) -> None:
        """Returns once the connection is of no more use, and raises if it was lost."""
        timeout = self._service.settings.timeout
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
                if not self._service.keep_seconds and (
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
                    self._requests.acknowledge(requests.unpack_numbers(frame.fields))
                connection.post(Kind.HEARTBEAT)
            connection.handle_control_frame(frame)
            return
        request, acknowledged = parsed
        if self.is_closing:
            self._drops_requests |= type(request) is requests.Call
            if self._drops_requests:
                return
        number, state, body = frame.number, self.state, None
        produce: Callable[[], Reply | Future[Reply]]
        self._is_reading, self._told_at = True, time.monotonic()
        try:
            try:
                body = connection.read_body(frame, self._service.decode, state, request)
                produce = functools.partial(self._service.run, state, number, request, body)
            except Exception as error:
                if connection.closed:
                    raise
                produce = functools.partial(_raise, error)
            # A request is admitted and queued in one go, so that one which comes on the next
            # connection cannot overtake it.
            with self._lock:
                # These answers are freed after this request's answer has left.
                read = self._requests.acknowledge(acknowledged)
                if self.connection is not connection or not self._requests.admit(number):
                    return
                turn, client = self._service.admit(state, number, request, body)
                job = Job(functools.partial(self._run, number, produce), self._flush, turn, client)
                is_started = self._queue.start_or_queue(job)
        finally:
            self._is_reading = False
        if is_started:
            self._queue.run(job)
        del read

    # Answering.

    def _run(self, number: int, produce: Callable[[], Reply | Future[Reply]]) -> None:
        service, after, interrupt = self._service, None, None
        self._told_moves = self._queue.moves
        try:
            if isinstance(outcome := produce(), Future):
                later = Job(functools.partial(self._run, number, outcome.result), self._flush)
                return outcome.add_done_callback(lambda _: self._queue.enqueue(later))
            flags, reply, after = outcome
            size = len(reply) if type(reply) is bytes else frames.size_of(reply)
            if size > (most_bytes := self._peer_max_size):
                service.run(self.state, number, requests.Free(number), None)
                raise LimitError(
                    f"the answer has {size} bytes, and the client's limits= allow {most_bytes}"
                )
            flags |= service.flags_of(self.state)
            fields = requests.WEIGHTS_VERSION.pack(service.version)
            answer: _Answer = _REPLY, number, flags, fields, reply
        except BaseException as error:  # The module's `sys.exit` must not end this thread.
            peer, is_ours = self.state.peer, isinstance(error, Error)
            logger.warning("a request of %s failed: %s", peer, error, exc_info=not is_ours)
            answer = Kind.FAILURE, number, 0, frames.pack_failure(error), b""
            interrupt = error if isinstance(error, KeyboardInterrupt) else None
            flags, size, after = service.flags_of(self.state), _SENT_AT_ONCE, None
        self.holds_state = bool(flags & requests.HOLDS_STATE)
        with self._lock:
            self._requests.note_answer(number, answer)
            self._outbox.append(answer)
        # The client has read all before it, so this one cannot keep the queue waiting.
        if size < _SENT_AT_ONCE and len(self._requests.answers) == 1:
            self._flush(True)
        self.active_at = time.monotonic()
        if after is not None:
            after()
        if interrupt is not None:
            raise interrupt

    def _flush(self, may_wait: bool) -> None:
        """Sends the answers in the order in which they were made. One that fails stays kept."""
        if self._outbox and not may_wait:
            kept = list(self._requests.answers.values())
            if sum(frames.size_of(each[-1]) + 64 for each in kept) > _SENT_AT_ONCE:
                start_thread("answer", self._flush, True)
                return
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

    def send_heartbeat(self, now: float) -> None:
        """Tells a client that waits that the server is there, and whether its queue has moved."""
        connection = self.connection
        if connection is None or not (self._requests.running or self._is_reading):
            return
        interval = min(connection.peer_timeout or 0, self._service.settings.timeout / 2) / 3
        if now - self._told_at >= interval:
            queue = self._queue
            has_moved = self._is_reading or queue.moves != self._told_moves or not queue.is_busy
            has_moved |= self._service.requests_always_end
            self._told_at, self._told_moves = now, queue.moves
            connection.post(Kind.HEARTBEAT, 0, frames.QUEUE_MOVED * has_moved)


def _raise(error: Exception) -> NoReturn:
    raise error
