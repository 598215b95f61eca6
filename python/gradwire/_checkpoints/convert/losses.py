"""What a conversion leaves out, by kind and by name."""

import collections

from gradwire._format.inspection.text import printable, some_of


class Losses:
    def __init__(self) -> None:
        self._names: dict[str, list[str]] = collections.defaultdict(list)

    def add(self, what: str, name: str) -> None:
        self._names[what].append(name or "the content")

    def lines(self) -> list[str]:
        return [f"{printable(what)}: {some_of(names, 3)}" for what, names in self._names.items()]
