"""Fetches the remote tensors of a checkpoint in large batches, and keeps few of them in memory."""

import mmap
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from gradwire import _torch
from gradwire._messages.public import loads, save
from gradwire._remote_tensors import RemoteTensor, fetch

_BATCH_BYTES = 64 << 20
# A checkpoint with more remote bytes than this passes through a temporary file.
_MOST_BYTES_IN_MEMORY = 256 << 20


def _fetch_batches(tensors: Iterable[Any]) -> Iterator[list[Any]]:
    """Each batch takes one round trip to each server. A larger tensor is a batch by itself."""
    batch: list[Any] = []
    size = 0
    for tensor in tensors:
        needed = tensor.nbytes if isinstance(tensor, RemoteTensor) else 0
        if size and size + needed > _BATCH_BYTES:
            yield fetch(batch)
            batch, size = [], 0
        batch.append(tensor)
        size += needed
    yield fetch(batch)


def local_values(tensors: Iterable[Any]) -> Iterator[Any]:
    """Yields the tensors in order, with a local copy in the place of each remote one."""
    return (values for batch in _fetch_batches(tensors) for values in batch)


def _mapped_values(tensors: list[Tensor]) -> Iterator[Tensor]:
    """As `local_values`, but the copies are mapped from a file, so the system can page them out."""
    places = []
    with tempfile.TemporaryFile(buffering=0) as file:
        for batch in _fetch_batches(tensors):
            start = file.seek(file.tell() + -file.tell() % mmap.PAGESIZE)
            save(batch, file, graph=False)
            places.append(slice(start, file.tell()))
        mapping = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    for place in places:
        yield from loads(mapping[place], copy=False)


def fill_placeholders(remote: list[Tensor], placeholders: list[Tensor]) -> None:
    """Gives each placeholder the values of its remote tensor."""
    fits = sum(tensor.nbytes for tensor in remote) <= _MOST_BYTES_IN_MEMORY
    with _torch.outside_inference():
        found = local_values(remote) if fits else _mapped_values(remote)
        for placeholder, values in zip(placeholders, found, strict=True):
            placeholder.data = values
