"""Gives the entries of a state dict their parameters' gradients, for `grads=True`.

`state_dict()` detaches each parameter, and a detached tensor has no `.grad`.
"""

import warnings
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from gradwire import _C, _torch
from gradwire._objects.naming import Named
from gradwire._objects.walking import instances_in, tensors_in


def _place(tensor: Tensor) -> object:
    """The same for a plain tensor and for what `detach()` makes of it."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
        return id(tensor)
    geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
    return _torch.storage_id(tensor), tensor.dtype, geometry


def add_gradients(encoder: _C.Encoder, obj: Any, named: dict[str, Named]) -> None:
    """Warns of a state dict whose gradients cannot be found."""
    gradients = {_place(each.tensor): each.tensor.grad for each in named.values()}
    for row, tensor in encoder.tensors(0).items():
        is_detached = not tensor.requires_grad and tensor.grad is None
        if is_detached and (gradient := gradients.get(_place(tensor))) is not None:
            encoder.add_grad(row, gradient.detach())
    for state in instances_in(obj, OrderedDict):
        tensors = list(tensors_in(state)) if _torch.versions_of(state) else []
        if tensors and not any(x.requires_grad or _place(x) in gradients for x in tensors):
            warnings.warn(
                "grads=True finds no gradients for a state dict, whose tensors are detached. Pass "
                "its module as model=, or send state_dict(keep_vars=True)",
                stacklevel=4,
            )
