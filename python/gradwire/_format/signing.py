"""Signatures: HMAC-SHA256 over every byte of a message that comes before the signature."""

import hmac
import os

from gradwire import _C
from gradwire.errors import FormatError

Key = bytes | bytearray | str

_UNSIGNED = "the message has no signature, and key= demands one"
_PIECE_SIZE = 1 << 20


def signer(key: Key | None) -> hmac.HMAC | None:
    return None if key is None else _start(key)


def _start(key: Key) -> hmac.HMAC:
    if not isinstance(key, Key):
        raise TypeError(f"key must be bytes or str, not {type(key).__name__}")
    if not key:
        raise ValueError("key must not be empty")
    return hmac.new(key.encode() if isinstance(key, str) else key, digestmod="sha256")


def check_signature(message: memoryview, key: Key) -> None:
    expected = _start(key)
    size, is_signed, _ = _C.read_header(message)
    if not is_signed:
        raise FormatError(_UNSIGNED)
    if len(message) < size:
        raise FormatError(f"the message is truncated: {len(message)} of its {size} bytes are here")
    end = size - _C.CHECKSUM_SIZE
    expected.update(message[: end - _C.SIGNATURE_SIZE])
    _compare(expected, message[end - _C.SIGNATURE_SIZE : end])


def _compare(expected: hmac.HMAC, signature: bytes | memoryview) -> None:
    if not hmac.compare_digest(expected.digest(), signature):
        raise FormatError("the message's signature is wrong: it is damaged, or has another key")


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
        _compare(self._expected, self._end[: _C.SIGNATURE_SIZE])


def check_in_file(descriptor: int, start: int, key: Key) -> None:
    """Checks the message that begins at `start` in a regular file, in little memory."""
    check = SignatureCheck(key)
    size, is_signed, _ = _C.read_header(os.pread(descriptor, _C.HEADER_SIZE, start))
    if not is_signed:
        raise FormatError(_UNSIGNED)
    end = start + size
    while piece := os.pread(descriptor, min(end - start, _PIECE_SIZE), start):
        check.update(memoryview(piece))
        start += len(piece)
    check.finish()
