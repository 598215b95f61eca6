"""Does what a served module's clients ask."""

import copy
import itertools
import logging
from collections.abc import Callable, Collection
from concurrent.futures import Future
from typing import Any

import torch

from gradwire._links import bodies
from gradwire._objects.randomness import random_states, restore_random_states
from gradwire._remote_tensors import executor
from gradwire._serving.description import Training
from gradwire._serving.server.calls import CallRunner
from gradwire._serving.server.modes import ServedModes
from gradwire._serving.server.remote_ops import ServedOps
from gradwire._serving.server.served import ServedModule
from gradwire._serving.server.session_state import SessionState
from gradwire._serving.server.steps import OptimizerSteps
from gradwire._serving.server.weights import ServedWeights
from gradwire._sessions import requests
from gradwire._sessions.requests import Request
from gradwire._sessions.service import Reply, Service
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
        self.device, self.first_version = served.device, weights.version
        self._steps = OptimizerSteps(weights, clients_per_step, settings.timeout)
        self._calls = CallRunner(weights, self.modes, settings)

    @property
    def version(self) -> int:
        return self.weights.version

    def new_state(self) -> SessionState:
        return SessionState()

    def _ops_of(self, session: SessionState) -> ServedOps:
        if session.ops is None:
            self.served.describe_below()
            session.ops = ServedOps(session, self.weights, self.settings)
        return session.ops  # type: ignore[no-any-return]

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
            session.calls[number], client = body[0], session.name_of(request.client)
            turn = TurnRequest(client, request.caller, body[0]) if self.turns.are_taken else None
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
        # A client in this process waits for the answer on its device's autograd thread, so the
        # backward must run on this one.
        with torch.autograd.set_multithreading_enabled(False):
            if type(request) is requests.Call:
                return self._calls.call(session, number, request, body)
            if type(request) is requests.Backward:
                return self._calls.backward(session, request, body)
            if type(request) is requests.Step:
                return self._steps.run(session, request, body)
            if isinstance(request, executor.REQUESTS):
                reply = self._ops_of(session).run(request, body)
                if not session.ops.needs_turn():
                    self.turns.drop(session)
                return reply
            answer = self._answer(session, request, body)
            return 0, b"" if answer is None else bodies.encode(answer, self.settings, None)[0], None

    def _answer(self, session: SessionState, request: Request, body: Any) -> Any:
        """For the requests whose reply is a plain value, or nothing."""
        served = self.served
        match request:
            case requests.CheckOutputs(call):
                return self._calls.inner_outputs(session, call, body)
            case requests.Free(call):
                self._calls.free(session, call)
            case requests.Describe():
                return served.describe(served.describe_below(), self.modes.flags(b"")).to_plain()
            case requests.ReadModes():
                return self.modes.flags(body)
            case requests.CountSteps(purpose):
                own = [(self.version, served.buffers_checksum())] if served.optimizer else []
                below = (x._server.count_steps(requests.CountFor(purpose)) for x in served.remotes)
                return [*own, *itertools.chain(*below)]
            case requests.RandomStates(False) if served.training == Training.CLIENT:
                return random_states(), [each._server.random_states() for each in served.remotes]
            case requests.RandomStates(True) if served.training == Training.CLIENT:
                self.weights.claim(session)
                restore_random_states(body[0])
                for remote, states in zip(served.remotes, body[1], strict=False):
                    remote._server.set_random_states(states)
            case requests.StateDict(False) if served.shares_state:
                # A step may come before the answer has left.
                return copy.deepcopy(served.state_dict())
            case requests.StateDict(True) if served.shares_state:
                self.weights.steps += bool(body)
                return tuple(served.root.load_state_dict(body, strict=False))
            case requests.ClearGradients():
                is_fixed = served.training == Training.NOTHING
                for parameter in served.own_parameters if is_fixed else ():
                    parameter.grad = None
                for remote in served.remotes:
                    remote.zero_grad()
            case requests.ForgetClient(client):
                self._forget_client(session, client)
        return None

    def flags_of(self, session: SessionState) -> int:
        flags = requests.IS_WRITER if self.weights.writer is session else 0
        below = session.below.values()
        if session.buffers or (below and any(x.holds_buffers for each in below for x in each)):
            flags |= requests.HOLDS_BUFFERS
        if flags or session.calls or (session.ops is not None and session.ops.table.tensors):
            flags |= requests.HOLDS_STATE
        return flags

    def _forget_client(self, session: SessionState, client: int) -> None:
        session.buffers.pop(client, None)
        for server in session.below.pop(client, ()):
            server.post(requests.ForgetClient(session.name_of(client)))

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
            for client in {*session.buffers, *session.below}:
                self._forget_client(session, client)
            self.weights.release(session)
        except Exception as error:
            is_ours = isinstance(error, Error)
            logger.warning("a session's end failed: %s", error, exc_info=not is_ours)
