"""Helpers for the commands that read a message or take a path."""

import argparse
import io
import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gradwire import _C
from gradwire._format import files, folders
from gradwire.errors import Error
from gradwire.limits import DEFAULT_LIMITS

FILE_OR_FOLDER_HELP = "a gradwire file, a checkpoint's folder, or - for standard input"
_PIECE_SIZE = 1 << 24


def user_path(text: str) -> Path:
    """The type of an argument that is a path. A shell leaves the ~ of `--save=~/a` unexpanded."""
    return Path(files.expand(text))


FILE: dict[str, Any] = {"metavar": "FILE", "type": user_path}
"""What `add_argument` takes for an option whose value is a file."""


@contextmanager
def reporting_bad_values() -> Iterator[None]:
    """gradwire refuses a bad address, name or option with a ValueError. It becomes one line."""
    try:
        yield
    except ValueError as error:
        raise Error(str(error)) from error


def source_of(path: str) -> Any:
    """What `load` takes for this path, in which - stands for standard input."""
    return sys.stdin.buffer if path == "-" else path


def key_from_environment() -> bytes | None:
    key = os.environb.get(b"GRADWIRE_KEY")
    if key == b"":
        raise Error("GRADWIRE_KEY is empty: give it the key, or unset it to check no signature")
    return key


def refuse_overwriting(
    arguments: argparse.Namespace, output: Path | None, paths: list[str]
) -> None:
    inputs = [path for path in paths if path != "-" and os.path.exists(path)]
    if output is not None and output.exists() and any(map(output.samefile, inputs)):
        arguments.usage_error("the output is the file itself")


def checkpoint_folder(path: str) -> str | None:
    """The folder that a path stands for, if it is to be read as a checkpoint of several ranks."""
    if path == "-":
        return None
    return path if os.path.isdir(path) else folders.folder_of(path)


class Source(io.FileIO):
    """A file that remembers its message's header, and tells its listeners what is read from it."""

    def __init__(self, path: str) -> None:
        super().__init__(sys.stdin.fileno() if path == "-" else path, closefd=path != "-")
        status = os.fstat(self.fileno())
        self.size = status.st_size if stat.S_ISREG(status.st_mode) else -1
        self.header = b""
        self.listeners: dict[str, Callable[[memoryview], object]] = {}

    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer[:_PIECE_SIZE]) or 0
        self.header += buffer[: min(count, _C.HEADER_SIZE - len(self.header))]
        for listener in self.listeners.values():
            listener(buffer[:count])
        return count

    def read_metadata(self) -> _C.Message:
        """Reads the metadata of the message that begins at the file's position."""
        self.header = b""
        return _C.Message(self, DEFAULT_LIMITS)
