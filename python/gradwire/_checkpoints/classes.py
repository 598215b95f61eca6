"""The classes that a checkpoint's values come back as, with no `allow=`.

A message is never trusted to choose a class. Loading allows the classes of the values that the
live objects hold now. It also allows the data classes of the source files that define those
objects, because an optimizer that has not stepped yet holds no instance of its state's class.
"""

import dataclasses
import enum
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from gradwire._objects import registry, subclasses, walking
from gradwire._objects.kinds import class_name
from gradwire._objects.standard_types import STANDARD_TYPES
from gradwire._objects.trial_encoding import try_encoding
from gradwire._objects.user_classes import CONTAINERS
from gradwire._torch import pytree


def needs_allowing(cls: type) -> bool:
    """Whether a reader that lacks the class would get a plain container in an instance's place."""
    if cls in CONTAINERS or cls in STANDARD_TYPES or cls in pytree.SUPPORTED_NODES:
        return False
    return dataclasses.is_dataclass(cls) or issubclass(cls, CONTAINERS)


def is_whole_data(value: Any) -> bool:
    """Whether it is an enum's member or a container of any class, all of which can be saved."""
    is_candidate = isinstance(value, enum.Enum) or walking.take_apart(value) is not None
    return is_candidate and try_encoding(value, registry.reduce_cut) is not None


def _is_data_class(cls: type) -> bool:
    return needs_allowing(cls) or issubclass(cls, enum.Enum) or subclasses.follows_protocol(cls)


def _held_by(objects: list[Any]) -> Iterator[type]:
    """Yields the data classes of values nested in the objects, and any class that is a value."""
    pending, seen = [getattr(each, "__dict__", None) for each in objects], {}
    owners = set(map(type, objects))
    while pending:
        if type(value := pending.pop()) in walking.LEAF_TYPES or id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, type):
            yield value
        elif isinstance(value, nn.Module | torch.optim.Optimizer):
            pending.append(vars(value))
            owners.add(type(value))
        else:
            if _is_data_class(type(value)):
                yield type(value)
            if (parts := walking.take_apart(value)) is not None:
                pending += parts.items
    for owner in owners:
        yield from _defined_beside(owner)


def _defined_beside(cls: type) -> Iterator[type]:
    for base in cls.__mro__:
        module = sys.modules.get(base.__module__)
        if module is not None and not base.__module__.startswith(("torch.", "builtins")):
            members = [*vars(module).values(), *vars(base).values()]
            yield from (x for x in members if issubclass(type(x), type) and _is_data_class(x))


def allowed_classes(objects: Iterable[Any], allow: Iterable[Any]) -> dict[str, type]:
    """The classes that loading may rebuild, by name.

    If a class has been defined twice, as in a notebook, that of a live instance is used.
    """
    found = [*(each for each in allow if isinstance(each, type)), *_held_by(list(objects))]
    return {class_name(cls): cls for cls in reversed(found)}
