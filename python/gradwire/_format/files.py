"""Paths, file objects and buffers as the sources and targets of messages. This needs no torch."""

import errno
import fcntl
import glob
import io
import mmap
import os
import stat
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from gradwire import _C
from gradwire._format import signing
from gradwire.errors import EndOfStream
from gradwire.limits import DEFAULT_LIMITS, Limits, check_limit, checked

Path = str | bytes | os.PathLike[str]
File = Path | IO[bytes]

_PIECE_SIZE = 1 << 24
_TEMPORARY = ".gradwire-"
_STALE_SECONDS = 600
_FOLDER_ADVICE = (
    "This is a folder, not a message. Restore a checkpoint's folder with gw.load_checkpoint, or "
    "make one file of its weights with `gradwire convert FOLDER model.gw`"
)
_MOUNT_ADVICE = (
    "Saving to a path replaces it atomically, which needs rename and chmod, and this file system "
    "refuses one of them. Save to a local disk and copy the result, or write in place with "
    "`with open(path, 'wb') as file: gw.save(obj, file)`"
)
_NOT_A_PATH = "loads takes a message's bytes; to read a path, use load"
# What a file system answers if it has no way to sync.
_CANNOT_SYNC = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP)


def expand(path: Path) -> str:
    return os.path.expanduser(os.fsdecode(path))


def is_path(file: Any, method: str) -> bool:
    if isinstance(file, str | bytes | os.PathLike):
        return True
    if isinstance(file, io.TextIOBase) or not hasattr(file, method):
        raise TypeError(f"expected a path or a file opened in binary mode, not {file!r}")
    return False


def refuse_read_only(path: Path) -> None:
    """Raises PermissionError for a read-only file.

    A rename needs permission only for the folder, and so would replace a protected file.
    """
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError:
        return
    if not (mode & 0o222 and os.access(path, os.W_OK, effective_ids=True)):
        raise PermissionError(errno.EACCES, "The file is read-only", os.fsdecode(path))


def _sync(descriptor: int) -> None:
    if hasattr(fcntl, "F_FULLFSYNC"):
        # On macOS, fsync leaves the bytes in the drive's cache. Some file systems have only that.
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise


