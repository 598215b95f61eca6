"""The kinds for the types of Python's standard library, and for `torch.Size`."""

import argparse
import datetime
import decimal
import fractions
import pathlib
import uuid
import warnings
from collections import Counter, OrderedDict, defaultdict, deque
from types import SimpleNamespace
from typing import Any

import torch

from gradwire import _torch
from gradwire._objects.kinds import Kind

_SCALARS = (bool, bytes, complex, float, int, str)
_CONTAINERS = (Counter, deque, dict, frozenset, list, OrderedDict, set, tuple)
FACTORIES: dict[str, Any] = {each.__name__: each for each in (*_SCALARS, *_CONTAINERS)}
"""Those that a `defaultdict` keeps."""


def _ordered_dict(metadata: Any, items: dict[Any, Any]) -> OrderedDict[Any, Any]:
    result = OrderedDict(items)
    if metadata is not None:
        _torch.set_state_dict_versions(result, metadata)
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


def _attributes(value: Any) -> tuple[None, dict[str, Any]]:
    return None, vars(value)


def _as_text(value: Any) -> tuple[None, str]:
    return None, str(value)


def _ends(value: Any) -> tuple[None, tuple[Any, ...]]:
    return None, (value.start, value.stop, value.step)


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
    Counter: Kind(
        "counter",
        lambda value: (None, dict(value)),
        lambda _, items: Counter(dict(items)),
        is_container=True,
    ),
    deque: Kind(
        "deque",
        lambda value: (value.maxlen, list(value)),
        lambda cap, items: deque(items, cap),
        is_container=True,
    ),
    argparse.Namespace: Kind(
        "namespace", _attributes, lambda _, items: argparse.Namespace(**items), is_container=True
    ),
    SimpleNamespace: Kind(
        "simple_namespace",
        _attributes,
        lambda _, items: SimpleNamespace(**items),
        is_container=True,
    ),
    torch.Size: Kind(
        "size",
        lambda value: (None, list(value)),
        lambda _, sizes: torch.Size(sizes),
        is_container=True,
    ),
    bytearray: Kind(
        "bytearray",
        lambda value: (None, bytes(value)),
        lambda _, data: bytearray(bytes.__bytes__(data)),
    ),
    range: Kind("range", _ends, lambda _, ends: range(*tuple.__iter__(ends))),
    slice: Kind("slice", _ends, lambda _, ends: slice(*tuple.__iter__(ends))),
    type(...): Kind("ellipsis", lambda _: (None, None), lambda *_: ...),
    type(pathlib.Path()): Kind("path", _as_text, lambda _, text: pathlib.Path(text)),
    decimal.Decimal: Kind("decimal", _as_text, lambda _, text: decimal.Decimal(text)),
    uuid.UUID: Kind("uuid", _as_text, lambda _, text: uuid.UUID(text)),
    fractions.Fraction: Kind(
        "fraction",
        lambda value: (value.denominator, value.numerator),
        lambda denominator, numerator: fractions.Fraction(int(numerator), int(denominator)),
    ),
    datetime.date: Kind("date", _as_text, lambda _, text: datetime.date.fromisoformat(text)),
    datetime.datetime: Kind(
        "datetime",
        _as_text,
        lambda _, text: datetime.datetime.fromisoformat(text),
    ),
    datetime.timedelta: Kind(
        "timedelta",
        lambda value: (None, value // datetime.timedelta.resolution),
        lambda _, count: datetime.timedelta(microseconds=count),
    ),
}
