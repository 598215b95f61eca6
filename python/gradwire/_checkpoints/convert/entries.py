"""Takes one entry of a file's content: the one that `--select` names, or a checkpoint's model."""

import argparse
import types
from contextlib import AbstractContextManager
from typing import Any

from gradwire._checkpoints import is_checkpoint, layout, lazy_tensors, missing_classes
from gradwire._checkpoints.convert.losses import Losses
from gradwire._checkpoints.convert.pickles import StandIn, items_of
from gradwire._format import folders
from gradwire._format.inspection.text import some_of
from gradwire._stages import Stage
from gradwire._torch import versions_of, with_versions
from gradwire.errors import Error

_MISSING = "frozen weights that are missing from the checkpoint, which has only their digests"


def select(content: Any, key: str, losses: Losses) -> Any:
    """Dots lead into nested entries, and then to the names in a state dict that begin so."""
    if is_checkpoint(content):
        with _reading_checkpoint(content):
            members = dict(content["members"])
            name = _longest_start(key, [*members, "extra"])
            if name is None:
                raise _absent(key, "the checkpoint", [*members, "extra"])
            entry = content["extra"] if name == "extra" else _state_of(members[name], losses)
            _add_notes(content, name, losses)
        return entry if name == key else _follow(entry, key[len(name) + 1 :], name)
    return _follow(content, key, "the source")


def _longest_start(key: str, names: Any) -> str | None:
    return max((each for each in names if f"{key}.".startswith(f"{each}.")), key=len, default=None)


def _below(key: str, items: dict[Any, Any]) -> dict[str, Any]:
    """The items whose dotted names begin with `key`, each under the rest of its name."""
    names = (name for name in items if f"{name}.".startswith(f"{key}."))
    return {str(name)[len(key) + 1 :]: items[name] for name in names}


def _follow(value: Any, key: str, where: str) -> Any:
    items = _entries_of(value)
    if key in items:
        return items[key]
    if below := _below(key, items):
        return with_versions(below, _below(key, versions_of(value)))
    name = _longest_start(key, items)
    if name is None:
        raise _absent(key, where, items)
    return _follow(items[name], key[len(name) + 1 :], name)


def _entries_of(value: Any) -> dict[str, Any]:
    if isinstance(value, missing_classes.Unbuilt):
        raise value.error
    if isinstance(value, Stage):
        value = value.state_dict()
    elif isinstance(value, argparse.Namespace | types.SimpleNamespace):
        value = vars(value)
    elif isinstance(value, StandIn):
        if not value.name.endswith("Namespace"):
            raise Error(f"--select cannot look into a {value.name}: reading it would run code")
        value = value.state
    if isinstance(value, list | tuple):
        value = dict(enumerate(items_of(value)))
    return {str(key): item for key, item in value.items()} if isinstance(value, dict) else {}


def _absent(key: str, where: str, names: Any) -> Error:
    known = f"; it has {some_of(names, 20)}" if names else ""
    return Error(f"{where} has no entry {key!r}{known}")


def model_of(checkpoint: dict[str, Any], losses: Losses) -> Any:
    with _reading_checkpoint(checkpoint):
        members = dict(checkpoint["members"])
        state = _state_of(members.pop("model"), losses)
        missing_classes.refuse_any(state)
        _add_notes(checkpoint, "model", losses)
        extra = [] if checkpoint["extra"] is None else ["extra"]
        for name in [*members, "the random state", *extra]:
            losses.add("the rest of a checkpoint", name)
        return state


def _add_notes(checkpoint: dict[str, Any], member: str, losses: Losses) -> None:
    """Reports the values that differed between a folder's ranks, where rank 0's were taken."""
    for part, note in checkpoint.get("notes", ()):
        if part == layout.part_of(member):
            losses.add("each rank's own values", note.partition(": ")[2])


def _reading_checkpoint(checkpoint: dict[str, Any]) -> AbstractContextManager[None]:
    layout.check(checkpoint)
    return folders.reading_checkpoint(TypeError, ValueError)


def _state_of(member: dict[str, Any], losses: Losses) -> Any:
    """A saved member's state dict, in the form that its `load_state_dict` takes."""
    if "problem" in member:
        raise Error(f"no one state dict holds the {member['class']}: {member['problem']}")
    if member["kind"] == "optimizer" and "state_dict" not in member:
        raise Error(
            "a checkpoint holds an optimizer in a form that needs the live one: call "
            "gw.load_checkpoint, and save the optimizer's state_dict()"
        )
    if member["kind"] != "module":
        return member["state_dict"]
    for name in member.get("digests", ()):
        losses.add(_MISSING, name)
    for name, gradient in member["gradients"].items():
        if gradient is not None:
            losses.add(".grad", name)
    for name in member["transient"]:
        losses.add("non-persistent buffers", name)
    for name, attributes in member.get("attributes", {}).items():
        for attribute in attributes:
            losses.add("attributes of tensors", f"{name}.{attribute}")
    # A folder's tensors are still in its files, and a tied one is read once.
    distinct = {id(each): each for each in member["state_dict"].values()}
    found = {key: lazy_tensors.read_all(each, None) for key, each in distinct.items()}
    state = {name: found[id(each)] for name, each in member["state_dict"].items()}
    return with_versions(state, member["versions"])
