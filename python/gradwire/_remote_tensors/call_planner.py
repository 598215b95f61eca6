"""Plans a function that was caught above autograd, once for each geometry.

The plan comes from a rehearsal: the function runs as ATen ops on remote tensors of a queue that is
never sent. That shows what its results would be like on a CPU, which of them are views, what it
writes to, and whether it draws random numbers.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from gradwire import _C, _torch
from gradwire._contract import RemoteOpPlan, RemoteResultPlan
from gradwire._objects.walking import map_instances, tensors_in
from gradwire._remote_tensors import (
    functions,
    linear,
    operators,
    placement,
    planner,
    uploads,
    whole_calls,
)
from gradwire._remote_tensors.functions import Function, Kind
from gradwire._remote_tensors.tensor import Geometry, RemoteTensor, lazy_flags, make_remote

# Under any of these, torch must see each ATen op.
_OBSERVERS = _torch.mode_count, _torch.has_function_mode, _torch.in_functorch, _torch.is_tracing
CONDITIONS = (*_OBSERVERS, _torch.forward_level)
"""The state of torch that a plan depends on, beside autocast and the grad mode."""
# Functions with these words in their names never get a plan that C follows alone. Their kernels
# depend on the grad mode, or they write to running statistics.
_NEVER_PLAIN = ("lstm", "gru", "rnn", "multi_head", "batch_norm", "instance_norm")


class _RehearsalProxy:
    """The proxy of a rehearsal's tensors."""

    takes_local_operands, piece_bytes = True, 1 << 62
    make_plan, place = planner.make_plan, placement.place
    copy_for_reading, upload = placement.copy_for_reading, uploads.upload
    runs = staticmethod(operators.runs_on_a_worker)
    live_tensors = tuple  # A rehearsal has no backward, so its views need not be found.

    def __init__(self) -> None:
        self.queue = _C.OpQueue()
        self.uploads, self.draws = uploads.UploadCache(self.queue, is_enabled=False), False

    def draw_seed(self) -> float:
        self.draws = True
        return 0.0

    def note_upload(self, size: int) -> None: ...

    def send_setting(self, getter: Any, value: Any) -> None: ...

    def fetch(self, *_: Any) -> NoReturn:
        raise RuntimeError("the function reads a value")

    run_op = fetch


class Rehearsal(NamedTuple):
    operands: list[Any]
    result: Any
    draws: bool
    ops: bytes

    @property
    def written(self) -> tuple[int, ...]:
        memories = (each._handle.memory for each in self.operands)
        return tuple(at for at, memory in enumerate(memories) if memory.version)


def _rehearse(function: Any, args: Any, kwargs: Any, requires_grad: bool) -> Rehearsal | None:
    """With `requires_grad`, each stand-in has that flag if its original has."""
    proxy, operands = _RehearsalProxy(), []

    def stand_in(tensor: Tensor) -> Tensor:
        made = make_remote(proxy.queue.handle(proxy, 0, 0, 0), Geometry.of(tensor))
        operands.append(made.requires_grad_(requires_grad and tensor.requires_grad))
        return made

    try:
        with _torch.outside_inference(), torch.no_grad():
            args, kwargs = map_instances(stand_in, (args, kwargs))
            result = whole_calls.with_batch_sizes(function, *args, **kwargs)
    except Exception:
        return None  # The real call will run as ops, and raise or wait as they do.
    ops = proxy.queue.take(planner.Unresolved).program.encoded
    return Rehearsal(operands, result, proxy.draws, ops)


def plan_call(
    proxy: Any, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None
) -> RemoteOpPlan | Callable[..., Any] | None:
    """With None, the function runs as ATen ops."""
    known, kwargs = functions.BY_FUNCTION[function], kwargs or {}
    tensors = list(tensors_in((args, kwargs)))
    remote = [each for each in tensors if isinstance(each, RemoteTensor)]
    is_unusual = (
        any(observes() for observes in _OBSERVERS)
        or _torch.in_forward_mode()
        or torch.get_default_dtype() != torch.float32
        or "out" in kwargs
        or any(each._handle.flags for each in remote)
        or any(x.layout != torch.strided or lazy_flags(x) or not x.is_cpu for x in tensors)
    )
    if is_unusual or all(each._local_copy for each in remote):
        return None
    if known.name == "Tensor.index_copy_" and tensors[0] is not remote[0]:
        return placement.move_cache
    is_linear = known.kind == Kind.LINEAR and not kwargs and linear.is_supported(*args)
    needs_python = (torch.is_grad_enabled() and not is_linear) or _torch.autocasts()
    needs_python |= any(each._local_copy for each in remote)
    needs_python |= any(word in known.name for word in _NEVER_PLAIN)
    if not needs_python and (rehearsal := _faithful_rehearsal(function, args, kwargs)):
        plan = _plan_without_graph(known, rehearsal, args, kwargs)
        needs_graph = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
        return functools.partial(linear.queue_call, plan) if plan and needs_graph else plan
    if known.kind == Kind.DEVICE_DEPENDENT and proxy.queue.sends_calls_whole:
        return _plan_whole(known, args, kwargs)
    if known.name.endswith("dot_product_attention") and len(remote) < len(tensors):
        return functools.partial(_with_uploaded_mask, function)
    return None


