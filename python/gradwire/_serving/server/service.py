"""Does what a served module's clients ask."""

import copy
import logging
from collections.abc import Callable, Collection
from concurrent.futures import Future
from typing import Any

from gradwire import _torch
from gradwire._links import bodies
from gradwire._objects.randomness import random_states, restore_random_states
from gradwire._remote_tensors import executor
from gradwire._serving.client import step_counts
from gradwire._serving.client.relay import this_thread
from gradwire._serving.description import Training
from gradwire._serving.server.calls import CallRunner
from gradwire._serving.server.chain import ChainRelay
from gradwire._serving.server.modes import ServedModes
from gradwire._serving.server.remote_ops import ServedOps
from gradwire._serving.server.served import ServedModule
from gradwire._serving.server.session_state import SessionState
from gradwire._serving.server.steps import OptimizerSteps
from gradwire._serving.server.weights import ServedWeights
from gradwire._sessions import requests
from gradwire._sessions.requests import Request
from gradwire._sessions.service import EMPTY_REPLY, Reply, Service
from gradwire._sessions.turns import ClientScheduler, TurnRequest
from gradwire._transport.frames import Source
from gradwire._transport.settings import Settings
from gradwire.errors import Error

logger = logging.getLogger("gradwire.link")

# These could rest on an op that has failed, so they do not run until the client knows of that.
_AFTER_OPS = (requests.Call, requests.Backward, requests.Step)


