"""Weights that a server's own optimizer trains, and what a client may do with their gradients."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradwire import _torch
from gradwire._objects.walking import map_instances, tensors_in
from gradwire._remote_tensors.operators import UNSCALE, OpCall, aten
from gradwire._remote_tensors.tensor import Flag, RemoteTensor
from gradwire.errors import GraphError

ZEROING = aten("zero_ _foreach_zero_ zeros_like new_empty_strided")
_SCALING = aten(
    """mul.Tensor mul_.Tensor mul.Scalar mul_.Scalar div.Tensor div_.Tensor div.Scalar div_.Scalar
    neg neg_ _foreach_mul_.Scalar _foreach_mul_.Tensor _foreach_mul_.ScalarList
    _foreach_div_.Scalar _foreach_div_.Tensor _foreach_div_.ScalarList"""
)
_CLAMPING = aten(
    """clamp clamp_ clamp_min_ clamp_max_ nan_to_num nan_to_num_ _foreach_clamp_min_.Scalar
    _foreach_clamp_max_.Scalar"""
)
_WITH_NUMBERS = ZEROING | _SCALING | _CLAMPING | aten("clone isnan isinf abs") | {UNSCALE}
# Autograd accumulates with these, and `isfinite` is made of them.
_WITH_A_GRADIENT = aten("add.Tensor add_.Tensor copy_ eq.Tensor ne.Tensor")
_ON_MASKS = aten("mul.Tensor bitwise_and.Tensor bitwise_or.Tensor bitwise_not")
_NORMS = aten("linalg_vector_norm _foreach_norm.Scalar")


def is_sealed(tensor: object) -> bool:
    return isinstance(tensor, RemoteTensor) and bool(tensor._handle.flags & Flag.SEALED)


class SealedGradient:
    """A gradient that its client may not read. It is no tensor, so no op or encoder takes it."""

    __slots__ = ("seen_steps", "tensor")

    def __init__(self, tensor: Tensor, seen_steps: float = math.inf) -> None:
        self.tensor = tensor
        # How many steps other clients had made when its oldest part was computed.
        self.seen_steps = seen_steps

    @property
    def stored(self) -> Tensor:
        return _torch.sparse_values(self.tensor) if self.tensor.is_sparse else self.tensor


def gradient_result(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> int | None:
    """The flags of an op's result on SealedGradients, or None if it would tell more than it may."""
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
    if sealed or name in _WITH_A_GRADIENT:
        alike = len(sealed) == 1 and sealed[0].shape == first.shape
        permitted = name in _WITH_A_GRADIENT or (is_mask and name in _ON_MASKS)
        return Flag.GRADIENT if alike and permitted else None
    if name in _NORMS:
        dimensions = args[2] if len(args) > 2 and name == "aten::linalg_vector_norm" else None
        is_whole = not dimensions or len({at % first.dim() for at in dimensions}) == first.dim()
        return 0 if is_whole and not is_mask and "dim" not in kwargs else None
    if name in ("aten::all", "aten::any"):
        return 0 if is_mask else None
    if name in ("aten::eq.Scalar", "aten::ne.Scalar"):
        return Flag.GRADIENT if others in ([math.inf], [-math.inf]) else None
    return Flag.GRADIENT if name in _WITH_NUMBERS or (is_mask and name in _ON_MASKS) else None


def result_flags(call: OpCall) -> int | None:
    """The same rule on the client, for any op. None means that the server would refuse it."""
    flags = 0
    for tensor in call.tensors:
        flags |= tensor._handle.flags if isinstance(tensor, RemoteTensor) else 0
    if not flags & Flag.GRADIENT or flags & Flag.SEALED:
        return None if flags & Flag.SEALED else 0

    def seal(tensor: RemoteTensor) -> RemoteTensor | SealedGradient:
        return SealedGradient(tensor) if tensor._handle.flags & Flag.GRADIENT else tensor

    args, kwargs = map_instances(seal, (call.args, call.kwargs), RemoteTensor)
    return gradient_result(call.op.name(), args, kwargs)


class WithheldGradient(Tensor):
    """What a loaded checkpoint leaves in place of a sealed gradient.

    It has no values and no memory. It can be zeroed, and a backward then replaces it.
    """

    is_zero: bool

    __torch_function__ = _torch.NO_TORCH_FUNCTION

    @staticmethod
    def __new__(cls: Any, parameter: Tensor, is_zero: bool) -> Any:
        made: Any = _torch.make_wrapper(
            cls, parameter.shape, dtype=parameter.dtype, device=_torch.CPU
        )
        made.is_zero = is_zero
        return made

    def __repr__(self) -> str:  # type: ignore[override]
        return f"WithheldGradient(size={tuple(self.shape)})"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any, kwargs: Any = None) -> Any:  # type: ignore[override]
        if op.name() not in ("aten::zero_", "aten::_foreach_zero_"):
            raise withheld_error()
        for tensor in tensors_in(args):
            if isinstance(tensor, cls):
                tensor.is_zero = True
            else:
                torch.zero_(tensor)
        return args[0] if op.name() == "aten::zero_" else None


def withheld_error() -> GraphError:
    return GraphError(
        "this gradient was for a server's own optimizer, so the checkpoint could not hold it: call "
        "zero_grad() after loading"
    )
