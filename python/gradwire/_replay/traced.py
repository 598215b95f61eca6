"""A node whose backward is a program, traced from a node that could not travel itself."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradwire import _C, _torch
from gradwire.errors import GraphError


class Backward(NamedTuple):
    """Each program takes a gradient for each output, and then its constants.

    An integer among the constants stands for the node's own output at that position.
    """

    name: str
    contiguous: _C.Program
    contiguous_constants: Sequence[Tensor | int]
    strided: _C.Program | None
    """For gradients of any strides. Without it, they are made contiguous."""
    strided_constants: Sequence[Tensor | int]
    sources: Sequence[Sequence[int] | None]
    """For each input: the outputs, one of which needs a gradient for it to get one. Or None."""
    twice: bool
    """Whether differentiating the program is right."""


def _run(backward: Backward, gradients: list[Tensor], constants: Sequence[Tensor]) -> Any:
    split = len(backward.contiguous_constants)
    if backward.strided is not None and not all(map(Tensor.is_contiguous, gradients)):
        try:
            return backward.strided.run([*gradients, *constants[split:]])
        except GraphError:
            pass  # It takes a view that these strides do not allow.
    return backward.contiguous.run([*map(Tensor.contiguous, gradients), *constants[:split]])


def _run_uncast(backward: Backward, gradients: list[Tensor], constants: Sequence[Tensor]) -> Any:
    """A trace does not show whether the backward would have followed its caller's autocast."""
    cast = _run(backward, [gradient.clone() for gradient in gradients], constants)
    with _torch.without_autocast():
        results = _run(backward, gradients, constants)
        try:
            torch.testing.assert_close(cast, results, rtol=0, atol=0, equal_nan=True)
        except AssertionError:
            raise GraphError(
                f"{backward.name} travelled as a trace of its backward, which autocast would "
                "change: call backward() outside the autocast block"
            ) from None
    return results


class _Traced(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backward: Backward, outputs: list[Tensor], *inputs: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        results = tuple(output.detach() for output in outputs)
        constants = [*backward.contiguous_constants, *backward.strided_constants]
        ctx.save_for_backward(*(results[at] if isinstance(at, int) else at for at in constants))
        # Only the saved tensors hold the constants, so that a backward frees them.
        blanks = [None] * len(backward.contiguous_constants)
        ctx.trace = backward._replace(contiguous_constants=blanks, strided_constants=())  # type: ignore[arg-type]
        ctx.outputs = [(output.shape, output.dtype, output.device) for output in outputs]
        return results

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> Any:
        backward: Backward = ctx.trace
        if torch.is_grad_enabled() and not backward.twice:
            raise GraphError(
                f"{backward.name} travelled as a trace of its backward, which cannot be "
                "differentiated again (create_graph=True); send a cut with graph=False"
            )
        if any(gradient is not None and gradient.layout != torch.strided for gradient in given):
            raise GraphError(
                f"{backward.name} was traced for dense gradients, and got a sparse one"
            )
        gradients = [
            torch.zeros(shape, dtype=dtype, device=device) if gradient is None else gradient
            for gradient, (shape, dtype, device) in zip(given, ctx.outputs, strict=True)
        ]
        run = _run_uncast if _torch.autocasts() else _run
        results = run(backward, gradients, ctx.saved_tensors)
        reached = [
            sources is None or any(given[source] is not None for source in sources)
            for sources in backward.sources
        ]
        kept = [result if keep else None for result, keep in zip(results, reached, strict=True)]
        return None, None, *kept


@lru_cache(maxsize=1024)
def _function_named(name: str) -> Any:
    """So that the node prints much as the one that it stands for."""
    stem = "".join(filter(str.isidentifier, name.rpartition("::")[2].removesuffix("Backward")))
    return type(stem[:200] or "Traced", (_Traced,), {})


def traced(inputs: list[Tensor], outputs: list[Tensor], backward: Sequence[Any]) -> Any:
    trace = Backward(*backward)
    return _function_named(trace.name).apply(trace, outputs, *inputs)
