"""The tensors behind one client's handles, and the ops that the client runs on them."""

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradwire import _torch
from gradwire._contract import ResolvedOp
from gradwire._format import storages
from gradwire._objects.walking import map_instances, tensors_in
from gradwire._remote_tensors import operators
from gradwire._remote_tensors.operators import Access, SealedGradient
from gradwire._remote_tensors.tensor import RemoteTensor
from gradwire._replay import budget, ops
from gradwire._replay.context import LoadContext
from gradwire._serving.description import Training
from gradwire.errors import GraphError, LimitError, LinkError
from gradwire.limits import Limits

# Beside `tensor_bytes`, a client may hold this many times the served weights: gradients, two or
# three tensors of optimizer state, and a step's temporaries.
WEIGHTS_ALLOWANCE = 8

_IRREGULAR = operators.FACTORIES | operators.JOINS | operators.PRODUCTS | operators.INDEXING
_LISTED = {
    Training.CLIENT: operators.OPEN_OPS,
    Training.AUTO: operators.GRADIENT_OPS.union(operators.UPLOADS),
}

Held = Tensor | SealedGradient


class HandleTable:
    def __init__(self, limits: Limits, weight_bytes: int) -> None:
        self.tensors: dict[int, Held] = {}
        self.weight_bytes = weight_bytes
        self._most_handles = limits.tensors
        self._most_bytes = limits.tensor_bytes + WEIGHTS_ALLOWANCE * weight_bytes
        # The sizes of the storages that are alive, by weak references to them.
        self._sizes: dict[int, tuple[Any, int]] = {}
        self._bytes = [0]

    @property
    def free_bytes(self) -> int:
        return self._most_bytes - self._bytes[0]

    @property
    def used_bytes(self) -> int:
        return self._bytes[0]

    def find(self, number: int) -> Held:
        try:
            return self.tensors[number]
        except KeyError:
            raise LinkError(
                "the server does not have this remote tensor, such as a gradient or an optimizer's "
                "state: the session that made it has ended, or the op that made it has failed"
            ) from None

    def keep(self, number: int, value: Held) -> None:
        if len(self.tensors) >= self._most_handles:
            raise LimitError(f"this client has {len(self.tensors)} tensors, all that limits= allow")
        self.tensors[number] = value

    def has_gradients(self) -> bool:
        """Whether any sealed gradient is alive and has not been zeroed."""
        sealed = (each for each in self.tensors.values() if isinstance(each, SealedGradient))
        return any(each.seen_steps < math.inf for each in sealed)

    def check_room(self, size: int) -> None:
        if size > self.free_bytes:
            raise LimitError(
                f"this client's tensors would take {self._bytes[0] + size} bytes on the server, "
                f"which allows {self._most_bytes}: raise Limits(tensor_bytes=) there"
            )

    def check_walk(self, tensor: Tensor) -> None:
        """An expanded tensor takes no memory, but a kernel must walk all of it."""
        if tensor.layout == torch.strided and tensor.nbytes > self._most_bytes:
            self.check_room(tensor.nbytes)

    def charge(self, tensor: Tensor) -> None:
        self.count(tensor)
        self.check_room(0)

    def count(self, tensor: Tensor) -> None:
        """Counts a tensor's memory for as long as it lives. A server below counts its own."""
        if isinstance(tensor, RemoteTensor):
            return
        is_dense = tensor.layout == torch.strided
        for part in [tensor] if is_dense else storages.sparse_parts(tensor).parts:
            storage = part.untyped_storage()
            if (key := id(storage)) not in self._sizes:
                refund = functools.partial(_refund, self._sizes, self._bytes, key)
                self._sizes[key] = weakref.ref(storage, refund), storage.nbytes()
                self._bytes[0] += storage.nbytes()


def _refund(sizes: dict[int, tuple[Any, int]], total: list[int], key: int, _: object) -> None:
    total[0] -= sizes.pop(key)[1]


