"""A server's main loop, from when it listens until it is told to stop."""

import contextlib
import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator

from gradwire._sessions.registry import TICK_SECONDS, SessionRegistry
from gradwire._sessions.service import Service
from gradwire._transport.address import Address
from gradwire._transport.connection import Connection
from gradwire._transport.settings import Settings
from gradwire._transport.sockets import Acceptor

logger = logging.getLogger("gradwire.link")


def run_server(
    service: Service,
    name: str,
    target: Address | Connection,
    ready: Callable[[str], object] | None,
    stop: threading.Event | None,
) -> None:
    stop = stop or threading.Event()
    registry = SessionRegistry(service)
    try:
        with stopping_on(stop, signal.SIGTERM):
            if isinstance(target, Connection):
                _serve_link(registry, target, stop)
            else:
                _serve_clients(registry, service.settings, name, target, ready, stop)
    finally:
        registry.close()


@contextlib.contextmanager
def stopping_on(stop: threading.Event, *signals: int) -> Iterator[threading.Event]:
    """These signals set `stop`, unless they have a handler or are ignored, as under nohup."""
    with contextlib.ExitStack() as handlers:
        for number in signals if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, lambda *_: stop.set())
                handlers.callback(signal.signal, number, signal.SIG_DFL)
        yield stop


def _serve_clients(
    registry: SessionRegistry,
    settings: Settings,
    name: str,
    address: Address,
    ready: Callable[[str], object] | None,
    stop: threading.Event,
) -> None:
    acceptor = Acceptor(address, settings, name, registry.admit)
    try:
        logger.info("serving on %s", acceptor.address)
        if ready is not None:
            ready(str(acceptor.address))
        # Not `stop.wait`: a signal's handler that sets it would deadlock on the lock that takes.
        while not stop.is_set():
            time.sleep(TICK_SECONDS)
            registry.tick()
    finally:
        acceptor.close()
        registry.close()


def _serve_link(registry: SessionRegistry, connection: Connection, stop: threading.Event) -> None:
    """The module runs on the caller's thread, which has the job's device and process groups."""
    done = threading.Event()

    def keep_time() -> None:
        while not done.wait(TICK_SECONDS):
            registry.tick()
            if stop.is_set():
                return registry.close()

    clock = threading.Thread(target=keep_time, name="gradwire-clock", daemon=True)
    clock.start()
    try:
        registry.serve_link(connection, stop)
    finally:
        done.set()
        clock.join()
