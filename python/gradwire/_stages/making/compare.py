"""Runs the module and its stage on the example, and compares all that they produce.

This catches whatever tracing gets wrong that no specific check looks for.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from gradwire._torch import pytree

SECOND_CALL = "in a second call"

Tensors = Mapping[str, torch.Tensor]
# Takes the inputs, and returns the output and the state after it.
Forward = Callable[[Sequence[torch.Tensor]], tuple[Any, Tensors]]


@dataclasses.dataclass
class Outcome:
    """What calls of a module produced, by descriptions that an error can quote."""

    values: dict[str, Any] = dataclasses.field(default_factory=dict)
    gradients: dict[str, torch.Tensor | None] = dataclasses.field(default_factory=dict)


def observe(call: Forward, inputs: Tensors, state: Tensors, repeats: int) -> Outcome:
    """Makes `repeats` calls, and keeps their results and the gradients of the first.

    A second call reveals state that is kept in Python. Its floating inputs are halved, which keeps
    them in the usual ranges and exposes anything that the first call derived from its data.
    """
    outcome = Outcome()
    leaves = {name: each for name, each in {**inputs, **state}.items() if each.requires_grad}
    for repeat in range(repeats):
        copies = [
            tensor / 2 if repeat and tensor.is_floating_point() else tensor.clone()
            for tensor in inputs.values()
        ]
        output, after = call(copies)
        named = {
            f"output{pytree.keystr(path)}": leaf
            for path, leaf in pytree.tree_flatten_with_path(output)[0]
        }
        if repeat == 0:
            outcome.gradients = _gradients(list(named.values()), leaves)
        named |= dict(zip(inputs, copies, strict=True))
        if repeat == repeats - 1:
            named |= after
            named |= {f"the history of {name}": each.is_leaf for name, each in after.items()}
        for name, value in named.items():
            description = f"{name} {SECOND_CALL}" if repeat else name
            outcome.values[description] = value.detach() if torch.is_tensor(value) else value
    return outcome


def _gradients(outputs: list[Any], leaves: Tensors) -> dict[str, torch.Tensor | None]:
    roots = [each for each in outputs if isinstance(each, torch.Tensor) and each.requires_grad]
    gradients: Sequence[torch.Tensor | None] = [None] * len(leaves)
    if roots and leaves:
        generator = torch.Generator().manual_seed(0)
        weights = [torch.randn(root.shape, generator=generator).to(root) for root in roots]
        # autograd.grad would fail on a reentrant checkpoint, before tracing could give advice.
        torch.autograd.backward(roots, weights)
        gradients = [leaf.grad for leaf in leaves.values()]
        for leaf in leaves.values():
            leaf.grad = None
    names = [f"the gradient of {name}" for name in leaves]
    return dict(zip(names, gradients, strict=True))


def first_difference(actual: Outcome, expected: Outcome) -> str | None:
    """Describes the first value of `actual` that is not `expected`'s within rounding."""
    pairs = [(name, value, expected.values.get(name)) for name, value in actual.values.items()]
    tensors = [each for _, _, each in pairs if torch.is_tensor(each)]
    epsilon = max(
        (torch.finfo(each.dtype).eps for each in tensors if each.is_floating_point()),
        default=torch.finfo(torch.float32).eps,
    )
    # A library may pick other kernels while it is traced, so the tolerance is loose. Bit-equal
    # results on the CPU show that it did not, and then the gradients get a tight one.
    exact = all(_within(ours, theirs, 0, 0) for _, ours, theirs in pairs)
    exact = exact and all(each.is_cpu for each in tensors)
    tolerance = min(math.sqrt(epsilon), 100 * epsilon) if exact else math.sqrt(epsilon)
    for name, ours, theirs in pairs:
        if not _within(ours, theirs, tolerance, 0):
            return name
    # A gradient that is zero in theory, such as a bias before BatchNorm, is all rounding error.
    norms = [_norm(each) for each in expected.gradients.values() if each is not None]
    floor = 10 * epsilon * max(norms, default=0)
    for name, theirs in expected.gradients.items():
        if not _within(actual.gradients.get(name), theirs, tolerance, floor):
            return name
    return None


def _within(ours: Any, theirs: Any, tolerance: float, floor: float) -> bool:
    if not (torch.is_tensor(ours) and torch.is_tensor(theirs)):
        return type(ours) is type(theirs) and (ours == theirs or ours != ours)
    if (ours.shape, ours.dtype, ours.layout) != (theirs.shape, theirs.dtype, theirs.layout):
        return False
    ours, theirs = ours.to_dense(), theirs.to_dense()
    if torch.equal(ours, theirs):
        return True
    if not (ours.is_floating_point() or ours.is_complex()):
        return False
    finite = theirs.isfinite()
    if not torch.allclose(ours[~finite], theirs[~finite], equal_nan=True):
        return False
    if not ours[finite].isfinite().all():
        return False
    return _norm(ours[finite] - theirs[finite]) <= tolerance * _norm(theirs) + floor


def _norm(tensor: torch.Tensor) -> float:
    magnitudes = tensor.to_dense().abs().nan_to_num(0, 0, 0)
    return float(torch.linalg.vector_norm(magnitudes.cpu(), dtype=torch.float64))
