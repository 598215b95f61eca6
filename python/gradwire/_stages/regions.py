"""Runs a stage's programs, and the parts of them that need a context or a backward of their own.

A body is a program and its regions. The regions are the program's first parameters, and it enters
one with the op `gw::call`.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from gradwire import _C
from gradwire._replay.symbolic import Region
from gradwire.errors import FormatError, GraphError


def listed(payload: dict[str, Any], key: str) -> Any:
    """A field that loading iterates over, checked to be a real container.

    A crafted file could put a huge range or an expanded tensor there, and exhaust the memory.
    """
    if type(payload[key]) not in (list, tuple, dict):
        raise FormatError(f"a stage's {key} are not a list or a dict")
    return payload[key]


class Body:
    def __init__(self, payload: dict[str, Any]) -> None:
        self._program = payload["program"]
        if not isinstance(self._program, _C.Program):
            raise FormatError("a stage's body has no program")
        self._regions = [_REGIONS[region["kind"]](region) for region in listed(payload, "regions")]

    def run(self, arguments: Sequence[Any]) -> Sequence[Any]:
        try:
            results: Sequence[Any] = self._program.run([*self._regions, *arguments])
        except GraphError as error:
            failure = error.__cause__ or error
        else:
            return results
        # Raise the op's own exception, as the module would have: callers catch OutOfMemoryError,
        # and activation checkpointing ends its recomputation with an exception of its own.
        try:
            raise failure
        finally:
            del failure  # A cycle through the traceback would keep the activations alive.


class _ContextRegion(Region):
    """Ops that the module ran under `no_grad` or `autocast`. The first argument is the device."""

    def __init__(self, payload: dict[str, Any]) -> None:
        self._no_grad = payload["no_grad"]
        self._autocasts = payload["autocasts"]
        self._body = Body(payload["body"])

    def run(self, arguments: Sequence[Any]) -> Sequence[Any]:
        with contextlib.ExitStack() as contexts:
            if self._no_grad:
                contexts.enter_context(torch.no_grad())
            for device_type, dtype, enabled in self._autocasts:
                contexts.enter_context(
                    torch.autocast(device_type or arguments[0].type, dtype, enabled)
                )
            return self._body.run(arguments[1:])


class _FunctionRegion(Region):
    """A custom autograd.Function, whose forward and backward were both traced."""

    def __init__(self, payload: dict[str, Any]) -> None:
        self.name: str = payload["name"]
        self.forward = Body(payload["forward"])
        self.backward = Body(payload["backward"])
        self.output_count: int = payload["output_count"]
        self.differentiable: list[int] = payload["differentiable"]
        self.dirty: dict[int, int] = payload["dirty"]

    def run(self, arguments: Sequence[Any]) -> Sequence[Any]:
        outputs: Sequence[Any] = CarriedFunction.apply(self, *arguments)
        return outputs


class CarriedFunction(torch.autograd.Function):
    """The forward body returns the outputs, then what the backward body needs of it."""

    @staticmethod
    def forward(context: Any, function: _FunctionRegion, *arguments: Any) -> tuple[Any, ...]:
        results = list(function.forward.run(arguments))
        for output, argument in function.dirty.items():
            results[output] = arguments[argument]
        outputs, kept = results[: function.output_count], results[function.output_count :]
        context.mark_dirty(*(outputs[output] for output in function.dirty))
        plain = (each for index, each in enumerate(outputs) if index not in function.differentiable)
        context.mark_non_differentiable(*plain)
        context.save_for_backward(*(value if torch.is_tensor(value) else None for value in kept))
        context.others = [None if torch.is_tensor(value) else value for value in kept]
        context.function = function
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Any, ...]:
        function = context.function
        if torch.is_grad_enabled():
            raise GraphError(
                f"a stage carries only the first derivative of the custom Function "
                f"{function.name}, so create_graph=True cannot pass through it"
            )
        pairs = zip(context.saved_tensors, context.others, strict=True)
        kept = [other if tensor is None else tensor for tensor, other in pairs]
        results = function.backward.run([*gradients, *kept])
        needed = context.needs_input_grad[1:]
        return None, *(value if need else None for value, need in zip(results, needed, strict=True))


_REGIONS = {"context": _ContextRegion, "function": _FunctionRegion}
