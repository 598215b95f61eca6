"""The server's side of remote tensors: runs one session's ops on its table of handles.

The table and the checks of each op are in C (csrc/binding/remote/handle_table.c). This finds the
function for each op's name, and keeps the failure of an op until the client has heard of it.
"""

import abc
import functools
import logging
import secrets
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from gradwire import _C, _torch
from gradwire._contract import HandleOp
from gradwire._format import codecs
from gradwire._links import bodies
from gradwire._messages import encoding
from gradwire._objects.walking import map_instances, tensors_in
from gradwire._remote_tensors import (
    backends,
    batches,
    devices,
    failures,
    functions,
    operators,
    whole_calls,
)
from gradwire._remote_tensors.failures import Failure
from gradwire._remote_tensors.operators import ABSENT, Order
from gradwire._remote_tensors.tensor import Geometry, RemoteTensor, fetch, lazy_flags
from gradwire._replay import ops
from gradwire._replay.context import LoadContext
from gradwire._sessions import requests
from gradwire._sessions.requests import Request
from gradwire._sessions.service import Reply
from gradwire._transport.frames import Source
from gradwire._transport.settings import Settings
from gradwire.errors import GraphError, LinkError

logger = logging.getLogger("gradwire.link")

REQUESTS = (requests.RunOps, requests.RunOp, requests.ReadTensors, requests.ClearFailure)
# Indices and masks up to this size go with the answer, since the client is about to read them.
_SMALL_BYTES = 64 << 10
_MOST_NAMES = 4096


class _OpError(Exception):
    def __init__(self, index: int, name: str, cause: BaseException) -> None:
        self.index, self.name, self.cause = index, name, cause


