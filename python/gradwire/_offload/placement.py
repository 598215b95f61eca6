"""Runs an op on a worker's tensors that the callback cannot queue as it stands.

An op runs on the worker, with copies of the arguments that are elsewhere. It runs at home, on
copies of those on the worker, if it writes to a tensor at home, reads a weight at home that is
larger than they are, reads a sparse tensor, or is one that no worker may run.
"""

from typing import Any

import torch
from torch import Tensor, nn

from gradwire import _C, _torch
from gradwire._objects.walking import map_instances
from gradwire._offload import planner
from gradwire._offload.gradient_hooks import expect_far_gradient
from gradwire._offload.routes import Route, leaves_the_worker, route_of
from gradwire._offload.tensor import (
    Flag,
    Worker,
    WorkerTensor,
    bring_home,
    is_on,
    lazy_flags,
    rebind,
    stored_on,
)
from gradwire._remote_tensors import operators, worker_ops
from gradwire._remote_tensors.dispatch import OpCall
from gradwire._remote_tensors.served_planner import ALIASES
from gradwire._remote_tensors.tensor import RemoteTensor, can_travel, fetch
from gradwire._torch import redispatching
from gradwire.errors import GraphError

_aten = torch.ops.aten
_FILLING = ("aten::copy_", "aten::fill_.Scalar", "aten::normal_", "aten::uniform_", "aten::zero_")
_SHAPE_ONLY = (operators.COPIES | operators.FACTORIES) - {"aten::clone", "aten::_to_copy"}


def place(worker: Worker, call: OpCall) -> Any:
    route = route_of(call.op)
    if any(each.is_nested for each in call.tensors):
        return _run_at_home(call)  # A composite op may have another kernel for those.
    if route == Route.COMPOSITE and call.op.name() not in ALIASES:
        return _torch.composite_kernel(call.op)(*call.args, **call.kwargs)  # type: ignore[misc]
    elsewhere = []
    for tensor in call.tensors:
        if is_on(worker, tensor):
            if tensor._handle.access & Flag.BLANK and call.op.name() not in ALIASES:
                return _use_blank(worker, call, tensor)
        else:
            elsewhere.append(tensor)
            if tensor.requires_grad and not isinstance(tensor, RemoteTensor):
                expect_far_gradient(tensor)
    if route == Route.RESHAPING:
        return _reshape_in_place(worker, call)
    if route == Route.OUT and _write_out(worker, call):
        return call.kwargs["out"]
    if route in (Route.OUT, Route.HOME) or _belongs_at_home(worker, call, elsewhere):
        return _run_at_home(call)
    if route == Route.RANDOM:
        return _draw(worker, call, elsewhere)
    return _run_on_worker(worker, call, elsewhere)


def copy_for_reading(worker: Worker, tensor: Tensor) -> Tensor | None:
    """The commonest case of `place`, which each layer meets: an op that writes nothing reads a
    plain tensor from home."""
    if not tensor.is_cpu or type(_torch.base_of(tensor)) is nn.Parameter:
        return None
    if tensor.requires_grad:
        expect_far_gradient(tensor)
    return worker.upload_once(tensor)


def _belongs_at_home(worker: Worker, call: OpCall, elsewhere: list[Tensor]) -> bool:
    if (call.written and not is_on(worker, call.written[0])) or leaves_the_worker(call.kwargs):
        return True
    for tensor in elsewhere:
        is_weight = not call.written and type(_torch.base_of(tensor)) is nn.Parameter
        far_count = (each.numel() for each in call.tensors if is_on(worker, each))
        if not can_travel(tensor) or (is_weight and tensor.numel() > sum(far_count)):
            return True
        if tensor.layout != torch.strided and not call.written:
            return True
    return planner.depends_on_default_dtype(call)


def _run_on_worker(worker: Worker, call: OpCall, elsewhere: list[Tensor]) -> Any:
    op, args, kwargs, _, written = call
    # An op may write to a tensor elsewhere too, as a GradScaler's does to `found_inf`.
    changed = [each for each in written if not is_on(worker, each)]
    copies: dict[int, Tensor] = {id(each): worker.upload(each) for each in changed}
    has_sparse = False
    for tensor in elsewhere:
        if tensor.layout != torch.strided:
            has_sparse = True
        elif id(tensor) not in copies:
            is_read_once = op is _aten.copy_.default
            copies[id(tensor)] = (worker.upload if is_read_once else worker.upload_once)(tensor)
    if copies:
        args = map_instances(lambda each: copies.get(id(each), each), args)
        kwargs = kwargs and map_instances(lambda each: copies.get(id(each), each), kwargs)
    result = NotImplemented
    if not has_sparse:
        # A view must be an inference tensor only if its base is one.
        is_view = op.is_view and not args[0].is_inference()
        with _torch.outside_inference() if is_view else _torch.NO_CONTEXT:
            result = _C.queue_op(worker.queue, worker, op, args, kwargs)
    if result is NotImplemented:
        result = _run_and_wait(worker, OpCall.of(op, args, kwargs))
    if changed:
        for tensor, values in zip(changed, fetch([copies[id(x)] for x in changed]), strict=True):
            tensor.copy_(values)
    return result


