"""Reads the node of an in-place op on a view, such as `out[t] = row`, back as `gw::copy_slices`.

That node is a CopySlices, which holds the op's own. The inner one is read by its usual plan.
"""

from collections.abc import Mapping
from functools import cache, partial
from typing import Any

from torch import Tensor

from gradwire import _C, _torch
from gradwire._capture.node_table import node_rows
from gradwire._contract import Adjustment, InnerNode, LiftedOp, NodeType
from gradwire._replay.checks import last_offset
from gradwire._replay.ops import find_overload, in_place_op
from gradwire._torch import copy_slices
from gradwire._torch.copy_slices import Geometry


@cache
def _in_place_twin(node_name: str, op: str) -> str | None:
    """The in-place op that takes the arguments of `op`, and makes this class of node."""
    plain = find_overload(op)
    packet = _torch.schema_of(plain).name.removesuffix("_") + "_"
    for twin in _torch.twins_of(plain, packet):
        if in_place_op(twin.name()):
            row_op = twin.name().removeprefix("aten::")
            makes = {name for name, rows in node_rows().items() for row in rows if row[0] == row_op}
            return str(twin.name()) if not makes or node_name in makes else None
    return None


def _lies_in(base: Geometry, view: Geometry) -> bool:
    is_empty = 0 in base.sizes or 0 in view.sizes
    start, length = view.offset - base.offset, last_offset(view.sizes, view.strides)
    return not is_empty and start >= 0 and start + length <= last_offset(base.sizes, base.strides)


def _saved(item: Any) -> Any:
    return item.value if isinstance(item, _C.Operand) else item


def _as_copy_slices(
    name: str, base: Geometry, view: Geometry, adjust: Adjustment | None, node: Any, op: LiftedOp
) -> LiftedOp | None:
    adjusted = op if adjust is None else adjust(node, op)
    if adjusted is None:
        return None
    target, *args = adjusted.args
    has_history = isinstance(target, _C.Operand) and target.edge == 0
    before, after = _saved(target), _saved(adjusted.results)
    # A hook may have packed either into something that the view could not be.
    expected = view.sizes, _torch.outputs_of(node)[0].dtype
    for saved in (each for each in (before, after) if each is not None):
        if not isinstance(saved, Tensor) or (saved.shape, saved.dtype) != expected:
            return None
    if after is not None and not has_history:
        return None
    zeros, output = _C.Operand(output=0), _C.Operand(output=0)
    zeros.strides = base.strides
    handle = _C.Operand(edge=0) if has_history else None
    place = view.sizes, view.strides, view.offset - base.offset
    call = name, tuple(args), adjusted.kwargs or {}
    arguments = handle, output, zeros, place, call, (before, after)
    return LiftedOp("gw::copy_slices", arguments, None, output, 0)


def find_inner(node_types: Mapping[type, NodeType], node: Any) -> InnerNode | None:
    """None if the node has to be traced, as that of a custom Function on a view has."""
    inner, geometries = copy_slices.inner_node(node), copy_slices.geometries(node)
    if inner is None or geometries is None or not _lies_in(*geometries):
        return None
    plan = node_types[type(inner)].plan
    if plan is None or not plan.arguments[0].differentiable:
        return None
    name = _in_place_twin(type(inner).__name__, plan.name)
    to_base, to_view = node.next_functions[0][0], inner.next_functions[0][0]
    # An op can be run again only on a base with the history that the view had, and not on a leaf.
    if name is None or (to_base is None) != (to_view is None):
        return None
    if isinstance(to_base, _torch.AccumulateGrad):
        return None
    adjust = partial(_as_copy_slices, name, *geometries, plan.adjust)
    return InnerNode(inner, plan._replace(adjust=adjust))
