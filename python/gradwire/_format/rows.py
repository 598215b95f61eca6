"""Reads rows of one tensor of a message in a file, for `gw.open`."""

import math
from functools import cached_property, partial
from typing import IO

import torch
from torch import Tensor

from gradwire import _C
from gradwire._format import ranges, tables
from gradwire.errors import FormatError

# Gaps are read along with the values, which saves system calls, unless the whole would be more than
# this many times the values, and this many bytes beyond that.
_WIDE_RATIO, _WIDE_BYTES = 4, 1 << 15


class StoredRows:
    """A strided tensor with a first dimension, in a message that has been located in its file."""

    def __init__(
        self,
        file: IO[bytes],
        message: _C.Message,
        sent: tables.TensorRow,
        last_piece: ranges.LastPiece,
    ) -> None:
        self._sent, self._last_piece = sent, last_piece
        self._read_data = partial(message.read_data, file)
        self._block_rows = message.storage(sent.storage).blocks
        if not self._block_rows and 0 not in sent.sizes:
            raise FormatError("a tensor has no values, as on the meta device")

    @cached_property
    def _blocks(self) -> list[ranges.Block]:
        return [ranges.Block(row, self._read_data, self._last_piece) for row in self._block_rows]

    @cached_property
    def _is_one_run(self) -> bool:
        """Whether the tensor is contiguous, and lies within a single block that has no gaps."""
        sent, block = self._sent, self._block_rows[0]
        width, sizes = getattr(torch, sent.dtype).itemsize, sent.sizes
        start = sent.offset * width - block.offset
        is_covered = 0 <= start <= block.size - math.prod(sizes) * width
        is_contiguous = all(
            sizes[at] == 1 or step == math.prod(sizes[at + 1 :])
            for at, step in enumerate(sent.strides)
        )
        return len(self._block_rows) == 1 and not block.axes and is_covered and is_contiguous

    @cached_property
    def _plain_rows(self) -> range | None:
        """Each row's position in the message's data, if the tensor lies there as it is."""
        sent, block = self._sent, self._block_rows[0]
        if block.codec or not self._is_one_run:
            return None
        width = getattr(torch, sent.dtype).itemsize
        start = block.position + sent.offset * width - block.offset
        return range(start, block.position + block.size, math.prod(sent.sizes[1:]) * width)

    def read(self, first: int, count: int, target: Tensor, place: int) -> None:
        """Reads `count` rows that are not empty into a contiguous tensor, from row `place` on."""
        if (plain := self._plain_rows) is not None:
            return self._read_data(plain[first], target, place * plain.step, count * plain.step)
        sent = self._sent
        offset = sent.offset + first * sent.strides[0]
        if not self._is_one_run:
            return self._gather(offset, target.view(-1, *sent.sizes[1:])[place : place + count])
        row_size = math.prod(sent.sizes[1:]) * target.itemsize
        memory = _C.memory_of(target)[place * row_size :][: count * row_size]
        self._blocks[0].copy_to(memory, offset * target.itemsize)

    def _gather(self, offset: int, target: Tensor) -> None:
        """Fills `target` with the elements that begin at an offset in the storage."""
        sizes, strides = target.shape, self._sent.strides
        reach = sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
        extent = (reach + 1) * target.itemsize
        if extent > _WIDE_RATIO * target.nbytes + _WIDE_BYTES:
            axis = max(range(len(sizes)), key=lambda at: strides[at] if sizes[at] > 1 else 0)
            for index in range(sizes[axis]):
                self._gather(offset + index * strides[axis], target.narrow(axis, index, 1))
            return
        spread = ranges.new_buffer(extent)
        for block in self._blocks:
            block.copy_to(spread, offset * target.itemsize)
        target.copy_(torch.frombuffer(spread, dtype=target.dtype).as_strided(sizes, strides))
