"""Tensors of zeros and ones as a bit for each element: row-major, least significant bit first."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gradwire import _C


def _bit_values(device: torch.device) -> Tensor:
    return 1 << torch.arange(8, dtype=torch.uint8, device=device)


def pack(values: Tensor) -> Tensor:
    """The values may have any dtype. The caller must know that each is 0 or 1, and none is -0.0."""
    values = values.detach().contiguous()
    size = (values.numel() + 7) // 8
    if values.is_cpu:
        packed = values.new_empty(size, dtype=torch.uint8)
        _C.pack_mask(packed, values)
        return packed
    bits = values.new_zeros(size * 8, dtype=torch.uint8)
    bits[: values.numel()] = values.view(-1)
    return (bits.view(size, 8) * _bit_values(values.device)).sum(1, dtype=torch.uint8)


def unpack(packed: Tensor, sizes: Sequence[int], dtype: torch.dtype) -> Tensor:
    values = packed.new_empty(tuple(sizes), dtype=dtype)
    if packed.is_cpu:
        _C.expand_mask(packed, values, packed.new_ones((), dtype=dtype))
        return values
    bits = (packed[:, None] & _bit_values(packed.device)) != 0
    return values.copy_(bits.view(-1)[: values.numel()].view(values.shape))
