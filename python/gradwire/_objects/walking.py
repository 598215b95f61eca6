"""The one walk over nested values: finds what is inside them, and rebuilds them with other items.

It knows the containers that a message can hold. Anything else is a leaf, whether it can travel or
not.
"""

import argparse
import collections
import copy
import dataclasses
import enum
from collections.abc import Callable, Iterator
from types import NoneType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradwire._objects import libraries
from gradwire._objects.classes import registrations
from gradwire._objects.user_classes import fields_of
from gradwire._torch import pytree

LEAF_TYPES = frozenset(
    {Tensor, torch.nn.Parameter, NoneType, bool, int, float, str, bytes, torch.dtype, torch.device}
)
"""The commonest types that hold no other values. Testing for them first is a fast path."""


class Shape(enum.IntEnum):
    """The kinds of container. These numbers are sent over links, so they must not change."""

    KEYED = 0
    """A dict, or an object such as a dataclass, which is a dict for a reader without its class."""
    LISTED = 1
    FIXED = 2
    """A tuple."""
    UNORDERED = 3
    """A set or a bytearray. It has keys and no items."""
    NODE = 4
    """A registered class, whose one item is its state, or a pytree node, with its context as
    keys."""


class Parts(NamedTuple):
    shape: int
    keys: Any
    items: list[Any]


def _entries_of(value: Any) -> Any:
    """The mapping through which an object that is no dict is changed, if it has one."""
    if isinstance(value, argparse.Namespace | SimpleNamespace):
        return vars(value)
    return libraries.entries_of(value)


def take_apart(value: Any) -> Parts | None:
    """One level of a container, or None for a leaf."""
    cls = type(value)
    if cls in LEAF_TYPES:
        return None
    if cls in registrations and not isinstance(value, Tensor):
        return Parts(Shape.NODE, None, [registrations[cls].to_state(value)])
    if isinstance(value, dict):
        return Parts(Shape.KEYED, list(value), list(value.values()))
    if isinstance(value, list | collections.deque):
        return Parts(Shape.LISTED, None, list(value))
    if isinstance(value, tuple):
        return Parts(Shape.FIXED, None, list(value))
    if isinstance(value, set | frozenset | bytearray):
        return Parts(Shape.UNORDERED, (bytes if isinstance(value, bytearray) else set)(value), [])
    if (entries := _entries_of(value)) is not None:
        return Parts(Shape.KEYED, list(entries.keys()), list(entries.values()))
    if dataclasses.is_dataclass(cls):
        fields = fields_of(value) | getattr(value, "__dict__", {})
        return Parts(Shape.KEYED, list(fields), list(fields.values()))
    if cls in pytree.SUPPORTED_NODES:
        items, context = pytree.SUPPORTED_NODES[cls].flatten_fn(value)
        return Parts(Shape.NODE, context, list(items))
    return None


def refill(value: Any, parts: Parts) -> None:
    """Gives a container other parts, in place. A tuple cannot take any, and stays as it is."""
    if parts.shape == Shape.NODE:
        vars(value).update(vars(with_parts(value, parts)))
    elif isinstance(value, dict):
        # Item by item, since a subclass may keep attributes in step, and forbid the rest.
        old = list(value)
        if list(map(id, old)) != list(map(id, parts.keys[: len(old)])):
            value.clear()
        for key, item in zip(parts.keys, parts.items, strict=True):
            value[key] = item
    elif (entries := _entries_of(value)) is not None:
        before = dict(entries.items())
        for key in before.keys() - set(parts.keys):
            del entries[key]
        for key, item in zip(parts.keys, parts.items, strict=True):
            if before.get(key, entries) is not item:
                entries[key] = item
    elif parts.shape == Shape.KEYED:
        for name, item in zip(parts.keys, parts.items, strict=True):
            if not name.startswith("__"):
                object.__setattr__(value, name, item)
    elif parts.shape != Shape.FIXED:
        value.clear()
        add = value.update if isinstance(value, set) else value.extend
        add(parts.items if parts.shape == Shape.LISTED else parts.keys)


def with_parts(value: Any, parts: Parts) -> Any:
    """A container like `value`, with other parts."""
    cls = type(value)
    if cls in registrations:
        return registrations[cls].from_state(*parts.items)
    if parts.shape == Shape.NODE:
        return pytree.SUPPORTED_NODES[cls].unflatten_fn(parts.items, parts.keys)
    if parts.shape == Shape.FIXED:
        is_from_c = cls is torch.Size or hasattr(cls, "n_fields")
        return cls(parts.items) if is_from_c else tuple.__new__(cls, parts.items)
    if isinstance(value, frozenset):
        return cls(parts.keys)
    # A copy keeps what is no part, such as a default factory or a state dict's versions.
    refill(duplicate := copy.copy(value), parts)
    return duplicate


def map_children(convert: Callable[[Any, Any], Any], value: Any) -> Any:
    """A container with `convert(item, key)` for each item and `convert(key, None)` for each key of
    a dict or member of a set. A leaf is returned as it is."""
    if (parts := take_apart(value)) is None:
        return value
    keys = parts.keys
    if isinstance(value, dict | set | frozenset):
        keys = [convert(key, None) for key in keys]
    labels = parts.keys if parts.shape == Shape.KEYED else range(len(parts.items))
    return with_parts(value, Parts(parts.shape, keys, list(map(convert, parts.items, labels))))


def map_instances(convert: Callable[[Any], Any], value: Any, cls: Any = Tensor) -> Any:
    """The value with each instance of `cls` converted, at any depth."""
    if isinstance(value, cls):
        return convert(value)
    if type(value) in (list, tuple):  # An op's arguments, which are the commonest by far.
        return type(value)([map_instances(convert, item, cls) for item in value])
    return map_children(lambda item, _: map_instances(convert, item, cls), value)


def instances_in(value: Any, cls: type) -> Iterator[Any]:
    """Yields the instances of `cls` in a nested value, in order and with repeats.

    A container that occurs twice is entered once.
    """
    pending, entered = [value], {}
    while pending:
        if isinstance(value := pending.pop(), cls):
            yield value
        elif type(value) not in LEAF_TYPES and id(value) not in entered:
            entered[id(value)] = value
            if type(value) in (list, tuple):
                pending += reversed(value)
            elif (parts := take_apart(value)) is not None:
                pending += reversed(parts.items)


def tensors_in(value: Any) -> Iterator[Any]:
    return instances_in(value, Tensor)
