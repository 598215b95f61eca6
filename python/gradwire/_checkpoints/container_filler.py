"""Puts saved data into the containers that a run has, since hooks and wrappers hold them.

It walks a live value and a saved one side by side, and they may differ in structure, so it
cannot use the walk of `_objects.walking`.
"""

import collections
import copy
from collections.abc import Callable
from typing import Any

import torch

from gradwire._checkpoints.references import KEPT, LiveObjects

_ABSENT = object()


class Filler:
    def __init__(self, objects: LiveObjects, stays: Callable[[Any], bool]) -> None:
        """`stays(value)` says whether a live value must be kept, whatever the file has there."""
        self._objects = objects
        self._stays = stays
        self._filled: dict[int, tuple[Any, Any]] = {}

    def update(self, live: dict[Any, Any], saved: dict[Any, Any]) -> None:
        """Like `live.update(saved)`, at every depth."""
        for key, item in saved.items():
            if (value := self.fill(live.get(key, _ABSENT), item)) is not _ABSENT:
                live[key] = value

    def fill(self, live: Any, saved: Any) -> Any:
        """Returns what stands for `saved`: where it can be, `live` with the saved contents."""
        if id(saved) in self._objects.references:
            return saved
        if saved is KEPT or self._keeps(live):
            return live
        if isinstance(saved, dict | set | frozenset) and KEPT in saved:
            return live
        if type(saved) is tuple:
            return tuple(self._items(live if type(live) is tuple else (), saved))
        if not isinstance(saved, dict | list | set | collections.deque):
            return saved
        if id(live) in self._filled and _same(self._filled[id(live)][1], saved):
            return live
        # If the run shares one container where the file has two, the second gets a new one.
        taken = id(live) in self._filled or id(live) in self._objects.references
        same_bound = getattr(live, "maxlen", None) == getattr(saved, "maxlen", None)
        if taken or type(live) is not type(saved) or not same_bound:
            live = copy.copy(saved)
            live.clear()
        self._filled[id(live)] = live, saved
        contents = self._entries(live, saved) if isinstance(saved, dict) else saved
        if isinstance(saved, list | collections.deque):
            contents = self._items(live, saved)
        live.clear()
        (live.update if isinstance(live, dict | set) else live.extend)(contents)
        return live

    def take_replaced(self, live: Any, saved: Any) -> list[torch.Tensor]:
        """Takes out of a dict the tensors that `fill` would replace."""
        if type(live) is not dict or type(saved) is not dict:
            return []
        keys = [key for key, item in saved.items() if torch.is_tensor(item) and key in live]
        return [live.pop(key) for key in keys if not self._keeps(live[key])]

    def _keeps(self, live: Any) -> bool:
        is_reference = id(live) in self._objects.references
        return live is not _ABSENT and not is_reference and self._stays(live)

    def _entries(self, live: dict[Any, Any], saved: Any) -> dict[Any, Any]:
        entries = {key: self.fill(live.get(key, _ABSENT), item) for key, item in saved.items()}
        entries |= {key: item for key, item in live.items() if self._keeps(item)}
        return {key: item for key, item in entries.items() if item is not _ABSENT}

    def _items(self, live: Any, saved: Any) -> list[Any]:
        current = [*live, *[_ABSENT] * (len(saved) - len(live))]
        items = [*map(self.fill, current, saved), *filter(self._keeps, current[len(saved) :])]
        return [item for item in items if item is not _ABSENT]


def _same(first: Any, second: Any) -> bool:
    """Whether two loaded containers may have been one. A tensor keeps its identity in a file."""
    if type(first) is not type(second) or isinstance(first, torch.Tensor):
        return first is second
    if isinstance(first, dict):
        return _same([*first.items()], [*second.items()])
    if isinstance(first, list | tuple | collections.deque):
        return len(first) == len(second) and all(map(_same, first, second))
    return first is second or (first == second) is True
