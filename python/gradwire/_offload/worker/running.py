"""Finds the function for each op that a client names.

A view and an op in place run bare, since those are most of a model's. The others have one call
around them, which gives their results the strides that the client has foreseen.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from gradwire import _torch
from gradwire._contract import ResolvedOp
from gradwire._objects.walking import tensors_in
from gradwire._offload.worker import devices
from gradwire._remote_tensors import operators, worker_ops
from gradwire._remote_tensors.worker_ops import ABSENT, CONTIGUOUS, Order, WorkerOp
from gradwire._replay import ops
from gradwire._replay.context import LoadContext
from gradwire._serving.server.handles import HandleTable, check_fused
from gradwire._sessions.requests import LOST_TENSOR
from gradwire.errors import GraphError

Function = Callable[..., Any]

_MOST_NAMES = 4096
_CHANNELS_LAST = ((0, 2, 3, 1), (0, 2, 3, 4, 1))


class OpFailure(Exception):
    def __init__(self, index: int, name: str, cause: BaseException) -> None:
        self.index, self.name, self.cause = index, name.partition("|")[0], cause


class LostTensor(Tensor):
    """Stands for one that the worker does not have, so that only an op that reads it fails."""

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise GraphError(LOST_TENSOR)


LOST = torch.empty(0, device=_torch.CPU).as_subclass(LostTensor)


class WorkerOps(LoadContext):
    """The context of one client's op records."""

    def __init__(self, table: HandleTable, device: torch.device) -> None:
        super().__init__(lambda _: device)
        self._table, self._device = table, device
        self._known: dict[str, ResolvedOp] = {}

    def resolve(self, names: list[str]) -> tuple[ResolvedOp, ...]:
        if len(self._known) > _MOST_NAMES:
            self._known = {}
        known = self._known
        return tuple(known.get(name) or known.setdefault(name, self._find(name)) for name in names)

    def explain(self, index: int, name: str, cause: BaseException) -> BaseException:
        return OpFailure(index, name, cause) if isinstance(cause, Exception) else cause

    def _find(self, text: str) -> ResolvedOp:
        """An op that may not run fails in its turn, so that those before it keep their results."""
        name, orders, mebibytes = WorkerOp.parse(text)
        if not worker_ops.is_allowed(name):
            return ResolvedOp(partial(_refuse, "a worker does not run this op"), None)
        if (resolved := ops.resolve_allowed(name)) is None:
            return ResolvedOp(
                partial(_refuse, f"its torch, {torch.__version__}, lacks this op"), None
            )
        op = resolved.overload
        function = devices.adapt(op, resolved.function, self._device)
        if worker_ops.draws(op):
            function = partial(_draw, function, self._device)
        if orders:
            function = _laid_out(function, orders)
        if mebibytes:
            function = partial(_within_room, function, self._table, mebibytes << 20)
        check = resolved.check_computed
        if name in operators.FUSED:
            check = lambda args, kwargs, _: check_fused(args, kwargs or {})  # noqa: E731
        elif name == "aten::as_strided":
            check = None  # All of a storage is the client's own, and torch checks its bounds.
        return ResolvedOp(function, op, check)


def _refuse(problem: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise GraphError(problem)


def _draw(function: Function, device: torch.device, /, *args: Any, **kwargs: Any) -> Any:
    seed = int(kwargs.pop(worker_ops.SEED))
    if "generator" in kwargs and device.type in ("cpu", "cuda"):
        return function(*args, **kwargs | {"generator": torch.Generator(device).manual_seed(seed)})
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            torch.manual_seed(seed)
        return function(*args, **kwargs)


def _within_room(
    function: Function, table: HandleTable, size: int, /, *args: Any, **kwargs: Any
) -> Any:
    table.check_room(size)
    result = function(*args, **kwargs)
    for tensor in tensors_in(result):
        table.count(tensor)
    return result


def _in_order(tensor: Tensor | None, order: Order) -> Tensor | None:
    if tensor is None:
        return None
    arranged = tensor.permute(order) if order else tensor
    if not arranged.is_contiguous() or tensor.storage_offset():
        arranged = arranged.clone(memory_format=torch.contiguous_format)
    elif order in _CHANNELS_LAST and 1 in tensor.shape:
        # Kernels tell this format by every stride, even that of a dimension with one element.
        arranged = arranged.view(-1).view(arranged.shape)
    else:
        return tensor
    return (
        arranged.permute([order.index(axis) for axis in range(len(order))]) if order else arranged
    )


def _laid_out(function: Function, orders: tuple[Order, ...]) -> Function:
    def run_for_one(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if type(result) is Tensor and result.is_contiguous() and not result.storage_offset():
            return result
        return lay_out(result)

    def lay_out(result: Any) -> list[Tensor | None]:
        pairs = zip(result if isinstance(result, list | tuple) else [result], orders, strict=True)
        return [_in_order(each, order) for each, order in pairs if order is not ABSENT]

    if orders == (CONTIGUOUS,):
        return run_for_one
    return lambda *args, **kwargs: lay_out(function(*args, **kwargs))
