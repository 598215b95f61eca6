"""A server's weights: how often they have changed, and which client may write to them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradwire._serving.server.served import ServedModule
from gradwire._serving.server.session_state import SessionState
from gradwire._sessions.turns import ClientScheduler
from gradwire.errors import GraphError

# An optimizer's first group holds its count of steps, so that any checkpoint of it has the count.
STEP_COUNT = "gradwire_steps"


class _Place(int):
    """Marks a tensor as a served weight. No message can give an attribute of this class."""


class ServedWeights:
    def __init__(
        self, served: ServedModule, turns: ClientScheduler[Any], stepped: Callable[[], Any] | None
    ) -> None:
        self.served, self.turns, self._after_step = served, turns, stepped
        # How often they have changed since the server started.
        self.steps = 0
        self.writer: SessionState | None = None
        # What an unfinished step has overwritten, by the weight's place.
        self.overwritten: dict[int, Tensor] = {}

    @property
    def version(self) -> int:
        optimizer = self.served.optimizer
        return int(optimizer.param_groups[0].get(STEP_COUNT, 0)) if optimizer else self.steps

    def clear_gradients(self) -> None:
        """The optimizer may keep sums of its own. It must not zero what a client still holds."""
        for parameter in self.served.stepped:
            parameter.grad = None
        if self.served.optimizer is not None:
            self.served.optimizer.zero_grad()

    def synchronize_below(self) -> None:
        for remote in self.served.remotes:
            remote._server.synchronize()

    # A client's writes.

    def open(self, place: int) -> Tensor:
        """A weight for a client's ops. It, and any view of it, knows which weight it is."""
        exposed = self.served.exposed[place]
        if exposed.info.sealed:
            raise GraphError(f"{exposed.name} is this server's own, and not open to its clients")
        if exposed.has_changed_shape():
            raise GraphError(f"{exposed.name} has changed its shape or dtype since it was served")
        tensor: Any = exposed.current().detach()
        tensor._served_place = _Place(place)
        return tensor  # type: ignore[no-any-return]

    def before_write(self, writer: SessionState, weight: Any, may_be_undone: bool) -> bool:
        """Returns whether the tensor is one of the weights."""
        if type(place := weight._served_place) is not _Place:
            return False
        self.claim(writer)
        if may_be_undone and place not in self.overwritten:
            self.overwritten[place] = self.served.exposed[place].current().detach().clone()
        return True

    def claim(self, writer: SessionState) -> None:
        """Makes it the one client that may write."""
        if self.writer is not None and self.writer is not writer:
            if self.writer.is_connected:
                raise GraphError(
                    "another client is training this server, and only one at a time may write to "
                    "its weights: close that Remote first"
                )
            self.writer.displaced = "another client has taken over the training"
            self.undo_step()
        self.writer = writer

    def finish_step(self) -> None:
        self.overwritten = {}
        self.turns.clear()
        if self._after_step is not None:
            self._after_step()

    def undo_step(self) -> bool:
        """Whether there was anything to undo."""
        before, self.overwritten = self.overwritten, {}
        with torch.no_grad():
            for place, values in before.items():
                self.served.exposed[place].current().copy_(values)
        if before:
            self.steps += 1
            self.synchronize_below()
        return bool(before)

    def release(self, writer: SessionState) -> None:
        if writer is self.writer:
            self.writer = None
            self.undo_step()
