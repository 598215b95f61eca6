"""An op's arguments, divided into the tensors that it takes and its settings."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from gradwire._describe.network import Op, Value
from gradwire._format.inspection.listings import Term, as_json
from gradwire._objects.walking import instances_in
from gradwire._replay.ops import defaults_of, find_overload, is_allowed

Resolve = Callable[[Term], Value | None]

# These say where a result goes, which the result itself shows.
_UNINTERESTING = {"device", "layout", "pin_memory"}


def short_name(name: str) -> str:
    return name.removeprefix("aten::").partition(".")[0]


@lru_cache(maxsize=4096)
def known_defaults(name: str) -> dict[str, Any]:
    """An op's arguments in order, with their defaults. Empty unless a message may run that op."""
    overload = find_overload(name) if is_allowed(name) else None
    return {} if overload is None else defaults_of(overload)


def read_op(
    name: str, terms: Sequence[Any], resolve: Resolve, names: list[str] | None = None
) -> tuple[Op, dict[str, list[Value]]]:
    """An op with its inputs and settings, and those inputs by argument.

    `terms` are its listed arguments, and then its keywords if it has any. `names` are those of its
    arguments, which are otherwise known only for the ops that a message may run.
    """
    names = list(known_defaults(name)) if names is None else names
    values: dict[str, list[Value]] = {}
    settings: dict[str, Any] = {}
    named = [(names[at] if at < len(names) else str(at), item) for at, item in enumerate(terms[0])]
    if len(terms) > 1:
        named += [(str(as_json(key)), item) for key, item in terms[1].items()]
    for key, item in named:
        if found := list(filter(None, map(resolve, instances_in(item, Term)))):
            values[key] = found
        elif not isinstance(item, Term | None) and key not in _UNINTERESTING:
            settings[key] = as_json(item)
    inputs = [value for found in values.values() for value in found]
    return Op(short_name(name), None, inputs, [], settings), values
