"""Checks an op's recorded result against float64, from the op's recorded operands.

Most results are within one rounding of float64's, which settles it. Otherwise the op may be
ill-conditioned, as a difference of nearly equal numbers is. So its operands are changed by one
rounding, and the error is compared with what that does to the result.
"""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradwire._capture.recorder.op_traits import written_tensors
from gradwire._diff.execution import filled, is_inexact, replaced
from gradwire._diff.fingerprints import elements_of
from gradwire._objects.walking import map_instances, tensors_in
from gradwire._replay.agreement import TF32_EPSILON

# How many roundings a kernel may be off by. Those for half precision compute in float32.
_ROUNDINGS = {(True, True): 2, (True, False): 4, (False, True): 16, (False, False): 128}
"""By whether the dtype is half precision, and whether the op works element by element."""
_HALF_EPSILON = 1e-4
_LOCAL_MARGIN = 4
_TRIALS = 4
_CHUNK = 1 << 16
"""So many elements stay in the processor's cache, and one that is wrong shows among them."""


class KernelError(NamedTuple):
    """Both are relative to the size of the result."""

    error: float
    allowed: float


def _sizes(tensor: Tensor) -> Tensor:
    """Its norm, and its largest magnitude, which shows one wrong element among many."""
    low, high = tensor.aminmax()
    return torch.stack([tensor.dot(tensor).sqrt(), high.maximum(-low)])


def _is_close(bound: float, wanted: Tensor, ours: Tensor) -> bool:
    error = wanted - ours
    return error.dot(error).item() <= bound**2 * wanted.dot(wanted).item() < math.inf


