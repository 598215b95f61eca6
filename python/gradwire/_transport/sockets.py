"""Makes connections over TCP and Unix sockets, from either end."""

import contextlib
import dataclasses
import errno
import logging
import os
import socket
import ssl
import stat
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from gradwire._transport import handshake
from gradwire._transport.address import Address
from gradwire._transport.connection import Connection
from gradwire._transport.handshake import CutOff
from gradwire._transport.settings import Settings
from gradwire._transport.streams import SocketStream, TlsStream, shut_down
from gradwire.errors import Error, LinkError, LinkTimeout

T = TypeVar("T")
# Takes a peer that has proved itself, the function that lets it in, and the deadline for the rest
# of its greeting. It raises to turn the peer away. It may return a function, which is called once
# the acceptor can no longer shut the connection down.
Admit = Callable[[Connection, Callable[[], None], float], Callable[[], None] | None]

logger = logging.getLogger("gradwire.link")

# What a peer that has not proved itself can hold: one of so many threads, for so many seconds.
_MOST_HANDSHAKES = 128
_HANDSHAKE_SECONDS = 10.0
# On macOS, shutting a listening socket down does not wake the thread that waits on it.
_ACCEPT_SECONDS = 0.5
_CUT_OFF = (ConnectionError, ssl.SSLEOFError)


def _wrap(
    connected: socket.socket, peer: str, settings: Settings, deadline: float, **tls_options: Any
) -> Connection:
    if connected.family != socket.AF_UNIX:
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if settings.tls is None:
        return Connection(SocketStream(connected, settings.timeout), peer, settings.timeout)
    connected.settimeout(max(deadline - time.monotonic(), 1e-3))
    secured = settings.tls.wrap_socket(connected, **tls_options)
    return Connection(TlsStream(secured, settings.timeout), peer, settings.timeout)


def _reach(address: Address, settings: Settings, deadline: float) -> socket.socket:
    targets = address.resolve(has_token=settings.token is not None)
    failure = OSError()
    for index, (family, target) in enumerate(targets):
        # An address that swallows packets must leave time for the others.
        seconds = max(deadline - time.monotonic(), 1e-3) / (len(targets) - index)
        try:
            with socket.socket(family) as attempt:
                attempt.settimeout(seconds)
                attempt.connect(target)
                # TCP can join a socket to itself while it retries a free local port.
                if family != socket.AF_UNIX and attempt.getsockname() == attempt.getpeername():
                    raise ConnectionRefusedError(errno.ECONNREFUSED, "Connection refused")
                return attempt.dup()
        except OSError as error:
            failure = error
    raise failure


def open_connection(
    address: Address, settings: Settings, service: str, deadline: float
) -> Connection:
    """One attempt. It is an OSError if nobody listens."""
    if (spare := handshake.spare_token(settings)) and not address.is_on_this_machine():
        # A peer on another machine must always prove that it has the token.
        settings = dataclasses.replace(settings, token=spare)
    connected = _reach(address, settings, deadline)
    host = "localhost" if address.port is None else address.host
    try:
        connection = _wrap(connected, str(address), settings, deadline, server_hostname=host)
    except (ssl.SSLError, ConnectionError) as error:
        connected.close()
        failure = CutOff if isinstance(error, _CUT_OFF) else LinkError
        raise failure(f"TLS with {address} failed (has it tls= too?): {error}") from None
    try:
        handshake.greet(connection, settings, service, deadline)
    except BaseException as error:
        cut_off = connection.closed and isinstance(error, LinkError)
        connection.abort("the handshake failed")
        if cut_off:
            raise CutOff(
                f"{error}, in the handshake. If the address is a tunnel, is anything listening "
                "behind it? If not, do both sides agree on tls=?"
            ) from None
        raise
    return connection


def keep_trying(attempt: Callable[[float], T], address: Address, settings: Settings) -> T:
    """Repeats `attempt(deadline)` until the timeout, while nobody listens or the listener is
    full."""
    deadline = time.monotonic() + settings.timeout
    pause = 0.005
    while True:
        try:
            return attempt(deadline)
        except (OSError, handshake.Busy) as error:
            if time.monotonic() + pause >= deadline:
                problem = f"could not connect to {address} in {settings.timeout:g} s: {error}"
                raise LinkTimeout(problem) from None
        time.sleep(pause)
        pause = min(2 * pause, 0.2)


