"""Brings gradients home where the graph passes from the worker's tensors to those at home.

Without this they would still be right. But the backward of the layers at home would run on the
worker too, which would need all their weights, and leave their `.grad` there.
"""

from typing import Any

from gradwire import _torch
from gradwire._objects.nodes import InternalHook
from gradwire._offload.tensor import bring_home


class _BringHome(InternalHook):
    """A leaf's hook, and a node's pre-hook."""

    def __call__(self, gradients: Any) -> Any:
        if isinstance(gradients, tuple):
            return tuple(bring_home(gradients))
        return bring_home([gradients])[0]


_HOOK = _BringHome()


def expect_far_gradient(tensor: Any) -> None:
    """For a tensor at home that requires grad, and that an op reads beside one on a worker."""
    if (node := tensor.grad_fn) is None:
        if _HOOK not in _torch.leaf_hooks(tensor).values():
            tensor.register_hook(_HOOK)
    elif _HOOK not in node.metadata:
        # Not on the tensor, whose later hooks would be lost after an op in place.
        node.metadata[_HOOK] = node.register_prehook(_HOOK)
