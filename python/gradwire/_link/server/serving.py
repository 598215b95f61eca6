"""Serves a module to Remotes."""

import contextlib
import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Literal, Unpack

import torch

from gradwire._link.links import Link, endpoint_of
from gradwire._link.server.executor import Served
from gradwire._link.server.handler import STOP_POLL_SECONDS, Handler
from gradwire._link.settings import Options, check_seconds
from gradwire._link.transport import handshake
from gradwire._link.transport.address import Address, AddressLike
from gradwire._link.transport.connection import Connection
from gradwire._link.transport.sockets import Acceptor
from gradwire.errors import Error

logger = logging.getLogger("gradwire.link")


def serve(
    module: Callable[..., Any],
    address: AddressLike | Link,
    *,
    optimizer: torch.optim.Optimizer | None = None,
    step: Literal["auto", "manual"] = "auto",
    patience: float = 2.0,
    ready: Callable[[str], object] | None = None,
    stop: threading.Event | None = None,
    **options: Unpack[Options],
) -> None:
    """Runs `module` for every `Remote` that connects, until `stop` is set, SIGTERM or Ctrl-C.

    With `step="auto"` the optimizer steps after each backward pass of a client, and with "manual"
    at its `Remote.step`. A client in the middle of a step keeps the others waiting, until it
    has been quiet for `patience` seconds. `ready` is called with the address once it listens.

    In place of an address it takes a `Link`, with that link's options, and serves it until the
    peer closes it.
    """
    if not callable(module) or isinstance(module, type):
        raise TypeError(f"serve takes a module or a function, not {module!r}")
    if step not in ("auto", "manual"):
        raise ValueError(f'step must be "auto" or "manual", not {step!r}')
    if not isinstance(optimizer, torch.optim.Optimizer | None):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, not {optimizer!r}")
    target, settings = endpoint_of(address, options)
    patience = 0.0 if patience == 0 else check_seconds(patience, "patience")
    served = Served(module, optimizer, step == "manual", patience, settings)
    stop = stop or threading.Event()
    with _stopping_on_sigterm(stop):
        if isinstance(target, Connection):
            Handler(served, target).run(stop)
        else:
            _serve_clients(served, target, ready, stop)


@contextlib.contextmanager
def _stopping_on_sigterm(stop: threading.Event) -> Iterator[None]:
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _serve_client(served: Served, connection: Connection, stop: threading.Event) -> None:
    # Until its first parallel op, a new thread's matrix products ignore torch.set_num_threads.
    torch.init_num_threads()
    try:
        Handler(served, connection).run(stop)
    except Error as error:
        logger.info("lost %s: %s", connection.peer, error)


def _serve_clients(
    served: Served, address: Address, ready: Callable[[str], object] | None, stop: threading.Event
) -> None:
    acceptor = Acceptor(address, served.settings, handshake.REMOTE)
    clients: dict[threading.Thread, Connection] = {}
    stopping = threading.Event()
    try:
        logger.info("serving on %s", acceptor.address)
        if ready is not None:
            ready(str(acceptor.address))
        while not stop.is_set():
            connection = acceptor.take(STOP_POLL_SECONDS)
            clients = {thread: each for thread, each in clients.items() if thread.is_alive()}
            if connection is not None:
                thread = threading.Thread(
                    target=_serve_client,
                    args=(served, connection, stopping),
                    name="gradwire-serve",
                    daemon=True,
                )
                thread.start()
                clients[thread] = connection
    finally:
        acceptor.close()
        stopping.set()
        served.turns.close()
        _wait_for(clients, served.settings.timeout)


def _wait_for(clients: dict[threading.Thread, Connection], seconds: float) -> None:
    """Lets the requests in progress finish, so that no step is left half done."""
    deadline = time.monotonic() + seconds
    for thread, connection in clients.items():
        thread.join(max(deadline - time.monotonic(), 0))
        connection.abort("the server has stopped")
