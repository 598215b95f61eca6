"""Finds the function for an op's name, if a message may run it."""

from collections.abc import Callable
from functools import cache
from importlib.resources import files
from typing import Any

import torch

from gradwire import _torch
from gradwire.replay.builtins import BUILTINS, DISPATCHED_BY

# The function to call, and the overload that it dispatches.
Resolved = tuple[Callable[..., Any], Any]

_UNINITIALISED = {
    "aten::empty.memory_format",
    "aten::empty_like",
    "aten::empty_permuted",
    "aten::empty_strided",
    "aten::new_empty",
    "aten::new_empty_strided",
}


@cache
def _allowed() -> frozenset[str]:
    lines = files(__package__).joinpath("allowed_ops.txt").read_text().splitlines()
    return frozenset(f"aten::{line}" for line in lines if not line.startswith("#"))


def is_allowed(name: str) -> bool:
    return name in BUILTINS or name in _allowed()


def find_overload(name: str) -> Any:
    """The registered op called `namespace::name.overload`, or None. Nothing is imported."""
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    try:
        found = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
    except (AttributeError, RuntimeError, TypeError):
        return None
    return found if hasattr(found, "_schema") else None


def _zero_filled(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def allocate(*args: Any, **kwargs: Any) -> torch.Tensor:
        result = function(*args, **kwargs)
        if result.layout == torch.strided:
            _torch.storage_bytes(result).zero_()
        return result

    return allocate


@cache
def resolve_allowed(name: str) -> Resolved | None:
    """None if this torch lacks the op."""
    if name in BUILTINS:
        return BUILTINS[name], DISPATCHED_BY.get(name)
    overload = find_overload(name)
    if overload is None:
        return None
    return _zero_filled(overload._op) if name in _UNINITIALISED else overload._op, overload
