"""Checks a call's arguments against those that a program was traced for.

A pattern is a dict with a "kind": "tensor" (with "dtype" and "shape"), "number", "constant" (with
"value"), "list" or "dict" (with "items"). An entry of a shape is a fixed size, or the name of a
free size, which must have one value throughout the call.
"""

from collections.abc import Mapping
from typing import Any

import torch

Pattern = dict[str, Any]


class Mismatch(Exception):
    """A value does not fit its pattern. The args are the keys that lead to it, and the problem."""

    def explain(self) -> str:
        *path, problem = self.args
        name, *keys = path or ["the arguments"]
        return f"{name}{''.join(f'[{key!r}]' for key in keys)}: {problem}"


def match(pattern: Pattern, value: Any, leaves: list[Any], sizes: dict[str, int]) -> None:
    """Appends the tensors and numbers of `value` to `leaves`, or raises Mismatch."""
    kind = pattern["kind"]
    if kind == "tensor":
        _match_tensor(pattern, value, sizes)
        leaves.append(value)
    elif kind == "number":
        if not isinstance(value, int | float):
            raise Mismatch(f"expected a number, got {type(value).__name__}")
        leaves.append(value)
    elif kind == "constant":
        if type(value) is not type(pattern["value"]) or value != pattern["value"]:
            raise Mismatch(f"the stage was made for {pattern['value']!r}, got {value!r}")
    else:
        items = pattern["items"]
        for key in _keys(kind, items, value):
            try:
                match(items[key], value[key], leaves, sizes)
            except Mismatch as mismatch:
                mismatch.args = key, *mismatch.args
                raise


def _keys(kind: str, items: Any, value: Any) -> Any:
    if kind == "dict":
        if not isinstance(value, Mapping):
            raise Mismatch(f"expected a dict of {list(items)}, got {type(value).__name__}")
        if value.keys() != items.keys():
            raise Mismatch(f"expected {list(items)}, got {list(value)}")
        return items
    if not isinstance(value, list | tuple) or len(value) != len(items):
        raise Mismatch(f"expected a list or tuple of {len(items)} items")
    return range(len(items))


def _match_tensor(pattern: Pattern, value: Any, sizes: dict[str, int]) -> None:
    if not isinstance(value, torch.Tensor):
        raise Mismatch(f"expected a tensor, got {type(value).__name__}")
    dtype, shape = pattern["dtype"], pattern["shape"]
    if value.dtype != dtype and not (
        (dtype.is_floating_point and value.is_floating_point())
        or (dtype.is_complex and value.is_complex())
    ):
        raise Mismatch(f"expected {dtype}, got {value.dtype}")
    actual = value.shape
    if len(actual) == len(shape):
        for size, expected in zip(actual, shape, strict=True):
            if size != (expected if type(expected) is int else sizes.setdefault(expected, size)):
                break
        else:
            return
    wanted = ", ".join(f"{size}={sizes[size]}" if size in sizes else str(size) for size in shape)
    raise Mismatch(
        f"expected shape [{wanted}], got {list(actual)}. "
        "Sizes other than the batch are fixed unless free= named them when the stage was made"
    )
