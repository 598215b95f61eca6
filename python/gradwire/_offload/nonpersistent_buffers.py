"""Keeps a local copy of each buffer that no checkpoint has, such as a rotary table.

Without it, layers whose worker has died could never be loaded again.
"""

import weakref

from torch import Tensor, nn

from gradwire import _torch
from gradwire._offload import weights

_copies: weakref.WeakKeyDictionary[nn.Module, dict[str, Tensor]] = weakref.WeakKeyDictionary()


def keep_copies(modules: nn.Module) -> None:
    """Call it before they move. First it puts back those that were lost with an earlier worker."""
    for module in modules.modules():
        _, buffers, unsaved = _torch.module_tensors(module)
        for name in unsaved:
            if (buffer := buffers.get(name)) is None:
                continue
            kept = _copies.setdefault(module, {})
            if weights.is_lost(buffer) and name in kept and kept[name].shape == buffer.shape:
                buffers[name] = kept[name].to(buffer.dtype, copy=True)
            elif weights.can_move(buffer) and buffer.is_cpu:
                kept[name] = buffer.detach().clone()


def drop_copies(modules: nn.Module) -> None:
    for module in modules.modules():
        _copies.pop(module, None)
