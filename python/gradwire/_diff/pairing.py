"""Finds the inputs and constants of two runs that differ only by a change of dtype.

For the replays in float64, both runs then get the same ones.
"""

import ctypes
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import islice, product
from typing import Any

import torch
from torch import Tensor

from gradwire._diff.fingerprints import elements_of
from gradwire._diff.runs import Run
from gradwire._format import steps, storages
from gradwire._format.steps import Step

_SAMPLES = 64
_MOST_TRIES = 64
"""How many candidates are tried for each input or constant, which keeps the time linear."""
_DTYPES = torch.float64, torch.float32, torch.bfloat16, torch.float16
_LIMITS = [
    [getattr(torch.finfo(dtype), limit) * sign for dtype in _DTYPES]
    for limit, sign in product(("max", "eps", "tiny"), (1, -1, 0.5, -0.5))
]
"""Each row is one constant, such as `finfo.min`, in each dtype."""
_POWERS = 1, -1, 2, -2, 0.5, -0.5


def _precision(tensor: Tensor) -> float:
    return torch.finfo(tensor.dtype).eps if tensor.is_floating_point() else 0.0


def differ_only_by_dtype(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape or first.is_floating_point() != second.is_floating_point():
        return False
    fine, coarse = sorted((first.to_dense().cpu(), second.to_dense().cpu()), key=_precision)
    if fine.dtype != coarse.dtype and not fine.is_floating_point():
        return bool((fine == coarse).all())
    if (fine.dtype, coarse.dtype) == (torch.float16, torch.bfloat16):
        # Each was rounded from a number that neither has.
        tolerance = _precision(coarse) * 0.6
        return torch.allclose(fine.float(), coarse.float(), tolerance, 2.0**-24, equal_nan=True)
    return storages.have_same_bytes(fine.to(coarse.dtype), coarse)


def _sample(tensor: Tensor) -> Tensor:
    return elements_of(tensor.cpu())[:: max(tensor.numel() // _SAMPLES, 1)].double()


def _signs(tensor: Tensor) -> tuple[Any, ...]:
    """What any cast of a tensor has in common with it."""
    return tuple(tensor.shape), *_sample(tensor).signbit().tolist()


def _is_constant(tensor: Tensor) -> bool:
    sample = _sample(tensor)
    return len(sample) > 1 and bool((sample == sample[0]).all())


def _by_name(step: Step) -> dict[tuple[str, str, int], int]:
    """An argument has a value for each call of the model."""
    counts: Counter[tuple[str, str]] = Counter()
    found = {}
    for value, (role, name) in sorted(step.roles.items()):
        if name is not None:
            found[role, name, counts[role, name]] = value
            counts[role, name] += 1
    return found


class Pairing:
    def __init__(self, a: Run, b: Run) -> None:
        self.pairs: dict[int, int] = {}
        """For each of b's inputs and draws that has one, its counterpart in a."""
        self.differing: list[tuple[int, int]] = []
        """Inputs of the same name, a's and b's, that differ by more than their dtypes."""
        self.notes: list[str] = []
        self._runs = a, b
        named = _by_name(a.step), _by_name(b.step)
        weights = [{key for key in each if key[0] == steps.PARAMETER} for each in named]
        # If names have shifted, as by a layer more in a Sequential, equal names mean nothing.
        self.shares_names = weights[0] <= weights[1] or weights[1] <= weights[0]
        for key in named[0].keys() & named[1].keys():
            if self.shares_names or key[0] == steps.INPUT:
                self._pair_namesakes(named[0][key], named[1][key])
        self._pair_by_content()
        self.unpaired = self._given(a, {*self.pairs.values()}), self._given(b, {*self.pairs})
        self._round_unpaired()
        self._pair_numbers()

    def _given(self, run: Run, paired: set[int]) -> list[int]:
        return [v for v in sorted(run.step.roles) if run.flow.is_given(v) and v not in paired]

    def _pair_namesakes(self, ours: int, theirs: int) -> None:
        a, b = self._runs
        first, second = a.step.stored[ours], b.step.stored[theirs]
        if not self._pair(ours, theirs) and first.shape == second.shape:
            self.pairs[theirs] = ours
            self.differing.append((ours, theirs))

    def _pair(self, ours: int, theirs: int) -> bool:
        a, b = self._runs
        first, second = a.step.stored[ours], b.step.stored[theirs]
        if not differ_only_by_dtype(first, second):
            return False
        self.pairs[theirs] = ours
        if _precision(first) < _precision(second):
            b.inputs[theirs] = lambda: first
        elif _precision(second) < _precision(first):
            a.inputs[ours] = lambda: second
        return True

    def _pair_by_content(self) -> None:
        a, b = self._runs
        waiting: dict[Any, dict[int, None]] = defaultdict(dict)
        for value in self._given(a, {*self.pairs.values()}):
            waiting[_signs(a.step.stored[value])][value] = None
        for value in self._given(b, {*self.pairs}):
            if b.step.role_of(value) == steps.PARAMETER and _is_constant(b.step.stored[value]):
                continue  # Fresh biases are all alike, so their content says nothing.
            candidates = waiting[_signs(b.step.stored[value])]
            if any(self._pair(each, value) for each in islice(candidates, _MOST_TRIES)):
                del candidates[self.pairs[value]]

    def _round_unpaired(self) -> None:
        """Weights that one run has transposed or joined cannot be paired. So each run's are rounded
        to the other's dtype, which gives equal elements wherever they lie."""
        weights = [
            {v: run.step.stored[v] for v in values if run.step.role_of(v) != steps.CONSTANT}
            for run, values in zip(self._runs, self.unpaired, strict=True)
        ]
        for run, own, other in zip(self._runs, weights, reversed(weights), strict=True):
            coarsest = max(other.values(), key=_precision, default=None)
            for value, tensor in own.items():
                if coarsest is not None and 0 < _precision(tensor) < _precision(coarsest):
                    run.inputs[value] = partial(tensor.to, coarsest.dtype)

    def _pair_numbers(self) -> None:
        a, b = self._runs
        ours, theirs = (dict.fromkeys(_numbers_in(run.step)) for run in self._runs)
        for run, own, others in (a, ours, theirs), (b, theirs, ours):
            # Some functions round their constants to float32, as `rms_norm` does with its epsilon.
            exact = {ctypes.c_float(number).value: number for _, number in others}
            known = {number for _, number in others}
            rounded = (key for key in own if key[1] in exact and key[1] not in known)
            run.numbers |= {key: exact[key[1]] for key in rounded}
        dtypes = [{each.dtype for each in run.step.geometries} for run in self._runs]
        limits = _LIMITS if dtypes[0] != dtypes[1] else []
        unmatched = defaultdict(list)
        for name, number in ours:
            if (name, number) not in theirs:
                unmatched[name].append(number)
        ratios = self.item_ratios = list(_item_ratios(a.step, b.step))
        positions: Counter[str] = Counter()
        for name, number in (key for key in theirs if key not in ours):
            # Such numbers come in the same order in both runs.
            start = max(positions[name] - _MOST_TRIES // 2, 0)
            positions[name] += 1
            for other in unmatched[name][start : start + _MOST_TRIES]:
                if any(number in row and other in row for row in limits):
                    reason = "a limit of the dtype, such as finfo.min"
                elif _follows_item(other, number, ratios):
                    reason = "a number that Python computed from .item()"
                else:
                    continue
                b.numbers[name, number] = other
                self.notes.append(f"A constant that differs was taken for {reason}.")
                break


def _numbers_in(step: Step) -> Iterator[tuple[str, float]]:
    for op in step.ops:
        for item in (*op.args, *op.kwargs.values()):
            for each in item if type(item) is list else [item]:
                if type(each) is float and each == each:
                    yield op.name, each


def _item_ratios(a: Step, b: Step) -> Iterator[float]:
    """The logarithm of b's over a's, for the first numbers that `.item()` gave differently."""
    items = ([n for _, n in sorted(step.stored.items()) if type(n) is float] for step in (a, b))
    pairs = (pair for pair in zip(*items, strict=False) if pair[0] != pair[1])
    for ours, theirs in islice(pairs, _MOST_TRIES):
        if ours * theirs > 0:
            yield math.log(theirs / ours)


def _follows_item(ours: float, theirs: float, ratios: list[float]) -> bool:
    """Whether two constants differ just as two items do, or as their reciprocals or squares."""
    ratio = math.log(theirs / ours) if ours * theirs > 0 and theirs / ours > 0 else math.nan
    tried = product(ratios, _POWERS)
    return any(math.isclose(ratio, each * power, rel_tol=1e-4) for each, power in tried)
