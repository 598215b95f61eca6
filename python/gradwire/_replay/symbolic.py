"""The ops of programs with free sizes: arithmetic on sizes, checks, and calls of regions."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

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
    "gw::absolute": operator.abs,
    "gw::add": operator.add,
    "gw::and": operator.and_,
    "gw::call": _call,
    "gw::ceiling": math.ceil,
    "gw::choose": lambda condition, first, second: first if condition else second,
    "gw::data": operator.attrgetter("data"),
    "gw::divide": operator.truediv,
    "gw::equal": operator.eq,
    "gw::finfo": _finfo,
    "gw::float": float,
    "gw::floor": math.floor,
    "gw::floor_divide": operator.floordiv,
    "gw::greater": operator.gt,
    "gw::greater_equal": operator.ge,
    "gw::less": operator.lt,
    "gw::less_equal": operator.le,
    "gw::maximum": max,
    "gw::minimum": min,
    "gw::modulo": operator.mod,
    "gw::multiply": operator.mul,
    "gw::negate": operator.neg,
    "gw::not": operator.not_,
    "gw::not_equal": operator.ne,
    "gw::or": operator.or_,
    "gw::power": operator.pow,
    "gw::require": _require,
    "gw::round": round,
    "gw::square_root": math.sqrt,
    "gw::subtract": operator.sub,
    "gw::sum": sum,
    "gw::truncate": math.trunc,
}