def _remove_if_stale(path: str) -> None:
    """A process that was killed leaves its socket's file behind."""
    with contextlib.suppress(FileNotFoundError), socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1.0)
        if stat.S_ISSOCK(os.stat(path).st_mode) and probe.connect_ex(path) == errno.ECONNREFUSED:
            os.unlink(path)


def _bind(address: Address, settings: Settings) -> socket.socket:
    targets = address.resolve(has_token=settings.token is not None)
    family, target = min(targets, key=lambda found: found[0] != socket.AF_INET)
    if family != socket.AF_UNIX:
        return socket.create_server(target, family=family, backlog=socket.SOMAXCONN)
    _remove_if_stale(target)
    with socket.socket(family) as bound:
        bound.bind(target)
        os.chmod(target, 0o600)
        bound.listen(socket.SOMAXCONN)
        return bound.dup()


class Acceptor:
    """Listens, and greets each peer in a thread of its own, so that none can hold up the next."""

    def __init__(self, address: Address, settings: Settings, service: str, admit: Admit) -> None:
        if settings.tls is not None and settings.tls.protocol == ssl.PROTOCOL_TLS_CLIENT:
            raise ValueError("a listener's tls= is a server's SSLContext, with its certificate")
        try:
            self._socket = _bind(address, settings)
        except OSError as error:
            raise LinkError(f"cannot listen on {address}: {error}") from None
        port = None if address.port is None else self._socket.getsockname()[1]
        self.address = Address(address.host, port)
        self._path = os.path.abspath(address.host) if address.port is None else None
        self._settings, self._service, self._admit = settings, service, admit
        self._process = os.getpid()
        self._lock = threading.Lock()
        self._closed = False
        self._greeting: list[socket.socket] = []
        threading.Thread(target=self._accept_all, name="gradwire-accept", daemon=True).start()

    def close(self) -> None:
        if self._closed or self._process != os.getpid():
            return
        self._closed = True
        # Shutting down wakes the threads, which close what they wait on.
        for waited_on in [self._socket, *self._greeting]:
            shut_down(waited_on)
        if self._path is not None:
            with contextlib.suppress(OSError):
                os.unlink(self._path)

    def _accept_all(self) -> None:
        with self._socket:
            self._socket.settimeout(_ACCEPT_SECONDS)
            while not self._closed:
                try:
                    peer = self._socket.accept()
                    threading.Thread(None, self._greet, "gradwire-greet", peer, daemon=True).start()
                except TimeoutError:
                    continue
                except (OSError, RuntimeError) as error:
                    # Descriptors or threads have run out, for now.
                    if not self._closed:
                        logger.warning("could not accept on %s: %s", self.address, error)
                        time.sleep(0.1)

    def _greet(self, connected: socket.socket, origin: Any) -> None:
        peer = str(Address(*origin[:2])) if origin else f"a client of {self.address}"
        deadline = time.monotonic() + min(self._settings.timeout, _HANDSHAKE_SECONDS)
        try:
            # TLS takes the socket over, so eviction needs a handle of its own.
            with connected.dup() as handle:
                with self._lock:
                    self._greeting.append(handle)
                    if len(self._greeting) > _MOST_HANDSHAKES:
                        shut_down(self._greeting.pop(0))
                try:
                    connection = _wrap(connected, peer, self._settings, deadline, server_side=True)
                    hand_over = self._admit_or_refuse(connection, deadline)
                finally:
                    with self._lock, contextlib.suppress(ValueError):
                        self._greeting.remove(handle)
            if hand_over is not None:
                hand_over()
        except (OSError, Error) as error:
            connected.close()
            logger.info("turned %s away: %s", peer, error)

    def _admit_or_refuse(self, connection: Connection, deadline: float) -> Any:
        try:
            let_in = handshake.examine(connection, self._settings, self._service, deadline)
            return self._admit(connection, let_in, deadline)
        except Error as error:
            connection.refuse(error, retry=isinstance(error, handshake.Busy))
            raise
