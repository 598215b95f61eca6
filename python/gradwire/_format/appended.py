"""Finds the messages of a file to which several were appended. This needs no torch."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from gradwire import _C
from gradwire.errors import FormatError

_MAGIC_SIZE = 8


@contextmanager
def naming_errors(number: int, start: int) -> Iterator[None]:
    """Adds to a FormatError which message it is about, unless that is number 1."""
    try:
        yield
    except FormatError as error:
        if number == 1:
            raise
        raise FormatError(f"message {number}, at byte {start}: {error}") from None


def find_messages(descriptor: int, size: int) -> tuple[list[int], int, str | None]:
    """Where the whole messages in the first `size` bytes of a regular file begin and end.

    The last result is None, or reports a last message that is cut short, as a writer that is
    killed leaves it. A file must have one whole message.
    """
    first = os.pread(descriptor, _C.HEADER_SIZE, 0)
    starts, end = [0], _C.read_header(first).size
    if end > size:
        raise FormatError(f"the message is truncated: {size} of its {end} bytes are here")
    while end < size:
        header = os.pread(descriptor, _C.HEADER_SIZE, end)
        if len(header) < _C.HEADER_SIZE and first.startswith(header[:_MAGIC_SIZE]):
            break
        try:
            following = end + _C.read_header(header).size
        except FormatError as error:
            raise FormatError(
                f"message {len(starts) + 1}, at byte {end}: {error}. To keep the messages before "
                f"it, truncate the file to {end} bytes, or to {starts[-1]} if a killed writer cut "
                "the last of them short and more was appended"
            ) from None
        if following > size:
            break
        starts.append(end)
        end = following
    truncation = (
        f"message {len(starts) + 1} is truncated, so its {size - end} bytes are left out. The "
        f"messages before it are whole; to append more, first truncate the file to {end} bytes"
    )
    return starts, end, truncation if end < size else None
