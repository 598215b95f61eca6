"""Notices a write to home memory that has been assigned to an offloaded weight's `.data`.

In one process the weight would follow that write, as with a flat buffer of all parameters. The
worker has only a copy. Such memory is checked after each forward, for as long as anyone holds it.
A tensor's version would not do, since each `.data` has its own.
"""

import weakref
import zlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradwire import _C, _torch
from gradwire.errors import GraphError


class _Source(NamedTuple):
    storage: "weakref.ref[torch.UntypedStorage]"
    dtype: torch.dtype
    geometry: tuple[Any, ...]

    def checksum(self) -> int | None:
        """None once the memory is gone."""
        if (storage := self.storage()) is None:
            return None
        with _torch.unobserved():
            values = torch.empty(0, dtype=self.dtype, device="cpu").set_(storage, *self.geometry)
            return zlib.crc32(_C.memory_of(values.contiguous()))


class Assignments:
    def __init__(self) -> None:
        self._sources: dict[int, tuple[_Source, int | None]] = {}
        """By the id of the weight."""

    def note(self, weight: Tensor, value: Tensor) -> None:
        self._sources.pop(id(weight), None)
        if type(value) in (Tensor, torch.nn.Parameter):
            geometry = value.storage_offset(), value.shape, value.stride()
            source = _Source(weakref.ref(value.untyped_storage()), value.dtype, geometry)
            self._sources[id(weight)] = source, source.checksum()

    def check(self) -> None:
        for key, (source, expected) in list(self._sources.items()):
            if (found := source.checksum()) is None:
                del self._sources[key]
            elif found != expected:
                raise GraphError(
                    "a tensor at home has changed since it was assigned to an offloaded weight's "
                    ".data, and the worker has only a copy. Assign it again after each change, or "
                    "use copy_() on the weight if it is not to follow"
                )
