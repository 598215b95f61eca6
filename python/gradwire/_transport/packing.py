"""Takes a message's device tensors out into one run of device memory, and puts them back.

The message still describes them, so strides and shared memory arrive as on any other path.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from gradwire import _C, _torch
from gradwire._transport import frames
from gradwire.errors import FormatError

_ALIGNMENT = 16


def take_out(device: torch.device, taken: dict[int, Tensor], encoder: _C.Encoder) -> None:
    """Leaves the values of the tensors on `device` out of a message, and puts those in `taken`."""
    for row, tensor in encoder.tensors(0).items():
        fits = tensor.device == device and tensor.layout == torch.strided
        if fits and tensor.numel() and len(taken) < frames.MOST_ROWS:
            encoder.leave_out(row)
            taken[row] = tensor


def _distinct(tensor: Tensor) -> Tensor:
    """Without the repeats of expanded dimensions."""
    sizes = [size if step else 1 for size, step in zip(tensor.shape, tensor.stride(), strict=True)]
    return tensor.detach().as_strided(sizes, tensor.stride())


def _padded(size: int) -> int:
    return size + -size % _ALIGNMENT


def _places(memory: Tensor, tensors: list[Tensor]) -> Iterable[tuple[Tensor, Tensor]]:
    pieces = memory.split([_padded(tensor.nbytes) for tensor in tensors])
    for piece, tensor in zip(pieces, tensors, strict=True):
        yield piece[: tensor.nbytes].view(tensor.dtype).view(tensor.shape), tensor


def pack(tensors: Iterable[Tensor]) -> Tensor:
    """A copy, which lets the caller change its tensors while this is on its way."""
    with _torch.unobserved():
        parts = [_distinct(tensor) for tensor in tensors]
        size = sum(_padded(part.nbytes) for part in parts)
        memory = torch.zeros(size, dtype=torch.uint8, device=parts[0].device)
        for place, part in _places(memory, parts):
            place.copy_(part)
    return memory


def unpack(memory: Tensor, rows: list[int], tensors: list[Any]) -> None:
    if not all(row < len(tensors) and isinstance(tensors[row], Tensor) for row in rows):
        raise FormatError("the device memory is for tensors that the message lacks")
    parts = [_distinct(tensors[row]) for row in rows]
    if sum(_padded(part.nbytes) for part in parts) != len(memory):
        raise FormatError("the device memory has another size than its tensors")
    for place, part in _places(memory, parts):
        part.copy_(place)
    if memory.is_cuda:
        # It came from another stream's pool, which may hand it out as soon as it is freed.
        memory.record_stream(torch.cuda.current_stream(memory.device))
