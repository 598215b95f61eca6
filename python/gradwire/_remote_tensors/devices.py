"""Adapts a client's ops to a server's accelerator.

To its client, remote tensors are the CPU's, so torch has chosen the CPU's fused kernels for
them, forward and backward, and has mixed dtypes as the CPU allows.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradwire import _torch
from gradwire._objects.walking import map_instances, tensors_in
from gradwire._remote_tensors import operators
from gradwire._replay import moving

_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_NORMS = ("aten::native_layer_norm", "aten::native_group_norm", "aten::native_batch_norm")
_HALF = {torch.float16, torch.bfloat16}


def adapt(op: Any, function: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """`function`, or what runs in its place on that device."""
    name = op.name()
    if device.type == "cpu":
        return function
    if name == _ATTENTION.name():
        return _attention
    if name == f"{_ATTENTION.name()}_backward":
        return _attention_backward
    if name.startswith("aten::mkldnn") or not _torch.has_kernel(name, device.type):
        return partial(_on_cpu, op, device)
    if name.startswith(_NORMS):
        return partial(_in_one_precision, function)
    if places := moving.CPU_ARGUMENTS.get(name):
        return lambda *args, **kwargs: function(*moving.on_cpu(args, places), **kwargs)
    return function


def _attention(query: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    """Only the kernel's own backward would read its second result."""
    output, _ = moving.run_equivalent(_ATTENTION, query, *args, **kwargs)
    dtype = torch.promote_types(query.dtype, torch.float32)
    return output, query.new_zeros(query.shape[:-1], dtype=dtype)


def _attention_backward(gradient: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    """Computes the forward again, as a fused kernel does."""
    inputs = [each.detach().requires_grad_() for each in args[:3]]
    output, _ = moving.run_equivalent(_ATTENTION, *inputs, *args[5:], **kwargs)
    return torch.autograd.grad(output, inputs, gradient)


def _in_one_precision(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For a norm of half-precision values with float32 weights, which is what autocast leaves."""
    dtypes = {each.dtype for each in tensors_in(args)}
    if torch.float32 not in dtypes or not dtypes & _HALF or args[0].dtype not in _HALF:
        return function(*args, **kwargs)
    first, *rest = function(*moving.widened(args), **kwargs)
    return (None if first is None else first.to(args[0].dtype), *rest)


def _on_cpu(op: Any, device: torch.device, /, *args: Any, **kwargs: Any) -> Any:
    copies = {id(each): each.cpu() for each in tensors_in((args, kwargs))}
    local_args, local_kwargs = map_instances(lambda each: copies[id(each)], (args, kwargs))
    result = op(
        *local_args, **local_kwargs | ({"device": _torch.CPU} if "device" in kwargs else {})
    )
    for tensor in operators.written_by(op, args, kwargs):
        tensor.copy_(copies[id(tensor)])
    return map_instances(lambda each: each.to(device), result)
