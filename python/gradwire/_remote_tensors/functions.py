"""The functions of torch's Python API that a worker is sent whole, and their names on the link.

The worker calls the same function, so its own torch chooses the kernels. Any other function reaches
it as the ATen ops that the client's torch chose for a CPU.
"""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

CALL, WHOLE = "call::", "whole::"
"""Prefixes of an op's name. CALL runs without autograd, and WHOLE can keep a graph."""


class Kind(enum.Enum):
    VIEW = enum.auto()
    POINTWISE = enum.auto()
    OTHER = enum.auto()
    LINEAR = enum.auto()
    """It is common enough to have a backward of its own, which is one op as well."""
    DEVICE_DEPENDENT = enum.auto()
    """An accelerator has other kernels for it, so it is sent whole there even with gradients."""


_NAMES = {
    Kind.VIEW: """__getitem__ chunk expand expand_as movedim narrow permute select split
        split_with_sizes squeeze t transpose unbind unflatten unsqueeze view view_as""",
    Kind.POINTWISE: """__add__ __mul__ __neg__ __pow__ __radd__ __rmul__ __sub__ __truediv__ abs add
        bfloat16 clamp clone contiguous cos div exp flatten float gelu half log masked_fill mul neg
        pow relu reshape rsqrt sigmoid silu sin sqrt square sub tanh to type_as where
        __iadd__ __imul__ __isub__ add_ addcdiv_ addcmul_ div_ lerp_ mul_ sqrt_ sub_ zero_""",
    Kind.LINEAR: "linear",
    Kind.OTHER: """__matmul__ addmm bmm cat log_softmax matmul mean mm repeat softmax stack
        sum index_copy_""",
    Kind.DEVICE_DEPENDENT: """batch_norm dropout group_norm gru gru_cell instance_norm layer_norm
        lstm lstm_cell multi_head_attention_forward rms_norm rnn_relu rnn_tanh
        scaled_dot_product_attention""",
}


def linear_backward(
    gradient: Tensor, x: Tensor | None, weight: Tensor | None, has_bias: bool
) -> tuple[Tensor, ...]:
    """The gradient for the input if `weight` is given, for the weight if `x` is, and for the bias.

    These are the ops of torch's own backward, in its order, so the results have the same bits.
    """
    rows, found = gradient.reshape(-1, gradient.size(-1)), []
    if weight is not None:
        found.append(rows.mm(weight).view(*gradient.shape[:-1], -1))
    if x is not None:
        found.append(rows.t().mm(x.view(-1, x.size(-1))))
    if has_bias:
        found.append(rows.sum(0))
    return tuple(found)


class Function(NamedTuple):
    name: str
    function: Callable[..., Any]
    kind: Kind


BY_NAME = {
    f"{prefix}.{name}": Function(f"{prefix}.{name}", getattr(owner, name), kind)
    for kind, names in _NAMES.items()
    for name in names.split()
    for prefix, owner in {"Tensor": Tensor, "torch": torch, "F": functional}.items()
    if callable(getattr(owner, name, None))
}
BY_NAME["linear_backward"] = Function("linear_backward", linear_backward, Kind.OTHER)
BY_FUNCTION = {each.function: each for each in BY_NAME.values()}


def named(op_name: str) -> Function | None:
    prefix, _, name = op_name.partition("::")
    return BY_NAME.get(name) if f"{prefix}::" in (CALL, WHOLE) else None


def index(tensor: Tensor, key: Any) -> Tensor:
    """`tensor[key]` on the worker. A slice arrives as {None: its parts}, and an ellipsis as {}."""
    items = key if type(key) is tuple else (key,)
    return tensor[tuple([(slice(*x[None]) if x else ...) if type(x) is dict else x for x in items])]
