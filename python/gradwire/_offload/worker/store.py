"""The weights that a worker keeps by their digests, for clients that come later."""

import collections
import dataclasses
import hashlib
import logging
import threading
from pathlib import Path

import torch
from torch import Tensor

from gradwire import _C, _torch
from gradwire._messages.public import load, save
from gradwire.errors import Error

logger = logging.getLogger("gradwire.link")


def digest_of(tensor: Tensor, nonce: bytes = b"") -> bytes:
    """Of a dense tensor's memory. With a nonce, it proves that one has that memory."""
    state = hashlib.sha256(nonce)
    state.update(_C.memory_of(tensor.detach().cpu()))
    return state.digest()


@dataclasses.dataclass
class _Entry:
    memory: Tensor
    """Bytes that no client has a handle to."""
    users: set[object] = dataclasses.field(default_factory=set)


class WeightStore:
    """Past `most_bytes` it drops the weights that have been unused for longest. Dropping one that a
    session uses would free nothing."""

    def __init__(self, device: torch.device, most_bytes: int, folder: Path | None) -> None:
        self._device, self._most_bytes, self._folder = device, most_bytes, folder
        self._entries: collections.OrderedDict[bytes, _Entry] = collections.OrderedDict()
        self._bytes = 0
        self._lock = threading.RLock()
        if folder is not None:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def _path_of(self, digest: bytes) -> Path | None:
        return self._folder and self._folder / f"{digest.hex()}.gw"

    def has(self, digest: bytes) -> bool:
        path = self._path_of(digest)
        return digest in self._entries or (path is not None and path.exists())

    def find(self, digest: bytes) -> Tensor | None:
        """Its bytes, which must only be read."""
        entry = self._entries.get(digest)
        return self._read_file(digest) if entry is None else entry.memory

    def lend(self, digest: bytes, memory: Tensor, user: object) -> Tensor:
        """Keeps these bytes unless it has them, and returns a copy for the user to write to."""
        with self._lock:
            if (entry := self._entries.get(digest)) is None:
                entry = self._entries[digest] = _Entry(_torch.copy_on_write(memory))
                self._bytes += memory.nbytes
            entry.users.add(user)
            self._make_room()
        self._write_file(digest, entry.memory)
        return _torch.copy_on_write(entry.memory)

    def release(self, user: object) -> None:
        with self._lock:
            for digest, entry in list(self._entries.items()):
                if user in entry.users:
                    entry.users.remove(user)
                    self._entries.move_to_end(digest)
            self._make_room()

    def _make_room(self) -> None:
        for digest, entry in list(self._entries.items()) if self._bytes > self._most_bytes else ():
            if self._bytes > self._most_bytes and not entry.users:
                self._bytes -= self._entries.pop(digest).memory.nbytes

    def _write_file(self, digest: bytes, memory: Tensor) -> None:
        if (path := self._path_of(digest)) is not None and not path.exists():
            try:
                save(memory.cpu(), path)
            except OSError as error:
                logger.warning("a weight could not be written to the cache: %s", error)

    def _read_file(self, digest: bytes) -> Tensor | None:
        if (path := self._path_of(digest)) is None or not path.exists():
            return None
        try:
            memory = load(path, graph=False)
            is_bytes = type(memory) is Tensor and memory.dtype == torch.uint8
            if is_bytes and digest_of(memory := memory.clone()) == digest:
                return memory.to(self._device)  # type: ignore[no-any-return]
            problem = "it does not have the digest of its name"
        except (Error, OSError) as error:
            problem = str(error)
        logger.warning("%s is damaged, and will be uploaded again: %s", path, problem)
        path.unlink(missing_ok=True)
        return None
