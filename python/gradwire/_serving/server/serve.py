"""Serves a module to Remotes."""

import threading
from collections.abc import Callable, Collection
from typing import Any, Literal, Unpack

import torch

from gradwire._links.link import Link, endpoint_of
from gradwire._serving.description import Training
from gradwire._serving.server.executor import ModuleExecutor
from gradwire._serving.server.served import ServedModule
from gradwire._sessions.main_loop import run_server
from gradwire._transport import handshake
from gradwire._transport.address import AddressLike
from gradwire._transport.settings import Options, check_seconds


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
    try:
        run_server(executor, handshake.REMOTE, target, ready, stop)
    finally:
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
