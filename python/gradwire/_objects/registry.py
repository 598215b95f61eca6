"""The one table of the classes that can travel, beyond those with a tag of their own in the format.

To add a type of the standard library, give it a line in `standard_types`. A feature adds a class of
its own with `add_kind`. No module is ever imported on a message's say: a user's class is rebuilt
only if the reader lists it in `allow` or has registered it as a pytree node.
"""

import importlib
from collections.abc import Callable, Mapping
from typing import Any

import torch

from gradwire._contract import ReducedObject
from gradwire._objects import arrays
from gradwire._objects.kinds import Family, Kind, class_name
from gradwire._objects.standard_types import STANDARD_TYPES
from gradwire._objects.user_classes import CONTAINERS, FAMILIES
from gradwire._torch import pytree
from gradwire.errors import Error, FormatError, GraphError

_by_class: dict[type, Kind] = dict(STANDARD_TYPES)
# These classes' subclasses travel as they do.
_by_base: dict[type, Kind] = {}
_BUILT_IN: list[Kind | Family] = [*STANDARD_TYPES.values(), *arrays.KINDS, *FAMILIES]
_by_name = {each.name: each for each in _BUILT_IN}
# The public names whose modules add a kind. They are imported only if a message has that kind.
_ADDED_BY = {"stage": "Stage"}

_SCALARS: dict[type, Callable[[Any], Any]] = {
    int: int.__int__,
    float: float.__float__,
    str: "".join,
}


def add_kind(cls: type, kind: Kind) -> None:
    _by_base[cls] = _by_name[kind.name] = kind


def _kind_of(value: Any) -> Kind | Family | None:
    """For a class that is not in `_by_class`."""
    if (kind := arrays.kind_of(value)) is not None:
        return kind
    for base, kind in _by_base.items():
        if isinstance(value, base):
            return kind
    return next((family for family in FAMILIES if family.includes(type(value))), None)


def reduce(value: Any) -> Any:
    """A ReducedObject, or a value that takes this one's place."""
    if (kind := _by_class.get(type(value)) or _kind_of(value)) is not None:
        # A named tuple's own constructor would add a quarter to the cost of a small container.
        return tuple.__new__(ReducedObject, (kind.name, *kind.take_apart(value)))
    for scalar, convert in _SCALARS.items():
        if isinstance(value, scalar):
            return convert(value)
    if (tensor := arrays.from_other_library(value)) is not None:
        return tensor
    advice = "send its state_dict()" if hasattr(value, "state_dict") else "send plain values"
    if isinstance(value, torch.nn.Module):
        advice = "make a stage of it with gw.stage, send its state_dict()"
    raise GraphError(
        f"a value of type {class_name(type(value))} cannot travel; {advice}, or register the class "
        "as a pytree node"
    )


def _kind_named(name: str) -> Kind | Family:
    if name not in _by_name and name in _ADDED_BY:
        getattr(importlib.import_module("gradwire"), _ADDED_BY[name])
    if name not in _by_name:
        raise FormatError(f"the message holds a {name!r}, which needs a newer gradwire")
    return _by_name[name]


def _class_named(name: str, allowed: Mapping[str, type]) -> type | None:
    nodes = (cls for cls in pytree.SUPPORTED_NODES if isinstance(cls, type))
    return allowed.get(name) or next((cls for cls in nodes if class_name(cls) == name), None)


def rebuild(name: str, payload: Any, allowed: Mapping[str, type]) -> Any:
    """The value that `reduce` took apart. `allowed` has users' classes, by their names."""
    try:
        details, contents = tuple.__iter__(payload)
        kind = _kind_named(name)
        if kind.is_container and type(contents) not in CONTAINERS:
            raise TypeError(f"it holds a {type(contents).__name__}")
        if isinstance(kind, Kind):
            return kind.build(details, contents)
        sent, details = (details, None) if isinstance(details, str) else tuple.__iter__(details)
        cls = _class_named(sent, allowed)
        return contents if cls is None else kind.build(cls, details, contents)
    except (Error, MemoryError):
        raise
    except Exception as error:
        raise FormatError(f"malformed message: its {name!r} cannot be rebuilt: {error}") from error
