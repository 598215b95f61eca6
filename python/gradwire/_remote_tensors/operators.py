"""What both sides agree on: which ops a server runs, and how a queued op is named."""

import contextlib
import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from gradwire import _torch
from gradwire._objects.walking import tensors_in
from gradwire._remote_tensors import functions
from gradwire._replay import ops


def aten(names: str) -> frozenset[str]:
    return frozenset(f"aten::{name}" for name in names.split())


# The result is the same tensor under another name, so it shares the handle and nothing is queued.
ALIASES = aten("detach alias")
FUSED = frozenset(
    overload.name()
    for name in ("adagrad", "adam", "adamw", "sgd")
    for overload in _torch.overloads_named(f"aten::_fused_{name}_")
)
UNSCALE = "aten::_amp_foreach_non_finite_check_and_unscale_"
# Unlike all other ops, these leave it to their kernels to raise the versions of what they write.
FOREACH = "aten::_foreach_"
OVER_LISTS = (FOREACH, "aten::_fused_", "aten::_amp_foreach_")
# Dropout of every kind draws its mask with one of these. No other op draws on a worker.
DROPOUT = aten("bernoulli_.float native_dropout")
# Their second argument holds rows or classes of their first.
INDEXED = aten("embedding nll_loss_forward nll_loss2d_forward")
SETTING, GRADIENTS = "gw::setting", "gw::gradients"
"""gradwire's own ops on a worker: a change of a global setting, and a whole call's backward."""
SEED = "seed"
"""The keyword that a draw has in place of a generator. It is a float with a whole value."""

# These read only the shape and the dtype of their first argument. The first kind overwrite it.
FILLS = aten(
    """copy_ fill_.Scalar zero_ normal_ uniform_ bernoulli_.float exponential_ random_
    random_.to random_.from"""
)
SHAPE_ONLY = aten(
    """empty_like full_like ones_like zeros_like rand_like randn_like new_empty new_empty_strided
    new_full new_ones new_zeros"""
)

_SERVED = frozenset(
    """_to_copy _unsafe_view abs add addcdiv addcmul addmm all amax amin any bitwise_and bitwise_not
    bitwise_or cat clamp clamp_max clamp_min clone copy div dot empty_like eq exp fill full_like ge
    gt index index_put isinf isnan le lerp linalg_vector_norm log lt masked_fill max maximum mean
    min minimum mm mul nan_to_num ne neg new_empty new_empty_strided new_full new_ones new_zeros
    norm ones_like pow reciprocal rsqrt rsub sgn sign sqrt stack sub sum where zero
    zeros_like""".split()  # noqa: SIM905
)


def runs_on_a_worker(name: str) -> bool:
    """ATen's ops that a message may run, the kernels of fused optimizers and loss scaling, and
    whole functions."""
    if name.startswith("aten::"):
        return ops.is_allowed(name) or name in FUSED or name == UNSCALE
    return name in (SETTING, GRADIENTS) or functions.named(name) is not None


@functools.lru_cache(4096)
def runs_on_a_server(name: str) -> bool:
    """The ops of optimizers and clipping, with their in-place and foreach forms, and all views."""
    if not (name.startswith("aten::") and runs_on_a_worker(name)):
        return False
    plain = name.partition(".")[0].removeprefix("aten::").removeprefix("_foreach_").rstrip("_")
    is_view = getattr(ops.find_overload(name), "is_view", False)
    return plain in _SERVED or is_view or name in FUSED or name == UNSCALE


class Route(enum.Enum):
    """How an op runs on remote tensors, as far as its schema tells."""

    DIRECT = enum.auto()
    """The server runs it, if it is on its list."""
    RANDOM = enum.auto()
    COMPOSITE = enum.auto()
    """It is made of other ops. It arrives whole only where autograd is off."""
    OUT = enum.auto()
    """It has an `out=` argument."""
    RESHAPING = enum.auto()
    """It changes a tensor's geometry in place."""


