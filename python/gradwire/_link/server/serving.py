"""Serves a module to Remotes."""

import contextlib
import logging
import signal
import threading
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any, Literal, Unpack

import torch

from gradwire._link.links import Link, endpoint_of
from gradwire._link.protocol.description import Training
from gradwire._link.server.executor import ModuleExecutor
from gradwire._link.server.registry import TICK_SECONDS, SessionRegistry
from gradwire._link.server.served import ServedModule
from gradwire._link.settings import Options, check_seconds
from gradwire._link.transport import handshake
from gradwire._link.transport.address import Address, AddressLike
from gradwire._link.transport.connection import Connection
from gradwire._link.transport.sockets import Acceptor

logger = logging.getLogger("gradwire.link")


def serve(
    module: Callable[..., Any],
    address: AddressLike | Link,
    *,
    trainable: bool = False,
    optimizer: torch.optim.Optimizer | None = None,
    step: Literal["auto", "manual"] = "auto",
    keep_eval: Collection[str] = (),
    patience: float = 2.0,
    ready: Callable[[str], object] | None = None,
    stepped: Callable[[], object] | None = None,
    stop: threading.Event | None = None,
    **options: Unpack[Options],
) -> None:
    """Runs `module` for every `Remote` that connects, until `stop` is set, SIGTERM or Ctrl-C.

    With `trainable`, a Remote has the module's parameters, and the client's optimizer trains them.
    With `optimizer`, that one steps when the client's does or, with `step="manual"`, at its
    `Remote.step`. `keep_eval` has patterns for the names of layers that no client's `train()` may
    reach. A client in the middle of a step keeps the others waiting, until it has been quiet for
    `patience` seconds. `ready` is called with the address once it listens, and `stepped` after each
    whole change to the weights, while no request runs.

    In place of an address it takes a `Link`, with that link's options, and serves it until the
    peer closes it.
    """
    if not callable(module) or isinstance(module, type):
        raise TypeError(f"serve takes a module or a function, not {module!r}")
    training = _training(module, trainable, optimizer, step)
    target, settings = endpoint_of(address, options)
    patience = 0.0 if patience == 0 else check_seconds(patience, "patience")
    served = ServedModule(module, optimizer, training)
    executor = ModuleExecutor(served, settings, keep_eval, patience, stepped or bool)
    stop = stop or threading.Event()
    registry = SessionRegistry(executor)
    try:
        with _stopping_on_sigterm(stop):
            if isinstance(target, Connection):
                _serve_link(registry, target, stop)
            else:
                _serve_clients(registry, executor, target, ready, stop)
    finally:
        registry.close()
        executor.modes.restore()


def _training(module: object, trainable: object, optimizer: object, step: str) -> Training:
    if step not in ("auto", "manual"):
        raise ValueError(f'step must be "auto" or "manual", not {step!r}')
    if not isinstance(optimizer, torch.optim.Optimizer | None):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, not {optimizer!r}")
    if not trainable:
        stepping = Training.MANUAL if step == "manual" else Training.AUTO
        return Training.NOTHING if optimizer is None else stepping
    if optimizer is not None or step == "manual":
        raise ValueError(
            "with trainable=True the client's optimizer trains the module, so serve takes neither "
            'optimizer= nor step="manual"'
        )
    if not isinstance(module, torch.nn.Module):
        raise TypeError("trainable=True needs an nn.Module, whose parameters the Remote will have")
    return Training.CLIENT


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


def _serve_clients(
    registry: SessionRegistry,
    executor: ModuleExecutor,
    address: Address,
    ready: Callable[[str], object] | None,
    stop: threading.Event,
) -> None:
    acceptor = Acceptor(address, executor.settings, handshake.REMOTE, registry.admit)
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
