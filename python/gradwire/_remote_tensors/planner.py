"""What the callback in C needs to queue an op, once for each op and geometry."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradwire import _torch
from gradwire._contract import RemoteOpPlan, RemoteResultPlan
from gradwire._objects.walking import map_instances
from gradwire._remote_tensors import backends, operators, sealed
from gradwire._remote_tensors.meta_shapes import run_on_meta
from gradwire._remote_tensors.operators import ABSENT, CONTIGUOUS, OpCall, Order, Route
from gradwire._remote_tensors.tensor import (
    Flag,
    Geometry,
    RemoteTensor,
    lazy_flags,
    with_lazy_flags,
)
from gradwire._remote_tensors.uploads import is_dense

# Their results have the strides that they are asked for, or those of their arguments.
_ANY_STRIDES = ("aten::new_empty_strided", "aten::_foreach_")
_only_result = operator.itemgetter(0)


class Unresolved:
    """The context of an op record that is only sent."""

    # This is a builtin, since Python code would let Ctrl-C in while the queue is half taken.
    resolve: Any = tuple


def make_plan(
    proxy: Any, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None
) -> RemoteOpPlan | Callable[..., Any] | None:
    """None leaves the op to `placement`."""
    name, route, kwargs = op.name(), operators.route_of(op), dict(kwargs or {})
    if name in operators.ALIASES:
        results = (RemoteResultPlan(Geometry.of(args[0]).wrapper_arguments(), 0),)
        return RemoteOpPlan(None, results, gatherer(args[0], [args[0]]), makes_views=True)
    if route == Route.COMPOSITE:
        return operators.composite_kernel(op)
    is_seeded = kwargs.pop(operators.SEED, None) is not None
    call = OpCall.of(op, args, kwargs)
    remote = [each for each in call.tensors if isinstance(each, RemoteTensor)]
    if any(each._handle.flags & (Flag.BLANK | Flag.LOST) for each in remote):
        return None
    if not (route == Route.DIRECT or is_seeded) or not can_run_remotely(proxy, call):
        return None
    # In x.add_(x), only the first argument is written, since the plan also serves x.add_(y).
    distinct = OpCall.of(op, *_with_distinct_tensors(args, kwargs))
    written = tuple(
        at for at, each in enumerate(distinct.tensors) if any(each is x for x in distinct.written)
    )
    has_sparse = any(each.layout != torch.strided for each in call.tensors)
    if name in operators.FUSED or name == operators.UNSCALE or (has_sparse and written):
        return RemoteOpPlan(name, (), call.returned_argument(), written)
    if has_sparse or (outcome := run_on_meta(call)) is None:
        return None
    plan = _plan_from(*outcome, written, sealed.result_flags(call) or 0)
    needs_placement = written or name in operators.INDEXED or name.startswith(operators.OVER_LISTS)
    may_read = plan and plan.size and not needs_placement
    return plan._replace(reads_local=reads_local(call.tensors)) if plan and may_read else plan


def reads_local(tensors: list[Tensor]) -> bool:
    """Where all remote operands are single numbers, `placement` may prefer the client."""
    return any(each.dim() for each in tensors if isinstance(each, RemoteTensor))


def _with_distinct_tensors(args: Any, kwargs: Any) -> Any:
    return map_instances(lambda _: torch.empty(0, device="meta"), (args, kwargs))


def can_run_remotely(proxy: Any, call: OpCall) -> bool:
    kwargs = call.kwargs
    wants_local_result = (
        kwargs.get("pin_memory")
        or kwargs.get("layout") not in (None, torch.strided)
        or getattr(kwargs.get("device"), "type", "cpu") != "cpu"
    )
    return (
        proxy.runs(call.op.name())
        and not (wants_local_result or _depends_on_default_dtype(call))
        and all(map(_can_travel, call.tensors))
        and sealed.result_flags(call) is not None
    )


def _can_travel(tensor: Tensor) -> bool:
    if isinstance(tensor, RemoteTensor):
        return True
    is_special = tensor.is_meta or tensor.is_quantized or tensor.is_nested or tensor.is_mkldnn
    return type(tensor) in (Tensor, torch.nn.Parameter) and not is_special


def _depends_on_default_dtype(call: OpCall) -> bool:
    """Whether integers may be promoted to a default dtype that the server does not have."""
    is_inexact = (each.is_floating_point() or each.is_complex() for each in call.tensors)
    if torch.get_default_dtype() == torch.float32 or any(is_inexact) or not call.tensors:
        return False
    return torch.Tag.pointwise in call.op.tags and call.op.name() != "aten::clone"


def _plan_from(
    call: OpCall, result: Any, written: tuple[int, ...], flags: int
) -> RemoteOpPlan | None:
    name, is_pointwise = call.op.name(), torch.Tag.pointwise in call.op.tags
    if (place := call.returned_argument()) is not None or result is None:
        # Arithmetic in place allocates nothing, and floating-point numbers never raise.
        is_arithmetic = is_pointwise or name.startswith(operators.FOREACH)
        is_safe = is_arithmetic and all(each.is_floating_point() for each in call.tensors)
        settings = () if is_arithmetic else backends.getters_for(name)
        plan = RemoteOpPlan(name, (), place, written, may_fail=not is_safe, settings=settings)
        return plan._replace(counts_writes=name.startswith(operators.FOREACH))
    items = operators.list_results(result)
    results = [each for each in items if each is not None]
    if not all(type(each) is Tensor and each.layout == torch.strided for each in results):
        return None
    operands = {_torch.storage_id(each): at for at, each in enumerate(call.tensors)}
    made = []
    for each in results:
        base = 0 if call.op.is_view else operands.get(_torch.storage_id(each))
        size = each.untyped_storage().nbytes() if base is None else 0
        geometry = Geometry.of(each).wrapper_arguments()
        made.append(RemoteResultPlan(geometry, flags | lazy_flags(each), size, base))
    shares = bool(made) and all(each.view_of is not None for each in made)
    if not (shares or flags & Flag.GRADIENT or name.startswith(_ANY_STRIDES)):
        arranged = plan_new_tensors(name, result, is_pointwise=is_pointwise)
        return arranged and arranged._replace(results=tuple(made), written=written)
    size = sum(each.size for each in made)
    gather, is_view = gatherer(result, items), call.op.is_view
    return RemoteOpPlan(name, tuple(made), gather, written, is_view, size=size, may_fail=not shares)


def plan_result(geometry: Geometry) -> RemoteResultPlan:
    return RemoteResultPlan(geometry.wrapper_arguments(), 0, geometry.end)


def plan_new_tensors(
    name: str, result: Any, *, is_pointwise: bool = False, dense: bool = False
) -> RemoteOpPlan | None:
    """For an op whose results have memory of their own, which the server lays out like `result`.

    It returns None if a result has gaps or an offset, unless `dense` lets it be contiguous.
    """
    items = operators.list_results(result)
    like = [
        each
        if each is None or (is_dense(each) and not each.storage_offset())
        else torch.empty(each.shape, dtype=each.dtype, device="meta")
        for each in items
    ]
    if not dense and any(map(operator.is_not, like, items)):
        return None
    orders = [_order_of(each) for each in like if each is not None or not dense]
    made = tuple(plan_result(Geometry.of(each)) for each in like if each is not None)
    return RemoteOpPlan(
        operators.queued_name(name, tuple(orders)),
        made,
        gatherer(result, like),
        size=sum(each.size for each in made),
        settings=() if is_pointwise else backends.getters_for(name),
    )


def _order_of(tensor: Tensor | None) -> Order:
    if tensor is None:
        return ABSENT
    if tensor.is_contiguous():
        return CONTIGUOUS
    return tuple(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))


def gatherer(result: Any, items: list[Tensor | None]) -> Callable[[list[Tensor]], Any]:
    """What makes an op's return value of its new tensors. It is a builtin in the usual cases."""
    gather: Any = _only_result if isinstance(result, Tensor) else type(result)
    if all(each is not None and not lazy_flags(each) for each in items):
        return gather  # type: ignore[no-any-return]
    return functools.partial(_gather_special, gather, [each is None for each in items])


def _gather_special(gather: Any, is_absent: list[bool], tensors: list[Any]) -> Any:
    present = (with_lazy_flags(each, each._handle.flags) for each in tensors)
    return gather([None if absent else next(present) for absent in is_absent])


_torch.never_compile(make_plan)
