"""An op's arguments, divided into the tensors that it takes and its settings."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

from gradwire import _torch
from gradwire._describe.network import Value
from gradwire._format.inspection.listings import Term, as_json
from gradwire._replay.ops import find_overload, is_allowed

Resolve = Callable[[Term], Value | None]

# These say where a result goes, which the result itself shows.
_UNINTERESTING = {"device", "layout", "pin_memory"}


def short_name(name: str) -> str:
    return name.removeprefix("aten::").partition(".")[0]


def names_in(overload: Any) -> tuple[str, ...]:
    schema = _torch.schema_of(overload)
    return () if schema is None else tuple(argument.name for argument in schema.arguments)


@lru_cache(maxsize=4096)
def argument_names(name: str) -> tuple[str, ...]:
    """Empty for an op that a message may not use."""
    return names_in(find_overload(name)) if is_allowed(name) else ()


def terms_in(nested: Any) -> Iterator[Term]:
    """The references to values, tensors and the like in an op's listed arguments.

    Unlike `_objects.walking`, it leaves dicts closed: what is in one is a setting.
    """
    if isinstance(nested, Term):
        yield nested
    elif isinstance(nested, list | tuple):
        for item in nested:
            if not isinstance(item, int):
                yield from terms_in(item)


def part_arguments(
    names: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[Any, Any], resolve: Resolve
) -> tuple[dict[str, list[Value]], dict[str, Any]]:
    """The values and the settings, both by the argument's name, or else by its position."""
    values: dict[str, list[Value]] = {}
    settings: dict[str, Any] = {}
    named = ((names[at] if at < len(names) else str(at), item) for at, item in enumerate(args))
    for name, item in (*named, *((str(as_json(key)), item) for key, item in kwargs.items())):
        terms = list(terms_in(item))
        if found := [value for value in map(resolve, terms) if value is not None]:
            values[name] = found
        elif not isinstance(item, Term | None) and name not in _UNINTERESTING:
            settings[name] = as_json(item)
    return values, settings


def flattened(values: dict[str, list[Value]]) -> list[Value]:
    return [value for found in values.values() for value in found]
