"""The ops that a server runs on a client's handles. Both sides read these lists."""

import enum
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradwire import _torch
from gradwire._objects.walking import tensors_in


class Access(enum.IntEnum):
    """What a client may do with a server's tensor."""

    OPEN = 1
    """Read it, and run the ops of OPEN_OPS."""
    SEALED = 2
    """Nothing. It is a weight that the server's own optimizer trains."""
    GRADIENT = 3
    """Run the ops of `gradient_result`. It is the gradient of a sealed weight."""
    SUMMARY = 4
    """Read it. It is a norm of such a gradient, or says whether that is finite."""


def _aten(names: str) -> frozenset[str]:
    return frozenset(f"aten::{name}" for name in names.split())


def _overloads(packets: str, prefix: str = "") -> frozenset[str]:
    """Every overload of these ops and of their in-place forms, but those with `out=`."""
    names = [prefix + name + end for name in packets.split() for end in ("", "_")]
    found = filter(None, (getattr(torch.ops.aten, name, None) for name in names))
    return frozenset(
        overload.name()
        for overload in (getattr(op, each) for op in found for each in op.overloads())
        if _torch.is_dispatched(overload.name())
        and not any(each.is_out for each in _torch.schema_of(overload).arguments)
    )


_ARITHMETIC = """abs add addcdiv addcmul clamp_max clamp_min copy div exp lerp log maximum minimum
    mul neg pow reciprocal rsqrt sign sqrt sub zero"""
_OTHER_POINTWISE = """bitwise_and bitwise_not bitwise_or clamp eq fill ge gt isinf isnan le lt
    masked_fill nan_to_num ne rsub sgn"""

POINTWISE = _overloads(f"{_ARITHMETIC} {_OTHER_POINTWISE}") | _aten("where.self maximum.out")
LISTWISE = _overloads(f"{_ARITHMETIC} norm", prefix="_foreach_")
FUSED = _overloads("adagrad_ adam_ adamw_ sgd_", prefix="_fused_")
UNSCALE = "aten::_amp_foreach_non_finite_check_and_unscale_"
REDUCTIONS = _aten(
    "all amax amin any dot linalg_vector_norm max mean mean.dim min sum sum.dim_IntList"
)
COPIES = _aten("_to_copy clone empty_like full_like ones_like zeros_like")
FACTORIES = _aten("new_empty new_empty_strided new_full new_ones new_zeros")
JOINS = _aten("cat stack")
PRODUCTS = _aten("addmm mm")
INDEXING = _aten("index.Tensor index_put_")
VIEWS = _aten(
    """_unsafe_view diagonal expand permute select.int slice.Tensor split.Tensor split_with_sizes
    squeeze squeeze.dim squeeze.dims t transpose.int unbind.int unsqueeze view view_as_complex
    view_as_real"""
)
OPEN_OPS = frozenset({UNSCALE}).union(
    POINTWISE, LISTWISE, FUSED, REDUCTIONS, COPIES, FACTORIES, JOINS, PRODUCTS, INDEXING, VIEWS
)

# Their kernels write to these arguments, and their schemas do not say so.
_UNDECLARED_WRITES = ("running_mean", "running_var")
_BATCH_NORM, _TRAINING = torch.ops.aten.native_batch_norm.default, 5


@functools.cache
def written_places(op: Any) -> tuple[tuple[int, str], ...]:
    """The position and the name of each argument that an overload may write to."""
    undeclared = () if "backward" in op.name() else _UNDECLARED_WRITES
    return tuple(
        (position, each.name)
        for position, each in enumerate(_torch.schema_of(op).arguments)
        if (each.alias_info and each.alias_info.is_write) or each.name in undeclared
    )


def written_by(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    if op is _BATCH_NORM and not args[_TRAINING]:
        return []
    return [args[at] if at < len(args) else kwargs.get(name) for at, name in written_places(op)]


class SealedGradient:
    """A gradient that its client may not read. It is no tensor, so no op or encoder takes it."""

    __slots__ = ("seen_steps", "tensor")

    def __init__(self, tensor: Tensor, seen_steps: float = math.inf) -> None:
        self.tensor = tensor
        # How many steps other clients had made when its oldest part was computed.
        self.seen_steps = seen_steps


# The ops that put a copy of a tensor from home on a server, and what may be done with the copy.
UPLOADS = {"aten::clone": Access.OPEN, "aten::_to_copy": Access.SUMMARY}
GRADIENT_OPS_IN_WORDS = (
    "it can be scaled, clamped, zeroed, and asked for its norm or whether it is finite"
)
ZEROING = _aten("zero_ _foreach_zero_ zeros_like new_empty_strided")
_SCALING = _aten(
    """mul.Tensor mul_.Tensor mul.Scalar mul_.Scalar div.Tensor div_.Tensor div.Scalar div_.Scalar
    neg neg_ _foreach_mul_.Scalar _foreach_mul_.Tensor _foreach_mul_.ScalarList
    _foreach_div_.Scalar _foreach_div_.Tensor _foreach_div_.ScalarList"""
)
_CLAMPING = _aten(
    """clamp clamp_ clamp_min_ clamp_max_ nan_to_num nan_to_num_ _foreach_clamp_min_.Scalar
    _foreach_clamp_max_.Scalar"""
)
_WITH_NUMBERS = ZEROING | _SCALING | _CLAMPING | _aten("clone isnan isinf abs") | {UNSCALE}
# What autograd accumulates with, and what `isfinite` is made of.
_WITH_ITS_LIKE = _aten("add.Tensor add_.Tensor copy_ eq.Tensor ne.Tensor")
_ON_MASKS = _aten("mul.Tensor bitwise_and.Tensor bitwise_or.Tensor bitwise_not")
_WITH_INFINITY = _aten("eq.Scalar ne.Scalar")
_NORMS = _aten("linalg_vector_norm _foreach_norm.Scalar")
_VERDICTS = _aten("all any")
GRADIENT_OPS = _WITH_NUMBERS | _WITH_ITS_LIKE | _ON_MASKS | _WITH_INFINITY | _NORMS | _VERDICTS


def gradient_result(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Access | None:
    """What an op on SealedGradients gives, or None if the op would tell more than it may."""
    if name == "aten::mul.Tensor" and args and not isinstance(args[0], SealedGradient):
        args = args[::-1]
    subjects = args[0] if args and isinstance(args[0], list) else args[:1]
    if not subjects or not all(isinstance(each, SealedGradient) for each in subjects):
        return None
    first, others = subjects[0].tensor, [*args[1:], *kwargs.values()]
    sealed = [each.tensor for each in others if isinstance(each, SealedGradient)]
    is_mask = first.dtype == torch.bool
    if any(each.numel() != 1 for each in tensors_in(others)):
        return None
    if sealed or name in _WITH_ITS_LIKE:
        alike = len(sealed) == 1 and sealed[0].shape == first.shape
        permitted = name in _WITH_ITS_LIKE or (is_mask and name in _ON_MASKS)
        return Access.GRADIENT if alike and permitted else None
    if name in _NORMS:
        dimensions = args[2] if len(args) > 2 and name == "aten::linalg_vector_norm" else None
        is_whole = not dimensions or len({at % first.dim() for at in dimensions}) == first.dim()
        return Access.SUMMARY if is_whole and not is_mask and "dim" not in kwargs else None
    if name in _VERDICTS:
        return Access.SUMMARY if is_mask else None
    if name in _WITH_INFINITY:
        return Access.GRADIENT if others in ([math.inf], [-math.inf]) else None
    return Access.GRADIENT if name in _WITH_NUMBERS or (is_mask and name in _ON_MASKS) else None
