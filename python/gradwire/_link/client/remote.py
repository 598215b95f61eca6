"""A module whose forward and backward run on a server."""

import functools
import math
import os
import threading
import weakref
from typing import Any, Self, Unpack

import torch
from torch import Tensor

from gradwire import _torch
from gradwire._link import bodies as cuts
from gradwire._link import history
from gradwire._link.client import passes, unused
from gradwire._link.client.session import Session
from gradwire._link.history import Gradients, Targets
from gradwire._link.links import Link, endpoint_of
from gradwire._link.protocol import frames as protocol
from gradwire._link.protocol.frames import Frame
from gradwire._link.settings import Options, Settings
from gradwire._link.transport import handshake
from gradwire._link.transport.address import Address, AddressLike
from gradwire._link.transport.connection import Connection
from gradwire._link.transport.sockets import dial
from gradwire.errors import GraphError, LinkError

# It makes an output require grad when no input does, and stands for the server's parameters: the
# engine runs its node in exactly the passes that would accumulate into them.
_PARAMETERS = history.Anchor()

_AUTOCAST_FLAGS = {
    torch.float16: protocol.AUTOCAST_FLOAT16,
    torch.bfloat16: protocol.AUTOCAST_BFLOAT16,
}


class _Call:
    """A graph that the server holds, for as long as this is alive."""

    def __init__(
        self, session: Session, client: passes.Group, settings: Settings, held: bool
    ) -> None:
        self.number = next(session.numbers)
        self._session = session
        self._client = client
        self._settings = settings
        self._relay = passes.this_thread.relay
        self._held = held
        self._targets: Targets = {}

    def accept(self, inputs: dict[int, Tensor], device: torch.device, frame: Frame) -> Any:
        def join(outputs: dict[int, Tensor]) -> dict[int, Tensor]:
            self._targets = history.targets_of(inputs)
            joined = _RemoteCall.apply(self, outputs, _PARAMETERS.leaf, *inputs.values())
            return dict(zip(outputs, joined, strict=True))

        context = self._settings.context_on(device)
        return self._session.connection.read_body(
            frame, cuts.decode, self._settings, context, join if self._held else None
        )

    def backward(self, gradients: Gradients, accumulates: bool) -> list[Tensor | None]:
        if not self._held:
            raise GraphError(
                "the server has freed this call's graph: to run backward through it twice, pass "
                "retain_graph=True the first time"
            )
        body, _ = cuts.encode(gradients, self._settings, self._settings.codec)
        keep_graph = _torch.keeps_graph()
        flags, fields = protocol.KEEP_GRAPH if keep_graph else 0, b""
        if accumulates:
            groups = (self._relay and self._relay.groups) or (passes.current_pass(), self._client)
            for group in groups:
                group.add(self._session)
            fields = protocol.BACKWARD_FIELDS.pack(*(group.number for group in groups))
        else:
            flags |= protocol.INPUTS_ONLY
        found = self._session.request(
            protocol.BACKWARD, self.number, flags, fields, body, self._accept_gradients
        )
        self._held = keep_graph
        return [found.get(row) for row in self._targets]

    def _accept_gradients(self, frame: Frame) -> Gradients:
        return self._session.connection.read_body(
            frame, cuts.decode_gradients, self._settings, self._targets
        )

    def __del__(self) -> None:
        if self._held:
            self._session.connection.post(protocol.RELEASE, self.number)


class _RemoteCall(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, outputs: dict[int, Tensor], *inputs: Any) -> Any:
        ctx.call, ctx.rows = call, tuple(outputs)
        ctx.set_materialize_grads(False)
        return tuple(outputs.values())

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        accumulates = _PARAMETERS.is_reached_from(ctx)
        found = ctx.call.backward(history.by_row(ctx.rows, gradients), accumulates)
        if any(gradient is None for gradient in found):
            # The first edge is the one to the parameters.
            edges = zip(ctx.next_functions[1:], found, strict=True)
            unused.keep_none(node for (node, _), gradient in edges if gradient is None)
        return None, None, None, *found


