"""Reads any range of a storage from a message in a file, and little else of the file.

A storage is zeros, overwritten by its blocks. A coded block is decoded a piece at a time. The
extension reads the stored bytes, and verifies each chunk that they lie in on its first use.
"""

import bisect
import itertools
import math
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from gradwire import _C
from gradwire._contract import BlockRow
from gradwire._format import zstd
from gradwire.errors import FormatError

ReadData = Callable[[int, Tensor, int, int], None]
"""`_C.Message.read_data`, for one message and its file."""

LastPiece = dict[tuple[int, int], memoryview]
"""The piece that was decoded last, for rows that are read in order. Several blocks share one."""

Axes = list[tuple[int, int]]
"""How often a block's run of bytes repeats and at what distance, with the slowest axis first."""

# The size of a piece, for the codecs that are written in C.
_PIECE_RUNS = 64
_PIECE_ELEMENTS = _PIECE_RUNS * _C.RUN_ALIGNMENT


def new_buffer(size: int) -> memoryview:
    return memoryview(bytearray(size))


def _as_tensor(buffer: memoryview) -> Tensor:
    return torch.frombuffer(buffer, dtype=torch.uint8)


class Block:
    """One block of a storage."""

    def __init__(self, row: BlockRow, read_data: ReadData, last_piece: LastPiece) -> None:
        self._row, self._read_data, self._last_piece = row, read_data, last_piece
        self._codec = _C.CODEC_NAMES[row.codec]
        self._plane_width = row.width if self._codec == "zstd-planes" else 0
        self._axes = list(zip(row.axes[-2::-2], row.axes[::-2], strict=True))
        # If its axes interleaved, finding the runs in a range could take a look at every run.
        if any(x[1] < self._extent(self._axes[at + 1 :]) for at, x in enumerate(self._axes)):
            raise FormatError(
                "the rows of this view interleave in the file; read it with gw.load, or save "
                "contiguous() of it"
            )

    def copy_to(self, target: memoryview, start: int) -> None:
        """Copies the block's bytes into `target`, which stands for the storage from `start` on."""
        self._copy_runs(target, self._axes, self._row.offset - start, 0)

    def _extent(self, axes: Axes) -> int:
        return self._row.run + sum((count - 1) * stride for count, stride in axes)

    def _copy_runs(self, target: memoryview, axes: Axes, place: int, offset: int) -> None:
        """Copies the runs along `axes`, as far as they lie inside `target`.

        The first run belongs at `place` in the target, and is at `offset` in the decoded block.
        """
        start, end = max(place, 0), min(place + self._extent(axes), len(target))
        if start >= end:
            return
        if not axes:
            return self._read_decoded(offset + start - place, target[start:end])
        sizes = [*(count for count, _ in axes), self._row.run]
        if end - start == self._extent(axes):
            self._read_decoded(offset, packed := new_buffer(math.prod(sizes)))
            strides = [*(stride for _, stride in axes), 1]
            spread = _as_tensor(target).as_strided(sizes, strides, place)
            spread.copy_(_as_tensor(packed).view(sizes))
            return
        # Only some of the runs are inside, so each half of the slowest axis is tried by itself.
        (count, stride), *inner = axes
        for first, last in itertools.pairwise((0, count // 2, count)):
            half = [(last - first, stride), *inner] if last - first > 1 else inner
            skipped = first * math.prod(sizes[1:])
            self._copy_runs(target, half, place + first * stride, offset + skipped)

    def _read_decoded(self, offset: int, target: memoryview) -> None:
        if self._codec == "raw":
            return self._read_into(offset, target)
        while target:
            index = bisect.bisect_right(self._boundaries, offset, key=lambda pair: pair[0]) - 1
            if (piece := self._last_piece.get((id(self), index))) is None:
                piece = self._decode_piece(index)
                self._last_piece.clear()
                self._last_piece[id(self), index] = piece
            wanted = piece[offset - self._boundaries[index][0] :][: len(target)]
            target[: len(wanted)] = wanted
            offset, target = offset + len(wanted), target[len(wanted) :]

    def _read_stored(self, start: int, end: int) -> memoryview:
        """The stored bytes in a range, or as many of them as come before the block's end."""
        stored = new_buffer(min(end, self._row.stored_size) - start)
        if stored:
            self._read_into(start, stored)
        return stored

    def _read_into(self, start: int, target: memoryview) -> None:
        self._read_data(self._row.position + start, _as_tensor(target), 0, len(target))

    def _mask_size(self, size: int) -> int:
        """How many bytes of a sparse block's mask, with padding, stand for `size` decoded ones."""
        return -(-size // (self._row.width * 8 * _C.MASK_ALIGNMENT)) * _C.MASK_ALIGNMENT

    def _read_mask(self, start: int, end: int) -> memoryview:
        return self._read_stored(self._mask_size(start), self._mask_size(end))

    @cached_property
    def _boundaries(self) -> list[tuple[int, int]]:
        """Where each piece begins in the decoded and in the stored bytes, and then the ends."""
        row = self._row
        if self._codec.startswith("zstd"):
            starts = zstd.find_pieces(
                self._read_stored, row.size, row.stored_size, self._plane_width
            )
            return [*starts, (row.size, row.stored_size)]
        decoded = [*range(0, row.size, _PIECE_ELEMENTS * row.width), row.size]
        if self._codec == "sparse":
            masks = itertools.starmap(self._read_mask, itertools.pairwise(decoded))
            sizes = (int.from_bytes(mask).bit_count() * row.width for mask in masks)
            stored = list(itertools.accumulate(sizes, initial=self._mask_size(row.size)))
            if stored[-1] != row.stored_size:
                raise FormatError(
                    "malformed message: a sparse block's mask does not match its values"
                )
        else:
            stored = [*range(0, row.stored_size, _PIECE_RUNS * row.coded_run), row.stored_size]
        return list(zip(decoded, stored, strict=True))

    def _decode_piece(self, index: int) -> memoryview:
        (start, stored_start), (end, stored_end) = self._boundaries[index : index + 2]
        stored, piece = self._read_stored(stored_start, stored_end), new_buffer(end - start)
        if self._codec.startswith("zstd"):
            zstd.decompress(stored, piece, self._plane_width)
        else:
            # With its part of the mask, a piece has the form of a whole block.
            mask = self._read_mask(start, end) if self._codec == "sparse" else b""
            _C.decode_block(piece, b"".join((mask, stored)), self._row.codec, self._row.dtype)
        return piece
