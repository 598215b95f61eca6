"""The codecs' names, and zstd, which the extension calls. The others are in csrc/codecs."""

from contextlib import closing
from types import ModuleType

from gradwire import _C
from gradwire.errors import Error, FormatError

NAMES = (None, *_C.CODEC_NAMES[1:])
"""By their numbers in the format. The first is "raw", which users ask for with None."""

LOSSY = _C.LOSSY_CODECS

# Higher levels gain little on floating-point data, at several times the cost.
_ZSTD_LEVEL = 1
_ZSTD_LARGEST_WINDOW = 8 << 20


def _zstandard() -> ModuleType:
    try:
        import zstandard
    except ImportError as missing:
        raise Error(
            'the "zstd" codec needs the zstandard package: pip install zstandard'
        ) from missing
    return zstandard


def check(codec: object) -> None:
    if codec not in NAMES:
        raise ValueError(f"codec must be one of {', '.join(map(repr, NAMES))}, not {codec!r}")
    if codec == "zstd":
        _zstandard()


def lossless_part(codec: str | None) -> str | None:
    """The codec to use where nothing may be lost."""
    return None if codec in LOSSY else codec


def compress(raw: memoryview) -> bytes:
    frame: bytes = _zstandard().ZstdCompressor(level=_ZSTD_LEVEL).compress(raw)
    return frame


def decompress(stored: memoryview, target: memoryview) -> None:
    """Fills `target`, and decodes at most a byte more, whatever the frame claims to hold."""
    zstandard = _zstandard()
    try:
        decompressor = zstandard.ZstdDecompressor(max_window_size=_ZSTD_LARGEST_WINDOW)
        # The reader's own __exit__ leaks a reference.
        with closing(decompressor.stream_reader(stored, read_across_frames=True)) as reader:
            filled = 0
            while filled < len(target) and (size := reader.readinto(target[filled:])):
                filled += size
            fits = filled == len(target) and not reader.read(1)
    except zstandard.ZstdError as error:
        raise FormatError(f"malformed message: a zstd block is not valid: {error}") from error
    if not fits:
        raise FormatError(f"malformed message: a zstd block does not hold {len(target)} bytes")
