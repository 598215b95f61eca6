"""Brings home what a served call has changed in the containers among its arguments.

The server notes each container's items before the call, and compares them afterwards. It sends a
tree of changes, in which an item that is still the same object is only its old position. So the
caller's own objects stay where they were, and a cache that grows sends only what is new.
"""

import collections
import dataclasses
from typing import Any, NamedTuple

from torch import Tensor

from gradwire import _torch
from gradwire._torch import pytree
from gradwire.errors import FormatError, GraphError

_LEAVES = frozenset({Tensor, type(None), bool, int, float, str, bytes})
# The kinds of container. A dataclass is keyed, since it is a dict for a server without its class.
_KEYED, _LISTED, _FIXED, _UNORDERED, _NODE = range(5)


class _Parts(NamedTuple):
    kind: int
    keys: Any
    """What is not among its items: its keys, a set's members, or a pytree node's context."""
    items: list[Any]


def _take_apart(value: Any) -> _Parts | None:
    cls = type(value)
    if cls in _LEAVES:
        return None
    if isinstance(value, dict):
        return _Parts(_KEYED, list(value), list(value.values()))
    if isinstance(value, list | collections.deque):
        return _Parts(_LISTED, None, list(value))
    if isinstance(value, tuple):
        return _Parts(_FIXED, None, list(value))
    if isinstance(value, set | bytearray):
        return _Parts(_UNORDERED, (set if isinstance(value, set) else bytes)(value), [])
    if dataclasses.is_dataclass(cls):
        names = [field.name for field in dataclasses.fields(cls) if hasattr(value, field.name)]
        return _Parts(_KEYED, names, [getattr(value, name) for name in names])
    if cls in pytree.SUPPORTED_NODES:
        items, context = pytree.SUPPORTED_NODES[cls].flatten_fn(value)
        return _Parts(_NODE, context, list(items))
    return None


class _Snapshot:
    """A value on the server, as it was before the call."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self._version = _torch.version_of(value) if isinstance(value, Tensor) else 0
        self._parts = _take_apart(value)
        self._items = [_Snapshot(item) for item in self._parts.items] if self._parts else []

    def _was_written(self) -> bool:
        return isinstance(self.value, Tensor) and _torch.version_of(self.value) != self._version

    def changes(self, now: Any) -> Any:
        """None, or (kind, new contents or None, the changes inside its old items by position).

        The contents are (keys, items, old positions by new position). A tensor that was written
        in place counts as a new item, except in a tuple, which cannot take one.
        """
        before, after = self._parts, _take_apart(now)
        if before is None or after is None:
            return None
        keeps_tensors = before.kind == _FIXED
        old = {
            id(item.value): at
            for at, item in enumerate(self._items)
            if keeps_tensors or not item._was_written()
        }
        moved, inside = {}, {}
        for place, item in enumerate(after.items):
            at = place if self._stands_for(place, item, old) else old.get(id(item))
            if at is not None:
                moved[place] = at
                if (found := self._items[at].changes(item)) is not None:
                    inside[at] = found
        is_same = len(before.items) == len(after.items) == sum(a == b for a, b in moved.items())
        if is_same and _same_keys(before, after):
            return (after.kind, None, inside) if inside else None
        items = [None if place in moved else item for place, item in enumerate(after.items)]
        return after.kind, (after.keys, items, moved), inside

    def _stands_for(self, place: int, item: Any, old: dict[int, int]) -> bool:
        if place >= len(self._items):
            return False
        was = self._items[place]
        if was.value is item:
            return id(item) in old
        # A pytree node may make its lists anew each time that it is flattened.
        is_node = self._parts is not None and self._parts.kind == _NODE
        return is_node and type(item) is type(was.value) and type(item) in (list, dict)


def _same_keys(before: _Parts, after: _Parts) -> bool:
    if before.kind == _KEYED:
        return list(map(id, before.keys)) == list(map(id, after.keys)) or before.keys == after.keys
    return bool(before.keys == after.keys)


class ArgumentSnapshot:
    def __init__(self, values: tuple[Any, ...]) -> None:
        self._snapshot = _Snapshot(values)

    def changes(self) -> Any:
        return self._snapshot.changes(self._snapshot.value)


def snapshot(args: tuple[Any, ...], kwargs: dict[str, Any]) -> ArgumentSnapshot | None:
    """None if there is no container among them."""
    values = (*args, *kwargs.values()) if kwargs else args
    return None if _LEAVES.issuperset(map(type, values)) else ArgumentSnapshot(values)


def apply_changes(arguments: tuple[tuple[Any, ...], dict[str, Any]], reply: Any) -> Any:
    """Changes the caller's containers, and returns the call's result."""
    args, kwargs = arguments
    values = (*args, *kwargs.values())
    seen: collections.Counter[int] = collections.Counter()
    _count_containers(values, seen)
    try:
        result, changes = reply
        _apply(values, changes, seen, write=False)
        _apply(values, changes, seen, write=True)
    except (LookupError, TypeError, ValueError) as error:
        raise FormatError(f"the server's changes do not fit the arguments: {error!r}") from error
    return result


def _count_containers(value: Any, seen: collections.Counter[int]) -> None:
    if (parts := _take_apart(value)) is not None:
        seen[id(value)] += 1
        # What a node flattens to may be temporary, and so have no identity to count.
        for item in () if parts.kind == _NODE else parts.items:
            _count_containers(item, seen)


def _apply(value: Any, changes: Any, seen: collections.Counter[int], write: bool) -> None:
    kind, contents, inside = changes
    parts, name = _take_apart(value), type(value).__name__
    if parts is None or (parts.kind != kind and (contents or parts.kind != _NODE)):
        raise GraphError(
            f"the served call changed an argument's {name}, a class that the server does not "
            "have: name it in allow= there"
        )
    if contents and seen[id(value)] > 1:
        raise GraphError(
            f"the served call changed a {name} that is twice among its arguments, and so was two "
            "objects there: pass it once"
        )
    if parts.kind == _NODE and not hasattr(value, "__dict__"):
        raise GraphError(f"the served call changed a {name}, which cannot be changed here")
    for at, found in inside.items():
        _apply(parts.items[at], found, seen, write)
    if write and (contents or parts.kind == _NODE):
        keys, items, moved = contents or (parts.keys, parts.items, dict[int, int]())
        items = [parts.items[moved[at]] if at in moved else item for at, item in enumerate(items)]
        _put_together(value, _Parts(parts.kind, keys, items))


def _put_together(value: Any, parts: _Parts) -> None:
    if parts.kind == _NODE:
        made = pytree.SUPPORTED_NODES[type(value)].unflatten_fn(parts.items, parts.keys)
        vars(value).update(vars(made))
    elif isinstance(value, dict):
        # Item by item, since a subclass may keep attributes in step, and forbid the rest.
        old = list(value)
        if old != parts.keys[: len(old)]:
            value.clear()
        for key, item in zip(parts.keys, parts.items, strict=True):
            value[key] = item
    elif parts.kind == _KEYED:
        for name, item in zip(parts.keys, parts.items, strict=True):
            if not name.startswith("__"):
                object.__setattr__(value, name, item)
    elif parts.kind != _FIXED:
        value.clear()
        add = value.update if isinstance(value, set) else value.extend
        add(parts.items if parts.kind == _LISTED else parts.keys)
