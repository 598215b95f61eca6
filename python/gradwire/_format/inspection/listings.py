"""What `_C.Message.listing` gives for the terms that are not plain data."""

import math
from collections.abc import Iterator
from typing import Any

from gradwire import _C

_DEEPEST = 16
_LONGEST_PATH = 500
_LARGEST = 1 << 64


class Term:
    """A value in a listing that is not plain data. See `_contract.MakeTerm`.

    Its kind is "tensor", "value", "program" or "object".
    """

    __slots__ = ("details", "kind")

    def __init__(self, kind: str, details: Any) -> None:
        self.kind = kind
        self.details = details


def object_of(message: _C.Message) -> Any:
    return message.listing(_C.SECTION_OBJECT, Term)


def note_of(message: _C.Message, key: str) -> Any:
    """An entry of the message's notes, or None."""
    notes = message.listing(_C.SECTION_NOTES, lambda *_: None)
    return notes.get(key) if isinstance(notes, dict) else None


def contents_of(term: Term) -> Any:
    """What an object holds, apart from the details of its class."""
    payload = term.details.payload
    return payload[1] if isinstance(payload, tuple) and len(payload) == 2 else None


def is_stage(term: Term) -> bool:
    return term.kind == "object" and bool(term.details.kind == "stage")


def _step_into(path: str, key: Any) -> str:
    """Adds a key to a path. A long path loses its middle, since each item stores its own."""
    path = f"{path}[{repr(as_json(key))[:200]}]"
    half = _LONGEST_PATH // 2
    return path if len(path) <= _LONGEST_PATH else f"{path[:half]}...{path[-half:]}"


def walk(obj: Any, path: str = "obj") -> Iterator[tuple[str, Term]]:
    """The tensors, programs, stages and records in a message's object, each with the way to it."""
    if isinstance(obj, Term):
        if obj.kind != "object" or obj.details.kind in ("stage", "record"):
            yield path, obj
        if obj.kind == "object":
            yield from walk(contents_of(obj), path)
    elif isinstance(obj, dict | list | tuple | set | frozenset):
        for key, item in obj.items() if isinstance(obj, dict) else enumerate(obj):
            if not isinstance(item, int | float | str):
                yield from walk(item, _step_into(path, key))


def as_json(value: Any, depth: int = 0) -> Any:
    """A value that strict JSON takes, with text for whatever it does not."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, int):
        return value if abs(value) <= _LARGEST else "a huge integer"
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, Term) or depth == _DEEPEST:
        return "..."
    if isinstance(value, dict):
        return {str(as_json(key)): as_json(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [as_json(item, depth + 1) for item in value]
    return str(value)
