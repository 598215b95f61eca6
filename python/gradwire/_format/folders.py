"""The files of a checkpoint's folder, which docs/format.md describes. This needs no torch."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from gradwire._format import files
from gradwire._format.inspection import listings
from gradwire.errors import Error, FormatError

FORMAT = "gradwire.checkpoint_folder"
VERSION = 1
MANIFEST = "checkpoint.gw"
SAVE_NAME = re.compile(r"save-[0-9a-f]{16}")


class RankFiles(NamedTuple):
    description: str
    data: str


class Manifest(NamedTuple):
    folder: str
    save: str
    """The name of the subfolder that holds the last complete save."""
    ranks: int

    def files_of(self, rank: int) -> RankFiles:
        start = os.path.join(self.folder, self.save)
        return RankFiles(f"{start}/rank-{rank}.gw", f"{start}/data-{rank}.gw")

    def check_label(self, content: Any, rank: int, path: str) -> None:
        """Raises if a file belongs to another save or rank, as one that was copied here does."""
        label = (content.get("save"), content.get("writer")) if isinstance(content, dict) else None
        is_data = path == self.files_of(rank).data
        if label != (self.save, rank) or ("pieces" in content) != is_data:
            raise FormatError(f"{path} belongs to another save, another rank or another name")


@contextmanager
def reading_checkpoint(*errors: type[Exception]) -> Iterator[None]:
    """Turns a missing entry or attribute, and any of `errors`, into a FormatError.

    The structure of a checkpoint's content is not checked before it is read.
    """
    caught: tuple[type[Exception], ...] = (AttributeError, LookupError, *errors)
    try:
        yield
    except caught as error:
        raise FormatError(f"the checkpoint is malformed: {error!r}") from error


def new_save_name() -> str:
    return f"save-{os.urandom(8).hex()}"


def path_in(name: str) -> str:
    """The path in a stored tensor's name, without the dtype and the rest that follow it."""
    return name.rpartition(" torch.")[0]


def is_manifest(content: Any) -> bool:
    name = content.get("format") if isinstance(content, dict) else None
    return isinstance(name, str) and name == FORMAT


def is_part(content: Any) -> bool:
    """Whether it is the content of one of a folder's files, none of which is of use alone."""
    save = content.get("save") if isinstance(content, dict) else None
    is_labeled = isinstance(save, str) and SAVE_NAME.fullmatch(save) is not None
    return is_labeled and ("writer" in content or is_manifest(content))


def manifest_path(folder: str) -> str:
    path = os.path.join(folder, MANIFEST)
    if os.path.exists(path):
        return path
    if _has_saves(folder):
        raise FormatError(f"{folder} has no {MANIFEST}, so no save there was completed")
    raise _not_a_checkpoint(folder)


def parse_manifest(folder: str, content: Any) -> Manifest:
    if not is_manifest(content):
        raise _not_a_checkpoint(folder)
    version, save, ranks = (content.get(key) for key in ("version", "save", "ranks"))
    if version != VERSION:
        raise FormatError(f"this checkpoint has version {version!r}; upgrade gradwire")
    if not (is_part(content) and type(ranks) is int and ranks > 0):
        raise FormatError("the checkpoint's manifest is malformed")
    return Manifest(folder, save, ranks)


def listing_of(path: str) -> Any:
    """A file's content, from its metadata alone."""
    with files.reading(path) as message:
        return listings.object_of(message)


def folder_of(path: str) -> str | None:
    """The checkpoint's folder, complete or not, if the path names it or its manifest."""
    if os.path.isdir(path):
        is_ours = _has_saves(path) or _holds_manifest(os.path.join(path, MANIFEST))
        return path if is_ours else None
    if os.path.basename(path) == MANIFEST and _holds_manifest(path):
        return os.path.dirname(path) or os.curdir
    return None


def _has_saves(folder: str) -> bool:
    return any(map(SAVE_NAME.fullmatch, os.listdir(folder)))


def _holds_manifest(path: str) -> bool:
    try:
        return os.path.isfile(path) and is_manifest(listing_of(path))
    except (Error, OSError):
        return False


def _not_a_checkpoint(folder: str) -> FormatError:
    return FormatError(
        f"{folder} is not a folder that save_checkpoint wrote with group=. If it holds weights in "
        "another format, make a gradwire file of them with `gradwire convert FOLDER model.gw`"
    )
