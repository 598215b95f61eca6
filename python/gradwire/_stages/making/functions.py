"""Traces a custom autograd.Function's backward beside its forward, which export alone would drop.

The backward is called right after the forward, on stand-in gradients, with a marker before, between
and after them. Lowering takes the two runs of ops out of the graph. The values that the backward
reads from the forward are those that must be saved.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.autograd.function import FunctionCtx

from gradwire._stages.making.function_patch import has_setup_context
from gradwire._stages.making.graph import DEVICE, Function, Op, OpContext, close
from gradwire._stages.making.markers import Markers, fresh
from gradwire._stages.making.watch import USE_REMOTE, user_line
from gradwire._torch.export import is_reentrant_checkpoint, only_saves_inputs
from gradwire.errors import GraphError

_NOT_REENTRANT = "Pass use_reentrant=False to checkpoint, or turn checkpointing off"


class _StandInCtx(FunctionCtx):
    """Stands in for `ctx`. Its methods are torch's, which only set these attributes."""

    to_save = dirty_tensors = non_differentiable = ()
    materialize_grads = True
    saved_tensors = property(lambda self: self.to_save)

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad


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
            reason = str(error).partition("\n")[0].removesuffix(f". {USE_REMOTE}")
            advice = _NOT_REENTRANT if is_reentrant_checkpoint(function) else USE_REMOTE
            raise GraphError(
                f"a stage cannot carry the custom Function {function.__qualname__}: at "
                f"{user_line(error)}, {reason}. {advice}"
            ) from error

    def _trace(self, function: Any, args: Sequence[Any]) -> Any:
        markers, traced = self._markers, Function(function.__qualname__)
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
        stand_ins = [fresh("gradient", output) for output in outputs]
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
            fresh("output", output, inputs if position in traced.differentiable else ())
            for position, output in enumerate(outputs)
        )
        returned = tuple(next(results) if torch.is_tensor(each) else each for each in returned)
        return returned if isinstance(result, tuple) else returned[0]


def fold(op: Op) -> None:
    """Closes the two halves of a Function's op, and notes what it reads, writes and aliases."""
    if op.function is None:
        return
    forward, backward = op.function.forward, op.function.backward
    for inner in forward.ops:  # Autograd is off in both halves, whatever they ask for.
        inner.context = OpContext(op.context.no_grad, inner.context.autocasts)
    for inner in backward.ops:  # A backward runs outside the forward's autocast.
        inner.context = OpContext(autocasts=inner.context.autocasts[len(op.context.autocasts) :])
    inner_ops = [*forward.ops, *backward.ops]
    backward.ops, kept = close(backward.parameters, backward.ops, [*backward.outputs, DEVICE])
    forward.ops, captured = close(forward.parameters, forward.ops, [*forward.outputs, *kept])
    op.args = forward.parameters = [*forward.parameters, *captured]
    op.random = any(inner.random for inner in inner_ops)
    aliased = {argument: {argument} for argument in op.args}
    for inner in inner_ops:
        viewed = {argument for each in inner.views for argument in aliased.get(each, ())}
        aliased.update(dict.fromkeys(inner.results, viewed))
    op.views = [argument for each in forward.outputs for argument in aliased.get(each, ())]
    written = (each for inner in inner_ops for each in inner.writes)
    op.writes = [argument for each in written for argument in aliased.get(each, ())]
    # The forward also returns what the backward reads of it. What it captured gets no gradient.
    forward.outputs = [*forward.outputs, *kept]
    backward.parameters += kept
    backward.outputs += [None] * len(captured)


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
