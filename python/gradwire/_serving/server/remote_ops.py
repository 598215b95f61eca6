"""One session's remote tensors on a served module: its gradients, and its ops on the weights."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from gradwire import _torch
from gradwire._contract import HandleOp
from gradwire._objects.walking import map_instances
from gradwire._remote_tensors import operators, sealed
from gradwire._remote_tensors.executor import OpExecutor
from gradwire._remote_tensors.sealed import SealedGradient
from gradwire._remote_tensors.tensor import GRADIENT_OPS_IN_WORDS
from gradwire._serving.server.session_state import SessionState
from gradwire._serving.server.weights import ServedWeights
from gradwire._sessions import requests
from gradwire._sessions.requests import Request, StepPart
from gradwire._sessions.service import Reply
from gradwire._transport.settings import Settings
from gradwire.errors import GraphError


class ServedOps(OpExecutor):
    """A weight's handle is its place among the exposed tensors."""

    def __init__(self, session: SessionState, weights: ServedWeights, settings: Settings) -> None:
        served = weights.served
        super().__init__(settings, served.device, served.memory_limit)
        self._session, self._weights, self._exposed = session, weights, served.exposed
        self._trains = not all(each.info.is_fixed for each in self._exposed)
        self._may_be_undone = self._has_written = False

    def _runs(self, name: str) -> bool:
        return self._trains and operators.runs_on_a_server(name)

    def _adapt(self, name: str, op: HandleOp) -> HandleOp:
        if name == "aten::_unsafe_view":
            # A view that autograd does not track would hide which weight an op writes to.
            op = op._replace(function=torch.ops.aten.view.default)
        has_sealed = self._weights.served.stepped
        return op._replace(function=functools.partial(_unseal, name, op)) if has_sealed else op

    def _value_of(self, number: int) -> Any:
        is_weight = 0 <= number < len(self._exposed)
        return self._weights.open(number) if is_weight else super()._value_of(number)

    def _look_up_weights(self, inputs: list[Any]) -> list[Any]:
        """A forward may have replaced a buffer, so the table does not keep the weights."""
        count = len(self._exposed)
        inputs[:] = [self._value_of(x) if type(x) is int and 0 <= x < count else x for x in inputs]
        return inputs

    def _read(self, number: int) -> Tensor | None:
        if isinstance(self.table.tensors.get(number), SealedGradient):
            raise GraphError(f"this gradient cannot be read: {GRADIENT_OPS_IN_WORDS}")
        return super()._read(number)

    # Writes.

    def before_write(self, weight: Any) -> bool:
        self._has_written |= self._weights.before_write(self._session, weight, self._may_be_undone)
        return self._may_be_undone or not self._has_written

    def run(self, request: Request, body: Any) -> Reply:
        """A step's writes are kept ready to undo if it goes on in a later request."""
        if not isinstance(request, requests.RunOps | requests.RunOp):
            return super().run(request, body)
        weights, session, part = self._weights, self._session, request.step_part
        is_open = weights.writer is session and bool(weights.overwritten)
        self._may_be_undone = is_open or part in (StepPart.UNFINISHED, StepPart.FAILED)
        self._has_written, steps = False, weights.steps
        try:
            reply = super().run(request, body)
            if self._has_written and self.failure is None:
                self._attempt(self._next_op, "a server below", weights.synchronize_below)
            is_undone = weights.writer is session and (self.failure or part == StepPart.FAILED)
            if is_undone and not weights.undo_step() and self._has_written and self.failure:
                advice = ". Some weights had been written by then: load a checkpoint"
                self.failure = self.failure._replace(message=self.failure.message + advice)
        finally:
            weights.steps += self._has_written
            session.own_steps += weights.steps - steps
        if self.failure is not None:
            return self.reply(None)
        if (self._has_written or is_open) and part not in (StepPart.UNFINISHED, StepPart.FAILED):
            weights.finish_step()
        if part == StepPart.BEFORE:
            weights.claim(session)
        return reply

    # Gradients.

    def has_sealed_gradients(self) -> bool:
        """Whether any is alive and has not been zeroed."""
        held = (each for each in self.table.tensors.values() if isinstance(each, SealedGradient))
        return any(each.seen_steps < math.inf for each in held)

    def needs_turn(self) -> bool:
        """Whether it holds gradients that a step is still to use."""
        is_open = self._weights.served.optimizer is None
        return bool(self.table.tensors) and (is_open or self.has_sealed_gradients())

    def keep_gradients(
        self, first_handle: int, gradients: dict[int, Tensor]
    ) -> dict[int, tuple[int, ...] | Tensor]:
        """Returns the strides of each. An open sparse one has none, and is sent as it is."""
        kept: dict[int, tuple[int, ...] | Tensor] = {}
        seen_steps, bases = self._weights.steps - self._session.own_steps, set()
        for place, gradient in gradients.items():
            exposed, is_dense = self._exposed[place], gradient.layout == torch.strided
            if gradient.dtype != exposed.tensor.dtype:
                raise GraphError(f"{exposed.name} has a grad_dtype, which a Remote cannot follow")
            if not (is_dense or exposed.info.sealed):
                kept[place] = gradient
                continue
            # `autograd.grad` gives both terms of a sum one tensor, and the client may write to
            # each.
            if is_dense and (gradient.storage_offset() or id(_torch.base_of(gradient)) in bases):
                gradient = gradient.clone()
            bases.add(id(_torch.base_of(gradient)))
            held = SealedGradient(gradient, seen_steps) if exposed.info.sealed else gradient
            self.table.keep(self, first_handle + place, held)
            kept[place] = gradient.stride() if is_dense else exposed.tensor.stride()
        return kept


def _unseal(name: str, op: HandleOp, /, *args: Any, **kwargs: Any) -> Any:
    """Runs an op that may have SealedGradients among its arguments, if it tells nothing of them."""
    found: list[SealedGradient] = []
    plain = map_instances(lambda each: found.append(each) or each.tensor, args, SealedGradient)  # type: ignore[func-returns-value]
    if not found:
        return op.function(*args, **kwargs)
    if (flags := sealed.gradient_result(name, args, kwargs)) is None:
        raise GraphError(f"{name} of a gradient: {GRADIENT_OPS_IN_WORDS}")
    if name == operators.UNSCALE:
        plain = ([each.stored for each in args[0]], *plain[1:])
    result = op.function(*plain, **kwargs)
    seen = math.inf if name in sealed.ZEROING else min(each.seen_steps for each in found)
    if not op.written:
        return SealedGradient(result, seen) if flags else result
    # An op over a list keeps its items apart.
    is_list = isinstance(args[0], list)
    for each in args[0] if is_list else args[:1]:
        each.seen_steps = each.seen_steps if is_list and seen < math.inf else seen
    return None
