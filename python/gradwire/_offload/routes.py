"""How each op reaches a worker, as far as its schema tells."""

import enum
import functools
from typing import Any

import torch

from gradwire import _torch
from gradwire._remote_tensors import worker_ops


class Route(enum.Enum):
    DIRECT = enum.auto()
    """The worker runs it."""
    RANDOM = enum.auto()
    """The worker runs it, with a seed from the client's generator."""
    COMPOSITE = enum.auto()
    """It is made of other ops. It arrives whole only where autograd is off."""
    OUT = enum.auto()
    """It has an `out=` argument."""
    RESHAPING = enum.auto()
    """It changes a tensor's geometry in place."""
    HOME = enum.auto()
    """No worker may run it."""


_RESHAPING = ("aten::set_", "aten::resize_")


@functools.cache
def route_of(op: Any) -> Route:
    if _torch.composite_kernel(op) is not None:
        return Route.COMPOSITE
    if torch.Tag.inplace_view in op.tags or op.name().startswith(_RESHAPING):
        return Route.RESHAPING
    if worker_ops.is_allowed(op.name()):
        return Route.RANDOM if worker_ops.draws(op) else Route.DIRECT
    has_out = any(each.is_out for each in _torch.schema_of(op).arguments)
    return Route.OUT if has_out else Route.HOME


def leaves_the_worker(kwargs: dict[str, Any]) -> bool:
    """Whether an op is asked for a result of a kind that only the client has."""
    return (
        bool(kwargs.get("pin_memory"))
        or kwargs.get("layout") not in (None, torch.strided)
        or getattr(kwargs.get("device"), "type", "cpu") != "cpu"
    )
