"""The weights that a worker shares among its clients, and keeps for those that come later."""

import collections
import hashlib
import logging
import math
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gradwire import _C, _torch
from gradwire._messages.public import load, save
from gradwire.errors import Error

logger = logging.getLogger("gradwire.worker")


def digest_of(tensor: Tensor, nonce: bytes = b"") -> bytes:
    """Of a dense tensor's memory. With a nonce, it proves that one has that memory."""
    state = hashlib.sha256(nonce)
    state.update(_C.memory_of(tensor.detach().cpu()))
    return state.digest()


class WeightStore:
    """Finds a weight's bytes by a key: their SHA-256, or the file that they were read from.

    Each session gets a copy-on-write copy. The store refers to the sessions' own copies and holds
    no other, so the last session to write to a weight writes in place, and nothing is held twice.
    A copy that is no longer copy-on-write has been written to, and the store forgets it. A copy
    that no session refers to any more is *idle*, and may be evicted.
    """

    def __init__(self, device: torch.device, most_bytes: int, folder: Any) -> None:
        self._device, self._most_bytes = device, most_bytes
        self._folder = None if folder is None else Path(folder).expanduser()
        # The least recently used come first.
        self._copies: collections.OrderedDict[Hashable, list[Tensor]] = collections.OrderedDict()
        if self._folder is not None:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def _path_of(self, key: Hashable) -> Path | None:
        return self._folder / f"{key.hex()}.gw" if self._folder and type(key) is bytes else None

    def has(self, digest: bytes) -> bool:
        path = self._path_of(digest)
        return self.in_memory(digest) is not None or (path is not None and path.exists())

    def in_memory(self, key: Hashable) -> Tensor | None:
        return next(filter(_torch.is_copy_on_write, self._copies.get(key, ())), None)

    def find(self, key: Hashable) -> Tensor | None:
        """Its bytes, which must only be read."""
        memory = self.in_memory(key)
        return self._read_file(key) if memory is None else memory

    def lend(self, key: Hashable, memory: Tensor) -> Tensor:
        """Returns a copy of these bytes for a session to make views of."""
        self._write_file(key, memory)
        self._copies.setdefault(key, []).append(copy := _torch.copy_on_write(memory))
        self._copies.move_to_end(key)
        return copy

    def evict(self, room: float = math.inf) -> tuple[int, int]:
        """Evicts idle weights until they fit in `room`, and until all weights fit in the cap.

        Returns how many bytes it then has in all, and how many of them are idle.
        """
        idle = {}
        for key, copies in list(self._copies.items()):
            unwritten = list(filter(_torch.is_copy_on_write, copies))
            if in_use := list(filter(_torch.shares_storage, unwritten)):
                self._copies[key] = in_use
                self._copies.move_to_end(key)
            elif unwritten:
                self._copies[key], idle[key] = unwritten[:1], unwritten[0].nbytes
            else:
                del self._copies[key]
        total, idle_total = sum(x[0].nbytes for x in self._copies.values()), sum(idle.values())
        for key, size in idle.items():
            if total > self._most_bytes or idle_total > room:
                del self._copies[key]
                total, idle_total = total - size, idle_total - size
        return total, idle_total

    def _write_file(self, key: Hashable, memory: Tensor) -> None:
        if (path := self._path_of(key)) is not None and not path.exists():
            try:
                save(memory.cpu(), path)
            except OSError as error:
                logger.warning("a weight could not be written to the cache: %s", error)

    def _read_file(self, key: Hashable) -> Tensor | None:
        if (path := self._path_of(key)) is None or not path.exists():
            return None
        try:
            memory = load(path, graph=False)
            is_bytes = type(memory) is Tensor and memory.dtype == torch.uint8
            if is_bytes and digest_of(memory := memory.clone()) == key:
                return memory.to(self._device)  # type: ignore[no-any-return]
            problem = "it does not have the digest of its name"
        except (Error, OSError) as error:
            problem = str(error)
        logger.warning("%s is damaged, and will be uploaded again: %s", path, problem)
        path.unlink(missing_ok=True)
        return None
