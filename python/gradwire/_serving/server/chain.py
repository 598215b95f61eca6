"""A server as the client of those below it. It is the `Relay` of the Remotes in its module."""

from collections.abc import Sequence

from torch import Tensor

from gradwire._serving.client.proxy import ServerProxy
from gradwire._serving.description import Training
from gradwire._serving.server.served import ServedModule
from gradwire._serving.server.session_state import SessionState
from gradwire._serving.server.weights import ServedWeights
from gradwire._sessions import requests
from gradwire.errors import GraphError


class ChainRelay:
    def __init__(self, served: ServedModule, weights: ServedWeights) -> None:
        self._served, self._weights = served, weights
        self._below: set[ServerProxy] = set()
        # Of the request that is running: its session, its `client` and its `caller`.
        self.session: SessionState | None = None
        self.asker = self.caller = 0
        self.is_accumulating = False

    @property
    def client(self) -> int:
        assert self.session is not None
        return self.session.name_of(self.asker)

    @property
    def is_stepping(self) -> bool:
        return self._weights.is_stepping

    @property
    def holds_buffers(self) -> bool:
        return any(each.holds_buffers for each in self._below)

    def note_call(self, below: ServerProxy) -> None:
        assert self.session is not None
        self._below.add(below)
        self.session.relayed.add(self.asker)

    def note_backward(self, below: ServerProxy, parameters: Sequence[Tensor]) -> bool:
        if not self.is_accumulating:
            return False
        follows_optimizer = self._served.training in (Training.CLIENT, Training.AUTO)
        if follows_optimizer and below.describe().steps_manually:
            raise GraphError(
                f"this chain would leave a tier unstepped: the server at {below.peer} steps "
                "manually, and the one above it follows the client's optimizer. Serve both in the "
                "same way"
            )
        is_reached = self._served.trained.issuperset(map(id, parameters))
        if self._served.training == Training.NOTHING and parameters:
            is_reached &= below.describe().steps_manually
        if not is_reached:
            raise GraphError(
                f"this chain would leave a tier unstepped: no step reaches the server at "
                f"{below.peer} from the one above it. Serve that one with trainable=True, or with "
                "an optimizer that holds its Remote's parameters, or freeze them there"
            )
        return True

    def forget(self, session: SessionState, client: int) -> None:
        if client in session.relayed:
            session.relayed.remove(client)
            for server in self._below:
                server.post(requests.ForgetClient(session.name_of(client)))
