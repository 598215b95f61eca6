"""A server as the client of those below it. It is the `Relay` of the Remotes in its module."""

from collections.abc import Sequence

from torch import Tensor

from gradwire._serving.client.manual_steps import PendingGradients
from gradwire._serving.client.proxy import ServerProxy
from gradwire._serving.description import Training
from gradwire._serving.server.ledger import Ledger
from gradwire._serving.server.served import ServedModule
from gradwire._serving.server.session_state import Holdings
from gradwire._serving.server.weights import ServedWeights
from gradwire._sessions import requests
from gradwire.errors import GraphError


class ChainRelay:
    def __init__(self, served: ServedModule, weights: ServedWeights, ledger: Ledger) -> None:
        self._served, self._weights, self._ledger = served, weights, ledger
        self._below: set[ServerProxy] = set()
        # Of the request that is running: its session, its `client` and its `caller`.
        self.holdings: Holdings | None = None
        self.asker = self.caller = 0
        self.is_accumulating = False

    @property
    def client(self) -> int:
        assert self.holdings is not None
        return self.holdings.name_of(self.asker)

    @property
    def is_stepping(self) -> bool:
        return self._weights.is_stepping

    @property
    def holds_buffers(self) -> bool:
        return any(each.holds_buffers for each in self._below)

    def note_call(self, below: ServerProxy) -> None:
        assert self.holdings is not None
        self._below.add(below)
        self.holdings.relayed.add(self.asker)

    def note_backward(
        self, below: ServerProxy, parameters: Sequence[Tensor]
    ) -> PendingGradients | None:
        if not self.is_accumulating or self.holdings is None:
            return None
        follows_optimizer = self._served.training in (Training.CLIENT, Training.AUTO)
        if follows_optimizer and below.describe().steps_manually:
            raise GraphError(
                f"this chain would leave a tier unstepped: the server at {below.peer} steps "
                "manually, and the one above it follows the client's optimizer. Serve both in the "
                "same way"
            )
        if not self._served.trained.issuperset(map(id, parameters)):
            raise GraphError(
                f"this chain would leave a tier unstepped: no step reaches the server at "
                f"{below.peer} from the one above it. Serve that one with trainable=True, or with "
                "an optimizer that holds its Remote's parameters, or freeze them there"
            )
        return self._ledger.account(self.holdings, self.asker).below

    def forget(self, holdings: Holdings, client: int) -> None:
        if client in holdings.relayed:
            holdings.relayed.remove(client)
            for server in self._below:
                server.post(requests.ForgetClient(holdings.name_of(client)))
