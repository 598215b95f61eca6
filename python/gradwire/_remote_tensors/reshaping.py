"""Ops that change a remote tensor's geometry in place, such as `t_`, `unsqueeze_` and `resize_`.

For a tensor subclass, autograd rebuilds a view by calling the view's op on its base again. That
ignores a later change to the geometry of either one, and the gradient would be wrong. So
`set_geometry`, in which all these ops end, refuses a view and a tensor with live views. Most views
never reach it, because the class's methods replace them by the result of the op that is not in
place.
"""

from typing import Any

import torch

from gradwire import _torch
from gradwire._remote_tensors.tensor import Geometry, rebind
from gradwire.errors import GraphError

METHODS = "as_strided_", "squeeze_", "swapaxes_", "swapdims_", "t_", "transpose_", "unsqueeze_"


def reshape_in_place(tensor: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Implements `RemoteTensor.t_` and the other `METHODS`. `name` says which one was called."""
    if _torch.base_of(tensor) is tensor or _must_stay(tensor):
        return getattr(torch.Tensor, name)(tensor, *args, **kwargs)
    with _torch.outside_inference(), torch.enable_grad():
        other = getattr(tensor, name[:-1])(*args, **kwargs)
    _torch.swap_contents(tensor, other, stale=id)
    tensor._handle, other._handle = other._handle, tensor._handle
    return tensor


def _must_stay(view: Any) -> bool:
    """Whether it has or will get a `.grad`, or may be one. A replacement would lose that tie."""
    if not view.is_leaf:
        return bool(view.retains_grad)
    return view.requires_grad or view.grad is not None or _torch.has_other_holders(view)


def set_geometry(tensor: Any, value: Any) -> None:
    """Gives `tensor` the geometry of `value`, which is a new view of it or has new memory."""
    # The dispatcher holds the tensor up to twice, and a view holds it at least twice. So most
    # tensors need no search.
    is_held = tensor.numel() > 0 and _torch.has_other_holders(tensor, besides=2)
    live = tensor._handle.proxy.live_tensors() if is_held else ()
    has_views = any(_torch.base_of(each) is tensor for each in live if each is not tensor)
    is_view = _torch.base_of(tensor) is not tensor
    if (is_view or has_views) and Geometry.of(value) != Geometry.of(tensor):
        raise GraphError(
            "this remote tensor is a view or has live views, so it cannot be reshaped in place. "
            "Assign the result of an op that is not in place, as in x = x.t()"
        )
    rebind(tensor, value)
