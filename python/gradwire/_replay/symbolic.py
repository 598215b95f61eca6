"""The ops of programs with free sizes: arithmetic on sizes, checks, and calls of regions."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gradwire._torch.arithmetic import ARITHMETIC_OPS
from gradwire.errors import GraphError


class Region:
    """A part of a stage that runs under a context or with a backward of its own."""

    def run(self, arguments: Sequence[Any]) -> Sequence[Any]:
        raise NotImplementedError


def _call(region: Region, arguments: Sequence[Any]) -> Sequence[Any]:
    if not isinstance(region, Region):
        raise GraphError("gw::call takes a region of a stage")
    return region.run(arguments)


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise GraphError(message)


def _finfo(dtype: torch.dtype, limit: str) -> float:
    limits = torch.finfo(dtype)
    return {"min": limits.min, "max": limits.max, "eps": limits.eps, "tiny": limits.tiny}[limit]


SYMBOLIC_BUILTINS: dict[str, Callable[..., Any]] = {
    "gw::call": _call,
    "gw::data": operator.attrgetter("data"),
    "gw::finfo": _finfo,
    "gw::require": _require,
    **{name: row[0] for name, row in ARITHMETIC_OPS.items()},
}
