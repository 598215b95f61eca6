"""Compares all that the module and its stage produce on the example.

This catches whatever tracing gets wrong that no specific check looks for.

Only a checksum of each tensor is kept, since the two usually agree in every bit. If some do not,
both are run again for those tensors, as many at a time as a limit on memory allows, to see whether
they agree to rounding.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from gradwire import _C
from gradwire._format import storages
from gradwire._stages.making.trials import Listener, Trial

# Tensors are compared in pieces of so many elements, so that temporaries are small.
_PIECE = 1 << 18
_LEAST_BYTES_AT_A_TIME = 1 << 24

Distances = dict[str, tuple[float, float]]  # What `_distance` returns, by each tensor's name.


@dataclasses.dataclass(frozen=True)
class Summary:
    """A tensor's form and checksum, which are compared in place of its values."""

    shape: torch.Size
    dtype: torch.dtype
    layout: torch.layout
    checksum: int
    size: int  # In bytes.
    is_cpu: bool = dataclasses.field(compare=False)


def _summary(tensor: torch.Tensor) -> Summary:
    values = tensor.dequantize() if tensor.is_quantized else tensor
    checksum = _C.checksum_of(storages.value_bytes(values).cpu())
    size = tensor.numel() * tensor.itemsize
    return Summary(tensor.shape, tensor.dtype, tensor.layout, checksum, size, tensor.is_cpu)


class Outcome:
    """What a trial produced: plain values, and summaries of tensors and of gradients' terms."""

    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        self.gradients: dict[str, list[Summary]] = {}
        self.values = {
            name: _summary(value) if torch.is_tensor(value) else value
            for name, value in trial(self._note).items()
        }

    def _note(self, name: str, term: torch.Tensor | None, is_last: bool) -> None:
        if term is not None:
            self.gradients.setdefault(name, []).append(_summary(term))


def first_difference(actual: Outcome, expected: Outcome) -> str | None:
    """Describes the first value of `actual` that is not `expected`'s within rounding."""
    doubtful: dict[str, Summary] = {}
    for name, ours in actual.values.items():
        theirs = expected.values.get(name)
        if type(ours) is not type(theirs):
            return name
        if isinstance(ours, Summary) and ours != theirs:
            doubtful[name] = ours
        elif ours != theirs and ours == ours:
            return name
    for name in expected.values.keys() - actual.values.keys():
        if name.startswith(("output[", "output.")) and expected.values[name] is not None:
            return name
    for name in expected.gradients | actual.gradients:
        terms = expected.gradients.get(name) or actual.gradients[name]
        if actual.gradients.get(name) != expected.gradients.get(name):
            doubtful[name] = terms[0]
    return _beyond_rounding(actual, expected, doubtful) if doubtful else None


def _beyond_rounding(
    actual: Outcome, expected: Outcome, doubtful: dict[str, Summary]
) -> str | None:
    tensors = [each for each in actual.values.values() if isinstance(each, Summary)]
    floating = [each.dtype for each in tensors if each.dtype.is_floating_point]
    epsilon = max(torch.finfo(dtype).eps for dtype in floating or [torch.float32])
    # A library may pick other kernels while it is traced, so the tolerance is loose. Bit-equal
    # results on the CPU show that it did not, and then the gradients get a tight one.
    loose = math.sqrt(epsilon)
    exact = all(each.is_cpu for each in tensors)
    limit = max(sum(each.size for each in tensors) // 3, _LEAST_BYTES_AT_A_TIME)
    for names in _in_groups(doubtful, limit):  # Values come before gradients.
        distances, largest_gradient = _measure(actual.trial, expected.trial, names)
        for name in names:
            error, scale = distances.get(name, (math.inf, 0))
            if name in actual.values:
                exact, allowed = exact and error == 0, loose * scale
            else:
                # A gradient that is zero in theory, such as a bias before BatchNorm, is all
                # rounding error.
                tolerance = min(loose, 100 * epsilon) if exact else loose
                allowed = tolerance * scale + 10 * epsilon * largest_gradient
            if not error <= allowed:
                return name
    return None


def _in_groups(tensors: dict[str, Summary], limit: int) -> Iterator[list[str]]:
    group: list[str] = []
    size = 0
    for name, summary in tensors.items():
        if group and size + summary.size > limit:
            yield group
            group, size = [], 0
        group.append(name)
        size += summary.size
    yield group


def _measure(actual: Trial, expected: Trial, names: list[str]) -> tuple[Distances, float]:
    """The distances of these tensors, where both trials have them, and the largest gradient."""
    kept: dict[str, torch.Tensor] = {}
    distances: Distances = {}
    norms = [0.0]

    def keep(name: str, gradient: torch.Tensor) -> None:
        norms.append(_norm(gradient))
        if name in names:
            kept[name] = gradient

    def compare(name: str, ours: Any) -> None:
        if name in kept and torch.is_tensor(ours):
            distances[name] = _distance(ours, kept.pop(name))

    values = expected(_summing(keep, lambda _: True))
    kept |= {name: _copy_of(values[name]) for name in names if torch.is_tensor(values.get(name))}
    del values
    for name, value in actual(_summing(compare, kept.__contains__)).items():
        compare(name, value)
    return distances, max(norms)


def _summing(take: Callable[[str, torch.Tensor], None], wanted: Callable[[str], bool]) -> Listener:
    """Adds up the terms of each gradient that is wanted, and hands on the sum."""
    sums: dict[str, torch.Tensor] = {}

    def listen(name: str, term: torch.Tensor | None, is_last: bool) -> None:
        if term is not None and term.numel() > _PIECE:
            _C.trim_heap()  # The allocator would keep the memory of the terms that were dropped.
        if term is not None and wanted(name):
            if name not in sums:
                sums[name] = _copy_of(term)  # The backward pass may still use the term.
            elif sums[name].layout == torch.strided:
                sums[name] += term
            else:
                sums[name] = term + sums[name]
        if is_last and name in sums:
            take(name, sums.pop(name))

    return listen


def _copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """Contiguous, so that its pieces need no further copy."""
    is_strided = tensor.layout == torch.strided
    return tensor.clone(memory_format=torch.contiguous_format if is_strided else None)


def _distance(ours: torch.Tensor, theirs: torch.Tensor) -> tuple[float, float]:
    """The norms of the difference, and of what was expected."""
    if (ours.shape, ours.dtype, ours.layout) != (theirs.shape, theirs.dtype, theirs.layout):
        return math.inf, 0
    error = 0.0
    for first, second in zip(_pieces(ours), _pieces(theirs), strict=True):
        if not torch.equal(first, second):
            # Integers, infinities and NaNs must be equal. Only finite floats can be near.
            equal = (first == second) | (first.isnan() & second.isnan())
            rounds = first.is_floating_point() or first.is_complex()
            if not (rounds and (equal | (first.isfinite() & second.isfinite())).all()):
                return math.inf, 0
            error = math.hypot(error, _norm(first - second))
    return error, _norm(theirs) if error else 0


def _pieces(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return torch.split(tensor.to_dense().reshape(-1), _PIECE)


def _norm(tensor: torch.Tensor) -> float:
    magnitudes = (piece.abs().nan_to_num(0, 0, 0).cpu() for piece in _pieces(tensor))
    return math.hypot(*(torch.linalg.vector_norm(each, dtype=torch.float64) for each in magnitudes))
