"""All that a server keeps for one session."""

import secrets

from torch import Tensor

from gradwire._link import history
from gradwire._link.history import Gradients, Targets
from gradwire._link.protocol import requests
from gradwire._link.server.buffers import OwnBuffers
from gradwire._link.server.handles import HandleTable, OpRunner
from gradwire._link.server.ledger import Account
from gradwire.errors import GraphError


class ArgumentGradients:
    """Catches the gradients of a call's arguments. Their node holds it, so it must not hold
    them."""

    def __init__(self) -> None:
        self.expected = False
        self.gradients: Gradients | None = None

    def join(self, tensors: dict[int, Tensor]) -> dict[int, Tensor]:
        return history.attach(self._catch, tensors)

    def _catch(self, gradients: Gradients, keep_graph: bool) -> None:
        if not self.expected or self.gradients is not None:
            raise GraphError(
                "the backward reached arguments whose gradient has no way home: a served module "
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


class Holdings:
    def __init__(self) -> None:
        # Added to a request's `client`, it names that client here and to servers below.
        self.number = secrets.randbits(63)
        self.calls: dict[int, SavedForward] = {}
        # These two are made for the first request that needs them.
        self.handles: HandleTable | None = None
        self.runner: OpRunner | None = None
        # By `client`.
        self.accounts: dict[int, Account] = {}
        self.buffers: dict[int, OwnBuffers] = {}
        self.relayed: set[int] = set()
        self.own_steps = 0
        self.is_connected = True
        # Why the session must end, if another has taken its place.
        self.displaced: str | None = None

    def name_of(self, client: int) -> int:
        return (self.number + client) % (1 << 64)
