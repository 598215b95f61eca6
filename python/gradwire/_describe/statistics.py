"""Numbers that sum up a tensor's values."""

import math
import sys
from dataclasses import dataclass

import torch
from torch import Tensor

from gradwire import _torch

_BINS = 32
_PIECE = 1 << 16
"""Elements whose copy as doubles stays in the cache."""


@dataclass(frozen=True)
class Statistics:
    """All but the counts are of the finite values only, and None if there are none."""

    count: int
    nans: int
    infinities: int
    zeros: int
    mean: float | None = None
    std: float | None = None
    min: float | None = None
    max: float | None = None
    norm: float | None = None
    histogram: list[int] | None = None
    """Equal bins from `min` to `max`."""


def numbers_of(tensor: Tensor | None) -> Tensor | None:
    """Real numbers in host memory: magnitudes of complex ones, and what a sparse tensor stores."""
    if tensor is None or tensor.is_meta or tensor.is_nested:
        return None
    try:
        tensor = tensor.detach().cpu()
        if tensor.layout != torch.strided:
            tensor = (tensor.coalesce() if tensor.is_sparse else tensor).values()
        tensor = tensor.abs() if tensor.is_complex() else tensor
        is_narrow = tensor.is_floating_point() and tensor.itemsize <= 4
        return tensor.float() if is_narrow else tensor.double()
    except (NotImplementedError, RuntimeError):
        return None  # Its dtype has no arithmetic, or its class keeps no plain values.


def statistics_of(tensor: Tensor | None) -> Statistics | None:
    with _torch.unobserved():
        numbers = numbers_of(tensor)
        return None if numbers is None else _measure(numbers.flatten())


def _measure(numbers: Tensor) -> Statistics:
    count, nans = numbers.numel(), 0
    zeros = count - int(numbers.count_nonzero())
    if not math.isfinite(float(numbers.sum())):
        nans = int(numbers.isnan().sum())
        numbers = numbers[numbers.isfinite()]
    finite = numbers.numel()
    counts = count, nans, count - nans - finite, zeros
    if finite == 0:
        return Statistics(*counts)
    low, high = map(float, numbers.aminmax())
    # Scaled and centred, so that squares neither overflow, vanish nor lose their digits.
    scale = max(-low, high) or 1.0
    centre = (low / scale + high / scale) / 2
    reach = high / scale - centre
    total = squares = 0.0
    bins = torch.zeros(_BINS, dtype=torch.double, device=numbers.device)
    for piece in numbers.split(_PIECE):
        offsets = piece.to(torch.double, copy=True).div_(scale).sub_(centre)
        total += float(offsets.sum())
        squares += float(offsets.dot(offsets))
        bins += offsets.histc(_BINS, low / scale - centre, reach)
    mean = centre + total / finite
    variance = max(squares / finite - (total / finite) ** 2, 0.0)
    norm = min(math.sqrt((variance + mean**2) * finite) * scale, sys.float_info.max)
    std = math.sqrt(variance) * scale
    return Statistics(*counts, mean * scale, std, low, high, norm, bins.long().tolist())
