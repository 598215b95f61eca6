"""What a conversion leaves out, by kind and by name."""

import collections
from collections.abc import Iterable

from gradwire._format.inspection.text import printable


def some_of(names: Iterable[object], most: int = 3) -> str:
    """A name from a file must not reach the terminal as control characters."""
    shown = [printable(str(name)) for name in names]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most} more" if shown[most:] else "")


class Losses:
    def __init__(self) -> None:
        self._names: dict[str, list[str]] = collections.defaultdict(list)

    def add(self, what: str, name: str) -> None:
        self._names[what].append(name or "the content")

    def lines(self) -> list[str]:
        return [f"{printable(what)}: {some_of(names)}" for what, names in self._names.items()]