@functools.cache
def argument_names(op: Any) -> list[str]:
    return [each.name for each in _torch.schema_of(op).arguments]


@functools.cache
def route_of(op: Any) -> Route:
    if op.name() not in ALIASES and _torch.composite_kernel(op) is not None:
        return Route.COMPOSITE
    if torch.Tag.inplace_view in op.tags or op.name().startswith(("aten::set_", "aten::resize_")):
        return Route.RESHAPING
    # The CPU's fused attention is tagged as random too, although it refuses dropout.
    if torch.Tag.nondeterministic_seeded in op.tags and "dropout_p" not in argument_names(op):
        return Route.RANDOM
    has_out = any(each.is_out for each in _torch.schema_of(op).arguments)
    return Route.OUT if has_out else Route.DIRECT


@functools.cache
def composite_kernel(op: Any) -> Callable[..., Any]:
    """The callback runs below autocast and the tracking of views, which this op's parts need."""
    kernel = _torch.composite_kernel(op)
    assert kernel is not None
    if _torch.has_own_kernel(op, "ADInplaceOrView"):
        return kernel
    # If autocast has a rule for the whole op, its arguments have been cast, and its parts must not.
    is_cast = _torch.has_own_kernel(op, "AutocastCPU")
    uncast = _torch.without_autocast if is_cast else contextlib.nullcontext

    def run(*args: Any, **kwargs: Any) -> Any:
        with torch.overrides.enable_reentrant_dispatch(), uncast():
            return kernel(*args, **kwargs)

    return run


class OpCall(NamedTuple):
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tensors: list[Any]
    """All tensors among the arguments, in order."""
    written: list[Any]
    """The tensors that the op writes to."""

    @classmethod
    def of(cls, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "OpCall":
        tensors: list[Any] = []
        for value in (*args, *kwargs.values()):
            items = value if isinstance(value, list | tuple) else [value]
            tensors += [each for each in items if isinstance(each, torch.Tensor)]
        return cls(op, args, kwargs, tensors, written_by(op, args, kwargs))

    def by_name(self) -> dict[str, Any]:
        return dict(zip(argument_names(self.op), self.args, strict=False)) | self.kwargs

    def returned_argument(self) -> int | str | None:
        """For an op that works in place and returns what it wrote: that position or keyword."""
        returns = _torch.schema_of(self.op).returns
        if len(returns) != 1 or not (returns[0].alias_info and returns[0].alias_info.is_write):
            return None
        position, keyword = next(iter(_torch.written_arguments(self.op).items()))
        return position if position < len(self.args) else keyword


def written_by(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    places = _torch.written_arguments(op)
    given = dict(zip(argument_names(op), args, strict=False)) | dict(kwargs) if places else {}
    # A batch norm updates its running statistics only in training.
    if "running_mean" in given and given.get("training") is False:
        return []
    return list(tensors_in([given.get(name) for name in places.values()]))


def list_results(result: Any) -> list[Any]:
    return list(result) if isinstance(result, list | tuple) else [result]


ABSENT = None
CONTIGUOUS = ()
Order = tuple[int, ...] | None
"""A result's dimensions from the outermost in memory to the innermost, or one of those two."""


def queued_name(name: str, orders: tuple[Order, ...]) -> str:
    """An op's name in a batch, which also says how its results are to be laid out.

    The client goes on with the strides that a meta kernel gave, so the real results need them too.
    """
    items = ("-" if each is ABSENT else ".".join(map(str, each)) or "c" for each in orders)
    return f"{name}|{','.join(items)}".rstrip("|")


def readable_name(text: str) -> str:
    return text.partition("|")[0].removeprefix(functions.CALL).removeprefix(functions.WHOLE)


def parse_queued_name(text: str) -> tuple[str, tuple[Order, ...]]:
    name, _, orders = text.partition("|")
    known = {"-": ABSENT, "c": CONTIGUOUS}
    return name, tuple(
        known[each] if each in known else tuple(map(int, each.split(".")))
        for each in filter(None, orders.split(","))
    )
