"""Values that have no tag of their own in the format, as a kind, details and contents.

A class travels by name, and is rebuilt only if the reader has registered it as a pytree node or
lists it in `allow`. Nothing is imported by name. The kinds are listed in docs/format.md.
"""

import dataclasses
import datetime
import decimal
import enum
import fractions
import pathlib
import sys
import uuid
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from typing import Any

import torch

from gradwire._objects import arrays
from gradwire._torch import pytree
from gradwire.errors import Error, FormatError, GraphError

_FACTORIES = {factory.__name__: factory for factory in (dict, float, int, list, set, str, tuple)}
_BASES = (dict, list, tuple, set, frozenset)
_SCALARS: dict[type, Callable[[Any], Any]] = {
    int: int.__int__,
    float: float.__float__,
    str: "".join,
}


def _ordered_dict(metadata: Any, items: dict[Any, Any]) -> OrderedDict[Any, Any]:
    result = OrderedDict(items)
    if metadata is not None:
        # A state dict keeps its modules' versions here.
        result.__dict__["_metadata"] = metadata
    return result


def _factory_name(value: defaultdict[Any, Any]) -> str | None:
    return next((name for name, kind in _FACTORIES.items() if kind is value.default_factory), None)


def _as_text(value: Any) -> tuple[None, str]:
    return None, str(value)


def _ends(value: Any) -> tuple[None, tuple[Any, ...]]:
    return None, (value.start, value.stop, value.step)