class OpRunner(LoadContext):
    """The context of a client's op records. It resolves only listed ops, each behind its checks."""

    def __init__(
        self,
        table: HandleTable,
        device: torch.device,
        training: Training,
        before_write: Callable[[Tensor], None],
    ) -> None:
        # A remote tensor's device reads as the CPU, so here the CPU's tensors always move.
        super().__init__(lambda _: device)
        self._table, self._before_write = table, before_write
        self._is_open, self._listed = (
            training == Training.CLIENT,
            _LISTED.get(training, frozenset()),
        )

    def resolve(self, names: list[str]) -> tuple[ResolvedOp, ...]:
        if refused := [name for name in names if name not in self._listed]:
            raise GraphError(f"this server does not run {', '.join(map(repr, refused))}")
        return tuple(ResolvedOp(functools.partial(self._run, name), None) for name in names)

    def _run(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        sealed: list[SealedGradient] = []
        plain = map_instances(lambda each: sealed.append(each) or each.tensor, args, SealedGradient)  # type: ignore[func-returns-value]
        if not sealed:
            if not (self._is_open or (name in operators.UPLOADS and args[0].numel() == 1)):
                raise GraphError(f"this server runs {name} only on gradients")
            return self._run_checked(name, args, kwargs)
        access = operators.gradient_result(name, args, kwargs)
        if access is None:
            raise GraphError(f"{name} of a gradient: {operators.GRADIENT_OPS_IN_WORDS}")
        if name == operators.UNSCALE:
            dense = [_torch.sparse_values(each) if each.is_sparse else each for each in plain[0]]
            plain = (dense, *plain[1:])
        result = self._run_checked(name, plain, kwargs)
        # An op over a list keeps its items apart.
        is_list = isinstance(args[0], list)
        seen = math.inf if name in operators.ZEROING else min(each.seen_steps for each in sealed)
        if operators.written_places(_overload(name)):
            for each in args[0] if is_list else args[:1]:
                each.seen_steps = each.seen_steps if is_list and seen < math.inf else seen
            return None
        return result if access == Access.SUMMARY else SealedGradient(result, seen)

    def _run_checked(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        op, table = _overload(name), self._table
        if name in operators.VIEWS:
            return op(*args, **kwargs)
        tensors = list(tensors_in((args, kwargs)))
        for tensor in tensors:
            table.check_walk(tensor)
        if written := operators.written_by(op, args, kwargs):
            if name in operators.FUSED:
                check_fused(args, kwargs)
            elif "out" in kwargs:
                _check_out(tensors, kwargs["out"])
            for tensor in tensors_in(written):
                self._before_write(tensor)
            return op(*args, **kwargs)
        if name in _IRREGULAR or len({each.shape for each in tensors if each.dim()}) > 1:
            table.check_room(budget.predict_bytes(op, args, kwargs))
        elif name not in operators.REDUCTIONS:
            table.check_room(max((each.numel() * each.itemsize for each in tensors), default=0))
        result = op(*args, **kwargs)
        for tensor in tensors_in(result):
            table.charge(tensor)
            if name in ops.UNINITIALISED and type(tensor) is Tensor and not tensor.is_sparse:
                storages.clear_storage(tensor)
        return result


@functools.cache
def _overload(name: str) -> Any:
    # A view that autograd does not track would hide which weight an op writes to.
    return ops.find_overload("aten::view" if name == "aten::_unsafe_view" else name)


def _check_out(tensors: list[Tensor], out: Tensor) -> None:
    if torch.broadcast_shapes(*(each.shape for each in tensors[:-1])) != out.shape:
        raise GraphError("an op may not resize its out= on a server")


def _fills_its_span(tensor: Tensor) -> bool:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (
        not tensor.numel() or 1 + sum((size - 1) * step for size, step in steps) == tensor.numel()
    )


def check_fused(args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """These kernels walk all their lists by the first one's sizes, through raw pointers."""
    lists = [each for each in args if isinstance(each, list) and each]
    has_steps = len(args) > 3  # All but SGD's end with a list of step counts.
    singles = [*tensors_in(kwargs), *(lists.pop() if has_steps and lists else ())]
    fits = all(each.numel() == 1 for each in singles) and all(
        each.layout == torch.strided and each.numel() == row[0].numel() and _fills_its_span(each)
        for row in zip(*lists, strict=True)
        for each in row
    )
    if not fits or (has_steps and len(args[-1]) != len(args[0])):
        raise GraphError("the tensors of a fused step differ in size, or are not dense")
