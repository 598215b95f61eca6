"""The "zstd" codec, which the extension calls. The zstandard package does the compressing.

A float's exponent compresses well and its fraction hardly at all, so floats are first split into
planes: one for each byte of an element. docs/format.md specifies them.
"""

from collections.abc import Iterator
from contextlib import closing
from types import ModuleType
from typing import Any

from gradwire import _C
from gradwire.errors import Error, FormatError

# Higher levels gain little on floating-point data, at several times the cost.
_LEVEL = 1
_LARGEST_WINDOW = 8 << 20
# A store decodes a whole frame to read any row in it.
_FRAME_SIZE = 1 << 20
# Part of the format. A chunk's planes stay in the cache between zstd and the kernel.
_CHUNK_ELEMENTS = 1 << 16


def library() -> ModuleType:
    try:
        import zstandard
    except ImportError as missing:
        raise Error(
            'the "zstd" codec needs the zstandard package: pip install zstandard'
        ) from missing
    return zstandard


def compress(raw: memoryview, width: int) -> tuple[bytes, bool]:
    """Returns the frames, and whether they hold byte planes.

    `width` is the size of a float, or 0 for other elements.
    """
    whole = library().ZstdCompressor(level=_LEVEL)
    if not width:
        return _in_frames(whole, raw), False
    chunks = list(_chunks(raw, width))
    writer = _PlaneWriter(len(chunks[0]), width)
    frames = [writer.frames(chunk) for chunk in chunks]
    size = sum(len(frame) for each in frames for frame in each)
    # Planes hide the repeats of whole values, as in a table or in weights that were quantised.
    # One chunk shows if there are any.
    middle = (len(chunks) - 1) // 2
    sample = whole.compress(chunks[middle])
    if len(sample) < max(sum(map(len, frames[middle])), len(chunks[middle]) // 4):
        unsplit = sample if len(chunks) == 1 else _in_frames(whole, raw)
        if len(unsplit) <= size:
            return unsplit, False
    return b"".join(frame for each in frames for frame in each), True


def _in_frames(compressor: Any, raw: memoryview) -> bytes:
    starts = range(0, len(raw), _FRAME_SIZE)
    return b"".join(compressor.compress(raw[start : start + _FRAME_SIZE]) for start in starts)


class _PlaneWriter:
    def __init__(self, chunk_size: int, width: int) -> None:
        zstandard = library()
        # Short matches in a plane are chance, and cost more than Huffman codes for the same bytes.
        # A tiny table of long ones finds little but runs.
        parameters = zstandard.ZstdCompressionParameters.from_level(
            _LEVEL, source_size=_CHUNK_ELEMENTS, hash_log=6, min_match=7
        )
        self._compressor = zstandard.ZstdCompressor(compression_params=parameters)
        self._scratch = memoryview(bytearray(chunk_size))
        self._width = width

    def frames(self, chunk: memoryview) -> list[bytes]:
        """Compresses each plane as one frame, so that it gets its own Huffman table."""
        planes, count = self._scratch[: len(chunk)], len(chunk) // self._width
        _C.split_planes(planes, chunk, self._width)
        return [
            self._compressor.compress(planes[start : start + count])
            for start in range(0, len(planes), count)
        ]


def _chunks(elements: memoryview, width: int) -> Iterator[memoryview]:
    size = _CHUNK_ELEMENTS * width
    return (elements[start : start + size] for start in range(0, len(elements), size))


def decompress(stored: memoryview, target: memoryview, width: int) -> None:
    """Fills `target`, and decodes at most a byte more, whatever the frames claim to hold.

    `width` is the size of an element if the frames hold planes, and otherwise 0.
    """
    zstandard = library()
    try:
        decompressor = zstandard.ZstdDecompressor(max_window_size=_LARGEST_WINDOW)
        # The reader's own __exit__ leaks a reference.
        with closing(decompressor.stream_reader(stored, read_across_frames=True)) as reader:
            is_full = _fill_from_planes(reader, target, width) if width else _fill(reader, target)
            fits = is_full and not reader.read(1)
    except zstandard.ZstdError as error:
        raise FormatError(f"malformed message: a zstd block is not valid: {error}") from error
    if not fits:
        raise FormatError(f"malformed message: a zstd block does not hold {len(target)} bytes")


def _fill(reader: Any, target: memoryview) -> bool:
    filled = 0
    while filled < len(target) and (size := reader.readinto(target[filled:])):
        filled += size
    return filled == len(target)


def _fill_from_planes(reader: Any, target: memoryview, width: int) -> bool:
    scratch = memoryview(bytearray(min(len(target), _CHUNK_ELEMENTS * width)))
    for chunk in _chunks(target, width):
        planes = scratch[: len(chunk)]
        if not _fill(reader, planes):
            return False
        _C.join_planes(chunk, planes, width)
    return True
