"""A served module: its forward and backward, run for one client at a time."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from gradwire import _torch
from gradwire._link import bodies as cuts
from gradwire._link import history
from gradwire._link.client import passes
from gradwire._link.client.remote import Remote
from gradwire._link.history import Gradients, Targets
from gradwire._link.protocol import frames as protocol
from gradwire._link.protocol.frames import Body
from gradwire._link.server.ledger import Account, Ledger
from gradwire._link.server.turns import Turns
from gradwire._link.settings import Settings
from gradwire.encoding import Outgoing
from gradwire.errors import GraphError, LinkTimeout


def _memory_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if _torch.has_storage(tensor) else 0


class Inputs:
    """Catches the gradients of a call's arguments. Apart from the call, which would be a cycle."""

    def __init__(self) -> None:
        self.expected = False
        self.gradients: Gradients | None = None

    def join(self, tensors: dict[int, torch.Tensor]) -> dict[int, torch.Tensor]:
        return history.attach(self._catch, tensors)

    def _catch(self, gradients: Gradients, keep_graph: bool) -> None:
        if not self.expected or self.gradients is not None:
            raise GraphError(
                "the backward reached arguments whose gradient has no way home: a served module "
                "must detach what it keeps between calls, and not call backward() itself"
            )
        self.gradients = gradients


class HeldCall:
    def __init__(self, caller: int, flags: int) -> None:
        self.caller = caller
        self.flags = flags
        self.inputs = Inputs()
        self.targets: Targets = {}
        self.state: tuple[int, ...] = ()


class Served:
    def __init__(
        self,
        module: Callable[..., Any],
        optimizer: torch.optim.Optimizer | None,
        manual: bool,
        patience: float,
        settings: Settings,
    ) -> None:
        self._module = module
        self._layers = list(module.modules()) if isinstance(module, torch.nn.Module) else []
        self._first_modes = [layer.training for layer in self._layers]
        groups = [] if optimizer is None else optimizer.param_groups
        found = [parameter for group in groups for parameter in group["params"]]
        self._parameters = [*module.parameters()] if isinstance(module, torch.nn.Module) else found
        self.device = cuts.device_of(self._parameters)
        self.settings = settings
        self._has_buffers = any(True for layer in self._layers[:1] for _ in layer.buffers())
        self._training_calls = 0
        trains = optimizer is not None or any(isinstance(layer, Remote) for layer in self._layers)
        self.turns = Turns(patience if trains else 0.0)
        self.ledger = Ledger(optimizer, manual, self.turns)
        self._owns_gradients = optimizer is not None
        self._relay = passes.Relay()
        self._lock = threading.Lock()
        self._discarded: list[int] = []

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        if not self._lock.acquire(timeout=self.settings.timeout):
            raise LinkTimeout(f"other clients kept the server for {self.settings.timeout:g} s")
        try:
            self._discard_now()
            yield
        finally:
            self._discard_now()
            self._lock.release()

    def forward(self, call: HeldCall, args: Sequence[Any], kwargs: dict[str, Any]) -> Body:
        with self.locked(), torch.set_grad_enabled(bool(call.flags & protocol.GRAD_MODE)):
            self._set_mode(call)
            self._training_calls += bool(call.flags & protocol.TRAINING)
            self._relay.caller = call.caller
            passes.this_thread.relay = self._relay
            try:
                with self._autocast(call.flags):
                    result = self._module(*args, **kwargs)
            finally:
                passes.this_thread.relay = None
            body, outputs = cuts.encode(result, self.settings, self.settings.codec)
            if call.flags & protocol.GRAD_MODE:
                call.targets, call.state = history.targets_of(outputs), self._state(call)
            return self._owned(body)

    def backward(
        self, call: HeldCall, gradients: Gradients, keep_graph: bool, numbers: Sequence[int]
    ) -> Gradients:
        """Without the numbers of a pass and a client, no parameter accumulates anything."""
        with self.locked():
            if call.state != self._state(call):
                raise GraphError(
                    "the server's weights have changed since this call's forward, as by a step of "
                    "this client's or another's, or by a later forward that updates weights or "
                    "statistics: run the forward again"
                )
            # Activation checkpointing runs parts of the forward again.
            self._set_mode(call)
            accounts: tuple[Account, ...] = ()
            if numbers:
                accounts = self._relay.groups = self.ledger.open(*numbers)
                self.ledger.credit(*accounts, call.caller)
            inputs = call.inputs
            inputs.expected = True
            try:
                history.run_backward(call.targets, gradients, keep_graph, inputs_only=not numbers)
                return inputs.gradients or {}
            except BaseException:
                for account in accounts:
                    account.whole = False
                raise
            finally:
                self._relay.groups, inputs.expected, inputs.gradients = None, False, None

    def discard(self, number: int) -> None:
        """Never waits, and never fails: whoever takes the lock next does it, before all else."""
        self._discarded.append(number)
        if self._lock.acquire(blocking=False):
            try:
                self._discard_now()
            finally:
                self._lock.release()

    def _discard_now(self) -> None:
        while self._discarded:
            self.ledger.discard(self._discarded.pop())

    def zero_grad(self, number: int) -> None:
        with self.locked():
            if not self._owns_gradients:
                for parameter in self._parameters:
                    parameter.grad = None
            try:
                if account := self.ledger.accounts.get(number):
                    account.clear()
            finally:
                self.ledger.discard(number)

    def _state(self, call: HeldCall) -> tuple[int, ...]:
        """What must not change between a forward and its backward.

        Fused optimizers move no version counter, and other writers count no step. Nor does a
        training forward move the counters of the statistics that an evaluating backward reads.
        """
        versions = sum([parameter._version for parameter in self._parameters])
        reads_statistics = self._has_buffers and not call.flags & protocol.TRAINING
        return self.ledger.steps, versions, self._training_calls * reads_statistics

    def _owned(self, body: Body) -> Body:
        """A large body is sent from its tensors' memory after the lock is gone, when another
        client may be changing the module's own."""
        if isinstance(body, Outgoing):
            buffers = self._layers[0].buffers() if self._layers else ()
            own = {_memory_of(tensor) for tensor in (*self._parameters, *buffers)}
            if any(_memory_of(tensor) in own for tensor in body.encoder.tensors(0).values()):
                return body.to_bytes()
        return body

    def _set_mode(self, call: HeldCall) -> None:
        training = bool(call.flags & protocol.TRAINING)
        if self._layers and self._layers[0].training != training:
            self._layers[0].train(training)
            # Layers that were served frozen stay so, whatever other clients have asked for since.
            if training == self._first_modes[0]:
                for layer, mode in zip(self._layers, self._first_modes, strict=True):
                    if layer.training != mode:
                        layer.train(mode)

    def _autocast(self, flags: int) -> contextlib.AbstractContextManager[Any]:
        if flags & protocol.AUTOCAST_FLOAT16:
            return torch.autocast(self.device.type, torch.float16)
        if flags & protocol.AUTOCAST_BFLOAT16:
            return torch.autocast(self.device.type, torch.bfloat16)
        return contextlib.nullcontext()
