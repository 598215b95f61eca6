"""Lets a stage follow `.to(dtype)`.

A trace holds `x.dtype` and `torch.float32` as the same constant. A second trace in another dtype
tells them apart: whatever differs between the two was read from a tensor.
"""

import sys
from collections.abc import Iterator
from typing import Any

import torch

from gradwire._stages.making.graph import DTYPE, Graph, Op, Variable, computed, leaves_in

_LIMITS = ("min", "max", "eps", "tiny")


class _Different(Exception):
    """The two traces differ in more than their dtype."""


def mentions_dtype(graph: Graph) -> bool:
    """Whether any constant may have come from the dtype."""
    dtype = graph.dtype
    limits = [getattr(torch.finfo(dtype), limit) for limit in _LIMITS]
    return any(
        value is dtype or (type(value) is float and value in limits)
        for op in graph.every_op
        for value in leaves_in([op.args, list(op.kwargs.values())])
    )


def follow_dtype(graph: Graph, other: Graph, *, fixed: bool) -> str | None:
    """Replaces the constants that depend on the dtype, or says why that cannot be done.

    `fixed` says that the other trace was made with fixed sizes, where this one has free ones.
    """
    # torch leaves out a slice that takes everything, but only of a fixed size.
    idle = {op for op in graph.every_op if fixed and _takes_all(op) and not _has_bound(op)}
    idle |= {op for op in other.every_op if fixed and _takes_all(op)}
    sources: dict[Variable, Variable] = {}
    for op in (*graph.every_op, *other.every_op):
        if op in idle:
            sources[op.results[0]] = sources.get(op.args[0], op.args[0])
    pairs = dict(zip([*graph.inputs, *graph.state], [*other.inputs, *other.state], strict=True))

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
        if (ours, theirs) == (graph.dtype, other.dtype):
            return DTYPE
        for limit in _LIMITS:
            limits = [getattr(torch.finfo(each.dtype), limit) for each in (graph, other)]
            if [ours, theirs] == limits:
                return computed("gw::finfo", DTYPE, limit)
        raise _Different

    edits: list[tuple[Op, list[Any], dict[str, Any]]] = []
    constants = {}
    where = ""
    try:
        theirs_by_order = list(other.constants.values())
        for (variable, ours), theirs in _zip(list(graph.constants.items()), theirs_by_order):
            narrow, wide = sorted([ours, theirs], key=torch.Tensor.element_size)
            if ours.shape != theirs.shape or not torch.equal(wide.to(narrow.dtype), narrow):
                raise _Different
            constants[variable] = wide
        ops = ([op for op in each.every_op if op not in idle] for each in (graph, other))
        for op, twin in _zip(*ops):
            where = f" at {op.name} in {op.scope or 'its forward'}"
            if op.name != twin.name or op.context != twin.context or {*op.kwargs} != {*twin.kwargs}:
                raise _Different
            kwargs = {key: unify(value, twin.kwargs[key]) for key, value in op.kwargs.items()}
            edits.append((op, unify(op.args, twin.args), kwargs))
            pairs.update(_zip(op.results, twin.results))
    except _Different:
        return f"the module runs another program in {other.dtype}{where}"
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
