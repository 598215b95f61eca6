"""Finds out whether a value can travel, by encoding it."""

from typing import Any

from gradwire import _C
from gradwire._objects.kinds import Reduce
from gradwire.errors import GraphError


def is_refusal(error: GraphError) -> bool:
    """Whether the encoder raised this error because a value cannot travel.

    Encoding a remote tensor fetches it, and so may raise the failure of an earlier remote op. That
    is of a subclass, and is raised only once, so it must reach the caller as it is.
    """
    return type(error) is GraphError


def try_encoding(value: Any, reduce: Reduce) -> _C.Encoder | None:
    """Returns an encoder that holds the value, or None if the value cannot travel."""
    encoder = _C.Encoder(grads=False)
    try:
        encoder.add_object(value, reduce, [])
    except GraphError as error:
        if is_refusal(error):
            return None
        raise
    return encoder