class OpExecutor(LoadContext, abc.ABC):
    """It is the context of the session's op records, and its table's callbacks."""

    def __init__(self, settings: Settings, device: torch.device, memory_limit: int) -> None:
        # A remote tensor's device reads as the CPU, so here the CPU's tensors always move.
        super().__init__(lambda _: device)
        self.table = _C.HandleTable(min(memory_limit, (1 << 63) - 1), settings.limits.tensors)
        self.failure: Failure | None = None
        self.has_written_weights = False
        self._settings, self._device = settings, device
        self._next_op = 0
        self._known: dict[str, HandleOp] = {}
        self._programs = batches.KeptPrograms()
        self._backend_settings: dict[str, Any] = {}

    # What differs between a served module and a worker.

    @abc.abstractmethod
    def _runs(self, name: str) -> bool: ...

    def _adapt(self, name: str, op: HandleOp) -> HandleOp:
        return op

    def _value_of(self, number: int) -> Any:
        """The value behind a handle, or `...` if there is none."""
        return self.table.tensors.get(number, ...)

    def _look_up_weights(self, inputs: list[Any]) -> list[Any]:
        """Replaces those handles among a batch's inputs that the table does not have."""
        return inputs

    def before_write(self, weight: Any) -> bool:
        return False

    # Requests.

    def for_message(self, message: _C.Message) -> Any:
        """It is weak, since a kept op record would form a cycle that the collector cannot find."""
        return weakref.proxy(self)

    def decode(self, source: Source, request: Request) -> Any:
        """Nobody may be waiting for a batch, so its failure is kept for a later answer."""
        try:
            return bodies.decode(source, self._settings, self, None) if source else None
        except Exception as error:
            if isinstance(error, LinkError) or type(request) is not requests.RunOps:
                raise
            return error

    def run(self, request: Request, body: Any) -> Reply:
        backends.apply(self._backend_settings)
        # A device's kernels run in the background, so one that fails shows in any later call.
        try:
            with devices.checks_in_background():
                return self._respond(request, body)
        except Exception:
            devices.check_context(self._device)
            raise

    def _respond(self, request: Request, body: Any) -> Reply:
        answer = None
        match request:
            case requests.RunOps(first_op, _, has_written_weights):
                self.has_written_weights |= has_written_weights
                self._attempt(first_op, "a batch of ops", self._run_batch, first_op, body)
            case requests.ClearFailure(serial) if self.failure and self.failure.serial == serial:
                self.failure = None
            case requests.RunOp(first_handle) if self.failure is None:
                answer = self._attempt(self._next_op, "an op", self._run_op, first_handle, body)
            case requests.ReadTensors() if self.failure is None:
                answer = fetch([self._read(number) for number in body])
        return self.reply(answer)

    def reply(self, answer: Any) -> Reply:
        """Once an op has failed, each reply reports that in place of its answer."""
        flags, value = (requests.OP_FAILED, tuple(self.failure)) if self.failure else (0, answer)
        if value is None:
            return 0, b"", None
        # The bytes are a copy, since a later op may write before the answer is acknowledged.
        body = bodies.encode(value, self._settings, codecs.lossless_part(self._settings.codec))[0]
        return flags, body.to_bytes() if isinstance(body, encoding.Outgoing) else body, None

    def _attempt(self, op_number: int, name: str, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return function(*args)
        except Exception as error:
            cause: BaseException = error
            if isinstance(error, _OpError):
                op_number, name, cause = op_number + error.index, error.name, error.cause
            devices.check_context(self._device)
            logger.info("%s failed: %s", name, cause)
            self.failure = self.failure or Failure.of(secrets.randbits(63), op_number, name, cause)
            # The frames hold tensors, and a cycle would keep those until the collector runs.
            error.__traceback__ = cause.__traceback__ = None
            return None

    def _run_batch(self, first_op: int, body: Any) -> None:
        if isinstance(body, Exception):
            raise body
        batch = batches.unpack(body)
        if self.failure is not None or first_op < self._next_op:
            for number in batch.released:
                self.table.tensors.pop(number, None)
            return
        program = self._programs.program_of(batch, first_op)
        self._next_op = first_op + program.op_count
        inputs = self._look_up_weights(batch.inputs)
        if failure := self.table.run_batch(self, program, inputs, batch.kept, batch.released):
            raise failure
        if batch.flags & batches.SYNCHRONIZE:
            devices.synchronize(self._device)

    def _run_op(self, number: int, body: Any) -> Any:
        name, args, kwargs = body
        operands: dict[int | None, int] = {}

        def find(item: dict[str, int]) -> Any:
            if type(found := self._value_of(item["handle"])) is Tensor:
                operands[_torch.storage_id(found)] = item["handle"]
            return found

        def keep(tensor: Tensor) -> Any:
            nonlocal number
            is_local = type(tensor) is Tensor
            view_of = operands.get(_torch.storage_id(tensor)) if is_local else None
            is_exact = not (tensor.is_floating_point() or tensor.is_complex())
            is_small = is_exact and tensor.nbytes <= _SMALL_BYTES if _is_strided(tensor) else True
            if is_small and view_of is None and not (op.is_view or op.written):
                return tensor.cpu()
            self.table.keep(self, number := number + 1, tensor)
            geometry = Geometry.of(tensor)
            return {
                "handle": number,
                "geometry": tuple(geometry),
                "flags": lazy_flags(tensor),
                "view_of": view_of,
                "size": tensor.untyped_storage().nbytes() if is_local else geometry.end,
            }

        args = map_instances(find, args, dict)
        kwargs = {key: map_instances(find, value, dict) for key, value in kwargs.items()}
        kwargs |= {"device": self._device} if "device" in kwargs else {}
        (op,) = self.resolve([name])
        self.has_written_weights |= bool(op.written)
        try:
            if not op.written and not all(map(_is_strided, tensors_in((args, kwargs)))):
                raise GraphError("a server takes a sparse tensor only to write to a dense one")
            result = self.table.run_op(self, op, args, kwargs)
            return map_instances(keep, tuple(result) if isinstance(result, tuple) else result)
        except Exception as error:
            raise _OpError(0, name, error) from None

    def _read(self, number: int) -> Tensor | None:
        if (tensor := self._value_of(number)) is ...:
            return None
        if tensor.nbytes > self.table.memory_limit and 0 in tensor.stride():
            self.refuse_memory(tensor.nbytes)
        return tensor if isinstance(tensor, RemoteTensor) else tensor.detach().cpu()

    # Finding ops.

    def resolve(self, names: list[str]) -> tuple[HandleOp, ...]:  # type: ignore[override]
        if len(self._known) > _MOST_NAMES:
            self._known = {}
        known = self._known
        return tuple(known.get(x) or known.setdefault(x, self._resolve_name(x)) for x in names)

    def explain(self, index: int, name: str, cause: BaseException) -> BaseException:
        is_error = isinstance(cause, Exception)
        return _OpError(index, operators.readable_name(name), cause) if is_error else cause

    def _resolve_name(self, text: str) -> HandleOp:
        """An op that may not run fails in its turn, so that those before it keep their results."""
        name, orders = operators.parse_queued_name(text)
        if not self._runs(name):
            return _refusing(f"the server does not run {name}")
        if not name.startswith("aten::"):
            return self._resolve_own(name, orders)
        if (resolved := ops.resolve_allowed(name)) is None:
            return _refusing(f"the server's torch, {torch.__version__}, lacks this op")
        op = resolved.overload
        function = devices.adapt(op, resolved.function, self._device)
        if name in operators.DROPOUT:
            function = functools.partial(devices.draw, function, self._device)
        check = _check_fused if name in operators.FUSED else resolved.check_computed
        found = HandleOp(function, check, _torch.written_arguments(op), op.is_view, orders)
        return self._adapt(name, found)

    def _resolve_own(self, name: str, orders: tuple[Order, ...]) -> HandleOp:
        if name == operators.SETTING:
            change = functools.partial(backends.change, self._backend_settings)
            return HandleOp(change, None, {}, True, ())
        if (known := functions.named(name)) is None:
            return HandleOp(whole_calls.run_backward, None, {}, False, orders)
        function = functions.index if known.name == "Tensor.__getitem__" else known.function
        if name.startswith(functions.WHOLE):
            function = functools.partial(whole_calls.run_call, function, self._device)
        # Without orders, it returns its first argument or views of that.
        return HandleOp(function, None, {}, not orders, orders)

    # What the table asks.

    def arrange(self, result: Any, orders: tuple[Order, ...]) -> list[Any]:
        pairs = zip(operators.list_results(result), orders, strict=True)
        return [_in_order(each, order) for each, order in pairs if order is not ABSENT]

    def refuse_missing(self) -> NoReturn:
        raise failures.lost_tensor("an argument is missing")

    def refuse_memory(self, size: int) -> NoReturn:
        raise failures.out_of_memory("it", size, self.table.memory_limit)


def _is_strided(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided


def _refusing(problem: str) -> HandleOp:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise GraphError(problem)

    return HandleOp(refuse, None, {}, True, ())


def _in_order(tensor: Any, order: Any) -> Any:
    """A server further down a chain has laid its own results out."""
    if type(tensor) is not Tensor or not (tensor.dim() or tensor.storage_offset()):
        return tensor
    arranged = tensor.permute(order) if order else tensor
    if not arranged.is_contiguous() or tensor.storage_offset():
        arranged = arranged.clone(memory_format=torch.contiguous_format)
    # This also gives a dimension of one element its usual stride.
    arranged = arranged.view(-1).view(arranged.shape)
    return arranged.permute([*map(order.index, range(len(order)))]) if order else arranged


def _check_fused(args: Sequence[Any], kwargs: dict[str, Any] | None, _: object) -> None:
    """These kernels walk all their lists by the first one's sizes, through raw pointers."""

    def fills_its_span(tensor: Tensor) -> bool:
        return _is_strided(tensor) and Geometry.of(tensor)._replace(offset=0).end == tensor.nbytes

    lists = [each for each in args if isinstance(each, list) and each]
    has_steps = len(args) > 3  # All but SGD's end with a list of step counts.
    singles = [*tensors_in(kwargs), *(lists.pop() if has_steps and lists else ())]
    fits = all(each.numel() == 1 for each in singles) and all(
        each.numel() == row[0].numel() and fills_its_span(each)
        for row in zip(*lists, strict=True)
        for each in row
    )
    if not fits or (has_steps and len(args[-1]) != len(args[0])):
        raise GraphError("the tensors of a fused step differ in size, or are not dense")
