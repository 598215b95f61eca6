"""What the callback needs to queue an op for a worker, once for each op and geometry."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradwire import _torch
from gradwire._contract import RemoteOpPlan, RemoteResultPlan
from gradwire._objects.walking import tensors_in
from gradwire._offload.meta_shapes import foresee
from gradwire._offload.routes import Route, leaves_the_worker, route_of
from gradwire._offload.tensor import Flag, WorkerTensor, lazy_flags, set_lazy_flags
from gradwire._offload.uploads import is_dense
from gradwire._remote_tensors import operators, worker_ops
from gradwire._remote_tensors.dispatch import OpCall
from gradwire._remote_tensors.served_planner import ALIASES, only_result
from gradwire._remote_tensors.tensor import geometry_of
from gradwire._remote_tensors.worker_ops import ABSENT, CONTIGUOUS, Order, WorkerOp

_LAZY = Flag.CONJUGATE | Flag.NEGATIVE
# Their results have the strides that they are asked for, or those of their arguments.
_AS_THEY_COME = ("aten::new_empty_strided", "aten::_foreach_")


def make_plan(
    op: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None
) -> RemoteOpPlan | Callable[..., Any] | None:
    """None leaves the op to `placement`."""
    name, route = op.name(), route_of(op)
    if name in ALIASES:
        flags = args[0]._handle.access
        return RemoteOpPlan(None, False, True, (_result(args[0], flags),), _returning(flags))
    if route == Route.COMPOSITE:
        return _torch.composite_kernel(op)
    kwargs = dict(kwargs or {})
    is_seeded = route == Route.RANDOM and kwargs.pop(worker_ops.SEED, None) is not None
    if not (route == Route.DIRECT or is_seeded) or leaves_the_worker(kwargs):
        return None
    call = OpCall.of(op, args, kwargs)
    if any(each.layout != torch.strided or each.is_quantized for each in call.tensors):
        return None
    flags = [each._handle.access for each in call.tensors if isinstance(each, WorkerTensor)]
    if any(each & Flag.BLANK for each in flags) or depends_on_default_dtype(call):
        return None
    if name in operators.FUSED or name == operators.UNSCALE:
        return RemoteOpPlan(name, True, False, (), None)
    if (foreseen := foresee(call)) is None:
        return None
    inherited = Flag.IN_STATE_DICT * (bool(flags) and all(x & Flag.IN_STATE_DICT for x in flags))
    return _plan_from(*foreseen, inherited)


def depends_on_default_dtype(call: OpCall) -> bool:
    """Whether integers may be promoted to a default dtype that the worker does not have."""
    is_inexact = (each.is_floating_point() or each.is_complex() for each in call.tensors)
    if torch.get_default_dtype() == torch.float32 or any(is_inexact) or not call.tensors:
        return False
    return torch.Tag.pointwise in call.op.tags and call.op.name() != "aten::clone"


def _plan_from(call: OpCall, result: Any, inherited: int) -> RemoteOpPlan | None:
    name, writes = call.op.name(), bool(call.written)
    if (place := returned_argument(call)) is not None or result is None:
        return RemoteOpPlan(name, writes, False, (), place)
    items = list(result) if isinstance(result, list | tuple) else [result]
    results = [each for each in items if each is not None]
    if not all(type(each) is Tensor and each.layout == torch.strided for each in results):
        return None
    memory = {_torch.storage_id(each) for each in call.tensors}
    is_view = any(each.alias_info for each in _torch.schema_of(call.op).returns)
    shares = is_view or (bool(results) and all(_torch.storage_id(x) in memory for x in results))
    size = 0 if shares else sum(each.untyped_storage().nbytes() for each in results)
    orders: tuple[Order, ...] = ()
    if not (shares or name.startswith(_AS_THEY_COME)):
        if not all(is_dense(each) and not each.storage_offset() for each in results):
            return None
        orders = tuple(map(_order_of, items))
    flags = [inherited | lazy_flags(each.is_conj(), each.is_neg()) for each in results]
    gather: Any = only_result if isinstance(result, Tensor) else type(result)
    if len(results) < len(items):
        gather = functools.partial(_with_absent, [each is None for each in items])
    made = tuple(map(_result, results, flags))
    queued = str(WorkerOp(name, orders, size >> 20))
    returns = _returning(max(flags, key=_LAZY.__and__, default=0), gather)
    return RemoteOpPlan(queued, writes, is_view, made, returns, not (writes or shares))


def returned_argument(call: OpCall) -> int | str | None:
    """For an op that works in place and returns what it wrote: that argument's place."""
    returns = _torch.schema_of(call.op).returns
    if len(returns) != 1 or not (returns[0].alias_info and returns[0].alias_info.is_write):
        return None
    position, keyword = operators.written_places(call.op)[0]
    return position if position < len(call.args) else keyword


def _result(like: Tensor, flags: int) -> RemoteResultPlan:
    offset = int(like.storage_offset())
    geometry = geometry_of(like.shape, like.stride(), offset, like.dtype, WorkerTensor)
    return RemoteResultPlan(geometry, flags, False)


def _order_of(tensor: Tensor | None) -> Order:
    if tensor is None:
        return ABSENT
    if tensor.is_contiguous():
        return CONTIGUOUS
    return tuple(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))


def _with_absent(is_absent: list[bool], tensors: list[Tensor]) -> tuple[Tensor | None, ...]:
    present = iter(tensors)
    return tuple(None if absent else next(present) for absent in is_absent)


def _returning(flags: int, gather: Callable[[Any], Any] = only_result) -> Callable[[Any], Any]:
    def gather_lazy(tensors: list[Tensor]) -> Any:
        for tensor in tensors_in(tensors):
            set_lazy_flags(tensor)
        return gather(tensors)

    return gather_lazy if flags & _LAZY else gather


_torch.never_compile(make_plan)
