"""Finds the repeats among a module's parts, such as a Transformer's layers."""

import re
from collections.abc import Hashable, Iterator, Sequence

from gradwire._describe.network import Call, Op

_LONGEST_PERIOD = 8
_NUMBER = re.compile(r"\d+")
_PLACE = re.compile(r"^(layer|block)_?(id|idx|index|num|number)$|^(index|idx)$")
"""The settings by which a part knows its place in a row of them."""


class Likeness:
    """Gives equal numbers to parts that differ only in the digits of their names, and in values.

    A part that holds one of the `singled_out` ops is like no other, and one whose output is not
    finite is like no healthy one.
    """

    def __init__(self, singled_out: set[Op | None]) -> None:
        self._singled_out = singled_out
        self._numbers: dict[Hashable, int] = {}
        self._known: dict[Call | Op, int] = {}

    def __call__(self, item: Call | Op) -> int:
        if item not in self._known:
            self._known[item] = self._numbers.setdefault(self._outline(item), len(self._numbers))
        return self._known[item]

    def _outline(self, item: Call | Op) -> Hashable:
        outputs = [(each.shape, each.dtype, each.is_spoiled) for each in item.outputs]
        settings = {name: each for name, each in item.settings.items() if not _PLACE.search(name)}
        shared = repr((outputs, settings, item.flops))
        if isinstance(item, Op):
            return item if item in self._singled_out else (item.name, shared)
        counts = item.parameter_count, item.trainable_count
        name = _NUMBER.sub("", item.name)
        return name, item.class_name, shared, counts, tuple(map(self, item.contents))


def repeats(items: Sequence[Hashable]) -> Iterator[tuple[int, int, int]]:
    """Divides the items into stretches, each as its start, its period and how often that occurs."""
    start = 0
    while start < len(items):
        period, count = 1, 1
        for trial in range(1, _LONGEST_PERIOD + 1):
            end = start + trial
            while end < len(items) and items[end] == items[end - trial]:
                end += 1
            if (found := (end - start) // trial) > 1 and trial * found > period * count:
                period, count = trial, found
        yield start, period, count
        start += period * count
