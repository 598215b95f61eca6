"""Loads only some entries of a message's top-level dict."""

import reprlib
from collections.abc import Collection, Hashable, Iterable
from typing import Any

from gradwire import _C
from gradwire.errors import FormatError


def wanted_keys(only: Iterable[Hashable]) -> dict[Hashable, None]:
    if isinstance(only, str | bytes) or not isinstance(only, Iterable):
        raise TypeError(f"only takes a list of keys, such as [{only!r}]")
    return dict.fromkeys(only)


def select(message: _C.Message, wanted: Collection[Hashable], graph: bool, can_seek: bool) -> bool:
    """Narrows the message, and returns whether what is left needs its graph.

    A key such as an enum or a NumPy integer is known only once its entry is loaded. If one of those
    could be a wanted key, they all stay until `drop_others`.
    """
    keys = message.keys()
    if keys is None:
        raise TypeError("only= takes entries of a dict, and this file holds something else")
    try:
        plain = set(keys) - {...}
    except TypeError:
        raise FormatError("malformed message: a dict has an unhashable key") from None
    missing = [key for key in wanted if key not in plain]
    if missing and ... not in keys:
        raise _no_such_entries(missing, keys)
    chosen = [bool(missing) if key is ... else key in wanted for key in keys]
    return message.select(chosen, graph, can_seek)


def drop_others(loaded: Any, wanted: Collection[Hashable]) -> Any:
    keys = dict.fromkeys(loaded.keys())
    if missing := [key for key in wanted if key not in keys]:
        raise _no_such_entries(missing, [])
    for key in keys:
        if key not in wanted:
            del loaded[key]
    return loaded


def _no_such_entries(missing: list[Hashable], keys: list[Any]) -> KeyError:
    brief = reprlib.Repr()
    brief.maxlist, brief.maxstring = 12, 200
    known = f"; its keys are {brief.repr(keys)}" if keys else ""
    return KeyError(f"the file lacks {brief.repr(missing)}{known}")
