"""Moves gradients across the link where the graph passes between local and remote tensors.

Without this they would still be right. But the backward of the local layers would run on the
server too, which would need all their weights, and would leave their `.grad` there.
"""

from typing import Any

from gradwire import _torch
from gradwire._objects.nodes import InternalHook
from gradwire._remote_tensors.tensor import download, upload_gradient


class _Download(InternalHook):
    """A leaf's hook, and a node's pre-hook."""

    def __call__(self, gradients: Any) -> Any:
        if isinstance(gradients, tuple):
            return tuple(download(gradients))
        return download([gradients])[0]


class _Upload(InternalHook):
    def __init__(self, proxy: Any) -> None:
        self._proxy = proxy

    def __call__(self, gradients: Any) -> Any:
        return tuple(upload_gradient(self._proxy, each) for each in gradients)


_DOWNLOAD = _Download()


def download_gradient_of(tensor: Any) -> None:
    """For a local tensor that an op reads beside a remote one."""
    if not tensor.requires_grad:
        return
    if (node := tensor.grad_fn) is None:
        if _DOWNLOAD not in _torch.leaf_hooks(tensor).values():
            tensor.register_hook(_DOWNLOAD)
    elif _DOWNLOAD not in node.metadata:
        # It goes on the node, because an op in place would drop a hook on the tensor.
        node.metadata[_DOWNLOAD] = node.register_prehook(_DOWNLOAD)


def upload_gradient_of(output: Any) -> None:
    """For a remote tensor from which the client computes."""
    if output.grad_fn is not None:
        output.grad_fn.register_prehook(_Upload(output._handle.proxy))
