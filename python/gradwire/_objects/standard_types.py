"""The kinds for the types of Python's standard library, and for `torch.Size`."""

import datetime
import decimal
import fractions
import pathlib
import uuid
import warnings
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from gradwire import _torch
from gradwire._objects.kinds import Kind

_SCALARS = (bool, bytes, complex, float, int, str)
_CONTAINERS = (Counter, deque, dict, frozenset, list, OrderedDict, set, tuple)
FACTORIES: dict[str, Any] = {each.__name__: each for each in (*_SCALARS, *_CONTAINERS)}
"""The default factories that a `defaultdict` keeps when it is sent."""


def _versions(value: OrderedDict[Any, Any]) -> Any:
    return getattr(value, _torch.VERSIONS_ATTRIBUTE, None)


def _ordered_dict(items: dict[Any, Any], versions: Any) -> OrderedDict[Any, Any]:
    result = OrderedDict(items)
    if versions is not None:
        vars(result)[_torch.VERSIONS_ATTRIBUTE] = versions
    return result


def _default_dict(items: dict[Any, Any], factory: str) -> defaultdict[Any, Any]:
    return defaultdict(FACTORIES.get(factory), items)


def factory_name(value: defaultdict[Any, Any]) -> str | None:
    factory = value.default_factory
    name = next((name for name, kind in FACTORIES.items() if kind is factory), None)
    if name is None and factory is not None:
        warnings.warn(
            f"a defaultdict arrives without its factory, {getattr(factory, '__name__', factory)}, "
            "since code does not travel: set its default_factory again after loading",
            stacklevel=2,
        )
    return name


def _ends(value: Any) -> tuple[None, tuple[Any, ...]]:
    return None, (value.start, value.stop, value.step)


def _container(name: str, contents: Any, make: Any, details: Any = lambda _: None) -> Kind:
    """For a type that `make(contents(value), details(value))` rebuilds."""
    return Kind(name, lambda x: (details(x), contents(x)), lambda sent, x: make(x, sent), True)


def _text(name: str, parse: Callable[[str], Any]) -> Kind:
    return Kind(name, lambda value: (None, str(value)), lambda _, text: parse(text))


STANDARD_TYPES: dict[type, Kind] = {
    OrderedDict: _container("ordered_dict", dict, _ordered_dict, _versions),
    defaultdict: _container("default_dict", dict, _default_dict, factory_name),
    deque: _container("deque", list, deque, lambda value: value.maxlen),
    Counter: _container("counter", dict, lambda items, _: Counter(dict(items))),
    torch.Size: _container("size", list, lambda items, _: torch.Size(items)),
    Namespace: _container("namespace", vars, lambda items, _: Namespace(**items)),
    SimpleNamespace: _container("simple_namespace", vars, lambda x, _: SimpleNamespace(**x)),
    bytearray: Kind(
        "bytearray",
        lambda value: (None, bytes(value)),
        lambda _, data: bytearray(bytes.__bytes__(data)),
    ),
    range: Kind("range", _ends, lambda _, ends: range(*tuple.__iter__(ends))),
    slice: Kind("slice", _ends, lambda _, ends: slice(*tuple.__iter__(ends))),
    type(...): Kind("ellipsis", lambda _: (None, None), lambda *_: ...),
    type(pathlib.Path()): _text("path", pathlib.Path),
    decimal.Decimal: _text("decimal", decimal.Decimal),
    uuid.UUID: _text("uuid", uuid.UUID),
    datetime.date: _text("date", datetime.date.fromisoformat),
    datetime.datetime: _text("datetime", datetime.datetime.fromisoformat),
    fractions.Fraction: Kind(
        "fraction",
        lambda value: (value.denominator, value.numerator),
        lambda denominator, numerator: fractions.Fraction(int(numerator), int(denominator)),
    ),
    datetime.timedelta: Kind(
        "timedelta",
        lambda value: (None, value // datetime.timedelta.resolution),
        lambda _, count: datetime.timedelta(microseconds=count),
    ),
}
