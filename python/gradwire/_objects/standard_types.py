"""The kinds for the types of Python's standard library, and for `torch.Size`."""

import argparse
import datetime
import decimal
import fractions
import pathlib
import uuid
import warnings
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


def _ordered_dict(metadata: Any, items: dict[Any, Any]) -> OrderedDict[Any, Any]:
    result = OrderedDict(items)
    if metadata is not None:
        vars(result)[_torch.VERSIONS_ATTRIBUTE] = metadata
    return result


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


def _container(name: str, base: type, make: Callable[[Any], Any]) -> Kind:
    """For a type that has no details, and that `make` builds from a plain `base`."""
    return Kind(name, lambda value: (None, base(value)), lambda _, items: make(items), True)


def _namespace(name: str, cls: type) -> Kind:
    return Kind(name, lambda value: (None, vars(value)), lambda _, items: cls(**items), True)


def _text(name: str, parse: Callable[[str], Any]) -> Kind:
    return Kind(name, lambda value: (None, str(value)), lambda _, text: parse(text))


STANDARD_TYPES: dict[type, Kind] = {
    OrderedDict: Kind(
        "ordered_dict",
        lambda value: (getattr(value, _torch.VERSIONS_ATTRIBUTE, None), dict(value)),
        _ordered_dict,
        is_container=True,
    ),
    defaultdict: Kind(
        "default_dict",
        lambda value: (factory_name(value), dict(value)),
        lambda factory, items: defaultdict(FACTORIES.get(factory), items),
        is_container=True,
    ),
    deque: Kind(
        "deque",
        lambda value: (value.maxlen, list(value)),
        lambda cap, items: deque(items, cap),
        is_container=True,
    ),
    Counter: _container("counter", dict, lambda items: Counter(dict(items))),
    torch.Size: _container("size", list, torch.Size),
    argparse.Namespace: _namespace("namespace", argparse.Namespace),
    SimpleNamespace: _namespace("simple_namespace", SimpleNamespace),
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