class Trials:
    """Runs one op in several ways, each on copies of its operands, and each only once."""

    def __init__(self, call: Callable[..., Any], overload: Any, args: Any, kwargs: Any) -> None:
        name = overload.name()
        over_lists = name.startswith(("aten::_foreach", "aten::_fused")) and "norm" not in name
        self.is_pointwise = over_lists or torch.Tag.pointwise in overload.tags
        self.operands: list[Tensor] = list(tensors_in([args, [*kwargs.values()]]))
        self._call = call
        self._arguments = args, kwargs
        self._written = set(map(id, written_tensors(overload, args, kwargs)))
        self._perturbed: dict[tuple[float, int], list[Any]] = {}
        self._originals: dict[int, Tensor] = {}
        self.exact = self._run(self._widened, torch.float64)

    def _run(self, convert: Callable[[Tensor], Tensor], dtype: torch.dtype | None) -> list[Any]:
        distinct = {id(each): each for each in self.operands}
        converted = {key: convert(each) for key, each in distinct.items()}
        self._originals = {id(converted[key]): distinct[key] for key in distinct} | self._originals
        arguments = map_instances(lambda each: converted[id(each)], self._arguments)
        return list(self._call(*arguments, dtype))

    def _widened(self, tensor: Tensor) -> Tensor:
        dtype, is_written = replaced(tensor.dtype, torch.float64), id(tensor) in self._written
        if tensor.layout != torch.strided or (dtype == tensor.dtype and not is_written):
            return tensor.to(dtype, copy=is_written)
        return filled(torch.empty_like(tensor, dtype=dtype), tensor)

    def original_of(self, result: Tensor) -> Tensor:
        """For an exact result that was written in place: the operand that it is a copy of."""
        return self._originals[id(result)]

    def perturbed(self, rounding: float, trial: int) -> list[Any]:
        """In float64, with each element of each operand one rounding larger or smaller. Trials come
        in pairs of opposites, so that an element on a threshold crosses it in one of them."""
        generator = torch.Generator().manual_seed(trial // 2)
        step = rounding if trial % 2 else -rounding

        def convert(tensor: Tensor) -> Tensor:
            wide = self._widened(tensor)
            if not is_inexact(wide.dtype) or wide.layout != torch.strided:
                return wide
            ups = torch.empty(wide.shape, dtype=torch.float64, device="cpu")
            return wide * ups.bernoulli_(generator=generator).mul_(2 * step).add_(1 - step)

        if (rounding, trial) not in self._perturbed:
            self._perturbed[rounding, trial] = self._run(convert, torch.float64)
        return self._perturbed[rounding, trial]

    @cached_property
    def local(self) -> list[Any]:
        """With this machine's kernel for the recorded dtypes."""
        return self._run(lambda each: each.clone() if id(each) in self._written else each, None)


def check(
    recorded: Tensor, at: int, operands: list[Tensor], trials: Trials, may_use_tf32: bool
) -> KernelError | None:
    """For the op's result at this position, which was computed from these of its operands.

    None if rounding explains it.
    """
    exact, is_pointwise = trials.exact[at], trials.is_pointwise
    if exact is None or recorded.shape != exact.shape or not recorded.numel():
        return None
    inexact = [each for each in (recorded, *operands) if is_inexact(each.dtype)]
    if not is_inexact(recorded.dtype):
        wrong = elements_of(recorded) != elements_of(exact)
        if inexact and wrong.any():
            # A comparison may have rounded its constant, and a reduction may break ties at will.
            rounding = max(torch.finfo(each.dtype).eps for each in inexact)
            for trial in range(_TRIALS):
                wrong &= elements_of(recorded) != elements_of(trials.perturbed(rounding, trial)[at])
            wrong &= is_pointwise
        return KernelError(float(wrong.double().mean()), 0.0) if wrong.any() else None
    limits = torch.finfo(recorded.dtype)
    epsilon = max(torch.finfo(each.dtype).eps for each in inexact)
    rounding = max(epsilon, TF32_EPSILON if may_use_tf32 else 0) / 2
    ours, wanted = elements_of(recorded), elements_of(exact)
    if all(map(partial(_is_close, 2 * rounding), wanted.split(_CHUNK), ours.split(_CHUNK))):
        return None
    # Nothing is checked where float64 is not finite, or where the recorded dtype overflows.
    fits = wanted.abs() < limits.max * (1 - 4 * rounding)
    sources = (elements_of(each) for each in inexact[1:] if each.numel())
    largest = max((float(each.abs().max()) for each in sources), default=0.0)
    if not (largest < math.sqrt(limits.max) and fits.all()):
        fits &= ours.isfinite()

    def distance(result: Tensor) -> Tensor:
        return _sizes((wanted - elements_of(result)).where(fits, 0).nan_to_num(math.inf))

    size, error = _sizes(wanted.where(fits, 0)), distance(recorded)
    counts = torch.tensor([math.sqrt(len(wanted)), 1.0], dtype=torch.float64, device="cpu")
    roundings = _ROUNDINGS[epsilon > _HALF_EPSILON, is_pointwise]
    allowed = least = roundings * (rounding * size + limits.tiny * counts)
    for trial in range(_TRIALS):
        if (error <= allowed).all():
            break
        moved = distance(trials.perturbed(rounding, trial)[at])
        allowed = allowed.fmax(least + roundings * moved)
    if (error <= allowed).all():
        return None
    # A long sum may add up its errors, and a formula may cancel inside. That is taken for rounding
    # if this machine's kernel is about as far off, and the worst case explains it. In half
    # precision, the worst case is any finite error.
    terms = 1 if is_pointwise else max(each.numel() for each in inexact)
    worst = allowed * math.sqrt(terms) + roundings * rounding * max(largest, 1) * counts
    is_possible = bool((error.isfinite() if epsilon > _HALF_EPSILON else error <= worst).all())
    if is_possible and (error <= _LOCAL_MARGIN * distance(trials.local[at])).all():
        return None
    measure = 0 if error[0] > allowed[0] else 1
    scale = max(float(size[measure]), limits.tiny)
    return KernelError(float(error[measure]) / scale, float(allowed[measure]) / scale)