class ModuleService(Service):
    def __init__(
        self,
        served: ServedModule,
        settings: Settings,
        keep_eval: Collection[str],
        patience: float,
        clients_per_step: int,
        after_step: Callable[[], object] | None,
    ) -> None:
        self.served, self.settings = served, settings
        trains = served.training != Training.NOTHING or bool(served.remotes)
        takes_turns = trains and clients_per_step == 1
        self.turns = ClientScheduler(patience if takes_turns else 0.0, settings.timeout)
        self.modes = ServedModes(served, keep_eval)
        self.weights = weights = ServedWeights(served, self.turns, after_step)
        self.device, self.first_version = served.device, weights.first_version
        self._steps = OptimizerSteps(served, weights, clients_per_step, settings.timeout)
        self._relay = relay = ChainRelay(served, weights)
        self._calls = CallRunner(served, settings, self.modes, weights, self.turns, relay)

    @property
    def version(self) -> int:
        return self.weights.version

    def new_state(self) -> SessionState:
        return SessionState(self.settings.limits)

    def _ops_of(self, session: SessionState) -> ServedOps:
        if session.ops is None:
            self.served.describe_below()
            session.ops = ServedOps(session, self.served, self.weights, self.settings)
        ops: ServedOps = session.ops
        return ops

    def decode(self, source: Source, session: SessionState, request: Request) -> Any:
        if type(request) is requests.Call:
            return self._calls.decode_call(source, request)
        if type(request) is requests.Backward:
            self._ops_of(session)
            return self._calls.decode_backward(source)
        if isinstance(request, (*executor.REQUESTS, requests.Step)):
            return self._ops_of(session).decode(source, request)
        context = self.settings.context_on(None)
        return bodies.decode(source, self.settings, context, None) if source else None

    def admit(
        self, session: SessionState, number: int, request: Request, body: Any
    ) -> tuple[TurnRequest | None, int | None]:
        if type(request) is requests.Call and request.grad_mode and body is not None:
            session.calls[number], client = body.saved, session.name_of(request.client)
            turn = TurnRequest(client, request.caller, body.saved) if self.turns.are_taken else None
            return turn, client
        if type(request) is requests.Backward:
            return None, session.name_of(request.client)
        return None, session.number if isinstance(request, executor.REQUESTS) else None

    def run(
        self, session: SessionState, number: int, request: Request, body: Any
    ) -> Reply | Future[Reply]:
        if session.ops is not None and session.ops.failure and isinstance(request, _AFTER_OPS):
            self._calls.free(session, number)
            return self._ops_of(session).reply(None)
        relay = this_thread.relay = self._relay
        relay.session = session
        # A client in this process waits for the answer on its device's autograd thread. And the
        # relay, which a Remote inside the module needs in its backward, is this thread's.
        had_device_threads = _torch.uses_device_threads()
        _torch.use_device_threads(False)
        try:
            if type(request) is requests.Call:
                return self._calls.call(session, number, request, body)
            if type(request) is requests.Backward:
                return self._calls.backward(session, number, request, body)
            return self._run_other(session, request, body)
        finally:
            _torch.use_device_threads(had_device_threads)
            this_thread.relay = relay.session = None

    def _run_ops(self, session: SessionState, request: Request, body: Any) -> Reply:
        ops = self._ops_of(session)
        try:
            return ops.run(request, body)
        finally:
            if not ops.needs_turn():
                self.turns.drop(session)

    def _run_other(
        self, session: SessionState, request: Request, body: Any
    ) -> Reply | Future[Reply]:
        if isinstance(request, executor.REQUESTS):
            return self._run_ops(session, request, body)
        match request:
            case requests.Step():
                return self._steps.run(session, request, body)
            case requests.CheckOutputs():
                self._calls.check_outputs(session, request, body)
            case requests.Free(call):
                self._calls.free(session, call)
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
                self._set_random_states(session, body)
            case requests.StateDict(loads) if self.served.shares_state:
                return self._plain(self._load_state(body) if loads else self._state())
            case requests.ClearGradients():
                if self.served.training == Training.NOTHING:
                    for parameter in self.served.own_parameters:
                        parameter.grad = None
                for remote in self.served.remotes:
                    remote.zero_grad()
            case requests.ForgetClient(client):
                self._forget_client(session, client)
        return EMPTY_REPLY

    def _plain(self, value: Any) -> Reply:
        return 0, bodies.encode(value, self.settings, None)[0], None

    def _state(self) -> dict[str, Any]:
        """Copies, since a step may come before the answer has left."""
        state = self.served.root.state_dict().items()
        return copy.deepcopy(
            {k: x for k, x in state if k.rpartition(".")[2] not in step_counts.KEYS}
        )

    def _load_state(self, state: dict[str, Any]) -> list[str]:
        """Returns the keys that the module does not have."""
        self.weights.steps += bool(state)
        return list(self.served.root.load_state_dict(state, strict=False).unexpected_keys)

    def _count_steps(self, purpose: requests.CountFor) -> list[tuple[int, int]]:
        counts = []
        if self.served.optimizer is not None:
            counts.append((self.weights.version, self.served.buffers_checksum()))
        for remote in self.served.remotes:
            counts += remote._server.count_steps(purpose)
        return counts

    def _random_states(self) -> tuple[dict[str, Any], list[Any]]:
        return random_states(), [each._server.random_states() for each in self.served.remotes]

    def _set_random_states(self, session: SessionState, states: Any) -> None:
        self.weights.claim(session)
        own, below = states
        restore_random_states(own)
        for remote, each in zip(self.served.remotes, below, strict=False):
            remote._server.set_random_states(each)

    def flags_of(self, session: SessionState) -> int:
        flags = requests.IS_WRITER if self.weights.writer is session else 0
        if session.buffers or (session.relayed and self._relay.holds_buffers):
            flags |= requests.HOLDS_BUFFERS
        if flags or session.calls or (session.ops is not None and session.ops.table.tensors):
            flags |= requests.HOLDS_STATE
        return flags

    def _forget_client(self, session: SessionState, client: int) -> None:
        session.buffers.pop(client, None)
        self._relay.forget(session, client)

    def has_trained(self, session: SessionState) -> bool:
        return self.weights.writer is session

    def tick(self, is_closing: bool) -> None:
        self._steps.expire(is_closing)

    def forget(self, session: SessionState) -> None:
        for number in list(session.calls):
            self._calls.free(session, number)
        self.turns.drop(session)
        if session.ops is not None:
            session.ops.table.tensors.clear()
        session.ops = None
        try:
            for client in {*session.buffers, *session.relayed}:
                self._forget_client(session, client)
            self.weights.release(session)
        except Exception as error:
            is_ours = isinstance(error, Error)
            logger.warning("a session's end failed: %s", error, exc_info=not is_ours)
