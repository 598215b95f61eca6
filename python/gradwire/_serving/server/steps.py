"""The steps of a server's own optimizer, for one client or for several at once."""

import threading
import time
from concurrent.futures import Future
from typing import Any, NamedTuple

from torch import Tensor

from gradwire._remote_tensors.failures import lost_tensor
from gradwire._remote_tensors.sealed import SealedGradient, is_sealed
from gradwire._serving.client import optimizers
from gradwire._serving.client.steps import step_servers
from gradwire._serving.server.session_state import SessionState
from gradwire._serving.server.weights import STEP_COUNT, ServedWeights
from gradwire._sessions.requests import Step
from gradwire._sessions.service import EMPTY_REPLY, Reply
from gradwire.errors import FormatError, GraphError, LinkError, LinkTimeout

Gradients = dict[Tensor, Tensor]


class _Waiter(NamedTuple):
    gradients: Gradients
    deadline: float
    answer: Future[Reply]


class OptimizerSteps:
    def __init__(self, weights: ServedWeights, clients_per_step: int, timeout: float) -> None:
        self._weights, self._count, self._timeout = weights, clients_per_step, timeout
        # The clients that wait for a parallel step. The lock keeps `expire` apart from the rest.
        self._waiting: dict[SessionState, _Waiter] = {}
        self._lock = threading.Lock()

    def run(self, session: SessionState, request: Step, body: Any) -> Reply | Future[Reply]:
        gradients = self._gradients_of(session, body)
        if request.check_only:
            self._step_below(gradients, check_only=True)
        elif self._count == 1:
            self._step([session], gradients)
        else:
            return self._join(session, gradients, min(request.timeout, self._timeout))
        return EMPTY_REPLY

    def _gradients_of(self, session: SessionState, handles: Any) -> Gradients:
        served, gradients = self._weights.served, {}
        if not served.stepped:
            raise GraphError("this server has no optimizer of its own that follows a client's")
        if not served.trained.issuperset(map(id, served.optimized())):
            raise GraphError("the server's optimizer has gained parameters: start the server again")
        if type(handles) is not dict or not handles.keys() <= set(range(len(served.exposed))):
            raise FormatError("a step names a parameter that the module lacks")
        for place, number in handles.items():
            exposed = served.exposed[place]
            if (held := session.ops.table.tensors.get(number)) is None:
                raise lost_tensor(f"the gradient of {exposed.name}")
            if not (isinstance(held, SealedGradient) and held.tensor.shape == exposed.tensor.shape):
                raise GraphError(f"the gradient of {exposed.name} is not one that a backward gave")
            if held.seen_steps < self._weights.steps - session.own_steps:
                raise GraphError(
                    "another client's step changed the weights that these gradients were computed "
                    "against, so the server has not stepped: zero them, and run the step again"
                )
            gradients[exposed.tensor] = held.tensor
        return gradients

    def _step_below(self, gradients: Gradients, check_only: bool) -> None:
        """Passes the step on to the servers of a chain that have optimizers of their own."""
        served = self._weights.served
        if served.optimizer is not None and served.remotes:
            optimizers.check_update_rule(served.optimizer)
        sealed = filter(is_sealed, served.stepped)
        step_servers({each: gradients.get(each) for each in sealed}, check_only)

    def _step(self, sessions: list[SessionState], gradients: Gradients) -> None:
        """Steps first the servers below, and then this one."""
        weights = self._weights
        self._step_below(gradients, check_only=False)
        weights.steps += 1
        for session in sessions:
            session.own_steps += 1
        weights.turns.clear()
        if (optimizer := weights.served.optimizer) is not None:
            optimizer.param_groups[0][STEP_COUNT] = weights.version + 1
            optimizers.this_thread.has_stepped_below = True
            try:
                for parameter in weights.served.stepped:
                    parameter.grad = None if is_sealed(parameter) else gradients.get(parameter)
                optimizer.step()
            finally:
                optimizers.this_thread.has_stepped_below = False
                weights.clear_gradients()
            weights.synchronize_below()
            weights.finish_step()

    # Parallel steps.

    def _join(self, session: SessionState, gradients: Gradients, seconds: float) -> Future[Reply]:
        waiter = _Waiter(gradients, time.monotonic() + seconds, Future())
        with self._lock:
            if (earlier := self._waiting.get(session)) is not None:
                earlier.answer.set_exception(GraphError("this client has begun another step"))
            self._waiting[session] = waiter
            if len(self._waiting) < self._count:
                return waiter.answer
            group, self._waiting = self._waiting, {}
        try:
            if not all(each.is_connected for each in group):
                raise LinkTimeout("another client of this step was lost, so nothing has stepped")
            self._step(list(group), _mean([each.gradients for each in group.values()]))
        except BaseException as error:
            for each in group.values():
                each.answer.set_exception(error)
        else:
            for each in group.values():
                each.answer.set_result(EMPTY_REPLY)
        return waiter.answer

    def expire(self, is_closing: bool) -> None:
        """Once one client has waited too long, the step fails for all who are waiting."""
        with self._lock:
            now = time.monotonic()
            if not (is_closing or any(now >= each.deadline for each in self._waiting.values())):
                return
            group, self._waiting = self._waiting, {}
        problem = f"only {len(group)} of the {self._count} clients of a step came in time"
        error = LinkError("the server is stopping") if is_closing else LinkTimeout(problem)
        for each in group.values():
            each.answer.set_exception(type(error)(f"{error}, so nothing has stepped"))


def _mean(clients: list[Gradients]) -> Gradients:
    """A client that has no gradient for a parameter counts as zero."""
    sums: Gradients = {}
    for gradients in clients:
        sums |= {key: sums[key] + each if key in sums else each for key, each in gradients.items()}
    return {parameter: total / len(clients) for parameter, total in sums.items()}
