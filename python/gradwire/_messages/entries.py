"""Loads only some entries of a message's top-level dict."""

import reprlib
from collections.abc import Collection, Hashable, Iterable
from typing import Any

from gradwire.errors import FormatError


def wanted_keys(only: Iterable[Hashable]) -> dict[Hashable, None]:
    if isinstance(only, str | bytes) or not isinstance(only, Iterable):
        raise TypeError(f"only takes a list of keys, such as [{only!r}]")
    return dict.fromkeys(only)


def choose(wanted: Collection[Hashable], keys: list[Any]) -> list[bool]:
    """Says which of a message's keys to load.

    A key such as an enum or a NumPy integer is known only once its entry is loaded. If one of those
    could be a wanted key, they all stay until `drop_others`.
    """
    try:
        plain = set(keys) - {...}
    except TypeError:
        raise FormatError("malformed message: a dict has an unhashable key") from None
    missing = [key for key in wanted if key not in plain]
    if missing and ... not in keys:
        raise _no_such_entries(missing, keys)
    return [bool(missing) if key is ... else key in wanted for key in keys]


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
