"""The one table of the classes that can travel, beyond those with a tag of their own in the format.

To add a type of the standard library, give it a line in `standard_types`, and for another
library's, in `libraries`. A feature adds a class of its own with `add_kind`. `classes` says which
classes a reader will rebuild.
"""

import functools
import importlib
import warnings
from collections import Counter, OrderedDict
from collections.abc import Mapping
from typing import Any

import torch

from gradwire._contract import ReducedObject
from gradwire._objects import arrays, classes, instance_attributes, libraries, subclasses
from gradwire._objects.kinds import REGISTER, Family, Kind, Reduce, class_name
from gradwire._objects.standard_types import STANDARD_TYPES
from gradwire._objects.user_classes import CONTAINERS, FAMILIES, REGISTERED
from gradwire.errors import Error, FormatError, GraphError


def _families(graph: bool, grads: bool) -> tuple[Family, ...]:
    """All families, in order. A class belongs to the first that includes it."""
    return (*subclasses.families(graph, grads), *libraries.FAMILIES, *FAMILIES)


# These classes' subclasses travel as they do.
_by_base: dict[type, Kind] = {}
_by_name: dict[str, Kind | Family] = {x.name: x for x in (*STANDARD_TYPES.values(), *arrays.KINDS)}
_by_name |= {family.name: family for family in (*_families(True, True), REGISTERED)}
# The public names whose modules add a kind. They are imported only if a message has that kind.
_ADDED_BY = {"record": "Record", "stage": "Stage"}

# An instance of a subclass of one of these is sent as the plain value that its function returns.
_SCALARS: dict[type, Any] = {int: int.__int__, float: float.__float__, str: "".join}


def add_kind(cls: type, kind: Kind) -> None:
    _by_base[cls] = _by_name[kind.name] = kind


def _kind_of(value: Any, families: tuple[Family, ...]) -> Kind | Family | None:
    cls = type(value)
    if cls in classes.registrations:
        return REGISTERED
    if kind := STANDARD_TYPES.get(cls) or arrays.kind_of(value):
        return kind
    for base, kind in _by_base.items():
        if isinstance(value, base):
            return kind
    return next((family for family in families if family.includes(cls)), None)


def _refusal(value: Any) -> GraphError:
    what, advice = f"a value of type {class_name(type(value))}", "send plain values"
    if isinstance(value, torch.nn.Module):
        advice = (
            "make a stage of it with gw.stage, save a training run with gw.save_checkpoint, send "
            "its state_dict()"
        )
    elif isinstance(value, torch.Tensor):
        what = f"a tensor subclass ({class_name(type(value))})"
        advice = "make it a plain torch.Tensor first"
    elif hasattr(value, "state_dict"):
        advice = "save it with gw.save_checkpoint, send its state_dict()"
    elif type(value).__module__ == "builtins":
        return GraphError(f"{what} cannot travel; {advice}")
    return GraphError(f"{what} cannot travel; {advice}, or call {REGISTER}")


@functools.cache
def reducer(graph: bool, grads: bool) -> Reduce:
    """Returns the function that takes values apart, for these options of `dumps`."""
    families = _families(graph, grads)

    def reduce(value: Any) -> Any:
        if (kind := _kind_of(value, families)) is not None:
            details, contents = kind.take_apart(value)
            if isinstance(kind, Family):
                details = instance_attributes.add_to_details(value, kind, details, reduce)
            elif type(value) in (OrderedDict, Counter):
                instance_attributes.warn_of_all(value)
            return ReducedObject(kind.name, details, contents)
        for scalar, convert in _SCALARS.items():
            if isinstance(value, scalar):
                instance_attributes.warn_of_all(value)
                return convert(value)
        is_tensor = isinstance(value, torch.Tensor)
        if not is_tensor and (tensor := arrays.from_other_library(value)) is not None:
            return tensor
        raise _refusal(value)

    return reduce


reduce_cut = reducer(False, False)


def reduce_standard(value: Any) -> Any:
    """Takes a value apart only if it has a standard type, which every reader can rebuild."""
    if type(value) not in STANDARD_TYPES:
        raise _refusal(value)
    return reduce_cut(value)


def _kind_named(name: str) -> Kind | Family:
    if name not in _by_name and name in _ADDED_BY:
        getattr(importlib.import_module("gradwire"), _ADDED_BY[name])
    if name not in _by_name:
        raise FormatError(f"the message holds a {name!r}, which needs a newer gradwire")
    return _by_name[name]


def _rebuild_instance(family: Family, sent: Any, contents: Any, allowed: Mapping[str, type]) -> Any:
    name, details, *rest = (sent, None) if isinstance(sent, str) else tuple.__iter__(sent)
    attributes = dict.copy(rest[0]) if rest else {}
    cls = (classes.find_enum if family.name.startswith("enum") else classes.find)(name, allowed)
    # A message may name any class with any kind, and only a class of the family can be built so.
    if cls is None or not (family.includes(cls) or (name in allowed and not family.remedy)):
        if family.remedy is not None:
            raise GraphError(f"the message holds a {name}, which is unknown here: {family.remedy}")
        if lost := sorted(each for each in attributes if not each.startswith("_")):
            warnings.warn(
                f"a {name} arrives as plain contents, without its attributes {', '.join(lost)}: "
                "name the class in allow=",
                stacklevel=2,
            )
        return family.build(None, details, contents) if family.builds_without_class else contents
    instance = family.build(cls, details, contents)
    instance_attributes.restore(instance, attributes)
    return instance


def rebuild(name: str, payload: Any, allowed: Mapping[str, type]) -> Any:
    """The value that was taken apart. `allowed` has users' classes, by their names."""
    try:
        details, contents = tuple.__iter__(payload)
        kind = _kind_named(name)
        if kind.is_container and type(contents) not in CONTAINERS:
            raise TypeError(f"it holds a {type(contents).__name__}")
        if isinstance(kind, Kind):
            return kind.build(details, contents)
        return _rebuild_instance(kind, details, contents, allowed)
    except (Error, MemoryError, Warning, subclasses.OnlyAPart):
        raise
    except Exception as error:
        raise FormatError(f"malformed message: its {name!r} cannot be rebuilt: {error}") from error
