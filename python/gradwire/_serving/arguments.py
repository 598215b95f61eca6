"""Repeats on the client what a served call has changed in the containers among its arguments.

The server notes each container's items before the call, and compares them afterwards. It sends a
tree of changes, in which an item that is still the same object is only its old position. So the
caller's own objects stay where they were, and a cache that grows sends only what is new.
"""

import collections
from typing import Any

from torch import Tensor

from gradwire import _torch
from gradwire._objects.walking import LEAF_TYPES, Parts, Shape, refill, take_apart
from gradwire.errors import FormatError, GraphError


def _version(value: Any) -> int:
    return _torch.version_of(value) if isinstance(value, Tensor) else 0


class Snapshot:
    """A value on the server, as it was before the call."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self._first_version = _version(value)
        self._parts = take_apart(value)
        self._items = [Snapshot(item) for item in self._parts.items] if self._parts else []

    def _was_written(self) -> bool:
        return _version(self.value) != self._first_version

    def changes(self, now: Any) -> Any:
        """None, or (shape, old names or None, new contents or None, the changes inside its old
        items by position).

        The contents are (keys, items, old positions by new position). A tensor that was written
        in place counts as a new item, except in a tuple, which cannot take one.
        """
        before, after = self._parts, take_apart(now)
        if before is None or after is None:
            return None
        keeps_tensors = before.shape == Shape.FIXED
        items = enumerate(self._items)
        old = {id(each.value): at for at, each in items if keeps_tensors or not each._was_written()}
        moved, inside = {}, {}
        for place, item in enumerate(after.items):
            at = place if self._stands_for(place, item, old) else old.get(id(item))
            if at is not None:
                moved[place] = at
                if (found := self._items[at].changes(item)) is not None:
                    inside[at] = found
        # The client's object may have attributes that did not travel, which shift its positions.
        is_object = before.shape == Shape.KEYED and all(type(key) is str for key in before.keys)
        names = before.keys if is_object else None
        is_same = len(before.items) == len(after.items) == sum(a == b for a, b in moved.items())
        if is_same and _same_keys(before, after):
            return (int(after.shape), names, None, inside) if inside else None
        new = [None if place in moved else item for place, item in enumerate(after.items)]
        return int(after.shape), names, (after.keys, new, moved), inside

    def _stands_for(self, place: int, item: Any, old: dict[int, int]) -> bool:
        if place >= len(self._items):
            return False
        was = self._items[place]
        if was.value is item:
            return id(item) in old
        # A pytree node may make its lists anew each time that it is flattened.
        is_node = self._parts is not None and self._parts.shape == Shape.NODE
        return is_node and type(item) is type(was.value) and type(item) in (list, dict)


def _same_keys(before: Parts, after: Parts) -> bool:
    if before.shape == Shape.KEYED:
        return list(map(id, before.keys)) == list(map(id, after.keys)) or before.keys == after.keys
    return bool(before.keys == after.keys)


def snapshot(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Snapshot | None:
    """None if there is no container among them."""
    values = (*args, *kwargs.values()) if kwargs else args
    return None if LEAF_TYPES.issuperset(map(type, values)) else Snapshot(values)


def apply_changes(arguments: tuple[tuple[Any, ...], dict[str, Any]], reply: Any) -> Any:
    """Changes the caller's containers, and returns the call's result."""
    args, kwargs = arguments
    values = (*args, *kwargs.values())
    seen: collections.Counter[int] = collections.Counter()
    _count_containers(values, seen)
    try:
        result, changes = reply
        _apply_to(values, changes, seen, write=False)
        _apply_to(values, changes, seen, write=True)
    except (LookupError, TypeError, ValueError) as error:
        raise FormatError(f"the server's changes do not fit the arguments: {error!r}") from error
    return result


def _count_containers(value: Any, seen: collections.Counter[int]) -> None:
    if (parts := take_apart(value)) is not None:
        seen[id(value)] += 1
        # What a node flattens to may be temporary, and so have no identity to count.
        for item in () if parts.shape == Shape.NODE else parts.items:
            _count_containers(item, seen)


def _apply_to(value: Any, changes: Any, seen: collections.Counter[int], write: bool) -> None:
    shape, names, contents, inside = changes
    parts, name = take_apart(value), type(value).__name__
    if parts is None or (parts.shape != shape and (contents or parts.shape != Shape.NODE)):
        raise GraphError(
            f"the served call changed an argument's {name}, a class that the server does not "
            "have: name it in allow= there"
        )
    stayed = {}
    if names is not None and parts.shape == Shape.KEYED:
        stayed = dict(zip(parts.keys, parts.items, strict=True))
        parts = Parts(parts.shape, names, [stayed.pop(each) for each in names])
    if contents and seen[id(value)] > 1:
        raise GraphError(
            f"the served call changed a {name} that is twice among its arguments, and so was two "
            "objects there: pass it once"
        )
    if parts.shape == Shape.NODE and not hasattr(value, "__dict__"):
        raise GraphError(f"the served call changed a {name}, which cannot be changed here")
    for at, found in inside.items():
        _apply_to(parts.items[at], found, seen, write)
    if write and (contents or parts.shape == Shape.NODE):
        keys, items, moved = contents or (parts.keys, parts.items, dict[int, int]())
        items = [parts.items[moved[at]] if at in moved else item for at, item in enumerate(items)]
        if stayed:
            keys, items = [*stayed, *keys], [*stayed.values(), *items]
        refill(value, Parts(parts.shape, keys, items))
