"""All that a server keeps for one session."""

import secrets
from typing import Any

from gradwire._links.cuts import Gradients, GradientSink, Targets
from gradwire._serving.client.proxy import ServerProxy
from gradwire._serving.client.relay import Relay
from gradwire._serving.server.buffers import OwnBuffers
from gradwire.errors import GraphError


class ArgumentGradients(GradientSink):
    """Catches the gradients of a call's arguments. Their node holds it, so it cannot hold them."""

    is_expected = False
    gradients: Gradients | None = None

    def deliver(self, gradients: Gradients, keep_graph: bool) -> None:
        if not self.is_expected or self.gradients is not None:
            raise GraphError(
                "the backward reached arguments whose gradient has no way back: a served module "
                "must detach what it keeps between calls, and not call backward() itself"
            )
        self.gradients = gradients


class SavedForward:
    """A call, from when it is read until its backward."""

    relay: Relay
    targets: Targets
    modes: bytes
    freezing: list[int]
    state: tuple[int, ...]
    """What must not have changed when the backward comes."""
    reads_statistics = False

    def __init__(self, client: int) -> None:
        self.client, self.arguments = client, ArgumentGradients()


class SessionState:
    """A server of a chain is one session here, and names each client of its own by a number."""

    ops: Any = None
    """Its remote tensors. It is made for the first request that needs it."""
    own_steps = 0
    is_connected = True
    displaced: str | None = None
    """Why the session must end, if another has taken its place."""

    def __init__(self) -> None:
        self.number = secrets.randbits(63)
        self.calls: dict[int, SavedForward] = {}
        # By client: its own copies of buffers, and the servers below that its calls have reached.
        self.buffers: dict[int, OwnBuffers] = {}
        self.below: dict[int, set[ServerProxy]] = {}

    def name_of(self, client: int) -> int:
        """The number of one of its clients among those of all sessions."""
        return (self.number + client) % (1 << 64)