class Remote(torch.nn.Module):
    """Stands in for the module that `serve` runs at `address`.

    It connects at its first call, and again at the call after a lost connection. In place of an
    address it takes a `Link`, with that link's options.
    """

    def __init__(self, address: AddressLike | Link, **options: Unpack[Options]) -> None:
        super().__init__()
        self._target, self._settings = endpoint_of(address, options)
        self._start_afresh()

    def _start_afresh(self) -> None:
        # A link's server is already listening for signs of life.
        self._session = Session(self._target) if isinstance(self._target, Connection) else None
        self._connecting = threading.Lock()
        self._client = passes.Group(passes.random_number())
        _remotes.add(self)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._call)(args, kwargs)
        return self._call(args, kwargs)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _torch.current_task() >= 0:
            raise GraphError(
                "a Remote cannot be called during a backward pass, as activation checkpointing "
                "does: the server's forward would run twice, with other random draws"
            )
        if torch.jit.is_tracing():  # type: ignore[attr-defined]
            raise GraphError("a Remote cannot be traced: its result would become a constant")
        settings = self._settings
        body, inputs = cuts.encode((args, kwargs), settings, settings.codec)
        device = cuts.device_of((*args, *kwargs.values(), *inputs.values()))
        grad_mode = torch.is_grad_enabled()
        flags = protocol.GRAD_MODE * grad_mode | protocol.TRAINING * self.training
        if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
            flags |= _AUTOCAST_FLAGS.get(torch.get_autocast_dtype(device.type), 0)
        session = self._connect()
        call = _Call(session, self._client, settings, held=grad_mode)
        fields = protocol.CALL_FIELDS.pack(passes.current_caller(), settings.timeout)
        accept = functools.partial(call.accept, inputs, device)
        return session.request(protocol.CALL, call.number, flags, fields, body, accept)

    def _connect(self) -> Session:
        # Whoever holds the lock gives up within the timeout.
        with self._connecting:
            target, session = self._target, self._session
            if isinstance(target, Address) and (session is None or session.connection.closed):
                self._session = session = Session(dial(target, self._settings, handshake.REMOTE))
            assert session is not None
            return session

    def step(self, grad_scale: float = 1.0) -> bool:
        """Makes the `step="manual"` servers of the chain apply and zero this client's gradients.

        They divide them by `grad_scale` first. If it is not 1 and any gradient is infinite or NaN,
        none steps, all zero, and the result is False.
        """
        grad_scale = float(grad_scale)
        if not 0 < grad_scale < math.inf:
            raise ValueError(f"grad_scale must be positive and finite, not {grad_scale}")
        client = self._client.restart()
        client.add(self._connect())
        outcome = client.settle(protocol.STEP, 0, protocol.STEP_FIELDS.pack(grad_scale))
        if outcome & protocol.AUTOMATIC and not outcome & protocol.MANUAL:
            raise LinkError('the server steps after each backward: serve it with step="manual"')
        return not outcome & protocol.OVERFLOW

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Makes the servers of the chain forget the gradients that this client has not applied."""
        self._client.restart().clear()

    def close(self) -> None:
        """Ends the connection, and with it the pending graphs. A later call connects again."""
        if self._session is not None:
            self._session.connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def extra_repr(self) -> str:
        target = self._target
        return repr(target.peer if isinstance(target, Connection) else str(target))

    def __getstate__(self) -> dict[str, Any]:
        """A copy is a new client of the same server."""
        if isinstance(self._target, Connection):
            raise TypeError("a Remote over a Link cannot be copied or pickled")
        live = ("_session", "_connecting", "_client")
        return {name: value for name, value in super().__getstate__().items() if name not in live}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._start_afresh()


_remotes: weakref.WeakSet[Remote] = weakref.WeakSet()


def _renew_after_fork() -> None:
    """A child is another client: under its parent's number, a server would sum their gradients."""
    for remote in _remotes:
        remote._connecting = threading.Lock()
        remote._client.number = passes.random_number()


os.register_at_fork(after_in_child=_renew_after_fork)
