"""A server's main loop, from when it listens until it is told to stop."""

import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager

from gradwire._sessions.registry import TICK_SECONDS, SessionRegistry
from gradwire._sessions.service import Service
from gradwire._sessions.threads import start_thread
from gradwire._transport.address import Address
from gradwire._transport.connection import Connection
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
    with stopping_on(stop, signal.SIGTERM), closing(SessionRegistry(service)) as registry:
        if isinstance(target, Connection):
            return _serve_link(registry, target, stop)
        with closing(Acceptor(target, service.settings, name, registry.admit)) as acceptor:
            logger.info("serving on %s", acceptor.address)
            if ready is not None:
                ready(str(acceptor.address))
            # Not `stop.wait`: it holds a lock, on which a signal's `stop.set` would deadlock.
            while not stop.is_set():
                time.sleep(TICK_SECONDS)
                registry.tick()


@contextmanager
def stopping_on(stop: threading.Event, *signals: int) -> Iterator[None]:
    """These signals set `stop`, unless they have a handler or are ignored, as under nohup."""
    with ExitStack() as handlers:
        for number in signals if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, lambda *_: stop.set())
                handlers.callback(signal.signal, number, signal.SIG_DFL)
        yield


def _serve_link(registry: SessionRegistry, connection: Connection, stop: threading.Event) -> None:
    """The module runs on the caller's thread, which has the job's device and process groups."""
    done = threading.Event()

    def keep_time() -> None:
        while not done.wait(TICK_SECONDS):
            registry.tick()
            if stop.is_set():
                return registry.close()

    clock = start_thread("clock", keep_time)
    try:
        registry.serve_link(connection, stop)
    finally:
        done.set()
        clock.join()