# For each type: its kind, how to take it apart, and how to put it together.
_STANDARD: dict[type, tuple[str, Callable[[Any], tuple[Any, Any]], Callable[[Any, Any], Any]]] = {
    OrderedDict: (
        "ordered_dict",
        lambda value: (getattr(value, "_metadata", None), dict(value)),
        _ordered_dict,
    ),
    defaultdict: (
        "default_dict",
        lambda value: (_factory_name(value), dict(value)),
        lambda factory, items: defaultdict(_FACTORIES.get(factory), items),
    ),
    Counter: ("counter", lambda value: (None, dict(value)), lambda _, items: Counter(dict(items))),
    deque: (
        "deque",
        lambda value: (value.maxlen, list(value)),
        lambda cap, items: deque(items, cap),
    ),
    torch.Size: (
        "size",
        lambda value: (None, list(value)),
        lambda _, sizes: torch.Size(sizes),
    ),
    bytearray: (
        "bytearray",
        lambda value: (None, bytes(value)),
        lambda _, data: bytearray(memoryview(data)),
    ),
    range: ("range", _ends, lambda _, ends: range(*tuple.__iter__(ends))),
    slice: ("slice", _ends, lambda _, ends: slice(*tuple.__iter__(ends))),
    type(...): ("ellipsis", lambda _: (None, None), lambda *_: ...),
    type(pathlib.Path()): ("path", _as_text, lambda _, text: pathlib.Path(text)),
    decimal.Decimal: ("decimal", _as_text, lambda _, text: decimal.Decimal(text)),
    uuid.UUID: ("uuid", _as_text, lambda _, text: uuid.UUID(text)),
    fractions.Fraction: (
        "fraction",
        lambda value: (value.denominator, value.numerator),
        lambda denominator, numerator: fractions.Fraction(int(numerator), int(denominator)),
    ),
    datetime.date: ("date", _as_text, lambda _, text: datetime.date.fromisoformat(text)),
    datetime.datetime: (
        "datetime",
        _as_text,
        lambda _, text: datetime.datetime.fromisoformat(text),
    ),
    datetime.timedelta: (
        "timedelta",
        lambda value: (None, value // datetime.timedelta.resolution),
        lambda _, count: datetime.timedelta(microseconds=count),
    ),
}
_BUILDERS = {kind: build for kind, _, build in _STANDARD.values()} | arrays.BUILDERS


def class_name(cls: type) -> str:
    # multiprocessing's children know their parent's main module by another name.
    return f"{cls.__module__.replace('__mp_main__', '__main__')}.{cls.__qualname__}"


def _reduce_pytree(value: Any) -> tuple[str, Any, Any]:
    children, context = pytree.SUPPORTED_NODES[type(value)].flatten_fn(value)
    contents: Any = tuple(children)
    if isinstance(value, Mapping) and list(map(id, value.values())) == list(map(id, children)):
        contents = dict(value)
    return "pytree", (class_name(type(value)), context), contents


def reduce(value: Any) -> Any:
    """A tuple (kind, details, contents), or a value that takes this one's place."""
    cls = type(value)
    if cls in _STANDARD:
        kind, take_apart, _ = _STANDARD[cls]
        return kind, *take_apart(value)
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(value, numpy.ndarray | numpy.generic):
        return arrays.reduce(value)
    stages = sys.modules.get("gradwire._stages")
    if stages is not None and isinstance(value, stages.Stage):
        return "stage", None, value._to_payload()
    if isinstance(value, enum.Enum):
        return "enum", class_name(cls), value.value
    if isinstance(value, tuple) and hasattr(cls, "_make"):
        return "named_tuple", (class_name(cls), list(cls._fields)), tuple(value)
    if dataclasses.is_dataclass(cls) and not isinstance(value, Mapping):
        names = [field.name for field in dataclasses.fields(cls) if hasattr(value, field.name)]
        return "dataclass", class_name(cls), {name: getattr(value, name) for name in names}
    if cls in pytree.SUPPORTED_NODES:
        return _reduce_pytree(value)
    for base in _BASES:
        if isinstance(value, base):
            return "subclass", class_name(cls), base(value)
    for scalar, convert in _SCALARS.items():
        if isinstance(value, scalar):
            return convert(value)
    if (tensor := arrays.from_other_library(value)) is not None:
        return tensor
    advice = "send its state_dict()" if hasattr(value, "state_dict") else "send plain values"
    if isinstance(value, torch.nn.Module):
        advice = "make a stage of it with gw.stage, send its state_dict()"
    raise GraphError(
        f"a value of type {class_name(cls)} cannot travel; {advice}, or register the class as a "
        "pytree node"
    )


def _check_fields(cls: type, known: list[str], sent: list[str]) -> None:
    if known != sent:
        raise GraphError(f"{class_name(cls)} has the fields {known} here, but was sent with {sent}")


def _named_tuple(cls: Any, fields: list[str], items: tuple[Any, ...]) -> Any:
    _check_fields(cls, list(cls._fields), fields)
    return cls._make(items)


def _dataclass(cls: Any, _: None, items: dict[str, Any]) -> Any:
    fields = [field.name for field in dataclasses.fields(cls) if field.init or field.name in items]
    _check_fields(cls, sorted(fields), sorted(items))
    # The fields already hold what __post_init__ made of them.
    instance = object.__new__(cls)
    for name, item in items.items():
        object.__setattr__(instance, name, item)
    return instance


def _pytree(cls: type, context: Any, contents: Any) -> Any:
    if cls not in pytree.SUPPORTED_NODES:
        return contents
    children = contents.values() if isinstance(contents, dict) else contents
    return pytree.SUPPORTED_NODES[cls].unflatten_fn(list(children), context)


def _subclass(cls: Any, _: None, contents: Any) -> Any:
    if not issubclass(cls, _BASES):
        return contents
    return tuple.__new__(cls, contents) if issubclass(cls, tuple) else cls(contents)


_CLASS_BUILDERS: dict[str, Callable[[Any, Any, Any], Any]] = {
    "dataclass": _dataclass,
    "enum": lambda cls, _, value: cls(value) if issubclass(cls, enum.Enum) else value,
    "named_tuple": _named_tuple,
    "pytree": _pytree,
    "subclass": _subclass,
}


def _rebuild(kind: str, details: Any, contents: Any, allowed: Mapping[str, type]) -> Any:
    if kind in _BUILDERS:
        return _BUILDERS[kind](details, contents)
    if kind == "stage":
        from gradwire._stages import Stage  # Only a message with a stage pays for this import.

        return Stage._from_payload(contents)
    if kind not in _CLASS_BUILDERS:
        raise FormatError(f"the message holds a {kind!r}, which needs a newer gradwire")
    name, details = (details, None) if isinstance(details, str) else tuple.__iter__(details)
    cls = allowed.get(name) or next(
        (
            cls
            for cls in pytree.SUPPORTED_NODES
            if isinstance(cls, type) and class_name(cls) == name
        ),
        None,
    )
    return contents if cls is None else _CLASS_BUILDERS[kind](cls, details, contents)


# These builders walk their contents. A range or an expanded tensor in their place would take a few
# bytes to send, and all memory to walk.
_WALKED = {"ordered_dict", "default_dict", "counter", "deque", "size", *_CLASS_BUILDERS} - {"enum"}


def rebuild(kind: str, payload: Any, allowed: Mapping[str, type]) -> Any:
    try:
        details, contents = tuple.__iter__(payload)
        if kind in _WALKED and type(contents) not in _BASES:
            raise TypeError(f"it holds a {type(contents).__name__}")
        return _rebuild(kind, details, contents, allowed)
    except (Error, MemoryError):
        raise
    except Exception as error:
        raise FormatError(f"malformed message: its {kind!r} cannot be rebuilt: {error}") from error
