"""Autograd's engine: grad mode, running a pass, and the pass that is running."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from gradwire._torch.dispatch import autocasts, without_autocast
from gradwire._torch.lookup import NO_CONTEXT, private

current_node = private("_current_autograd_node", "returning gradients")
current_task = private("_current_graph_task_id", "returning gradients")
keeps_graph = private("_autograd._get_current_graph_task_keep_graph", "links")
will_execute = private("_will_engine_execute_node", "returning gradients")
sequence_number = private("_autograd._get_sequence_nr", "graphs")
saved_tensor_hooks = private("_autograd._top_saved_tensors_default_hooks", "recording")

_engine = private("torch:autograd.Variable._execution_engine", "links")
_run_engine = private("torch.autograd.graph:_engine_run_backward", "links")
_set_grad_enabled = private("_set_grad_enabled", "gradients")


def in_forward_mode() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def outside_inference() -> AbstractContextManager[object]:
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else NO_CONTEXT


class building_graph:
    """Lets ops make their autograd nodes, with no casts, whatever the caller has turned on."""

    def __enter__(self) -> None:
        self._grad_was_enabled = torch.is_grad_enabled()
        self._guards = [outside_inference(), without_autocast() if autocasts() else NO_CONTEXT]
        for guard in self._guards:
            guard.__enter__()
        _set_grad_enabled(True)

    def __exit__(self, *_: object) -> None:
        for guard in reversed(self._guards):
            guard.__exit__(None, None, None)
        _set_grad_enabled(self._grad_was_enabled)


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without the Python that prepares for torch.func."""
    base: Any = super(torch.autograd.Function, function)
    apply: Callable[..., Any] = base.apply
    return apply


def call_after_task(callback: Callable[[], None]) -> None:
    """Runs it when the backward pass that is running has succeeded."""
    _engine.queue_callback(callback)


def is_wanted(node: Any) -> bool:
    """Whether the running pass needs the gradient that reaches a leaf's node."""
    try:
        return bool(will_execute(node))
    except RuntimeError:
        return True  # It refuses to answer exactly for the leaves given to `autograd.grad`.


def run_backward(
    roots: Sequence[Any],
    gradients: Sequence[Tensor],
    keep: bool,
    inputs: Sequence[Any] = (),
    accumulate: bool = True,
) -> tuple[Tensor | None, ...]:
    """`torch.autograd.backward`, or without `accumulate`, `torch.autograd.grad`.

    It is for checked arguments, and saves their 20 microseconds of Python.
    """
    found: tuple[Tensor | None, ...] = _run_engine(
        tuple(roots),
        tuple(gradients),
        keep,
        False,
        tuple(inputs),
        allow_unreachable=True,
        accumulate_grad=accumulate,
    )
    return found
