"""Lets a module on an accelerator serve a client that has none.

All of that client's tensors go to the module's device, since nothing tells lengths from labels. The
few ops that want an argument on the CPU therefore fetch it, where torch would raise. That is done
in kernels for just those ops, because a mode would slow every other.
"""

from functools import cache, partial
from typing import Any

import torch

from gradwire import _torch
from gradwire._replay.moving import CPU_ARGUMENTS, on_cpu

_OPS = (
    "aten::_pack_padded_sequence",
    "aten::_pad_packed_sequence",
    "aten::tensor_split.tensor_indices_or_sections",
)


def _fetching(kernel: Any, places: tuple[int, ...], keys: Any, *args: Any, **kwargs: Any) -> Any:
    return kernel.call_boxed(keys, *on_cpu(args, places), **kwargs)


@cache
def fetch_from(device_type: str) -> torch.library.Library:
    """The kernels stay, as the cache keeps their library: another thread may be inside one."""
    library = torch.library.Library("aten", "IMPL")
    backend = _torch.dispatch_key_for_device(device_type)
    keys = backend, f"Autograd{backend}"
    for name in _OPS:
        # Both are found first, since a kernel for a backend changes what its autograd key runs.
        for key, kernel in [(key, torch.library.get_kernel(name, key)) for key in keys]:
            fetching = partial(_fetching, kernel, CPU_ARGUMENTS[name])
            library.impl(name, fetching, key, with_keyset=True)
    return library
