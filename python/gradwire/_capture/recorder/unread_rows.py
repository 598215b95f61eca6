"""Erases the rows of a data set that a step has not read.

A block that takes its batch as `data[i]` or `data[indices]` has the whole data set as an input. A
saved record must disclose only the batch, so the other rows become zeros. To find them, the block's
views and lookups run again on a tensor in which each element holds the number of its row.

An input of which most rows are read is the batch itself, and stays whole. Two runs that slice it
differently then still have the same input, and `diff` blames the slice.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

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

Lookups = dict[int, Any]
"""For the result of each lookup in an input, the op's arguments after the first."""


def erase_unread_rows(step: Step, lookups: Lookups) -> None:
    """Changes each stored input of which the step reads at most half of the rows."""
    readers: dict[int, list[StepOp]] = defaultdict(list)
    chosen = {value for value in step.roles if step.role_of(value) == steps.CHOICE}
    for op in step.ops:
        for operand in op.operands:
            readers[operand].append(op)
        if not chosen.isdisjoint(op.operands):
            chosen.update(op.results)
    # If `argmin` or the like chose the indices, then `diff` may replay the lookup with other ones.
    lookups = {value: arguments for value, arguments in lookups.items() if value not in chosen}
    for value in (each for each in step.roles if step.role_of(each) == steps.INPUT):
        data, ops = step.stored[value], readers[value]
        is_indexed = ops and all(op.name in _VIEWS or op.results.start in lookups for op in ops)
        if is_indexed and data.layout == torch.strided and data.dim() and all(data.stride()):
            is_read = _rows_read(value, data, readers, lookups)
            if 0 < 2 * is_read.sum() <= len(data):
                step.stored[value] = data.where(is_read.to(data.device), data.new_zeros(()))


def _rows_read(
    value: int, data: Tensor, readers: dict[int, list[StepOp]], lookups: Lookups
) -> Tensor:
    """A mask of the rows of `data`, which is the input `value`. It broadcasts to that shape."""
    numbers = torch.arange(len(data), device="cpu").view(-1, *[1] * (data.dim() - 1))
    is_read = torch.zeros_like(numbers, dtype=torch.bool)
    pending = [(value, torch.empty_like(data, dtype=torch.int32, device="cpu").copy_(numbers))]
    while pending:
        value, rows = pending.pop()
        for op in readers[value]:
            if op.name in _VIEWS:
                views = find_overload(op.name)(rows, *op.args[1:])
                pending += zip(op.results, tensors_in(views), strict=True)
            elif op.results.start in lookups and value not in op.operands[1:]:
                is_read[find_overload(op.name)(rows, *lookups[op.results.start])] = True
            else:
                is_read[rows] = True
    return is_read
