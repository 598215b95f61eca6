"""Methods that change a remote tensor's geometry in place, such as `t_` and `unsqueeze_`.

For a tensor subclass, autograd rebuilds a view by calling the view's op on its base again. That
ignores a later change to the geometry of either one, and the gradient would be wrong. So if the
tensor is a view or has views, it is replaced by the result of the op that is not in place.
"""

from typing import Any

import torch

from gradwire import _torch
from gradwire.errors import GraphError

METHODS = "as_strided_", "squeeze_", "swapaxes_", "swapdims_", "t_", "transpose_", "unsqueeze_"


def reshape_in_place(tensor: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    is_held = _torch.has_other_holders(tensor)
    live = tensor._handle.proxy.live_tensors() if is_held else ()
    has_views = any(_torch.base_of(each) is tensor for each in live if each is not tensor)
    if _torch.base_of(tensor) is tensor and not has_views:
        return getattr(torch.Tensor, name)(tensor, *args, **kwargs)
    # A weight, a leaf that may be another tensor's `.grad`, and a tensor whose node fills its
    # `.grad` must stay the same tensor to torch, so they cannot be replaced.
    if tensor.retains_grad or (tensor.is_leaf and (is_held or tensor.requires_grad)):
        raise GraphError(
            f"{name} cannot reshape this remote tensor. It is a view or has views, and it is a "
            f"leaf or retains its gradient. Use {name[:-1]} instead"
        )
    with _torch.outside_inference(), torch.enable_grad():
        other = getattr(tensor, name[:-1])(*args, **kwargs)
    _torch.swap_contents(tensor, other, stale=id)
    tensor._handle, other._handle = other._handle, tensor._handle
    return tensor
