"""Hands an object to the extension's encoder, and names the path to whatever cannot travel."""

from typing import Any

from torch import Tensor

from gradwire import _C
from gradwire._objects import registry, subclasses
from gradwire._objects.kinds import REGISTER, Reduce, class_name
from gradwire._objects.trial_encoding import is_refusal
from gradwire.errors import GraphError

_LONGEST_PATH = 12


def add_object(encoder: _C.Encoder, obj: Any, reduce: Reduce) -> None:
    steps: list[Any] = []
    try:
        encoder.add_object(obj, reduce, steps)
    except GraphError as error:
        if not is_refusal(error):
            raise
        # The innermost comes first. A list holds a container that was taken apart, and is no key.
        keys = [step for step in steps if type(step) is not list]
        owners = [type(step[0]) for step in steps if type(step) is list]
        path = "".join(f"[{key!r}]" for key in keys[: -_LONGEST_PATH - 1 : -1])
        message = f"obj{path}{'...' if len(keys) > _LONGEST_PATH else ''}: {error}"
        if owner := next((cls for cls in owners if cls.__module__ != "collections"), None):
            name = class_name(owner)
            message += f". It is inside a {name}, whose state you can choose with {REGISTER}"
        raise GraphError(message) from error.__cause__


def sent_tensors(obj: Any) -> list[Tensor]:
    """The distinct tensors of an object, in the order in which they are sent."""
    encoder = _C.Encoder(grads=False)
    add_object(encoder, obj, registry.reduce_cut)
    owners = map(subclasses.owner_of, encoder.tensors(0).values())
    return list({id(tensor): tensor for tensor in owners}.values())


def classes_in(obj: Any) -> set[type]:
    """The classes of an object's values that have no tag of their own in the format."""
    classes: set[type] = set()

    def note(value: Any) -> Any:
        classes.add(type(value))
        return registry.reduce_cut(value)

    add_object(_C.Encoder(grads=False), obj, note)
    return classes
