"""Saved tensors that are still in their file, and are read only into their final place.

That is what lets a load check everything first, and yet need little memory. Such a tensor is
mapped, so it has its values whoever reads it. The functions here read it without its pages staying
resident.
"""

import mmap
import os
import weakref
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradwire import _C, _torch
from gradwire._format import storages
from gradwire._objects.subclasses import is_distributed_class
from gradwire._objects.walking import map_instances
from gradwire._torch import redispatching
from gradwire.errors import FormatError


class Place(NamedTuple):
    """Where a mapped storage lies in its file, and the device that its tensors load to."""

    file: Any
    mapping: mmap.mmap
    start: int
    device: torch.device


places: weakref.WeakKeyDictionary[torch.UntypedStorage, Place] = weakref.WeakKeyDictionary()
# The storage that was read for each, so that tensors which shared memory do so again.
_copies: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()


Spare = Sequence[torch.UntypedStorage]


class ShardedValue(Tensor):
    """A tensor that was saved in pieces. `fill` reads the pieces that a target needs."""

    fill: Callable[[Tensor], None]
    placements: list[int | None]
    """For each dimension of its mesh, the dimension that was sharded over it."""

    __torch_function__ = _torch.NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any, kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = map_instances(read, (args, kwargs or {}), cls)
        return op(*args, **kwargs)


def sharded_value(
    sizes: Any, dtype: torch.dtype, placements: list[int | None], fill: Callable[[Any], None]
) -> ShardedValue:
    value: ShardedValue = _torch.make_wrapper(ShardedValue, sizes, dtype=dtype, device=_torch.CPU)
    value.placements, value.fill = placements, fill
    return value


def is_distributed(tensor: object) -> bool:
    return is_distributed_class(type(tensor))


def is_plain(tensor: Tensor) -> bool:
    """Whether a tensor has an ordinary storage, unlike a sparse tensor or a subclass."""
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided


def _place_of(tensor: Tensor) -> Place | None:
    return places.get(tensor.untyped_storage()) if is_plain(tensor) else None


def _is_as_in_file(tensor: Tensor) -> bool:
    """False if its values may differ from the file's bytes, as after a module wrote to it."""
    return not (_torch.version_of(tensor) or tensor.is_conj() or tensor.is_neg())


def _read_bytes(place: Place, offset: int, target: Tensor) -> None:
    memory, position = _C.memory_of(target), place.start + offset
    while memory:
        if not (count := os.preadv(place.file.fileno(), [memory], position)):
            raise FormatError("the checkpoint was cut short while it was being loaded")
        memory, position = memory[count:], position + count


