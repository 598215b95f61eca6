"""Keeps the inputs of a step as they were when it first read them.

Weights are large, so an input is only referred to, with a checksum, until something is about to
change it. It is copied then, and the checksum shows whether a change came unannounced.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from gradwire import _C, _torch
from gradwire._capture.modules.observations import copy_of
from gradwire._format import steps, storages
from gradwire._replay.checks import last_offset
from gradwire.errors import GraphError


def _checksum(tensor: Tensor) -> object:
    if tensor.is_cpu and tensor.layout == torch.strided and tensor.is_contiguous():
        return _C.checksum_of(tensor)
    with _torch.unobserved():
        # The version is left out: a write that leaves the values as they were does no harm.
        return storages.fingerprint(tensor)[::2]


def span_of(tensor: Tensor) -> range:
    """Its bytes in its storage, from the first to the last."""
    start, reach = int(tensor.storage_offset()), last_offset(tensor.shape, tensor.stride())
    return range(start * tensor.itemsize, (start + reach + 1) * tensor.itemsize)


def _overlap(first: Tensor, second: Tensor) -> bool:
    ours, theirs = span_of(first), span_of(second)
    return ours.start < theirs.stop and theirs.start < ours.stop


@dataclass(slots=True)
class Input:
    value: int
    tensor: Tensor
    """The user's memory until `is_copy`."""
    checksum: object
    is_copy: bool = False
    has_changed: bool = False

    def check(self) -> None:
        self.has_changed |= not self.is_copy and _checksum(self.tensor) != self.checksum


class StepInputs:
    def __init__(self) -> None:
        self.all: list[Input] = []
        self.roles: dict[int, tuple[str, str | None]] = {}
        self._by_storage: dict[int | None, list[tuple[Tensor, Input]]] = {}
        """Each input with the user's memory, which is held so that its id is not reused."""

    def add(self, tensor: Tensor, value: int) -> None:
        self.roles[value] = steps.PARAMETER if type(tensor) is nn.Parameter else steps.INPUT, None
        with _torch.unobserved():
            # An alias holds no graph, and stays as it is if `.data` is assigned to.
            alias = tensor.detach()
        self.all.append(item := Input(value, alias, _checksum(alias)))
        self._by_storage.setdefault(_torch.storage_id(alias), []).append((alias, item))

    def in_storage_of(self, tensor: Tensor) -> list[tuple[Tensor, Input]]:
        """All sparse tensors count as one storage."""
        return self._by_storage.get(_torch.storage_id(tensor), [])

    def before_write(self, tensor: Tensor) -> list[Input]:
        """Copies the inputs that a write to this tensor will change, and returns them."""
        shared = self.in_storage_of(tensor)
        is_whole = len(shared) < 2 or tensor.layout != torch.strided
        found = [item for alias, item in shared if is_whole or _overlap(alias, tensor)]
        for item in found:
            self.copy(item)
        return found

    def copy(self, item: Input) -> None:
        if not (item.is_copy or item.has_changed):
            copy = copy_of(item.tensor)
            item.check()  # The copy has just brought it into the cache.
            item.tensor, item.is_copy = copy, True

    def stop(self) -> None:
        self._by_storage = {}

    def tensors(self) -> dict[int, Tensor]:
        for item in self.all:
            item.check()
            if item.has_changed:
                role, name = self.roles[item.value]
                raise GraphError(
                    f"the {role} {name or f'of shape {list(item.tensor.shape)}'} has been changed "
                    "since the record read it, and the record has no copy. Save the record before "
                    "that change, or record with values=True. Inside the block, change tensors "
                    "with torch's ops, and not through NumPy"
                )
        return {item.value: item.tensor for item in self.all}
