"""Holds a graph's replay to `Limits.replay_bytes`."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradwire import _torch
from gradwire._format import storages
from gradwire._objects.walking import map_instances, tensors_in
from gradwire._replay.ops import takes_keyword
from gradwire._torch import redispatching
from gradwire.limits import Limits, check_limit

_META = torch.device("meta")


def _on_meta(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=_META)
    return _META


def _size(tensor: Tensor) -> int:
    if tensor.layout != torch.strided:
        return sum(map(_size, storages.sparse_parts(tensor).parts))
    return max(tensor.numel() * tensor.element_size(), tensor.untyped_storage().nbytes())


def predict_bytes(func: Any, args: Any, kwargs: dict[str, Any]) -> int:
    """The bytes of an op's results, or 0 if they cannot be known without running it."""
    try:
        args, kwargs = map_instances(_on_meta, (args, kwargs), Tensor | torch.device)
        if takes_keyword(func, "device"):
            kwargs["device"] = _META
        return sum(map(_size, tensors_in(func(*args, **kwargs))))
    except Exception:
        # The size depends on the data, the op has no meta kernel, or it is about to fail anyway.
        return 0


class _Budget(redispatching.SideMode):
    """Sees each kernel that runs, also inside a builtin or a composite op."""

    def __init__(self, limits: Limits) -> None:
        super().__init__()
        self._check = partial(check_limit, limits, "replay_bytes")
        self._spent = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        returns = _torch.schema_of(func).returns
        aliases = [result.alias_info for result in returns if result.alias_info]
        if aliases and not aliases[0].is_write:
            return func(*args, **kwargs)
        # An expanded input takes no memory, but a kernel may copy it, and must walk all of it.
        for tensor in tensors_in((args, kwargs)):
            if tensor.layout == torch.strided:
                self._check(tensor.numel() * tensor.element_size())
        if aliases:
            return redispatching.run(func, *args, **kwargs)
        self._check(self._spent + predict_bytes(func, args, kwargs))
        results = redispatching.run(func, *args, **kwargs)
        self._spent += sum(map(_size, tensors_in(results)))
        self._check(self._spent)
        return results


def held_to(limits: Limits) -> AbstractContextManager[object]:
    return nullcontext() if limits.replay_bytes is None else _Budget(limits)
