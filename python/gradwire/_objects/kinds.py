"""How the values of a class travel: as the name of a kind, details and contents.

The names are part of the format, and are listed in docs/format.md.
"""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

Reduce = Callable[[Any], Any]
"""Gives a ReducedObject, or a value that takes this one's place."""

REGISTER = "gradwire.register(cls, to_state, from_state) at both ends"
"""The remedy for a class that cannot travel as it is."""


class Kind(NamedTuple):
    """How to take apart and rebuild a class that gradwire knows, such as `deque`."""

    name: str
    take_apart: Callable[[Any], tuple[Any, Any]]
    """Gives the details and the contents, which hold only values that can travel."""
    build: Callable[[Any, Any], Any]
    is_container: bool = False
    """`build` iterates over the contents, so a reader first checks that they are a plain container.
    A range or an expanded tensor would take a few bytes to send, and all memory to iterate over."""


class Family(NamedTuple):
    """How to take apart and rebuild users' classes of one sort, such as dataclasses.

    The name of the class travels too.
    """

    name: str
    includes: Callable[[type], bool]
    take_apart: Callable[[Any], tuple[Any, Any]]
    """Returns details and contents. The details are the class's name, or begin with it."""
    build: Callable[[Any, Any, Any], Any]
    """Takes the reader's class, the rest of the details, and the contents."""
    is_container: bool = True
    own_attributes: Callable[[Any], Collection[str]] | None = None
    """Names the attributes that the contents include. If it is set, all others are sent too."""
    remedy: str | None = None
    """The error's advice to a reader that lacks the class. With None, it gets the contents."""
    builds_without_class: bool = False
    """If True, a reader that lacks the class calls `build` with None for it."""


def class_name(cls: type) -> str:
    # multiprocessing's children know their parent's main module by another name.
    return f"{cls.__module__.replace('__mp_main__', '__main__')}.{cls.__qualname__}"
