"""A layer's settings, such as its kernel size, as values that JSON takes."""

import inspect
import math
from functools import lru_cache
from typing import Any

from torch import nn

from gradwire import _torch

_LONGEST = 64


@lru_cache(maxsize=512)
def _names(cls: Any) -> tuple[str, ...]:
    """By convention a layer keeps its constructor's arguments under their own names."""
    try:
        arguments = list(inspect.signature(cls.__init__).parameters)[1:]
    except (TypeError, ValueError):
        arguments = []
    declared = getattr(cls, "__constants__", ())
    return tuple(dict.fromkeys([*arguments, *sorted(declared)]))


def _is_plain(value: Any) -> bool:
    if type(value) is float:
        return math.isfinite(value)
    return value is None or type(value) in (bool, int) or _is_short(value, str)


def _is_short(value: Any, kind: Any) -> bool:
    return isinstance(value, kind) and len(value) <= _LONGEST


def settings_of(module: nn.Module) -> dict[str, Any]:
    found: dict[str, Any] = {}
    cls: Any = type(module)
    attributes = vars(module)
    for name in _names(cls):
        value = attributes.get(name, module)
        if _is_plain(value):
            found[name] = value
        elif _is_short(value, tuple | list) and all(map(_is_plain, value)):
            found[name] = list(value)
        elif name == "bias" and name in _torch.parameter_table(module):
            found[name] = _torch.parameter_table(module)[name] is not None
    return found
