"""A server's sessions: who gets a place, who gives one up, and how long a lost client is kept."""

import logging
import secrets
import threading
import time
import weakref
from collections.abc import Callable

import torch

from gradwire._sessions import requests
from gradwire._sessions.request_queue import RequestQueue
from gradwire._sessions.requests import Attach, Attached
from gradwire._sessions.server import ServerSession
from gradwire._sessions.service import Service
from gradwire._sessions.threads import start_thread
from gradwire._transport import handshake
from gradwire._transport.connection import Connection
from gradwire._transport.frames import Kind
from gradwire.errors import Error, LinkTimeout

logger = logging.getLogger("gradwire.link")

TICK_SECONDS = 0.05
# A client that has been idle for less is about to ask again.
_IDLE_SECONDS = 0.1


class SessionRegistry:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._timeout, self._places = service.settings.timeout, service.settings.limits.connections
        self._queue = RequestQueue(service.turns, self._set_up_thread)
        self._instance = secrets.token_hex(16)
        self._lock = threading.Lock()
        self._sessions: dict[str, ServerSession] = {}
        self._is_closing = False
        self._readers: weakref.WeakSet[threading.Thread] = weakref.WeakSet()

    def _set_up_thread(self) -> None:
        # Until its first parallel op, a new thread's matrix products ignore torch.set_num_threads.
        torch.init_num_threads()
        if (device := self._service.device).type == "cuda":
            torch.cuda.set_device(device)

    # Arrivals.

    def admit(self, connection: Connection, let_in: Callable[[], None], deadline: float) -> None:
        """For an `Acceptor`."""
        let_in()
        session = self._attach(connection, handshake.expect(connection, Kind.ATTACH, deadline))
        if session is not None:
            reader = start_thread("serve", self._serve, session, connection)
            with self._lock:
                self._readers.add(reader)

    def _attach(self, connection: Connection, fields: bytes) -> ServerSession | None:
        attach = requests.unpack_greeting(Attach, fields)
        with self._lock:
            session = self._sessions.get(attach.session)
            if session is None and not attach.resumes:
                self._make_room()
                session = self._sessions[attach.session] = ServerSession(self._service, self._queue)
            if session is not None and session.attach(connection, attach, self._instance):
                return session
        unknown = Attached(False, 0, self._instance, self._service.first_version)
        connection.end_with(Kind.ATTACHED, 0, requests.pack_greeting(unknown))
        return None

    def _make_room(self) -> None:
        if self._is_closing:
            raise handshake.Busy("it is stopping")
        connected = [each for each in self._sessions.values() if each.connection is not None]
        missing, latest = len(connected) + 1 - self._places, time.monotonic() - _IDLE_SECONDS
        for session in sorted(connected, key=lambda each: each.active_at):
            if missing > 0 and session.active_at <= latest:
                session.end("the server has given this idle client's place away", only_if_idle=True)
                missing -= session.has_ended
        if missing > 0:
            raise handshake.Busy(f"it has {self._places} connections, all that its limits= allow")

    def _serve(self, session: ServerSession, connection: Connection) -> None:
        self._set_up_thread()
        try:
            # Hundreds of idle clients must not wake as many threads.
            connection.stream.sleep_when_idle(self._timeout / 8)
            session.read_requests(connection, self._timeout / 8)
        except (Error, OSError) as error:
            logger.info("lost %s: %s", connection.peer, error)
        finally:
            session.detach(connection)

    def serve_link(self, connection: Connection, stop: threading.Event) -> None:
        """Serves a Link's peer on this thread. It raises if the peer is lost, which is for good."""
        heard_at, session = time.monotonic(), None
        try:
            while not stop.is_set():
                frame = connection.receive(TICK_SECONDS)
                if frame is not None and frame.kind == Kind.ATTACH:
                    if session := self._attach(connection, frame.fields):
                        session.read_requests(connection, TICK_SECONDS)
                    return
                if frame is not None:
                    connection.handle_control_frame(frame)
                elif time.monotonic() - heard_at >= self._timeout:
                    error = LinkTimeout(f"the client was silent for {self._timeout:g} s")
                    connection.refuse(error)
                    raise error
            connection.end_with(Kind.GOODBYE)
        except Error:
            if connection.goodbye is None:
                raise
        finally:
            if session is not None:
                session.end("the server has stopped")
            connection.abort("the server has ended the connection")

    # As time passes.

    def tick(self) -> None:
        now, lost = time.monotonic(), []
        with self._lock:
            self._sessions = {key: x for key, x in self._sessions.items() if not x.has_ended}
            sessions = list(self._sessions.values())
        self._service.tick(False)
        keep_seconds = max(self._timeout, self._service.keep_seconds)
        for session in sessions:
            if session.connection is not None:
                session.send_heartbeat(now)
            elif session.state.displaced or now - session.active_at >= keep_seconds:
                session.end("")
            else:
                lost.append(session)
                if now - session.active_at >= self._timeout:
                    session.suspend()
        # No more may be waited for than may be connected. Those with least to lose go first.
        lost.sort(key=lambda x: (self._service.has_trained(x.state), x.holds_state, x.active_at))
        for session in lost[: max(len(lost) - self._places, 0)]:
            session.end("")

    def close(self) -> None:
        """Lets the requests in progress finish, so that no step is left half done."""
        deadline = time.monotonic() + self._timeout
        with self._lock:
            if self._is_closing:
                return
            self._is_closing = True
            sessions = list(self._sessions.values())
        self._service.turns.close()
        for session in sessions:
            session.is_closing = True
        # A step that a client has just sent may not have been read yet.
        quiet_since = time.monotonic()
        while sessions and (now := time.monotonic()) < min(deadline, quiet_since + TICK_SECONDS):
            time.sleep(TICK_SECONDS / 10)
            self._service.tick(True)
            for session in sessions:
                session.send_heartbeat(now)
                is_at_work = session.is_at_work and not session.has_ended
                quiet_since = time.monotonic() if is_at_work else quiet_since
        goodbyes = [session.end(self._service.stop_reason) for session in sessions]
        self._queue.close(max(deadline - time.monotonic(), TICK_SECONDS))
        with self._lock:
            threads = [*filter(None, goodbyes), *self._readers]
        # A daemon thread that frees tensors while the interpreter finalizes aborts the process.
        for thread in threads:
            thread.join(min(max(deadline - time.monotonic(), 0), 1.0))
