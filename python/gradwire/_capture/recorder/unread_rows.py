"""Erases the rows of a data set that a step has not read.

A block that takes its batch as `data[i]` or `data[indices]` has the whole data set as an input. A
saved record must disclose only the batch, so the other rows become zeros. To find them, the block's
views and lookups run again on a tensor in which each element holds the number of its row.

An input of which half the rows or more are read is the batch itself, and stays whole. Two runs that
slice it differently then still have the same input, and `diff` blames the slice.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from gradwire._capture.recorder.step_inputs import span_of
from gradwire._format import steps
from gradwire._format.steps import Step, StepOp
from gradwire._objects.walking import tensors_in
from gradwire._replay.ops import find_overload

# These read no element themselves, and their other arguments are numbers.
_VIEWS = {
    *("aten::alias", "aten::detach", "aten::permute", "aten::select.int", "aten::slice.Tensor"),
    *("aten::split.Tensor", "aten::split_with_sizes", "aten::squeeze.dim", "aten::t", "aten::view"),
    *("aten::transpose.int", "aten::unbind.int", "aten::unfold", "aten::unsqueeze"),
}
LOOKUPS = {"aten::embedding", "aten::gather", "aten::index.Tensor", "aten::index_select"}
"""These read the elements of their first argument that their other arguments select."""

# Tokens are often stored as uint16, and torch 2.11's `where` lacks these dtypes.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}

Lookups = dict[int, Any]
"""For the result of each lookup in an input, the op's arguments after the first."""
_Readers = dict[int, list[StepOp]]
"""For each value, the ops that take it."""


def erase_unread_rows(step: Step, lookups: Lookups) -> None:
    """Changes each stored input of which the step reads less than half of the rows."""
    readers: _Readers = defaultdict(list)
    # Indices that come from floating-point numbers, as by `argmin` or `long()`, may be other ones
    # in a replay with another dtype. Every row is then kept.
    inexact = {value for value in range(len(step.values)) if steps.is_floating(step, value)}
    for op in step.ops:
        for operand in op.operands:
            readers[operand].append(op)
        if op.name in LOOKUPS and not inexact.isdisjoint(op.operands[1:]):
            lookups.pop(op.results.start, None)
        if not inexact.isdisjoint(op.operands):
            inexact.update(op.results)
    for value in (each for each in step.roles if step.role_of(each) == steps.INPUT):
        data, ops = step.stored[value], readers[value]
        is_indexed = ops and all(op.name in _VIEWS or op.results.start in lookups for op in ops)
        # Rows that overlap in memory, as those of `unfold` do, cannot be erased one by one.
        if is_indexed and data.layout == torch.strided and len(span_of(data)) >= data.nbytes:
            is_read = _rows_read(step, value, readers, lookups)
            if 0 < 2 * is_read.sum() < is_read.numel():
                bits = data.resolve_conj().resolve_neg().view(_SIGNED.get(data.dtype, data.dtype))
                erased = bits.where(is_read.to(data.device), bits.new_zeros(()))
                step.stored[value] = erased.view(data.dtype)


def _rows_read(step: Step, value: int, readers: _Readers, lookups: Lookups) -> Tensor:
    """A mask of the rows of the input `value`, which broadcasts to that input's shape."""
    shape = step.stored[value].shape
    is_read = torch.zeros(shape[:1].numel(), dtype=torch.bool, device="cpu")
    column = *shape[:1], *[1] * (len(shape) - 1)
    pending = [(value, torch.arange(len(is_read), device="cpu").view(column).expand(shape))]
    while pending:
        value, rows = pending.pop()
        if value in step.outputs:
            is_read[rows] = True
        for op in readers[value]:
            if op.name in _VIEWS:
                # `rows` has other strides than the input, so a `view` of it may need a copy.
                view = torch.reshape if op.name == "aten::view" else find_overload(op.name)
                pending += zip(op.results, tensors_in(view(rows, *op.args[1:])), strict=True)
            elif op.results.start in lookups and value not in op.operands[1:]:
                is_read[find_overload(op.name)(rows, *lookups[op.results.start])] = True
            else:
                is_read[rows] = True
    return is_read.view(column)
