"""Serves a module to Remotes."""

import threading
from collections.abc import Callable, Collection
from typing import Any, Literal, Unpack

import torch

from gradwire._links.link import Link, endpoint_of
from gradwire._serving.description import Training
from gradwire._serving.server.served import ServedModule
from gradwire._serving.server.service import ModuleService
from gradwire._sessions.main_loop import run_server
from gradwire._transport import handshake
from gradwire._transport.address import Address, AddressLike
from gradwire._transport.settings import Options, check_seconds


class ParentAddress(Address):
    """The socket of a spawned server. Its client owns the process, and so may read its weights."""


def serve(
    module: Callable[..., Any],
    address: AddressLike | Link,
    *,
    trainable: bool = False,
    optimizer: torch.optim.Optimizer | None = None,
    step: Literal["auto", "manual"] = "auto",
    clients_per_step: int = 1,
    keep_eval: Collection[str] = (),
    patience: float = 2.0,
    ready: Callable[[str], object] | None = None,
    stepped: Callable[[], object] | None = None,
    stop: threading.Event | None = None,
    **options: Unpack[Options],
) -> None:
    """Runs `module` for every `Remote` that connects, until `stop` is set, SIGTERM or Ctrl-C.

    With neither `trainable` nor `optimizer`, nothing trains the module.

    Args:
        module: An `nn.Module`, or a function.
        address: "host:port" or "unix:path". Given a `Link`, it serves that one peer, with the
            link's options, until the peer closes it.
        trainable: Lets a client read and write the weights, so that its optimizer trains them.
        optimizer: The server's own optimizer. Clients cannot read the weights.
        step: With "auto", `optimizer` steps when a client steps the optimizer to which it gave the
            `Remote`'s parameters. With "manual", it steps at `Remote.step`.
        clients_per_step: Makes `optimizer` wait for so many clients, and step once on the mean of
            their gradients.
        keep_eval: Glob patterns, such as `["layer1", "*.bn?"]`, for the names of layers that stay
            in eval mode when a client calls `train()`.
        patience: A client in the middle of a step keeps the others waiting, until it has been quiet
            for so many seconds.
        ready: Called with the address once the server listens.
        stepped: Called after each change to the weights, while no request runs.
        stop: Setting it lets the requests in progress finish, and then `serve` returns.
        options: `timeout`, `token`, `tls`, `codec` and the other options of a connection.
    """
    if not callable(module) or isinstance(module, type):
        raise TypeError(f"serve takes a module or a function, not {module!r}")
    training = _training(module, trainable, optimizer, step)
    if type(clients_per_step) is not int or clients_per_step < 1:
        raise ValueError(f"clients_per_step must be a positive integer, not {clients_per_step!r}")
    if clients_per_step > 1 and optimizer is None:
        raise ValueError("clients_per_step needs optimizer=, which steps on the clients' mean")
    target, settings = endpoint_of(address, options)
    if clients_per_step > settings.limits.connections:
        raise ValueError("clients_per_step is more than the connections that limits= allow")
    patience = 0.0 if patience == 0 else check_seconds(patience, "patience")
    is_spawned = isinstance(target, ParentAddress)
    served = ServedModule(module, optimizer, training, settings.limits, is_spawned)
    service = ModuleService(served, settings, keep_eval, patience, clients_per_step, stepped)
    try:
        run_server(service, handshake.REMOTE, target, ready, stop)
    finally:
        service.modes.restore()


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
