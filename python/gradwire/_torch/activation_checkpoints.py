"""Both kinds of activation checkpointing. What they would recompute is recomputed, and sent."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils import checkpoint

from gradwire import _torch
from gradwire._torch.lookup import private
from gradwire.errors import GraphError

_FEATURE = "graphs with activation checkpointing"
_get_execution_group = private("_get_graph_exec_group", _FEATURE)
_set_execution_group = private("_set_graph_exec_group", _FEATURE)
_SavedTensor = private("_autograd.SavedTensor", _FEATURE)
_SelectiveRecompute = private("torch.utils.checkpoint:_CachedTorchDispatchMode", _FEATURE)


def is_exact(unpack_hook: Any) -> bool:
    """Whether a hook is one of torch's own that give back just what was saved."""
    name = getattr(unpack_hook, "__qualname__", "")
    return name.startswith(("_checkpoint_hook.", "_recomputation_hook.", "save_on_cpu."))


def _cell(function: Any, name: str) -> Any:
    return function.__closure__[function.__code__.co_freevars.index(name)]


def _frame(unpack_hook: Any) -> Any:
    """The state that a non-reentrant checkpoint's hook keeps, or None for any other hook."""
    if not getattr(unpack_hook, "__qualname__", "").startswith("_checkpoint_hook."):
        return None
    if unpack_hook.__name__ != "unpack_hook":
        unpack_hook = _cell(unpack_hook, "unpack_hook").cell_contents
    return _cell(unpack_hook, "frame").cell_contents


def _recomputation(unpack_hook: Any) -> Any:
    """The function that such a hook would call."""
    return getattr(_frame(unpack_hook), "recompute_fn", None)


def saved_inputs(unpack_hook: Any) -> list[Any]:
    """The raw saved tensors that such a hook unpacks before it recomputes."""
    frame = _frame(unpack_hook)
    if hasattr(frame, "input_saver"):  # Older versions keep them in a node.
        node = frame.input_saver.grad_fn
        return [] if node is None else _torch.raw_saved_of(node)
    return [item for item in getattr(frame, "saved_args", ()) if isinstance(item, _SavedTensor)]


def pending_recomputation() -> Any:
    """The same for the checkpoint whose forward is running, if any."""
    hooks = _torch.saved_tensor_hooks(True)
    return None if hooks is None else _recomputation(hooks[1])


def will_draw_anew(generator: torch.Generator | None) -> bool:
    """Whether the backward is going to use other random numbers than those being drawn."""
    recomputation = pending_recomputation()
    return recomputation is not None and not (
        generator in (None, torch.default_generator)
        and _cell(recomputation, "preserve_rng_state").cell_contents
    )


def make_repeatable(unpack_hook: Any, undo: ExitStack) -> None:
    """Lets a checkpoint recompute until `undo` is closed, and then again in its real backward.

    A selective checkpoint would use up the results that it kept, so for now it recomputes those
    too. Any other context of the user's may be good for only one use.
    """
    if (recomputation := _recomputation(unpack_hook)) is None:
        return
    cell = _cell(recomputation, "recompute_context")
    if not isinstance(cell.cell_contents, (nullcontext, _SelectiveRecompute)):
        raise GraphError("it is inside a checkpoint with context_fn or debug, which runs only once")
    undo.callback(setattr, cell, "cell_contents", cell.cell_contents)
    cell.cell_contents = nullcontext()


@contextmanager
def sharing_recomputation(group: object) -> Iterator[None]:
    """Within one group, each checkpoint recomputes once, and each tensor can be unpacked once."""
    outer = _get_execution_group()
    _set_execution_group(group)
    try:
        yield
    finally:
        _set_execution_group(outer)


def is_reentrant(node: Any) -> bool:
    return _torch.function_of(node) is checkpoint.CheckpointFunction


class _DeadEnd(torch.autograd.Function):
    """Gives a node to an output that needs no gradient, as a reentrant checkpoint does."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, differentiable: Tensor) -> Tensor:
        return output.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:
        return None, None


def _call_again(node: Any, inputs: list[Any]) -> Any:
    with ExitStack() as stack:
        if node.preserve_rng_state:
            torch.set_rng_state(node.fwd_cpu_state)
            if node.had_device_in_fwd:
                checkpoint.set_device_states(
                    node.fwd_devices, node.fwd_device_states, device_type=node.device_type
                )
        if torch.amp.is_autocast_available(node.device_type):
            stack.enter_context(torch.autocast(node.device_type, **node.device_autocast_kwargs))
        stack.enter_context(torch.autocast("cpu", **node.cpu_autocast_kwargs))
        # With a hook, the lifter asks for each saved tensor, and can copy one that is a buffer.
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach))
        return node.run_function(*inputs)


def recompute(node: Any) -> list[Tensor | None]:
    """A reentrant checkpoint's outputs, with the graph that its backward would build.

    An alias at each end sums gradients where the checkpoint's own node does.
    """
    inputs = list(node.inputs)
    for position, tensor in zip(node.tensor_indices, node.saved_tensors, strict=True):
        inputs[position] = torch.ops.aten.alias(tensor)
    differentiable = next(
        item for item in inputs if isinstance(item, Tensor) and item.requires_grad
    )

    def connected(output: Any) -> Any:
        if not (isinstance(output, Tensor) and (output.is_floating_point() or output.is_complex())):
            return None
        if output.requires_grad:
            return torch.ops.aten.alias(output)
        return _DeadEnd.apply(output, differentiable)

    outputs = _call_again(node, inputs)
    return list(map(connected, outputs if isinstance(outputs, tuple) else (outputs,)))
