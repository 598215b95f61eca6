"""Tensors as memory: allocating it, viewing it and reading its bytes.

The extension calls these too, as GW_STORAGE_FUNCTIONS in its contract.h lists.
"""

import mmap
import weakref
from typing import Any

import torch
from torch import Size, Tensor

from gradwire import _C, _torch
from gradwire._contract import SparseParts
from gradwire._torch import CPU
from gradwire.errors import GraphError, LimitError

# The storages that `may_copy_out` refuses: zeros that took no bytes in their message, and those
# that have been copied once already.
_copied_out: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
# How many more bytes may be read from a storage to check them.
_walkable: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
_MOST_WALKS = 256
_FREE_WALK = 1 << 16


def _out_of_memory(size: int) -> LimitError:
    return LimitError(f"there is not enough memory for a tensor of {size} bytes")


def empty_strided(dtype: torch.dtype, sizes: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    try:
        return torch.empty_strided(sizes, strides, dtype=dtype, device=CPU)
    except RuntimeError as error:
        raise _out_of_memory(Size(sizes).numel() * dtype.itemsize) from error


def allocate(size: int, zeroed: bool, device: torch.device = CPU) -> Tensor:
    try:
        return (torch.zeros if zeroed else torch.empty)(size, dtype=torch.uint8, device=device)
    except RuntimeError as error:
        raise _out_of_memory(size) from error


def lazy_zeros(size: int) -> Tensor:
    """Bytes that take no memory until they are touched."""
    try:
        memory = map_bytes(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), 0, size)
    except (OSError, RuntimeError) as error:
        raise _out_of_memory(size) from error
    _copied_out.add(memory.untyped_storage())
    _walkable[memory.untyped_storage()] = 0
    return memory


def may_copy_out(tensor: Tensor) -> bool:
    """True once for each storage, so that copies take no more memory than the message has bytes."""
    storage = tensor.untyped_storage()
    is_copied_out = storage in _copied_out
    _copied_out.add(storage)
    return not is_copied_out


def may_walk(tensor: Tensor) -> bool:
    """Whether a check may read all of this tensor's elements.

    A small message can hold many huge views of one storage, so each storage has a budget.
    """
    if tensor.nbytes <= _FREE_WALK:
        return True
    storage = tensor.untyped_storage()
    _walkable[storage] = _walkable.get(storage, _MOST_WALKS * storage.nbytes()) - tensor.nbytes
    return _walkable[storage] >= 0


def map_bytes(buffer: Any, start: int, size: int) -> Tensor:
    return torch.frombuffer(buffer, dtype=torch.uint8, offset=start, count=size)


def view_bytes(
    memory: Tensor,
    dtype: torch.dtype,
    sizes: tuple[int, ...],
    strides: tuple[int, ...],
    offset: int,
    flags: int,
) -> Tensor:
    """A tensor in `memory` that shares its version counter, and is no autograd view."""
    spare = memory.numel() % dtype.itemsize
    if memory.numel() < dtype.itemsize:
        elements = memory.new_empty(0, dtype=dtype)
    else:
        elements = (memory[:-spare] if spare else memory).view(dtype)
    tensor = elements.as_strided(sizes, strides, offset).detach()
    if flags & _C.TENSOR_CONJUGATE:
        _torch.set_conjugate(tensor, True)
    if flags & _C.TENSOR_NEGATIVE:
        _torch.set_negative(tensor, True)
    return tensor


def without_lazy_flags(tensor: Tensor) -> Tensor:
    """The values as they lie in memory, with no conjugation or negation pending."""
    tensor = tensor.detach()
    _torch.set_conjugate(tensor, False)
    _torch.set_negative(tensor, False)
    return tensor


def storage_bytes(tensor: Tensor) -> Tensor:
    """All of a tensor's storage as bytes, sharing its version counter."""
    count = tensor.untyped_storage().nbytes() // tensor.element_size()
    return without_lazy_flags(tensor).as_strided((count,), (1,), 0).view(torch.uint8)


def clear_storage(tensor: Tensor) -> None:
    """Zeros new memory, unseen by any mode: a traced backward may be being traced again."""
    with _torch.unobserved(), _torch.without_function_modes():
        storage_bytes(tensor).zero_()


