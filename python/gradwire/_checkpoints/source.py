"""Opens a checkpoint's file, and leaves its large tensors in it."""

import collections
import io
import mmap
import os
import stat
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradwire import _C, _torch
from gradwire._checkpoints import layout, lazy_tensors
from gradwire._checkpoints.missing_classes import DeferringContext
from gradwire._checkpoints.references import TAG, copy_tensors
from gradwire._format import files
from gradwire._format.inspection import listings
from gradwire._format.signing import Key
from gradwire._messages.decoding import decode
from gradwire._messages.encoding import encode
from gradwire._replay.context import LoadContext, MapLocation
from gradwire.limits import Limits, checked

# A larger backup goes to a temporary file.
_MOST_BYTES_IN_MEMORY = 16 << 20

Bulk = Callable[[Any], Iterable[Any]]
"""Gives the parts of a message's object whose tensors may stay in the file."""


class ReadOptions(NamedTuple):
    map_location: MapLocation = None
    allow: tuple[Any, ...] = ()
    key: Key | None = None
    limits: Limits | None = None
    context: Callable[[MapLocation, Iterable[Any]], LoadContext] = DeferringContext


def bulk_of_checkpoint(obj: Any) -> Iterator[Any]:
    if layout.is_checkpoint(obj):
        yield from (holder[key] for _, holder, key in layout.bulk_of(obj))


def read_file(file: Any, options: ReadOptions) -> Any:
    """Verifies all of it. Only a regular file's tensors can stay in it."""
    is_path = files.is_path(file, "read") and b"\0" not in os.fsencode(file)
    if not (is_path and stat.S_ISREG(os.stat(files.expand(file)).st_mode)):
        context = options.context(options.map_location, options.allow)
        with files.reading(file, key=options.key, limits=options.limits) as message:
            return decode(message, context, graph=False)
    opened = OpenFile(file)
    opened.verify(options)
    return opened.decode(options, bulk_of_checkpoint)


class OpenFile(io.FileIO):
    """A checkpoint's file, which stays open while a tensor is mapped from it.

    A later save may replace its path meanwhile.
    """

    def __init__(self, path: Any) -> None:
        descriptor = os.open(files.expand(path), os.O_RDONLY) if type(path) is not int else path
        super().__init__(descriptor, closefd=False)
        weakref.finalize(self, os.close, descriptor)

    def verify(self, options: ReadOptions) -> None:
        files.verify(self, options.key, checked(options.limits))

    def decode(self, options: ReadOptions, bulk: Bulk) -> Any:
        """Decodes the file, and leaves its bulk mapped. Some process must have verified it."""
        mapping = mmap.mmap(self.fileno(), 0, access=mmap.ACCESS_COPY)
        message = _C.Message(mapping, checked(options.limits))
        message.trust_data()
        devices = LoadContext(options.map_location).for_message(message)
        try:
            staying = _rows_only_in(bulk, listings.object_of(message))
        except (AttributeError, LookupError, TypeError):
            staying = set()  # It is malformed, which its reader will say.

        def place(tensors: list[Any]) -> None:
            start = torch.frombuffer(mapping, dtype=torch.uint8).data_ptr()
            for row, tensor in enumerate(tensors):
                if tensor is None or tensor.is_meta:
                    continue
                device = devices.device(message.storage(message.tensor(row).storage).device)
                storage = tensor.untyped_storage()
                if 0 <= (offset := storage.data_ptr() - start) < len(mapping):
                    lazy_tensors.places[storage] = lazy_tensors.Place(self, mapping, offset, device)
                    if row not in staying:
                        lazy_tensors.read(tensor)
                elif device != tensor.device:
                    tensors[row] = tensor.to(device)

        on_cpu = options.context(lambda _: _torch.CPU, options.allow)
        return decode(message, on_cpu, graph=False, mapped=True, fill=place)


def _rows_only_in(bulk: Bulk, listed: Any) -> set[int]:
    """The rows of the tensors that appear only in the bulk, and so may be left in the file.

    A tensor that is also elsewhere, as in `extra`, would keep the file mapped while it lives.
    """
    inside = collections.Counter(row for part in bulk(listed) for row in _rows_in(part))
    terms = (term for _, term in listings.walk(listed) if term.kind == "tensor")
    everywhere = collections.Counter(term.details for term in terms)
    return {row for row, count in inside.items() if count >= everywhere[row]}


def _rows_in(listed: Any) -> Iterator[int]:
    """The rows of the tensors in plain containers. `lazy_tensors.read_all` finds no others."""
    if isinstance(listed, listings.Term):
        if listed.kind == "tensor":
            yield listed.details
    elif type(listed) in (dict, list) or (type(listed) is tuple and listed[:1] != (TAG,)):
        for item in listed.values() if type(listed) is dict else listed:
            yield from _rows_in(item)


def back_up(state: dict[str, Any]) -> dict[str, Any]:
    """Copies a state dict as a backup. A large one goes to a temporary file."""
    plain = {}
    for key, each in state.items():
        local = each.to_local() if lazy_tensors.is_distributed(each) else each
        if type(local) is Tensor and not (local.is_meta or local.is_quantized):
            plain[key] = local
    if sum(each.numel() * each.itemsize for each in plain.values()) <= _MOST_BYTES_IN_MEMORY:
        return copy_tensors(state)  # type: ignore[no-any-return]
    with tempfile.TemporaryFile(buffering=0) as file:
        encode(plain, graph=False, grads=False, replies=False).write(file)
        kept = OpenFile(os.dup(file.fileno())).decode(ReadOptions(), lambda x: [x])
    copies = copy_tensors({key: each for key, each in state.items() if key not in kept})
    for key, each in kept.items():
        copies[key] = _like(state[key], each) if lazy_tensors.is_distributed(state[key]) else each
    return copies  # type: ignore[no-any-return]


def _like(distributed: Any, local: Tensor) -> Tensor:
    """Stands for a DTensor, of which it fills this rank's part."""

    def fill(target: Any) -> None:
        lazy_tensors.copy_into(target.to_local(), local)

    return lazy_tensors.sharded_value(distributed.shape, distributed.dtype, [], fill)
