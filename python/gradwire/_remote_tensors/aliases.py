"""Refuses to let a local and a remote tensor part, if they would share memory in one process.

That is so after an assignment to `.data`, and for a view or a state dict from before `offload`.
The two sides then hold copies. A remote write is refused at its op, and a local write at the next
read of a remote value. Both checks end when either side's memory is freed.
"""

import weakref
import zlib
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from gradwire import _C, _torch
from gradwire._remote_tensors.tensor import Geometry
from gradwire.errors import GraphError

_REMEDY = (
    "They cannot share memory across the link, so one would miss the change. Delete the local "
    "tensor or replace it by a clone, and write to a remote one with copy_()"
)


class _Alias(NamedTuple):
    fingerprint: Callable[[], int | None]
    """It changes with the local tensor's values, and is None once that is gone."""
    expected: int | None
    description: str


class Aliases:
    def __init__(self) -> None:
        self._aliases: weakref.WeakKeyDictionary[_C.Memory, list[_Alias]] = (
            weakref.WeakKeyDictionary()
        )

    def _add(self, memory: _C.Memory, fingerprint: Callable[[], int | None], words: str) -> None:
        self._aliases.setdefault(memory, []).append(_Alias(fingerprint, fingerprint(), words))
        memory.has_local_alias = True

    def watch_values(self, memory: _C.Memory, local: Tensor) -> None:
        """It takes a checksum, since each `.data` has a version counter of its own."""
        if type(local) not in (Tensor, torch.nn.Parameter):
            return
        reference, geometry = weakref.ref(local.untyped_storage()), Geometry.of(local)

        def checksum() -> int | None:
            if (storage := reference()) is None:
                return None
            with _torch.unobserved():
                return zlib.crc32(_C.memory_of(geometry.over(storage).contiguous()))

        self._add(memory, checksum, "it was assigned to or from a remote tensor's .data")

    def watch_version(self, memory: _C.Memory, local: Tensor, name: str) -> None:
        """For a tensor that may be too large to read again and again."""
        reference = weakref.ref(local)

        def version() -> int | None:
            return None if (tensor := reference()) is None else _torch.version_of(tensor)

        self._add(memory, version, f"{name} was offloaded, of which it is a view or an alias")

    def _alive(self, memory: _C.Memory) -> list[tuple[_Alias, int]]:
        found = [(each, each.fingerprint()) for each in self._aliases.get(memory, ())]
        alive = [(each, now) for each, now in found if now is not None]
        if not alive:
            self._aliases.pop(memory, None)
            memory.has_local_alias = False
        return alive

    def check_remote_write(self, memory: _C.Memory) -> None:
        for alias, _ in self._alive(memory):
            raise GraphError(
                "this op writes to a remote tensor, and a local one, such as an entry of a state "
                f"dict, has stood for the same memory since {alias.description}. {_REMEDY}"
            )

    def check_local_writes(self) -> None:
        for memory in list(self._aliases) if self._aliases else ():
            for alias, now in self._alive(memory):
                if now != alias.expected:
                    raise GraphError(
                        f"a local tensor has changed since {alias.description}. {_REMEDY}"
                    )

    def clear(self) -> None:
        self._aliases.clear()
