"""gradwire's own ops. Their names and arguments are part of the format: see docs/format.md."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradwire import _C, _torch
from gradwire._format import masks
from gradwire._objects.attributes import KEPT_ALIVE
from gradwire._objects.views import freeze
from gradwire._replay.symbolic import SYMBOLIC_BUILTINS
from gradwire._replay.traced import traced

aten = torch.ops.aten


def attach(handle: Tensor, values: Tensor) -> Tensor:
    """A tensor with the gradient edge of `handle` and the memory of `values`. No node is added.

    That is what autograd builds when it unpacks a saved tensor, so one is saved and unpacked.
    """
    values = values.detach()
    with torch.autograd.graph.saved_tensors_hooks(lambda _: values, lambda packed: packed):
        node = _C.call_with_outputs(aten.sin.default, (handle,), _STAND_IN).grad_fn
    result: Tensor = _torch.saved_field(node, "self")
    if handle.is_leaf:
        # Nothing else would keep the leaf's accumulator alive until the result is used.
        result.__dict__[KEPT_ALIVE] = node.next_functions[0][0]
    return result


def dead_end(*tensors: Tensor) -> list[Tensor]:
    """The same tensors with a history that leads to no leaf of the message."""
    return [
        _C.call_with_outputs(aten.clone.default, (tensor.detach().requires_grad_(),), tensor)
        for tensor in tensors
    ]


def as_strided(tensor: Tensor, sizes: list[int], strides: list[int], offset: int) -> Tensor:
    """aten::as_strided, with an offset from the input's first element and not its storage's."""
    return tensor.as_strided(sizes, strides, tensor.storage_offset() + offset)


def mask(packed: Tensor, sizes: list[int], strides: list[int], dtype: torch.dtype) -> Tensor:
    """Zeros and ones, from a bit for each."""
    values = masks.unpack(packed, sizes, dtype)
    if values.stride() == tuple(strides):
        return values
    return values.new_empty_strided(sizes, strides).copy_(values)


def fill_mask(tensor: Tensor, packed: Tensor) -> Tensor:
    return tensor.copy_(masks.unpack(packed, tensor.shape, tensor.dtype))


def dropout_scale(probability: float, dtype: torch.dtype, device: torch.device) -> float:
    """CUDA's forward rounds the share that it keeps to float32 before it divides."""
    share = 1 - probability
    if device.type == "cuda" and dtype != torch.float64:
        share = ctypes.c_float(share).value
    return 1 / share if share else 0.0


def dropout(tensor: Tensor, probability: float, packed: Tensor) -> Any:
    """aten::native_dropout in training, with the mask that it drew."""
    kept = torch.empty_like(tensor, dtype=torch.bool)
    fill_mask(kept, packed)
    scale = dropout_scale(probability, tensor.dtype, tensor.device)
    output = aten.native_dropout_backward(tensor.detach(), kept, scale)
    arguments = tensor, probability, True
    return _C.call_with_outputs(aten.native_dropout.default, arguments, (output, kept))


with _torch.outside_inference():
    _STAND_IN = torch.zeros((), device=_torch.CPU)

BUILTINS: dict[str, Callable[..., Any]] = {
    f"gw::{function.__name__}": function
    for function in (as_strided, attach, dead_end, dropout, fill_mask, freeze, mask, traced)
} | SYMBOLIC_BUILTINS

# For the builtins that can be given their results.
DISPATCHED_BY = {"gw::as_strided": aten.as_strided.default}