def _run_and_wait(worker: Worker, call: OpCall) -> Any:
    """For an op whose results cannot be foreseen."""

    def name(tensor: Any) -> Any:
        return {"handle": tensor._handle.number} if is_on(worker, tensor) else tensor.detach()

    def find(item: dict[str, Any]) -> Tensor:
        return stored_on(worker, item["handle"], item["geometry"], lazy_flags(*item["lazy"]))

    worker.has_written |= bool(call.written)
    result = worker.run_op(call.op.name(), *map_instances(name, (call.args, call.kwargs)))
    is_view = call.op.is_view and not call.args[0].is_inference()
    with _torch.outside_inference() if is_view else _torch.NO_CONTEXT:
        result = map_instances(find, result, dict)
    if (place := planner.returned_argument(call)) is None:
        return result
    written = call.args[place] if isinstance(place, int) else call.kwargs[place]
    if written.shape != result.shape:
        rebind(written, result)
    return written


def _draw(worker: Worker, call: OpCall, elsewhere: list[Tensor]) -> Any:
    result = _run_on_worker(worker, _seeded(call), elsewhere)
    if worker_ops.workers_here:
        worker.wait()  # A worker in this process may borrow the generator that we draw from.
    return result


def _seeded(call: OpCall) -> OpCall:
    """The seed comes from the generator that the op would have drawn from."""
    names, args, kwargs = worker_ops.argument_names(call.op), call.args, dict(call.kwargs)
    given = dict(zip(names, args, strict=False)) | kwargs
    if "generator" in names:
        args, kwargs["generator"] = args[: names.index("generator")], None
    seed = 0
    if "training" not in names or given.get("training"):
        seed = int(torch.randint(1 << 53, (), generator=given.get("generator"), device=_torch.CPU))
    return call._replace(args=args, kwargs=kwargs | {worker_ops.SEED: float(seed)})


def _run_at_home(call: OpCall) -> Any:
    op, args, kwargs, tensors, written = call
    if op.is_view and isinstance(args[0], RemoteTensor):
        raise GraphError(f"{op.name()} cannot view a tensor on a worker: copy it with .cpu()")
    distinct = {id(each): each for each in tensors}
    copies = dict(zip(distinct, fetch(list(distinct.values()), op.name()), strict=True))
    for key, copy in copies.items():
        # Some kernels leave out what only a backward needs, unless an argument requires grad.
        if copy is not distinct[key] and distinct[key].requires_grad:
            copy.requires_grad_()
    args, kwargs = map_instances(lambda each: copies[id(each)], (args, kwargs))
    result = redispatching.run(op, *args, **kwargs)
    originals = {id(copies[id(each)]): each for each in written if isinstance(each, RemoteTensor)}
    for tensor in originals.values():
        if (values := copies[id(tensor)]).shape == tensor.shape:
            tensor.copy_(values)
        else:
            _resize(tensor, values.shape).copy_(values)
    return (
        map_instances(lambda each: originals.get(id(each), each), result) if originals else result
    )


def _write_out(worker: Worker, call: OpCall) -> bool:
    """Runs the form that returns its result, and copies that, unless `out` decides the dtype."""
    kwargs, plain = dict(call.kwargs), _torch.without_out(call.op)
    if plain is None or not is_on(worker, out := kwargs.pop("out")):
        return False
    if (result := plain(*call.args, **kwargs)).dtype != out.dtype:
        return False
    _resize(out, result.shape).copy_(result)
    return True


def _resize(tensor: Any, sizes: Any) -> Any:
    if tensor.shape != tuple(sizes):
        is_same_memory = tensor.numel() == torch.Size(sizes).numel() and tensor.is_contiguous()
        if tensor.numel() and not is_same_memory:
            raise GraphError(
                "resize_ would change the memory of a tensor on a worker: make a new tensor"
            )
        rebind(tensor, tensor.view(sizes) if tensor.numel() else tensor.new_empty(sizes))
    return tensor


def _reshape_in_place(worker: Worker, call: OpCall) -> Tensor:
    op, (tensor, *rest), kwargs = call[:3]
    name = op.name().removeprefix("aten::").partition(".")[0]
    if name in ("resize_", "resize_as_"):
        sizes = rest[0] if name == "resize_" else rest[0].shape
        return _resize(tensor, sizes) if is_on(worker, tensor) else tensor.resize_(sizes, **kwargs)  # type: ignore[no-any-return]
    if op is _aten.set_.source_Tensor and is_on(worker, tensor) and is_on(worker, rest[0]):
        rebind(tensor, rest[0])
    elif name != "set_" and is_on(worker, tensor):
        rebind(tensor, getattr(_aten, name.removesuffix("_"))(tensor, *rest, **kwargs))
    else:
        raise GraphError(f"{op.name()} cannot share memory between here and a worker: use copy_")
    return tensor  # type: ignore[no-any-return]


def _use_blank(worker: Worker, call: OpCall, blank: WorkerTensor) -> Any:
    """It can be filled, and asked for its like."""
    name, handle = call.op.name(), blank._handle
    if blank is not call.args[0] or not (name in _FILLING or name in _SHAPE_ONLY):
        blank._check_readable(name)
    handle.access &= ~Flag.BLANK
    is_filled = False
    try:
        result = place(worker, call)
        is_filled = name in _FILLING
        return result
    finally:
        handle.access |= 0 if is_filled else Flag.BLANK


# Its kernel reads the indices through a pointer, and never reaches the callback.
_torch.convert_arguments(
    _aten.tensor_split.tensor_indices_or_sections,
    lambda tensor, indices, *rest: (tensor, *bring_home([indices]), *rest),
)
