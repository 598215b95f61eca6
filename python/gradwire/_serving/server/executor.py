"""The `Executor` of a served module: does what requests ask of it."""

import logging
from collections.abc import Callable, Collection
from typing import Any

from gradwire import _torch
from gradwire._links import bodies
from gradwire._objects.randomness import random_states, restore_random_states
from gradwire._serving.client.relay import this_thread
from gradwire._serving.description import Training
from gradwire._serving.server.calls import CallRunner
from gradwire._serving.server.chain import ChainRelay
from gradwire._serving.server.ledger import Ledger
from gradwire._serving.server.modes import ServedModes
from gradwire._serving.server.remote_ops import RemoteOps
from gradwire._serving.server.served import ServedModule
from gradwire._serving.server.session_state import Holdings
from gradwire._serving.server.weights import ServedWeights
from gradwire._sessions import requests
from gradwire._sessions.requests import Request
from gradwire._sessions.service import Reply
from gradwire._sessions.turns import ClientScheduler, TurnRequest
from gradwire._transport.frames import Source
from gradwire._transport.settings import Settings
from gradwire.errors import Error

logger = logging.getLogger("gradwire.link")


class ModuleExecutor:
    def __init__(
        self,
        served: ServedModule,
        settings: Settings,
        keep_eval: Collection[str],
        patience: float,
        after_step: Callable[[], object],
    ) -> None:
        self.served, self.settings = served, settings
        trains = served.training != Training.NOTHING or bool(served.remotes)
        self.turns: ClientScheduler[Any] = ClientScheduler(
            patience if trains else 0.0, settings.timeout
        )
        self.modes = ServedModes(served, keep_eval)
        self.weights = weights = ServedWeights(served, self.turns, after_step)
        self.device, self.first_version = served.device, weights.first_version
        self._ledger = ledger = Ledger(weights, self.turns)
        self._ops = ops = RemoteOps(served, settings, weights, self.turns)
        self._relay = relay = ChainRelay(served, weights, ledger)
        self._calls = CallRunner(
            served, settings, self.modes, weights, self.turns, ledger, ops, relay
        )

    @property
    def version(self) -> int:
        return self.weights.version

    def new_holdings(self) -> Holdings:
        return Holdings(self.settings.limits)

    def decode(self, source: Source, holdings: Holdings, request: Request) -> Any:
        if type(request) is requests.Call:
            return self._calls.decode_call(source, request)
        if type(request) is requests.Backward:
            return self._calls.decode_backward(source)
        if type(request) is requests.RunOps:
            return self._ops.decode(source, holdings)
        if isinstance(request, requests.ReadModes | requests.RandomStates):
            return bodies.decode(source, self.settings, self.settings.context_on(None), None)
        return None

    def admit(
        self, holdings: Holdings, number: int, request: Request, body: Any
    ) -> tuple[TurnRequest | None, int | None]:
        if type(request) is requests.Call and request.grad_mode and body is not None:
            holdings.calls[number], client = body.saved, holdings.name_of(request.client)
            turn = TurnRequest(client, request.caller, body.saved) if self.turns.are_taken else None
            return turn, client
        if type(request) is requests.Backward:
            return None, holdings.name_of(request.client)
        return None, holdings.number if type(request) is requests.RunOps else None

    def run(self, holdings: Holdings, number: int, request: Request, body: Any) -> Reply:
        relay = this_thread.relay = self._relay
        relay.holdings = holdings
        # A client in this process waits for the answer on its device's autograd thread. And the
        # relay, which a Remote inside the module needs in its backward, is this thread's.
        had_device_threads = _torch.uses_device_threads()
        _torch.use_device_threads(False)
        try:
            if type(request) is requests.Call:
                return self._calls.call(holdings, number, request, body)
            if type(request) is requests.Backward:
                return self._calls.backward(holdings, number, request, body)
            return self._run_other(holdings, request, body)
        finally:
            _torch.use_device_threads(had_device_threads)
            this_thread.relay = relay.holdings = None

    def _run_other(self, holdings: Holdings, request: Request, body: Any) -> Reply:
        match request:
            case requests.RunOps():
                return 0, self._ops.run(holdings, request, body), None
            case requests.Free(call):
                self._calls.free(holdings, call)
            case requests.Describe():
                below, modes = self.served.describe_below(), self.modes
                description = self.served.describe(below, modes.flags(b""), modes.are_plain)
                return self._plain(description.to_plain())
            case requests.ReadModes():
                return self._plain(bytes(self.modes.flags(body)))
            case requests.CountSteps(purpose):
                return self._plain(self._count_steps(requests.CountFor(purpose)))
            case requests.RandomStates(sets) if self.served.training == Training.CLIENT:
                if not sets:
                    return self._plain(self._random_states())
                self._set_random_states(holdings, body)
            case requests.ApplyGradients(client, grad_scale, check_only):
                return self._ledger.apply(holdings, client, grad_scale, check_only), b"", None
            case requests.DiscardGradients(client):
                if self.served.optimizer is None:
                    for parameter in self.served.own_parameters:
                        parameter.grad = None
                self._ledger.discard(holdings, client, wait=True)
            case requests.ForgetClient(client):
                self._forget_client(holdings, client)
        return 0, b"", None

    def _plain(self, value: Any) -> Reply:
        return 0, bodies.encode(value, self.settings, None)[0], None

    def _count_steps(self, purpose: requests.CountFor) -> list[tuple[int, int]]:
        counts = []
        if self.served.optimizer is not None:
            counts.append((self.weights.version, self.served.buffers_checksum()))
        for remote in self.served.remotes:
            counts += remote._server.count_steps(purpose)
        return counts

    def _random_states(self) -> tuple[dict[str, Any], list[Any]]:
        return random_states(), [each._server.random_states() for each in self.served.remotes]

    def _set_random_states(self, holdings: Holdings, states: Any) -> None:
        self.weights.claim(holdings)
        own, below = states
        restore_random_states(own)
        for remote, each in zip(self.served.remotes, below, strict=False):
            remote._server.set_random_states(each)

    def flags_of(self, holdings: Holdings) -> int:
        flags = requests.IS_WRITER if self.weights.writer is holdings else 0
        if holdings.buffers or (holdings.relayed and self._relay.holds_buffers):
            flags |= requests.HOLDS_BUFFERS
        if (
            flags
            or holdings.calls
            or (holdings.handles is not None and holdings.handles.tensors)
            or (holdings.accounts and any(each.awaits_step for each in holdings.accounts.values()))
        ):
            flags |= requests.HOLDS_STATE
        return flags

    def _forget_client(self, holdings: Holdings, client: int) -> None:
        holdings.buffers.pop(client, None)
        self._ledger.discard(holdings, client, wait=False)
        self._relay.forget(holdings, client)

    def outlives(self, holdings: Holdings, seconds: float) -> bool:
        return False

    def forget(self, holdings: Holdings) -> None:
        for number in list(holdings.calls):
            self._calls.free(holdings, number)
        self.turns.drop(holdings)
        holdings.handles = holdings.runner = None
        try:
            for client in {*holdings.buffers, *holdings.accounts, *holdings.relayed}:
                self._forget_client(holdings, client)
            self.weights.release(holdings)
        except Exception as error:
            is_ours = isinstance(error, Error)
            logger.warning("a session's end failed: %s", error, exc_info=not is_ours)
