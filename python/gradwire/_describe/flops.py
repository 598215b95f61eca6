"""An op's floating-point operations, by the formulas of torch.utils.flop_counter.

Those count products of matrices and convolutions, and nothing that is done element by element. They
leave out some fused kernels, which get the count of the products that they fuse.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import flop_counter

from gradwire._describe.network import PARAMETER, Op, Value, count_of
from gradwire._format.inspection.listings import Term
from gradwire._objects.walking import map_instances

# torch has no formula for these kernels, which do the same work as its flash attention.
_LIKE_FLASH = ("_scaled_dot_product_flash_attention_for_cpu", "_scaled_dot_product_fused_attention")
_RECURRENT = {"_cudnn_rnn", "mkldnn_rnn_layer", "gru", "lstm", "rnn_relu", "rnn_tanh"}
_ATTENDING = {"_native_multi_head_attention", "_transformer_encoder_layer_fwd"}
# Under inference_mode a record sees these, and not the ops that they call.
_COMPOSITE = {
    *("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
    *("einsum", "linear", "matmul", "scaled_dot_product_attention", "tensordot"),
}
_WITHOUT_FORMULA = _COMPOSITE | _RECURRENT | _ATTENDING


def _stand_in(value: Value) -> Tensor:
    return torch.empty(value.shape or (), dtype=getattr(torch, value.dtype or ""), device="meta")


def _fused(op: Op) -> int:
    """Each row of the input meets each weight matrix once."""
    *rows, width = op.inputs[0].shape or [0]
    matrices = {each for each in op.inputs if each.role == PARAMETER and (each.shape or [])[1:]}
    attention = 2 * rows[-1] * width if op.name in _ATTENDING else 0
    return int(2 * math.prod(rows) * (count_of(matrices) + attention))


def flops_of(
    op: Op, overload: Any, terms: list[Any], resolve: Callable[[Term], Value], known: dict[str, int]
) -> int | None:
    """`terms` are the op's listed args, and its kwargs if it has any. None if it is not known.

    torch's formulas are slow, so `known` keeps the counts of earlier ops for layers that repeat.
    """
    packet = getattr(overload, "overloadpacket", None)
    if op.name.startswith(_LIKE_FLASH) and not op.name.endswith("_backward"):
        packet = torch.ops.aten._scaled_dot_product_flash_attention
    formula = flop_counter.flop_registry.get(packet)
    if formula is None and op.name not in _WITHOUT_FORMULA:
        return 0
    if any(value.shape is None for value in (*op.inputs, *op.outputs)):
        return None
    if op.name in _RECURRENT or op.name in _ATTENDING:
        return _fused(op)
    key = repr((op.name, op.settings, [value.shape for value in (*op.inputs, *op.outputs)]))
    if key in known:
        return known[key]
    args, kwargs, *_ = map_instances(lambda term: _stand_in(resolve(term)), [*terms, {}], Term)
    results = tuple(map(_stand_in, op.outputs))
    try:
        if formula is not None:
            count = formula(*args, **kwargs, out_val=results if results[1:] else results[0])
        else:
            with flop_counter.FlopCounterMode(display=False) as counter:
                overload(*args, **kwargs)
            count = counter.get_total_flops()
    except (AssertionError, RuntimeError, TypeError, ValueError):
        return None  # The formula needs values, or does not know this form of the op.
    return known.setdefault(key, int(count))
