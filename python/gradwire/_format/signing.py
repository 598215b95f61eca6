"""Signatures: HMAC-SHA256 over every byte of a message that comes before the signature."""

import hmac
import os
from collections.abc import Callable

from gradwire import _C
from gradwire.errors import FormatError

Key = bytes | bytearray | str

_PIECE_SIZE = 1 << 20


def signer(key: Key | None) -> hmac.HMAC | None:
    return None if key is None else _start(key)


def _start(key: Key) -> hmac.HMAC:
    if not isinstance(key, Key):
        raise TypeError(f"key must be bytes or str, not {type(key).__name__}")
    if not key:
        raise ValueError("key must not be empty")
    return hmac.new(key.encode() if isinstance(key, str) else key, digestmod="sha256")


class SignatureCheck:
    """Checks a message that passes by in pieces, without keeping it."""

    def __init__(self, key: Key) -> None:
        self._expected = _start(key)
        self._end = b""

    def update(self, piece: memoryview) -> None:
        held = _C.SIGNATURE_SIZE + _C.CHECKSUM_SIZE
        if len(piece) < held:
            piece = memoryview(self._end + piece)
        else:
            self._expected.update(self._end)
        self._expected.update(piece[:-held])
        self._end = bytes(piece[-held:])

    def finish(self) -> None:
        if not hmac.compare_digest(self._expected.digest(), self._end[: _C.SIGNATURE_SIZE]):
            raise FormatError("the message's signature is wrong: it is damaged, or has another key")


def _check(read: Callable[[int, int], bytes | memoryview], key: Key) -> None:
    """Checks the signature of a message that `read(start, size)` reads.

    `read` gives fewer bytes if the message ends early.
    """
    check, done = SignatureCheck(key), 0
    size, is_signed, _ = _C.read_header(read(0, _C.HEADER_SIZE))
    if not is_signed:
        raise FormatError("the message has no signature, and key= demands one")
    while piece := read(done, min(size - done, _PIECE_SIZE)):
        check.update(memoryview(piece))
        done += len(piece)
    if done < size:
        raise FormatError(f"the message is truncated: {done} of its {size} bytes are here")
    check.finish()


def check_signature(message: memoryview, key: Key) -> None:
    _check(lambda start, size: message[start : start + size], key)


def check_in_file(descriptor: int, position: int, key: Key) -> None:
    """Checks the message that begins at `position` in a regular file, in little memory."""
    _check(lambda start, size: os.pread(descriptor, size, position + start), key)
