"""Hands an object to the extension's encoder, and names the path to whatever cannot travel."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from gradwire import _C
from gradwire._objects import registry
from gradwire.errors import GraphError

_LONGEST_PATH = 12


def add_object(
    encoder: _C.Encoder, obj: Any, reduce: Callable[[Any], Any] = registry.reduce
) -> None:
    keys: list[Any] = []
    try:
        encoder.add_object(obj, reduce, keys)
    except GraphError as error:
        path = "".join(f"[{key!r}]" for key in keys[: -_LONGEST_PATH - 1 : -1])
        more = "..." if len(keys) > _LONGEST_PATH else ""
        raise GraphError(f"obj{path}{more}: {error}") from error.__cause__


def sent_tensors(obj: Any) -> list[Tensor]:
    """The distinct tensors of an object, in the order in which they are sent."""
    encoder = _C.Encoder(grads=False)
    add_object(encoder, obj)
    return list(encoder.tensors(0).values())


def classes_in(obj: Any) -> set[type]:
    """The classes of an object's values that have no tag of their own in the format."""
    classes: set[type] = set()

    def note(value: Any) -> Any:
        classes.add(type(value))
        return registry.reduce(value)

    add_object(_C.Encoder(grads=False), obj, note)
    return classes
