"""Finds the repeats among a module's parts, such as a Transformer's layers."""

import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache

from gradwire._describe.network import Call, Op

_LONGEST_PERIOD = 8
_NUMBER = re.compile(r"\d+")
_PLACE = re.compile(r"^(layer|block)_?(id|idx|index|num|number)$|^(index|idx)$")
"""The settings by which a part knows its place in a row of them."""


Likeness = Callable[[Call | Op], int]
"""Gives equal numbers to the parts of a network that a table may fold into one row."""


def likeness_of(singled_out: set[Op | None]) -> Likeness:
    """Parts are alike if they differ only in the digits of their names, and in their values.

    A part that holds one of the `singled_out` ops is like no other, and one whose output is not
    finite is like no healthy one.
    """
    numbers: dict[Hashable, int] = {}

    @cache
    def likeness(item: Call | Op) -> int:
        outputs = [(each.shape, each.dtype, each.is_spoiled) for each in item.outputs]
        settings = {name: each for name, each in item.settings.items() if not _PLACE.search(name)}
        own: Hashable = item if item in singled_out else item.name
        if isinstance(item, Call):
            counts = item.parameter_count, item.trainable_count
            contents = tuple(map(likeness, item.contents))
            own = _NUMBER.sub("", item.name), item.class_name, counts, contents
        return numbers.setdefault((own, repr((outputs, settings, item.flops))), len(numbers))

    return likeness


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
