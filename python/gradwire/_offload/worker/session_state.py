"""All that a worker keeps for one session."""

import logging
import tempfile
import weakref
from typing import IO

import torch
from torch import Tensor, UntypedStorage

from gradwire._contract import HandleOp
from gradwire._messages.public import load, save
from gradwire._offload.worker.store import WeightStore
from gradwire._remote_tensors import operators
from gradwire._remote_tensors.executor import OpExecutor
from gradwire._remote_tensors.tensor import Geometry
from gradwire._transport.settings import Settings

logger = logging.getLogger("gradwire.link")


class WorkerSession(OpExecutor):
    displaced = None

    def __init__(self, settings: Settings, device: torch.device, store: WeightStore) -> None:
        super().__init__(settings, device, settings.limits.tensor_bytes)
        self.is_connected = True
        self.nonce: bytes | None = None
        self._store = store
        # The storages that it has from the store.
        self._digests: weakref.WeakKeyDictionary[UntypedStorage, bytes] = (
            weakref.WeakKeyDictionary()
        )
        # While it is suspended: its emptied storages, and the file with the values of its own.
        self._emptied: list[UntypedStorage] = []
        self._file: IO[bytes] | None = None

    _runs = staticmethod(operators.runs_on_a_worker)

    def _adapt(self, name: str, op: HandleOp) -> HandleOp:
        # All of a storage is the client's own, and torch checks its bounds.
        return op._replace(check=None) if name == "aten::as_strided" else op

    def keep_shared(self, number: int, digest: bytes, memory: Tensor, geometry: Geometry) -> None:
        own = self._store.lend(digest, memory, self)
        self._digests[own.untyped_storage()] = digest
        self.table.keep(self, number, own.view(geometry.dtype).as_strided(*geometry[:3]))

    def suspend(self) -> None:
        """Frees the memory of a session that has changed no weight, in case its client has died.

        The store may still have its shared weights. All else waits in a temporary file.
        """
        if self.has_written_weights or self._file is not None:
            return
        found = (each.untyped_storage() for each in self.table.tensors.values())
        storages = [each for each in dict.fromkeys(found) if each.resizable()]
        try:
            file = tempfile.TemporaryFile()  # noqa: SIM115
            for storage in storages:
                if storage not in self._digests:
                    save(_bytes_of(storage).cpu(), file)
            file.seek(0)
        except (OSError, RuntimeError) as error:
            return logger.warning("a lost client's tensors stay in memory: %s", error)
        self._emptied, self._file = storages, file
        for storage in storages:
            storage.data_ptr()  # torch cannot resize a storage that is still copy-on-write.
            storage.resize_(0)
        self._store.release(self)

    def resume(self) -> None:
        """If it fails, as for lack of memory, the session stays suspended and can try again."""
        if self._file is None:
            return
        self._file.seek(0)
        gone = set()
        for storage in self._emptied:
            digest = self._digests.get(storage)
            memory = load(self._file) if digest is None else self._store.find(digest)
            if memory is None:
                gone.add(storage)
            else:
                _bytes_of(storage.resize_(len(memory))).copy_(memory)
        tensors = self.table.tensors
        for number in [key for key, each in tensors.items() if each.untyped_storage() in gone]:
            del tensors[number]
        self._close_file()

    def _close_file(self) -> None:
        if self._file is not None:
            self._file.close()
        self._emptied, self._file = [], None

    def clear(self) -> None:
        self._close_file()
        self.table.tensors.clear()
        self._store.release(self)


def _bytes_of(storage: UntypedStorage) -> Tensor:
    return Geometry((storage.nbytes(),), (1,), 0, torch.uint8).over(storage)
