"""The changes to a server's weights: its own optimizer's steps, and a client's writes."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from gradwire import _torch
from gradwire._remote_tensors.tensor import RemoteTensor, is_sealed
from gradwire._serving.client import optimizers
from gradwire._serving.client.proxy import ServerProxy
from gradwire._serving.server.served import ServedModule
from gradwire._sessions.turns import ClientScheduler
from gradwire.errors import GraphError

# An optimizer's first group holds its count of steps, so that any checkpoint of it has the count.
STEP_COUNT = "gradwire_steps"


class _Place(int):
    """Marks a tensor as a served weight. No message can give an attribute of this class."""


class Writer(Protocol):
    is_connected: bool
    displaced: str | None


class ServedWeights:
    def __init__(
        self, served: ServedModule, turns: ClientScheduler[Any], after_step: Callable[[], object]
    ) -> None:
        self._served, self._turns, self._after_step = served, turns, after_step
        # How often they have changed since the server started.
        self.steps = 0
        self.first_version = self.version
        self.is_stepping = False
        self.writer: Writer | None = None
        self.was_written = False
        # What an unfinished step has overwritten, by the weight's place.
        self._before_step: dict[int, Tensor] = {}

    @property
    def version(self) -> int:
        optimizer = self._served.optimizer
        if optimizer is None:
            return self.steps
        return int(optimizer.param_groups[0].get(STEP_COUNT, 0))

    # The server's own optimizer.

    def stepped(self) -> list[Tensor]:
        """The parameters whose gradients its step takes, those that it passes down among them."""
        shown = [each.tensor for each in self._served.shown if each.sealed]
        return shown or self._served.optimized()

    def step(self) -> None:
        """Steps on the parameters' `.grad`: first the servers below, and then this one."""
        below: dict[ServerProxy, dict[Tensor, Tensor | None]] = {}
        for parameter in self.stepped():
            if isinstance(parameter, RemoteTensor) and is_sealed(parameter):
                below.setdefault(parameter._handle.server, {})[parameter] = parameter.grad
                parameter.grad = None
        for server, gradients in below.items():
            server.step_server(optimizers.gradient_handles(server, gradients), wait=True)
        self.steps += 1
        self._turns.clear()
        if (optimizer := self._served.optimizer) is not None:
            optimizer.param_groups[0][STEP_COUNT] = self.version + 1
            self.is_stepping = True
            try:
                optimizer.step()
            finally:
                self.is_stepping = False
                self.clear_gradients()
            self.synchronize_below()
            self._after_step()

    def clear_gradients(self) -> None:
        """The optimizer may keep sums of its own. It must not zero what a client still holds."""
        for parameter in self.stepped():
            parameter.grad = None
        if self._served.optimizer is not None:
            self._served.optimizer.zero_grad()

    def synchronize_below(self) -> None:
        for remote in self._served.remotes:
            remote._server.synchronize()

    # A client's writes.

    def open(self, place: int) -> Tensor:
        """A weight for a client's ops. It, and any view of it, knows which weight it is."""
        shown = self._served.shown[place]
        if shown.sealed:
            raise GraphError(f"{shown.name} is trained by this server, and not open to its clients")
        if shown.has_changed_shape():
            raise GraphError(
                f"{shown.name} has changed its shape or dtype since it was first served"
            )
        tensor: Any = shown.current().detach()
        tensor._served_place = _Place(place)
        return tensor  # type: ignore[no-any-return]

    def before_write(self, writer: Writer, tensor: Tensor, may_be_undone: bool) -> None:
        place = getattr(_torch.base_of(tensor), "_served_place", None)
        if type(place) is not _Place:
            return
        self.claim(writer)
        self.was_written = True
        if may_be_undone and place not in self._before_step:
            self._before_step[place] = self._served.shown[place].current().detach().clone()

    def claim(self, writer: Writer) -> None:
        """Makes it the one client that may write."""
        if writer is self.writer:
            return
        if self.writer is not None:
            if self.writer.is_connected:
                raise GraphError(
                    "another client is training this server, and only one at a time may write to "
                    "its weights: close that Remote first"
                )
            self.writer.displaced = "another client has taken over the training"
            self.undo_step()
        self.writer = writer

    def finish_step(self) -> None:
        self._before_step = {}
        self._after_step()

    def undo_step(self) -> bool:
        """Whether there was anything to undo."""
        before, self._before_step = self._before_step, {}
        with torch.no_grad():
            for place, values in before.items():
                self._served.shown[place].current().copy_(values)
        if before:
            self.steps += 1
            self.synchronize_below()
        return bool(before)

    @property
    def has_unfinished_step(self) -> bool:
        return bool(self._before_step)

    def release(self, writer: Writer) -> None:
        if writer is self.writer:
            self.writer = None
            self.undo_step()
