"""All that a server keeps for one session."""

import secrets
from collections.abc import Collection
from typing import Any

from torch import Tensor

from gradwire._links import cuts
from gradwire._links.cuts import Gradients, Targets
from gradwire._serving.server.buffers import OwnBuffers
from gradwire._sessions import requests
from gradwire.errors import GraphError, LimitError
from gradwire.limits import Limits


class ArgumentGradients:
    """Catches the gradients of a call's arguments. Their node holds it, so it must not hold
    them."""

    def __init__(self) -> None:
        self.expected = False
        self.gradients: Gradients | None = None

    def join(self, tensors: dict[int, Tensor]) -> dict[int, Tensor]:
        return cuts.attach(self._catch, tensors)

    def _catch(self, gradients: Gradients, keep_graph: bool) -> None:
        if not self.expected or self.gradients is not None:
            raise GraphError(
                "the backward reached arguments whose gradient has no way back: a served module "
                "must detach what it keeps between calls, and not call backward() itself"
            )
        self.gradients = gradients


class SavedForward:
    """A call under grad mode, from when it is read until its backward."""

    def __init__(self, request: requests.Call) -> None:
        self.request = request
        self.arguments = ArgumentGradients()
        self.targets: Targets = {}
        self.modes = b""
        self.freezing: list[int] = []
        self.reads_statistics = False
        self.state: tuple[int, ...] = ()


class SessionState:
    def __init__(self, limits: Limits) -> None:
        self._most_clients = 2 * limits.connections
        # Added to a request's `client`, it names that client here and to servers below.
        self.number = secrets.randbits(63)
        self.calls: dict[int, SavedForward] = {}
        # Its remote tensors. It is made for the first request that needs it.
        self.ops: Any = None
        # By `client`.
        self.buffers: dict[int, OwnBuffers] = {}
        self.relayed: set[int] = set()
        self.own_steps = 0
        self.is_connected = True
        # Why the session must end, if another has taken its place.
        self.displaced: str | None = None

    def name_of(self, client: int) -> int:
        return (self.number + client) % (1 << 64)

    def check_room_for(self, client: int, table: Collection[int]) -> None:
        """A server of a chain is one session, with an entry for each client of its own."""
        if client not in table and len(table) >= self._most_clients:
            raise LimitError("this session acts for more clients than the server's limits= allow")