def pack_block(tensor: Tensor, start: int, run: int, axes: tuple[int, ...]) -> Tensor:
    """A block of a device's storage, packed, and still on the device."""
    sizes = (*axes[-2::-2], run)
    strides = (*axes[::-2], 1)
    return storage_bytes(tensor).as_strided(sizes, strides, start).contiguous()


def allocate_on(device: torch.device, size: int, zeros: int) -> Tensor:
    memory = torch.empty(size, dtype=torch.uint8, device=device)
    if zeros:
        memory[:zeros].zero_()
    return memory


def upload(memory: Tensor, device: torch.device) -> Tensor:
    return memory.to(device)


def sparse_parts(tensor: Tensor) -> SparseParts:
    tensor = tensor.detach()
    if tensor.layout == torch.sparse_coo:
        parts = _torch.sparse_indices(tensor), _torch.sparse_values(tensor)
        return SparseParts(tensor.shape, parts, tensor.is_coalesced())
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        indices = tensor.crow_indices(), tensor.col_indices()
    else:
        indices = tensor.ccol_indices(), tensor.row_indices()
    return SparseParts(tensor.shape, (*indices, tensor.values()), False)


def validate_sparse(tensor: Tensor) -> None:
    """Raises RuntimeError if its indices break torch's invariants."""
    shape, parts, coalesced = sparse_parts(tensor)
    if tensor.layout == torch.sparse_coo:
        torch.ops.aten._validate_sparse_coo_tensor_args(*parts, shape, coalesced)
    else:
        torch.ops.aten._validate_sparse_compressed_tensor_args(*parts, shape, tensor.layout)


def snapshot(tensor: Tensor) -> Tensor:
    """A copy with the same strides."""
    if tensor.layout != torch.strided or tensor.is_contiguous():
        return (tensor.detach() if tensor.requires_grad else tensor).clone()
    try:
        return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor.detach())
    except RuntimeError as error:
        raise GraphError("an op wrote into a tensor whose elements overlap") from error


def value_bytes(tensor: Tensor) -> Tensor:
    """A tensor's values in row-major order, as bytes on its device."""
    if tensor.layout != torch.strided:
        return torch.cat([value_bytes(part) for part in sparse_parts(tensor).parts])
    values = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return values.as_strided((values.numel(),), (1,)).view(torch.uint8)


def without_repeats(*tensors: Tensor) -> list[Tensor]:
    """Views of tensors of one shape, without the repeats that `expand` and `unfold` gave to all."""
    first = tensors[0]
    if not all(each.layout == torch.strided and not each.is_contiguous() for each in tensors):
        return list(tensors)
    sizes: list[int] = []
    steps: list[list[int]] = []  # For each dimension that is kept, its stride in each tensor.
    for dimension in sorted(range(first.dim()), key=first.stride):
        size, step = first.size(dimension), [each.stride(dimension) for each in tensors]
        if size == 1 or not any(step):
            continue
        hop = step[0] // steps[-1][0] if steps and steps[-1][0] else 0
        if hop and hop < sizes[-1] and step == [hop * stride for stride in steps[-1]]:
            sizes[-1] += (size - 1) * hop
        else:
            sizes.append(size)
            steps.append(step)
    return [
        each.detach().as_strided(sizes[::-1], [step[index] for step in reversed(steps)])
        for index, each in enumerate(tensors)
    ]


def have_same_bytes(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors have the same shape, dtype and bits, on whichever devices they are.

    Elements that both repeat, as after `expand`, are compared once.
    """
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    ours, theirs = map(value_bytes, without_repeats(first, second))
    return torch.equal(ours, theirs.to(ours.device))


def fingerprint(tensor: Tensor) -> tuple[object, ...]:
    """A checksum for a tensor that the extension cannot read. It does not wait for the device."""
    if tensor.is_meta:
        return (tensor.shape,)
    data = value_bytes(*without_repeats(tensor))
    whole_words = data.numel() % 4 == 0 and data.storage_offset() % 4 == 0
    words = data.view(torch.int32) if whole_words and data.numel() else data
    version = None if tensor.is_inference() else _torch.version_of(tensor)
    return tensor.shape, version, words.sum(dtype=torch.int32)
