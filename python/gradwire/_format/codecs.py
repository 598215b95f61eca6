"""The codecs' names. zstd.py has one codec, and csrc/codecs the others."""

from gradwire import _C
from gradwire._format import zstd

NAMES_BY_NUMBER = (None, *(name.removesuffix("-planes") for name, _ in _C.CODECS[1:]))
"""The `codec=` argument for each codec number of the format. None is "raw", and "zstd" has two."""

NAMES = tuple(dict.fromkeys(NAMES_BY_NUMBER))

LOSSY = tuple(name for name, is_lossy in _C.CODECS if is_lossy)


def check(codec: object) -> None:
    if codec not in NAMES:
        raise ValueError(f"codec must be one of {', '.join(map(repr, NAMES))}, not {codec!r}")
    if codec == "zstd":
        zstd.library()


def number_of(codec: str | None) -> int:
    return NAMES_BY_NUMBER.index(codec)


def lossless_part(codec: str | None) -> str | None:
    """The codec to use where nothing may be lost."""
    return None if codec in LOSSY else codec
