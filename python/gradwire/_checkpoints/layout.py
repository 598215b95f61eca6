"""The dict that a checkpoint's message holds. docs/format.md has its keys."""

from collections.abc import Iterator
from typing import Any

from gradwire._format import folders
from gradwire.errors import FormatError

FORMAT = "gradwire.checkpoint"
# A file has the later version only if a reader of the first would misread it.
FIRST_VERSION, VERSION = 1, 2


def is_checkpoint(value: Any) -> bool:
    """Whether this is what `load` returns for a checkpoint."""
    name = value.get("format") if isinstance(value, dict) else None
    return isinstance(name, str) and name == FORMAT


def check_alone(value: Any) -> None:
    """Raises if the user named one file of a checkpoint's folder, and not the folder."""
    if folders.is_part(value):
        raise FormatError("this file is only a part of a checkpoint: name the checkpoint's folder")


def check(value: Any) -> None:
    if not is_checkpoint(value):
        raise FormatError("this gradwire file is not a checkpoint: read it with gw.load")
    if type(version := value.get("version")) is not int or version not in (FIRST_VERSION, VERSION):
        raise FormatError(f"this checkpoint has version {version!r}; upgrade gradwire")


def bulk_of(checkpoint: Any) -> Iterator[tuple[str, dict[str, Any], str]]:
    """The entries that hold nearly all of its bytes: the path of each, its dict and its key."""
    for name, member in checkpoint["members"].items():
        is_module = member["kind"] == "module"
        for key in (
            ("state_dict", "gradients", "attributes") if is_module else ("loose", "attributes_of")
        ):
            if key in member:
                yield f"{name}.{key}", member, key
        for optimizer, insides in member.get("insides", {}).items():
            yield f"{optimizer}.state", insides, "state"
