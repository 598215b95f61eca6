"""Traces a custom autograd.Function's backward beside its forward, which export alone would drop.

The backward is called right after the forward, on stand-in gradients, with a marker before, between
and after them. Lowering takes the two runs of ops out of the graph. The values that the backward
reads from the forward are those that must be saved.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from gradwire._stages.making.function_patch import has_setup_context
from gradwire._stages.making.graph import DEVICE, Block, Function, Op, OpContext, Variable, close
from gradwire._stages.making.markers import Markers
from gradwire._stages.making.watch import USE_REMOTE, user_line
from gradwire._torch.export import is_reentrant_checkpoint, only_saves_inputs
from gradwire.errors import GraphError


class _StandInCtx:
    """Stands in for `ctx`."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Any, ...] = ()
        self.dirty_tensors: tuple[torch.Tensor, ...] = ()
        self.non_differentiable: tuple[torch.Tensor, ...] = ()
        self.materialize_grads = True

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = tensors

    def save_for_forward(self, *tensors: Any) -> None:
        """A stage has no forward-mode derivatives."""

    def mark_dirty(self, *tensors: torch.Tensor) -> None:
        self.dirty_tensors = tensors

    def mark_non_differentiable(self, *tensors: torch.Tensor) -> None:
        self.non_differentiable = tensors

    def set_materialize_grads(self, value: bool) -> None:
        self.materialize_grads = value


@dataclasses.dataclass
class TracedFunction:
    """What the trace learns of one call. Positions count tensors only."""

    name: str
    differentiable: list[int] = dataclasses.field(default_factory=list)
    dirty: dict[int, int] = dataclasses.field(default_factory=dict)


class FunctionTracer:
    def __init__(self, markers: Markers) -> None:
        self._markers = markers
        self._inside = False

    @contextlib.contextmanager
    def forwards_only(self) -> Iterator[None]:
        """Inside it, a Function's forward is traced as plain ops, with no backward."""
        before, self._inside = self._inside, True
        try:
            yield
        finally:
            self._inside = before

    def apply(self, function: Any, *args: Any) -> Any:
        """Takes the place of `function.apply`."""
        # Autograd is off inside a Function, so the backward of a nested one never runs.
        if self._inside or only_saves_inputs(function):
            return _forward(function, _StandInCtx((False,) * len(args)), args)
        try:
            with self.forwards_only():
                return self._trace(function, args)
        except Exception as error:
            if is_reentrant_checkpoint(function):
                advice = "Pass use_reentrant=False to checkpoint, or turn checkpointing off"
            else:
                advice = USE_REMOTE
            raise GraphError(
                f"a stage cannot carry the custom Function {function.__qualname__}: at "
                f"{user_line(error)}, "
                f"{str(error).partition(chr(10))[0].removesuffix('. ' + USE_REMOTE)}. {advice}"
            ) from error

    def _trace(self, function: Any, args: Sequence[Any]) -> Any:
        markers, traced = self._markers, TracedFunction(function.__qualname__)
        inputs = _tensors(args)
        markers.note("forward", traced, inputs)
        args = [arg.detach() if torch.is_tensor(arg) else arg for arg in args]
        # Which gradients are needed is known only when the stage runs, so ask for all.
        context = _StandInCtx(tuple(map(_can_have_gradient, args)))
        result = _forward(function, context, args)
        returned = result if isinstance(result, tuple) else (result,)
        outputs = _tensors(returned)
        for position, output in enumerate(outputs):
            if _can_have_gradient(output) and not _among(output, context.non_differentiable):
                traced.differentiable.append(position)
            if _among(output, context.dirty_tensors):
                traced.dirty[position] = [each is output for each in _tensors(args)].index(True)
        markers.note("backward", traced, outputs)

        gradients: Sequence[Any] = [None] * len(args)
        stand_ins = [markers.fresh("gradient", output) for output in outputs]
        if traced.differentiable and any(context.needs_input_grad):
            if not context.materialize_grads and len(outputs) > 1:
                raise GraphError("it has several outputs and calls set_materialize_grads(False)")
            supply = iter(stand_ins)
            incoming = [next(supply) if torch.is_tensor(each) else None for each in returned]
            overrides_vjp = function.vjp is not torch.autograd.Function.vjp
            answer = (function.vjp if overrides_vjp else function.backward)(context, *incoming)
            gradients = answer if isinstance(answer, tuple) else (answer,)
        pairs = zip(args, gradients, strict=False)
        markers.note("applied", traced, [each for arg, each in pairs if torch.is_tensor(arg)])

        results = iter(
            markers.fresh("output", output, inputs if position in traced.differentiable else ())
            for position, output in enumerate(outputs)
        )
        returned = tuple(next(results) if torch.is_tensor(each) else each for each in returned)
        return returned if isinstance(result, tuple) else returned[0]


@dataclasses.dataclass
class FunctionCall:
    """What lowering gathers between the notes of one call."""

    traced: TracedFunction
    inputs: list[Variable]
    forward: list[Op] = dataclasses.field(default_factory=list)
    outputs: list[Variable] = dataclasses.field(default_factory=list)
    stand_ins: list[Variable] = dataclasses.field(default_factory=list)
    backward: list[Op] = dataclasses.field(default_factory=list)
    gradients: list[Variable | None] = dataclasses.field(default_factory=list)


def fold(op: Op, call: FunctionCall) -> None:
    """Packs the two halves of `call` into `op`, with what they read, write and alias."""
    for inner in call.forward:  # Autograd is off in both halves, whatever they ask for.
        inner.context = OpContext(op.context.no_grad, inner.context.autocasts)
    for inner in call.backward:  # A backward runs outside the forward's autocast.
        inner.context = OpContext(autocasts=inner.context.autocasts[len(op.context.autocasts) :])
    backward, kept = close(call.stand_ins, call.backward, [*call.gradients, DEVICE])
    outputs = [*call.outputs, *kept]
    forward, captured = close(call.inputs, call.forward, outputs)
    op.args = [*call.inputs, *captured]
    op.function = Function(
        call.traced.name,
        Block(op.args, forward, outputs),
        Block([*call.stand_ins, *kept], backward, [*call.gradients, *[None] * len(captured)]),
        call.traced.differentiable,
        call.traced.dirty,
    )
    inner_ops = [*call.forward, *call.backward]
    op.random = any(inner.random for inner in inner_ops)
    aliased = {argument: {argument} for argument in op.args}
    for inner in inner_ops:
        viewed = {argument for each in inner.views for argument in aliased.get(each, ())}
        aliased.update(dict.fromkeys(inner.results, viewed))
    op.views = [argument for each in call.outputs for argument in aliased.get(each, ())]
    written = (each for inner in inner_ops for each in inner.writes)
    op.writes = [argument for each in written for argument in aliased.get(each, ())]


def _forward(function: Any, context: _StandInCtx, args: Sequence[Any]) -> Any:
    if not has_setup_context(function):
        return function.forward(context, *args)
    result = function.forward(*args)
    function.setup_context(context, tuple(args), result)
    return result


def _tensors(values: Sequence[Any]) -> list[torch.Tensor]:
    return [value for value in values if isinstance(value, torch.Tensor)]


def _among(tensor: torch.Tensor, tensors: Sequence[torch.Tensor]) -> bool:
    return any(tensor is each for each in tensors)


def _can_have_gradient(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())
