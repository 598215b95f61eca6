"""Methods that change a remote tensor's geometry in place, such as `t_` and `unsqueeze_`.

For a tensor subclass, autograd rebuilds a view by calling the view's op on its base again. That
ignores a later change to the geometry of either one, and the gradient would be wrong. So if the
tensor is a view or may have views, it is replaced by the result of the op that is not in place.
"""

from typing import Any

import torch

from gradwire import _torch
from gradwire.errors import GraphError

METHODS = "as_strided_", "squeeze_", "swapaxes_", "swapdims_", "t_", "transpose_", "unsqueeze_"


def reshape_in_place(tensor: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    is_view, is_held = _torch.base_of(tensor) is not tensor, _torch.has_other_holders(tensor)
    # A weight, or a tensor that is another one's `.grad`, must stay the same tensor to torch. A
    # leaf that only its views hold cannot be told from a `.grad`, so it stays too.
    must_stay = tensor.is_leaf and (is_held or tensor.requires_grad)
    if must_stay or not (is_view or is_held):
        return getattr(torch.Tensor, name)(tensor, *args, **kwargs)
    if tensor.retains_grad:
        raise GraphError(f"{name} cannot follow retain_grad() on a remote tensor: use {name[:-1]}")
    with _torch.outside_inference(), torch.enable_grad():
        other = getattr(tensor, name[:-1])(*args, **kwargs)
    _torch.swap_contents(tensor, other, stale=id)
    tensor._handle, other._handle = other._handle, tensor._handle
    return tensor
