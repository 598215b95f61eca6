"""Lets a stage follow `.to(dtype)`.

A trace holds `x.dtype` and `torch.float32` as the same constant. A second trace in another dtype
tells them apart: whatever differs between the two was read from a tensor.
"""

import sys
from collections.abc import Iterator
from typing import Any

import torch

from gradwire._stages.making.graph import DTYPE, Op, Variable, computed, leaves_in
from gradwire._stages.making.lower import Lowered

_LIMITS = ("min", "max", "eps", "tiny")


class _Different(Exception):
    """The two traces differ in more than their dtype."""


def other_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype == torch.float64 else torch.float64


def mentions_dtype(lowered: Lowered) -> bool:
    """Whether any constant may have come from the dtype."""
    dtype = lowered.graph.dtype
    limits = [getattr(torch.finfo(dtype), limit) for limit in _LIMITS]
    return any(
        value is dtype or (type(value) is float and value in limits)
        for op in lowered.every_op
        for value in leaves_in([op.args, list(op.kwargs.values())])
    )


def follow_dtype(lowered: Lowered, other: Lowered, *, fixed: bool) -> str | None:
    """Replaces the constants that depend on the dtype, or says why that cannot be done.

    `fixed` says that the other trace was made with fixed sizes, where this one has free ones.
    """
    graph = lowered.graph
    # torch leaves out a slice that takes everything, but only of a fixed size.
    idle = {op for op in lowered.every_op if fixed and _takes_all(op) and not _has_bound(op)}
    idle |= {op for op in other.every_op if fixed and _takes_all(op)}
    sources: dict[Variable, Variable] = {}
    for op in (*lowered.every_op, *other.every_op):
        if op in idle:
            sources[op.results[0]] = sources.get(op.args[0], op.args[0])
    pairs = dict(
        zip([*graph.inputs, *graph.state], [*other.graph.inputs, *other.graph.state], strict=True)
    )

    def unify(ours: Any, theirs: Any) -> Any:
        if isinstance(ours, list | tuple):
            return [unify(*pair) for pair in _zip(ours, theirs)]
        if isinstance(ours, Variable):
            if fixed and ours.size is not None and type(theirs) is int:
                return ours
            if not isinstance(theirs, Variable):
                raise _Different
            theirs = sources.get(theirs, theirs)
            if pairs.get(sources.get(ours, ours), theirs) is not theirs:
                raise _Different
            return ours
        if ours == theirs or (ours != ours and theirs != theirs):
            return ours
        if (ours, theirs) == (graph.dtype, other.graph.dtype):
            return DTYPE
        for limit in _LIMITS:
            limits = [getattr(torch.finfo(each.graph.dtype), limit) for each in (lowered, other)]
            if [ours, theirs] == limits:
                return computed("gw::finfo", DTYPE, limit)
        raise _Different

    edits: list[tuple[Op, list[Any], dict[str, Any]]] = []
    constants = {}
    where = ""
    try:
        theirs_by_order = list(other.graph.constants.values())
        for (variable, ours), theirs in _zip(list(graph.constants.items()), theirs_by_order):
            narrow, wide = sorted([ours, theirs], key=torch.Tensor.element_size)
            if ours.shape != theirs.shape or not torch.equal(wide.to(narrow.dtype), narrow):
                raise _Different
            constants[variable] = wide
        ops = ([op for op in each.every_op if op not in idle] for each in (lowered, other))
        for op, twin in _zip(*ops):
            where = f" at {op.name} in {op.scope or 'its forward'}"
            if (op.name, op.context, op.kwargs.keys()) != (
                twin.name,
                twin.context,
                twin.kwargs.keys(),
            ):
                raise _Different
            kwargs = {key: unify(value, twin.kwargs[key]) for key, value in op.kwargs.items()}
            edits.append((op, unify(op.args, twin.args), kwargs))
            pairs.update(_zip(op.results, twin.results))
    except _Different:
        return f"the module runs another program in {other.graph.dtype}{where}"
    graph.constants.update(constants)
    for op, args, kwargs in edits:
        op.args, op.kwargs = args, kwargs
    return None


def _takes_all(op: Op) -> bool:
    is_slice = op.name in ("aten::slice.Tensor", "aten::alias")
    return is_slice and op.results[0].shape == op.args[0].shape


def _has_bound(op: Op) -> bool:
    """Whether a slice has a constant end, which may have come from the dtype."""
    return any(type(each) is int and each not in (0, sys.maxsize) for each in op.args[2:4])


def _zip(ours: Any, theirs: Any) -> Iterator[tuple[Any, Any]]:
    if not isinstance(theirs, list | tuple) or len(ours) != len(theirs):
        raise _Different
    return zip(ours, theirs, strict=True)
