"""The walk over an object, with the path to whatever in it cannot travel."""

from typing import Any

from torch import Tensor

from gradwire import _C, containers
from gradwire.errors import GraphError

_LONGEST_PATH = 12


def add_object(encoder: _C.Encoder, obj: Any) -> None:
    keys: list[Any] = []
    try:
        encoder.add_object(obj, containers.reduce, keys)
    except GraphError as error:
        path = "".join(f"[{key!r}]" for key in keys[: -_LONGEST_PATH - 1 : -1])
        more = "..." if len(keys) > _LONGEST_PATH else ""
        raise GraphError(f"obj{path}{more}: {error}") from error.__cause__


def tensors_in(obj: Any) -> list[Tensor]:
    """The distinct tensors of an object, in the order in which they are sent."""
    encoder = _C.Encoder(grads=False)
    add_object(encoder, obj)
    return list(encoder.tensors(0).values())
