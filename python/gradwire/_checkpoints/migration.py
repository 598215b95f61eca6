"""Brings a checkpoint of release 1.0 to today's form.

Those files include wrappers in a module's names, do not say which rank wrote them, and have a
ZeroRedundancyOptimizer's consolidated state dict.
"""

from collections.abc import Callable
from typing import Any

from torch import nn

from gradwire import _torch
from gradwire._checkpoints.names import plain_name
from gradwire._checkpoints.references import TAG, is_tagged
from gradwire._objects.walking import map_children

_BY_NAME = ("state_dict", "versions", "gradients", "transient", "withheld")


def upgrade(checkpoint: dict[str, Any], live: dict[str, Any], writer: int) -> dict[str, Any]:
    if "rank" in checkpoint:
        return checkpoint
    renames = {}
    for name, member in checkpoint["members"].items():
        if member["kind"] == "module":
            renames[name] = rename = _renamer(member["class"], live.get(name))
            for key in member.keys() & _BY_NAME:
                member[key] = {rename(each): value for each, value in member[key].items()}

    def address(old: tuple[Any, ...]) -> tuple[Any, ...]:
        if old[0] == "view":
            return "view", address(old[1]), *old[2:]
        if old[0] not in ("module", "tensor") or old[1] not in renames:
            return old
        is_root = old[0] == "module" and not old[2]
        return "wrapper" if is_root else old[0], old[1], renames[old[1]](old[2])

    def convert(value: Any, key: Any = None) -> Any:
        return (TAG, *address(value[1:])) if is_tagged(value) else map_children(convert, value)

    upgraded: dict[str, Any] = convert(checkpoint)
    for name, member in upgraded["members"].items():
        for groups in member.get("parameters", {}).values():
            groups[:] = [list(map(address, group)) for group in groups]
        if member["class"] == "ZeroRedundancyOptimizer":
            _open_state_dict(name, member)
    return upgraded | {"rank": (writer, None)}


def _renamer(saved_class: str, live: Any) -> Callable[[str], str]:
    """Returns a function that takes the wrappers out of a name in an old file.

    If the live model has that name too, its own wrappers are taken out. Otherwise the wrappers are
    known by their usual attribute names.
    """
    names = dict(live.named_modules(remove_duplicate=False)) if isinstance(live, nn.Module) else {}
    outermost = _torch.WRAPPED_CHILDREN.get(saved_class)
    compiled = _torch.WRAPPED_CHILDREN["OptimizedModule"]

    def rename(name: str) -> str:
        if name in names or (name.rpartition(".")[0] or None) in names:
            return plain_name(live, name)
        parts = name.split(".")
        return ".".join(part for part in parts[parts[0] == outermost :] if part != compiled)

    return rename


def _open_state_dict(name: str, member: dict[str, Any]) -> None:
    saved, groups = member.pop("state_dict"), member["parameters"][name]
    member["parameters"] = {name: groups}
    keys = [(TAG, *each) for group in groups for each in group]
    filled = [x | {"params": [keys[at] for at in x["params"]]} for x in saved["param_groups"]]
    state = {keys[at]: entries for at, entries in saved["state"].items()}
    member["insides"] = {name: {"groups": filled, "state": state, "attributes": {}}}