def _faithful_rehearsal(function: Any, args: Any, kwargs: Any) -> Rehearsal | None:
    """None unless a plain call on the worker would compute the same as one here."""
    rehearsal = _rehearse(function, args, kwargs, requires_grad=False)
    if rehearsal is None or rehearsal.draws:
        return None
    # No tensor on the worker requires grad, and matmul, for one, chooses its kernels by that.
    if any(each.requires_grad for each in tensors_in((args, kwargs))):
        flagged = _rehearse(function, args, kwargs, requires_grad=True)
        return rehearsal if flagged and flagged.ops == rehearsal.ops else None
    return rehearsal


def _plan_without_graph(
    known: Function, rehearsal: Rehearsal, args: Any, kwargs: Any
) -> RemoteOpPlan | None:
    name, result, written = functions.CALL + known.name, rehearsal.result, rehearsal.written
    tensors = list(tensors_in((args, kwargs)))
    first, is_remote = tensors[0], [isinstance(each, RemoteTensor) for each in tensors]
    if result is rehearsal.operands[0]:
        if not args or first is not args[0] or not is_remote[0] or written not in ((), (0,)):
            return None
        is_arithmetic = all(each.is_floating_point() for each in tensors)
        plan = RemoteOpPlan(name if written else None, (), 0, written, may_fail=not is_arithmetic)
        return plan._replace(reads_local=bool(written), counts_writes=True)
    items = operators.list_results(result)
    # A device's name would not be mapped to the worker's device.
    names_device = known.name == "Tensor.to" and str in map(type, (*args, *kwargs.values()))
    if written or names_device or not all(isinstance(each, RemoteTensor) for each in items):
        return None
    memories = [each._handle.memory for each in rehearsal.operands]
    if any(each._handle.memory in memories for each in items):
        return _plan_views(name, result, items, first) if is_remote == [True] else None
    if known.kind == Kind.VIEW:
        return None  # Advanced indexing makes a copy, and runs as ATen ops.
    new = planner.plan_new_tensors(name, result, is_pointwise=known.kind == Kind.POINTWISE)
    return new and new._replace(reads_local=planner.reads_local(tensors))


def _plan_views(name: str, result: Any, views: list[Any], base: Tensor) -> RemoteOpPlan | None:
    if any(each.dtype != base.dtype for each in views):
        return None
    made = tuple(RemoteResultPlan(Geometry.of(x).wrapper_arguments(), 0, 0, 0) for x in views)
    gather = planner.gatherer(result, views)
    return RemoteOpPlan(name, made, gather, makes_views=True, may_fail=False)


def _plan_whole(
    known: Function, args: Any, kwargs: Any
) -> Callable[..., Any] | RemoteOpPlan | None:
    args = whole_calls.list_batch_sizes(known, args)
    if (rehearsal := _rehearse(known.function, args, kwargs, requires_grad=False)) is None:
        return None
    if known.name.endswith(".dropout"):
        is_plain = rehearsal.draws and not rehearsal.written
        return _fused_dropout if is_plain else None
    plan = planner.plan_new_tensors(functions.WHOLE + known.name, rehearsal.result, dense=True)
    assert plan is not None
    plan = plan._replace(written=rehearsal.written)
    return functools.partial(whole_calls.queue_call, known, plan, rehearsal.draws)


def _fused_dropout(input: Tensor, p: float, *_: Any, **__: Any) -> Tensor:
    """As `dropout` does for a tensor on a GPU. It saves a mask of booleans."""
    return torch.native_dropout(input, p, True)[0]


def _with_uploaded_mask(attention: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Uploads a boolean mask once. torch would convert it to floats locally, in each layer."""
    proxy = whole_calls.proxy_of((args, kwargs))

    def upload(tensor: Tensor) -> Tensor:
        is_mask = tensor.dtype == torch.bool and not isinstance(tensor, RemoteTensor)
        copy = proxy.uploads.find(proxy, tensor) if is_mask else tensor
        return proxy.upload(copy) if is_mask and not isinstance(copy, RemoteTensor) else copy

    args, kwargs = map_instances(upload, (args, kwargs))
    return attention(*args, **kwargs)


_torch.never_compile(plan_call)