def sync_folder(folder: str) -> None:
    # A folder can take new files and yet be closed to reading.
    with suppress(PermissionError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            _sync(descriptor)
        finally:
            os.close(descriptor)


def _clear_leftovers(folder: str, own_prefix: str) -> None:
    """Removes the temporary files of writers that were killed.

    A running writer holds a lock on its file. But an empty file may not be locked yet, and another
    host's lock may not be visible here, so those files are removed only once they are old.
    """
    for path in glob.glob(f"{_TEMPORARY}*.tmp", root_dir=folder):
        with suppress(OSError), open(os.path.join(folder, path), "r+b") as file:
            status = os.fstat(file.fileno())
            is_stale = time.time() - status.st_mtime > _STALE_SECONDS
            if is_stale or (status.st_size and path.startswith(own_prefix)):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                os.unlink(file.name)


@contextmanager
def _advising_on_mounts(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, f"{error.strerror}. {_MOUNT_ADVICE}", path) from error


@contextmanager
def _temporary_for(path: str, clears_leftovers: bool) -> Iterator[tuple[IO[bytes], str]]:
    """A new file beside the path's target, with that one's permissions, and its name.

    The file is removed unless the block renames it. An error names `path`, and not this file.
    """
    refuse_read_only(path)
    folder = os.path.dirname(os.path.realpath(path))
    prefix = f"{_TEMPORARY}{zlib.crc32(os.fsencode(os.uname().nodename)):08x}-"
    names = [os.path.join(folder, f"{prefix}{os.urandom(8).hex()}.tmp") for _ in range(2)]
    if clears_leftovers:
        _clear_leftovers(folder, prefix)
    try:
        with open(names[0], "xb", buffering=0) as file:
            with suppress(OSError):  # Where there are no locks, nothing is cleared.
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            with _advising_on_mounts(path):
                with suppress(FileNotFoundError):
                    os.fchmod(file.fileno(), stat.S_IMODE(os.stat(path).st_mode))
                os.rename(*names)  # A mount that cannot rename fails before anything is written.
            yield file, names[1]
    except OSError as error:
        if error.errno is None or error.filename not in (None, *names):
            raise
        raise OSError(error.errno, error.strerror, path) from error
    finally:
        for name in names:
            with suppress(OSError):
                os.unlink(name)


def check_writable(path: Path) -> None:
    """Raises now what saving to a regular file at this path would."""
    with _temporary_for(expand(path), clears_leftovers=False):
        pass


@contextmanager
def replacing(path: Path, *, durable: bool = False) -> Iterator[IO[bytes]]:
    """A file that takes the path's place only once the block has written all of it.

    If it replaces an older file, it is synced to the disk before the rename. Otherwise a power cut
    could keep the rename and lose the bytes. With `durable`, it is always synced, and the temporary
    files of killed writers are removed.
    """
    path = expand(path)
    if not os.path.basename(path) or (os.path.exists(path) and not os.path.isfile(path)):
        # A pipe or a device cannot be replaced, and holds nothing to lose. A folder fails here.
        with open(path, "wb", buffering=0) as file:
            yield file
        return
    target = os.path.realpath(path)
    with _temporary_for(path, clears_leftovers=durable) as (opened, temporary):
        yield opened
        if syncs := durable or os.path.exists(target):
            _sync(opened.fileno())
        with _advising_on_mounts(path):  # Some can rename, but not over another file.
            os.replace(temporary, target)
    if syncs:
        sync_folder(os.path.dirname(target))


@contextmanager
def writing(file: File, *, durable: bool = False) -> Iterator[Any]:
    if is_path(file, "write"):
        with replacing(file, durable=durable) as opened:  # type: ignore[arg-type]
            yield opened
    else:
        yield file


def writable_view(data: Any) -> memoryview:
    """A writable view of a buffer. While it lives, `data` cannot be resized or closed."""
    if isinstance(data, str | os.PathLike):
        raise TypeError(_NOT_A_PATH)
    view = memoryview(data)
    if view.readonly or not view.c_contiguous:
        raise TypeError(
            "with copy=False the tensors stay in the buffer, which must be writable and "
            f"contiguous, and this {type(data).__name__} is not: receive into a bytearray, or "
            "leave copy=False out"
        )
    return view


def from_buffer(data: Any, key: signing.Key | None, limits: Limits | None) -> _C.Message:
    if type(data) is not bytes:
        if isinstance(data, str | os.PathLike):
            raise TypeError(_NOT_A_PATH)
        view = memoryview(data)
        data = view.cast("B") if view.c_contiguous and view.nbytes else view.tobytes()
    if key is not None:
        signing.check_signature(memoryview(data), key)
    return _C.Message(data, DEFAULT_LIMITS if limits is None else checked(limits))


class _ReadInto:
    """Adds `readinto` to a file object that has only `read`."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def seek(self, offset: int, whence: int) -> int:
        return self._file.seek(offset, whence)

    def readinto(self, buffer: memoryview) -> int:
        data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def _read_up_to(file: IO[bytes], data: bytearray, size: int) -> None:
    while len(data) < size:
        piece: bytes | None = file.read(min(size - len(data), _PIECE_SIZE))
        if piece is None:
            raise BlockingIOError("the file is non-blocking, and is not ready")
        if not piece:
            return
        data += piece


def _read_whole(file: IO[bytes], limits: Limits, to_end: bool) -> bytearray:
    """Reads a whole message into memory, so that its signature is checked before any decoding."""
    data = bytearray()
    _read_up_to(file, data, _C.HEADER_SIZE)
    if not data:
        raise EndOfStream
    size = _C.read_header(data).size
    check_limit(limits, "message_bytes", size)
    _read_up_to(file, data, size + to_end)
    return data


def _map(file: IO[bytes]) -> mmap.mmap | bytes:
    try:
        status = os.fstat(file.fileno())
    except (AttributeError, io.UnsupportedOperation):
        status = None
    if status is None or not stat.S_ISREG(status.st_mode) or file.tell() != 0:
        raise ValueError("mmap=True needs a regular file that holds just the message")
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) if status.st_size else b""


def verify(file: IO[bytes], key: signing.Key | None, limits: Limits) -> None:
    """Checks every byte of a regular file, from its start, in little memory."""
    if key is not None:
        signing.check_in_file(file.fileno(), 0, key)
    _C.Message(file, limits, os.fstat(file.fileno()).st_size).verify()  # type: ignore[arg-type]


def _open(
    file: Any, size: int, mapped: bool, key: signing.Key | None, limits: Limits
) -> _C.Message:
    if mapped:
        return from_buffer(_map(file), key, limits)
    if key is not None:
        return from_buffer(_read_whole(file, limits, to_end=size >= 0), key, limits)
    return _C.Message(file if hasattr(file, "readinto") else _ReadInto(file), limits, size)


@contextmanager
def reading(
    file: File,
    *,
    mapped: bool = False,
    key: signing.Key | None = None,
    limits: Limits | None = None,
) -> Iterator[_C.Message]:
    """The message in a path, or the next one in a file object. Its data is yet to be read."""
    limits = checked(limits)
    if isinstance(file, bytes) and b"\0" in file:
        raise TypeError("load takes a path or a file; to read a message's bytes, use loads")
    if not is_path(file, "read"):
        yield _open(file, -1, mapped, key, limits)
        return
    if os.path.isdir(path := expand(file)):  # type: ignore[arg-type]
        raise IsADirectoryError(errno.EISDIR, _FOLDER_ADVICE, path)
    with open(path, "rb", buffering=0) as opened:
        status = os.fstat(opened.fileno())
        yield _open(
            opened, status.st_size if stat.S_ISREG(status.st_mode) else -1, mapped, key, limits
        )


def can_seek(file: Any) -> bool:
    if is_path(file, "read"):
        return os.path.isfile(expand(file))
    try:
        return bool(file.seekable())
    except AttributeError:  # A member of a tar stream has the method, and fails in it.
        return False


def write_all(file: File, data: bytes, *, durable: bool = False) -> None:
    """Writes all of `data`. A raw file may take only a part of it at each call."""
    with writing(file, durable=durable) as opened:
        left = memoryview(data)
        while left:
            left = left[opened.write(left) or len(left) :]
