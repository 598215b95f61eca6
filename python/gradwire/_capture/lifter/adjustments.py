"""Finds out the fields of native nodes that Python cannot read, mostly by calling the node."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradwire import _C, _torch
from gradwire._contract import Adjustment, LiftedOp
from gradwire._torch import redispatching


def _sizes_of_blanks(node: Any, op: LiftedOp) -> LiftedOp:
    """The sizes of all inputs of `cat` or `block_diag` decide where each gradient begins."""
    operands = op.args[0]
    if any(operand.edge < 0 for operand in operands):
        output = _torch.outputs_of(node)[0]
        with torch.no_grad():
            gradients = node(torch.zeros((), dtype=output.dtype).expand(output.shape))
        for operand, gradient in zip(operands, gradients, strict=True):
            operand.sizes = gradient.shape
    return op


class _OffsetLog(redispatching.SideMode):
    def __init__(self) -> None:
        super().__init__()
        self.offsets: list[int] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.aten.as_strided.default:
            self.offsets.append(result.storage_offset())
        return result


def _as_strided(node: Any, op: LiftedOp) -> LiftedOp | None:
    """The backward views one buffer first as the output, and last as the input."""
    operand, sizes, strides, _ = op.args
    output = _torch.outputs_of(node)[0]
    with _OffsetLog() as log, torch.no_grad():
        gradient = node(torch.empty(output.shape, dtype=output.dtype, device="meta"))
    offset = log.offsets[0] - log.offsets[-1] if log.offsets else 0
    if offset < 0:
        return None
    operand.strides = gradient.stride() if log.offsets else None
    return LiftedOp("gw::as_strided", (operand, sizes, strides, offset), None, op.results, op.flags)


def _native_dropout(node: Any, op: LiftedOp) -> LiftedOp:
    """Outside training, the mask keeps everything and the backward does not scale."""
    operand, probability, _ = op.args
    train = True
    if op.results[1].all():
        with torch.no_grad():
            ones = torch.ones_like(op.results[1], dtype=_torch.outputs_of(node)[0].dtype)
            train = not torch.equal(node(ones), ones)
    return op._replace(args=(operand, probability, train))


def _softmax_backward(node: Any, op: LiftedOp) -> LiftedOp:
    return op._replace(args=(*op.args[:3], _torch.outputs_of(node)[0].dtype))


def _dense_product(node: Any, op: LiftedOp) -> LiftedOp | None:
    """Only its lack of strides shows that an input which was not saved is sparse."""
    for operand in op.args:
        if isinstance(operand, _C.Operand) and operand.strides == ():
            if operand.value is None:
                return None
            operand.strides = None
    return op


def _index_put(node: Any, op: LiftedOp) -> LiftedOp:
    """The backward puts zeros like the values, so these need to broadcast and have the dtype."""
    values = op.args[2]
    if values.edge < 0:
        values.sizes, values.dtype = (), _torch.outputs_of(node)[0].dtype
    return op


def _zeros_like_output(node: Any, sizes: Sequence[int]) -> Tensor:
    output = _torch.outputs_of(node)[0]
    return torch.zeros((), dtype=output.dtype, device=output.device).expand(sizes)


def _scatter_into(view: Callable[..., Tensor], node: Any, op: LiftedOp) -> LiftedOp:
    """The backward scatters zeros like the source, which has the shape of a view of the output."""
    target, source, *where = op.args
    if source.edge >= 0:
        return op
    sizes = view(torch.empty(_torch.outputs_of(node)[0].shape, device="meta"), *where).shape
    return op._replace(args=(target, _zeros_like_output(node, sizes), *where))


def _put(node: Any, op: LiftedOp) -> LiftedOp:
    """The backward puts zeros like the source, which has an element for each index."""
    target, index, source, accumulate = op.args
    if not isinstance(source, _C.Operand) or source.edge >= 0:
        return op
    return op._replace(args=(target, index, _zeros_like_output(node, index.shape), accumulate))


ADJUSTMENTS: dict[str, Adjustment] = {
    "aten::_index_put_impl_": _index_put,
    "aten::_softmax_backward_data": _softmax_backward,
    "aten::_unsafe_index_put": _index_put,
    "aten::addmm": _dense_product,
    "aten::as_strided": _as_strided,
    "aten::block_diag": _sizes_of_blanks,
    "aten::cat": _sizes_of_blanks,
    "aten::diagonal_scatter": partial(_scatter_into, torch.ops.aten.diagonal.default),
    "aten::index_put": _index_put,
    "aten::mm": _dense_product,
    "aten::native_dropout": _native_dropout,
    "aten::put": _put,
    "aten::select_scatter": partial(_scatter_into, torch.ops.aten.select.int),
    "aten::slice_scatter": partial(_scatter_into, torch.ops.aten.slice.Tensor),
}
