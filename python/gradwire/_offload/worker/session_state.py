"""All that a worker keeps for one session."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradwire._offload.worker.running import WorkerOps
from gradwire._offload.worker.store import WeightStore
from gradwire._serving.server.handles import HandleTable
from gradwire.limits import Limits


class SharedWeight(NamedTuple):
    digest: bytes
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class Failure(NamedTuple):
    """The body of a reply with OP_FAILED."""

    op_number: int
    what: str
    is_limit: bool
    cause: str


class WorkerHoldings:
    displaced = None

    def __init__(self, store: WeightStore, device: torch.device, limits: Limits) -> None:
        self.table = HandleTable(limits, 0)
        self.ops = WorkerOps(self.table, device)
        self.is_connected = True
        self.has_written = self.is_shrunk = False
        self.next_op = 0
        self.failure: Failure | None = None
        self.nonce: bytes | None = None
        # The handles of its modules' tensors, with what finds those that are in the store.
        self.weights: dict[int, SharedWeight | None] = {}
        self._store = store

    def find(self, number: int) -> Tensor | None:
        found: Any = self.table.tensors.get(number)
        if found is None and (weight := self.weights.get(number)) is not None:
            memory = self._store.find(weight.digest)
            return None if memory is None else self.keep_shared(number, weight, memory)
        return found  # type: ignore[no-any-return]

    def keep(self, number: int, tensor: Tensor) -> None:
        self.table.keep(number, tensor)
        self.table.count(tensor)

    def keep_shared(self, number: int, weight: SharedWeight, memory: Tensor) -> Tensor:
        own = self._store.lend(weight.digest, memory, self)
        tensor = own.view(weight.dtype).as_strided(weight.sizes, weight.strides)
        self.keep(number, tensor)
        self.weights[number], self.is_shrunk = weight, False
        return tensor

    def release(self, number: int) -> None:
        self.table.tensors.pop(number, None)
        self.weights.pop(number, None)

    def shrink(self) -> None:
        """Frees all but its modules' buffers. The store may still have their parameters."""
        tensors, own = self.table.tensors, [key for key, x in self.weights.items() if x is None]
        self.table.tensors = {number: tensors[number] for number in own if number in tensors}
        self.is_shrunk = True
        self._store.release(self)

    def clear(self) -> None:
        self.weights = {}
        self.shrink()
