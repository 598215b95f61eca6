"""All that a worker keeps for one session."""

import logging
import tempfile
from collections.abc import Hashable
from typing import IO, Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from gradwire import _torch
from gradwire._contract import HandleOp
from gradwire._format import storages
from gradwire._messages.public import load, save
from gradwire._offload.worker.sources import Source, contiguous_geometry
from gradwire._offload.worker.store import WeightStore
from gradwire._remote_tensors import operators
from gradwire._remote_tensors.executor import OpExecutor
from gradwire._remote_tensors.tensor import Geometry
from gradwire._transport.settings import Settings
from gradwire.errors import GraphError

logger = logging.getLogger("gradwire.worker")


class WorkerSession(OpExecutor):
    def __init__(self, settings: Settings, device: torch.device, store: WeightStore) -> None:
        super().__init__(settings, device, settings.limits.tensor_bytes)
        self.is_connected, self.displaced, self.peer = True, False, ""
        # It stays 0 for a session that only asks for the worker's status.
        self.number = 0
        self.name: str | None = None
        self.named_weights: dict[str, Tensor] = {}
        self.reserved_bytes = 0
        self.nonce: bytes | None = None
        self.source: Source | None = None
        self._store = store
        # The storages that it has from the store.
        self._keys: WeakKeyDictionary[UntypedStorage, Hashable] = WeakKeyDictionary()
        # While it is suspended: its emptied storages, and the file with the values of its own.
        self._emptied: list[UntypedStorage] = []
        self._file: IO[bytes] | None = None

    _runs = staticmethod(operators.runs_on_a_worker)

    def _adapt(self, name: str, op: HandleOp) -> HandleOp:
        # All of a storage is the client's own, and torch checks its bounds.
        return op._replace(check=None) if name == "aten::as_strided" else op

    @property
    def is_suspended(self) -> bool:
        return self._file is not None

    def storages(self) -> list[UntypedStorage]:
        tensors = (each for each in self.table.tensors.values() if isinstance(each, Tensor))
        return list(dict.fromkeys(each.untyped_storage() for each in tensors))

    def keep_shared(self, number: int, key: Hashable, memory: Tensor, geometry: Geometry) -> None:
        own = self._store.lend(key, memory)
        self._keys[own.untyped_storage()] = key
        self.table.keep(self, number, own.view(geometry.dtype).as_strided(*geometry[:3]))

    def read_weight(self, number: int, name: str) -> None:
        """No client waits for this, so it fails as an op does."""
        self._attempt(self._next_op, f"reading {name}", self._read_weight, number, name)

    def _read_weight(self, number: int, name: str) -> None:
        if self.source is None or name not in self.source.weights:
            raise GraphError("the open source lacks it, or it has been read already")
        weight = self.source.weights.pop(name)
        geometry = contiguous_geometry(weight.mapped.shape, weight.mapped.dtype)
        if (memory := self._store.in_memory(key := (weight.file_id, name))) is None:
            memory = storages.storage_bytes(weight.read().to(self._device))
        self.keep_shared(number, key, memory, geometry)

    def take_over(self, lost: "WorkerSession", number: int, wanted: Any) -> dict[str, Any]:
        """Gives another session's named weights the handles from `number` on, and describes them.

        `wanted` has the shape and dtype of each. Nothing changes unless they all agree.
        """
        lost.resume()
        kept = {name: (tuple(x.shape), x.dtype) for name, x in lost.named_weights.items()}
        if names := sorted(x for x in kept.keys() | wanted.keys() if kept.get(x) != wanted.get(x)):
            raise GraphError(
                f"the weights of the session {lost.name!r} do not fit these modules, and are still "
                f"kept. {len(names)} differ. The first is {names[0]}, which is "
                f"{kept.get(names[0], 'missing')} there and {wanted.get(names[0], 'missing')} here"
            )
        places = {each: place for place, each in enumerate(lost.storages())}
        found = {}
        for handle, (name, tensor) in enumerate(lost.named_weights.items(), number):
            self.table.keep(self, handle, tensor)
            place = places.setdefault(storage := tensor.untyped_storage(), len(places))
            found[name] = handle, tuple(Geometry.of(tensor)), place, storage.nbytes()
        self.named_weights, self.has_written_weights = lost.named_weights, lost.has_written_weights
        lost.clear()
        return found

    def suspend(self) -> None:
        """Frees the memory of a session that has changed no weight, in case its client has died.

        The store may still have its shared weights. All else waits in a temporary file, and so
        does all of a named session, whose next client may have no weights to upload.
        """
        if self.has_written_weights or self._file is not None:
            return
        found = [each for each in self.storages() if each.resizable()]
        try:
            file = tempfile.TemporaryFile()  # noqa: SIM115
            for storage in found:
                is_shared = storage in self._keys and _torch.is_copy_on_write(_bytes_of(storage))
                if is_shared and self.name is None:
                    self._store.lend(self._keys[storage], _bytes_of(storage))
                else:
                    self._keys.pop(storage, None)
                    save(_bytes_of(storage).cpu(), file)
        except (OSError, RuntimeError) as error:
            return logger.warning("a lost client's tensors stay in memory: %s", error)
        self._emptied, self._file = found, file
        for storage in found:
            storage.data_ptr()  # torch cannot resize a storage that is still copy-on-write.
            storage.resize_(0)

    def resume(self) -> None:
        """If it fails, as for lack of memory, the session stays suspended and can try again."""
        if self._file is None:
            return
        self._file.seek(0)
        gone = set()
        for storage in self._emptied:
            key = self._keys.get(storage)
            memory = load(self._file) if key is None else self._store.find(key)
            if memory is None:
                gone.add(storage)
            else:
                _bytes_of(storage.resize_(len(memory))).copy_(memory)
        for number, each in list(self.table.tensors.items()):
            if isinstance(each, Tensor) and each.untyped_storage() in gone:
                del self.table.tensors[number]
        self._close_file()

    def _close_file(self) -> None:
        if self._file is not None:
            self._file.close()
        self._emptied, self._file = [], None

    def clear(self) -> None:
        self._close_file()
        self.table.tensors.clear()
        self.named_weights, self.source, self.reserved_bytes = {}, None, 0


def _bytes_of(storage: UntypedStorage) -> Tensor:
    return Geometry((storage.nbytes(),), (1,), 0, torch.uint8).over(storage)