def _drop_pages(place: Place, size: int) -> None:
    start = place.start + -place.start % mmap.PAGESIZE
    if (length := (place.start + size - start) // mmap.PAGESIZE * mmap.PAGESIZE) > 0:
        place.mapping.madvise(mmap.MADV_DONTNEED, start, length)


def is_expanded(tensor: Tensor) -> bool:
    """Whether several of a tensor's elements are one in memory, as after `expand`."""
    if tensor.layout != torch.strided or not tensor.numel():
        return False
    return any(tensor.size(at) > 1 and not tensor.stride(at) for at in range(tensor.dim()))


def copy_into(target: Any, saved: Tensor) -> None:
    """`target.copy_(saved)`, for a target that may be a DTensor."""
    place = _place_of(saved)
    if isinstance(saved, ShardedValue):
        return saved.fill(target)
    if is_distributed(target) and not is_distributed(saved):
        from torch.distributed.tensor import distribute_tensor

        mesh, placements = target.device_mesh, target.placements
        target.copy_(distribute_tensor(saved, mesh, placements, src_data_rank=None))
    elif place is not None and _is_as_in_file(saved) and _has_same_bytes(target, saved):
        _read_bytes(place, int(saved.storage_offset()) * saved.itemsize, target.detach())
        return torch.autograd.graph.increment_version(target)
    elif not is_expanded(target):  # An expanded one was checked to hold these values already.
        target.copy_(saved)
    if place is not None and not _torch.version_of(saved):
        _drop_pages(place, saved.untyped_storage().nbytes())


def _has_same_bytes(target: Tensor, saved: Tensor) -> bool:
    """Whether the saved bytes can be read straight into the target's memory."""

    def form(x: Tensor) -> tuple[Any, ...]:
        return x.dtype, x.shape, x.stride(), x.device, x.is_conj(), x.is_neg()

    if not is_plain(target) or form(target) != form(saved):
        return False
    order = sorted(range(target.dim()), key=target.stride, reverse=True)
    # Asking for a writable address ends any sharing by copy-on-write.
    return target.permute(order).is_contiguous() and bool(target.data_ptr())


def read(saved: Tensor, like: Any = None, spare: Spare = ()) -> Tensor:
    """Reads a saved tensor into memory. If `like` is a DTensor, the result has its sharding."""
    is_sharded = isinstance(saved, ShardedValue)
    if is_distributed(like) and not is_distributed(saved) and saved.shape == like.shape:
        copy = torch.empty_like(like, dtype=saved.dtype)
    elif is_sharded and is_distributed(like):
        copy = _empty_on(like.device_mesh, saved)
    elif is_sharded:
        copy = torch.empty(saved.shape, dtype=saved.dtype, device=_torch.CPU)
    else:
        return _read_in_place(saved, spare)
    copy_into(copy, saved)
    return copy


def _empty_on(mesh: Any, saved: Any) -> Tensor:
    from torch.distributed import tensor as distributed

    dimensions = [*[None] * mesh.ndim, *saved.placements][-mesh.ndim :]
    placed = [distributed.Replicate() if x is None else distributed.Shard(x) for x in dimensions]
    return distributed.empty(saved.shape, dtype=saved.dtype, device_mesh=mesh, placements=placed)


def spare_memory(tensors: Iterable[Any]) -> Spare:
    """The storages of tensors that are about to be dropped, for `read` to use again.

    The page faults of new memory would take longer than reading the file.
    """
    plain = (x for x in tensors if type(x) is Tensor and x.is_cpu and x.layout == torch.strided)
    return [each.untyped_storage() for each in plain]


def _allocate(size: int, spare: Spare) -> Tensor:
    for storage in spare:
        is_free = _torch.is_unused(storage) and storage.resizable() and not storage.is_shared()
        # Asking for a writable address ends any sharing by copy-on-write.
        if is_free and storage.nbytes() == size and storage.data_ptr():
            return torch.empty(0, dtype=torch.uint8, device=_torch.CPU).set_(storage)
    memory = storages.allocate(size, zeroed=False)
    _C.prefer_huge_pages(memory)
    return memory


def _read_in_place(saved: Tensor, spare: Spare) -> Tensor:
    """Gives a mapped tensor memory of its own. It stays the same object for all who hold it."""
    if (place := _place_of(saved)) is None:
        return saved
    mapped = saved.untyped_storage()
    if not _is_as_in_file(saved):
        saved.data = saved.data.to(place.device, copy=True)
        return saved
    if (storage := _copies[mapped]() if mapped in _copies else None) is None:
        _read_bytes(place, 0, memory := _allocate(mapped.nbytes(), spare))
        storage = memory.to(place.device).untyped_storage()
        _copies[mapped] = weakref.ref(storage)
    empty = torch.empty(0, dtype=saved.dtype, device=place.device)
    saved.data = empty.set_(storage, saved.storage_offset(), saved.shape, saved.stride())
    return saved


def read_all(value: Any, like: Tensor | None, live: Container[int] = (), spare: Spare = ()) -> Any:
    """Calls `read` on each tensor in plain containers, except those whose ids are in `live`."""
    if id(value) in live:
        return value
    if type(value) is tuple:
        return tuple(read_all(item, like, live, spare) for item in value)
    if type(value) in (list, dict):
        for key in range(len(value)) if type(value) is list else value:
            value[key] = read_all(value[key], like, live, spare)
    return read(value, like, spare) if isinstance(value, Tensor) else value


class ReadingCopies(redispatching.SideMode):
    """A mode under which any `load_state_dict` copies saved tensors with `copy_into`."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.copy_.default and isinstance(args[1], Tensor):
            target, saved = args[:2]
            is_unread = isinstance(saved, ShardedValue) or _place_of(saved) is not None
            if is_unread or is_distributed(target) or is_expanded(target):
                copy_into(target, saved)
                return target
        return redispatching.run(op, *args, **kwargs or {})
