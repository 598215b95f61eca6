"""Swaps the contents of a tensor object, so that every reference to it sees the new ones."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from gradwire._torch.lookup import private

_swap_contents = private("_swap_tensor_impl", "offload")
_use_count = private("TensorBase._use_count", "offload")
_lazy_clone = private("torch:_lazy_clone", "workers")


def has_other_holders(tensor: Tensor, besides: int = 0) -> bool:
    """Whether anything in C++ holds it, as a graph or a view does. It ignores `besides` holders."""
    return bool(_use_count(tensor) > 1 + besides)


def swap_contents(tensor: Tensor, other: Tensor, stale: Callable[[Any], Any]) -> None:
    """Exchanges their values and histories. Each keeps its attributes, and `tensor` its hooks.

    Unlike `torch.utils.swap_tensors`, it allows other holders. They keep the old contents, so a
    gradient that they send would be lost: `stale` becomes the hook of that.
    """
    if tensor.is_leaf and tensor.requires_grad:
        other.requires_grad_()
        if tensor.grad_dtype != tensor.dtype:
            other.grad_dtype = tensor.grad_dtype
    _swap_contents(tensor, other)
    # The objects hold the tables of hooks, and an assignment is what ties one to the contents.
    if tensor.is_leaf and tensor._backward_hooks is not None:
        tensor._backward_hooks = tensor._backward_hooks
    if tensor.is_leaf and tensor._post_accumulate_grad_hooks is not None:
        tensor._post_accumulate_grad_hooks = tensor._post_accumulate_grad_hooks
    if other.is_leaf and other.requires_grad:
        other._backward_hooks = {0: stale}


def copy_on_write(tensor: Tensor) -> Tensor:
    """A copy that shares the memory until either is written, if the device's allocator can."""
    try:
        copy: Tensor = _lazy_clone(tensor)
    except RuntimeError:
        return tensor.clone()
    return copy
