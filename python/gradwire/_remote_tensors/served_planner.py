"""What the callback needs to queue an op for a served module, once for each op and geometry."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradwire import _torch
from gradwire._contract import RemoteOpPlan, RemoteResultPlan
from gradwire._objects.walking import map_instances, tensors_in
from gradwire._remote_tensors import operators
from gradwire._remote_tensors.operators import Access, SealedGradient
from gradwire._remote_tensors.tensor import RemoteTensor, geometry_of

_META = torch.device("meta")
# The result is the same tensor under another name, so it shares the handle and nothing is queued.
ALIASES = ("aten::detach", "aten::alias")


only_result: Callable[[list[Tensor]], Tensor] = operator.itemgetter(0)


def make_plan(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> RemoteOpPlan | None:
    """None if the server may not run the op, or its results cannot be foreseen."""
    name, kwargs = op.name(), kwargs or {}
    if name in ALIASES:
        return RemoteOpPlan(
            None, False, True, (_result(args[0], args[0]._handle.access, False),), only_result
        )
    access = _result_access(name, args, kwargs)
    if access is None or kwargs.get("pin_memory") or kwargs.get("device") not in (None, _torch.CPU):
        return None
    places = operators.written_places(op)
    has_sparse = any(each.layout != torch.strided for each in tensors_in(args))
    schema = _torch.schema_of(op)
    returns = None
    if places and schema.returns:
        position, keyword = places[0]
        returns = position if position < len(args) else keyword
    if name in operators.FUSED or name == operators.UNSCALE or (has_sparse and places):
        return RemoteOpPlan(name, True, False, (), returns)
    try:
        results = None if has_sparse else _run_on_meta(op, args, kwargs)
    except Exception:
        # It has no meta kernel, or is about to fail. At home it fails with torch's own message.
        results = None
    if results is None:
        return None
    if places:
        return RemoteOpPlan(name, True, False, (), returns)
    is_view = name in operators.VIEWS
    made = tuple(_result(each, access, not is_view and each.dim() == 0) for each in results)
    is_list = str(schema.returns[0].type).startswith("List")
    return RemoteOpPlan(name, False, is_view, made, list if is_list else only_result)


def _result(like: Tensor, access: int, is_single: bool) -> RemoteResultPlan:
    geometry = geometry_of(like.shape, like.stride(), int(like.storage_offset()), like.dtype)
    return RemoteResultPlan(geometry, access, is_single and access != Access.GRADIENT)


def _result_access(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Access | None:
    tensors = tensors_in((args, kwargs))
    accesses = {each._handle.access for each in tensors if isinstance(each, RemoteTensor)}
    if not accesses:
        return operators.UPLOADS.get(name)
    if Access.SEALED in accesses:
        return None
    if Access.GRADIENT in accesses:
        return operators.gradient_result(name, *map_instances(_seal, (args, kwargs), RemoteTensor))
    return Access.OPEN if name in operators.OPEN_OPS and Access.SUMMARY not in accesses else None


def _seal(tensor: RemoteTensor) -> RemoteTensor | SealedGradient:
    return SealedGradient(tensor) if tensor._handle.access == Access.GRADIENT else tensor


def on_meta(tensor: Tensor) -> Tensor:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    end = tensor.storage_offset() + 1 + sum(max(size - 1, 0) * step for size, step in steps)
    memory = torch.empty(end, dtype=tensor.dtype, device=_META)
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _run_on_meta(op: Any, args: Any, kwargs: Any) -> list[Tensor] | None:
    """The results, or None if they are not all dense, or the op resizes an argument."""
    with _torch.unobserved():
        args, kwargs = map_instances(on_meta, (args, kwargs))
        if "device" in kwargs:
            kwargs["device"] = _META
        written = list(tensors_in(operators.written_by(op, args, kwargs)))
        shapes = [each.shape for each in written]
        results = list(tensors_in(op(*args, **kwargs)))
    is_regular = all(each.layout == torch.strided for each in results)
    return results if is_regular and shapes == [each.shape for each in written] else None


_torch.never_compile(make_plan)
