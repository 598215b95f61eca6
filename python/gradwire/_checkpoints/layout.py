"""The dict that a checkpoint's message holds. docs/format.md has its keys."""

from collections.abc import Iterator
from typing import Any

from gradwire._format import folders
from gradwire.errors import FormatError

FORMAT = "gradwire.checkpoint"
# A file has the later version only if a reader of the first would misread it.
FIRST_VERSION, VERSION = 1, 2

_MODULE_BULK = "state_dict", "gradients", "attributes"
_OPTIMIZER_BULK = "loose", "attributes_of"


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
        keys = _MODULE_BULK if member["kind"] == "module" else _OPTIMIZER_BULK
        yield from ((f"{name}.{key}", member, key) for key in keys if key in member)
        for optimizer, insides in member.get("insides", {}).items():
            yield f"{optimizer}.state", insides, "state"


def part_of(name: str) -> str:
    """The word for a member in `load_checkpoint(only=)`."""
    return {"model": "weights", "optimizer": "optimizer"}.get(name, "state")


def is_partitioned(member: dict[str, Any]) -> bool:
    """Whether a member is a ZeroRedundancyOptimizer, of whose state each rank saves a share."""
    return any(insides.get("partitioned") for insides in member.get("insides", {}).values())
