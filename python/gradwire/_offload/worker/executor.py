"""The `Executor` of a worker: does what its clients' requests ask."""

import hmac
import logging
import secrets
from typing import Any

import torch
from torch import Tensor

from gradwire import _C, _torch
from gradwire._format import storages
from gradwire._links import bodies
from gradwire._messages import encoding
from gradwire._objects.walking import map_instances, tensors_in
from gradwire._offload.worker.running import LOST, OpFailure
from gradwire._offload.worker.session_state import Failure, SharedWeight, WorkerHoldings
from gradwire._offload.worker.store import WeightStore
from gradwire._remote_tensors import operators, worker_ops
from gradwire._remote_tensors.worker_ops import digest_of
from gradwire._sessions import requests
from gradwire._sessions.requests import Request
from gradwire._sessions.service import Reply
from gradwire._sessions.turns import ClientScheduler
from gradwire._transport import frames
from gradwire._transport.frames import Source
from gradwire._transport.settings import Settings
from gradwire.errors import FormatError, GraphError, LimitError, LinkError

logger = logging.getLogger("gradwire.link")

# Indices and masks up to this size go home with the answer, since they are about to be read.
_SMALL_BYTES = 64 << 10
_DIGEST_BYTES = 32


class WorkerExecutor:
    version = first_version = 0

    def __init__(
        self, settings: Settings, device: torch.device, store: WeightStore, keep: float
    ) -> None:
        self.settings, self.device = settings, device
        # No client's step changes another's weights, so nobody takes turns.
        self.turns: ClientScheduler[Any] = ClientScheduler(0.0, settings.timeout)
        self._store, self._keep = store, keep

    # Sessions.

    def new_holdings(self) -> WorkerHoldings:
        return WorkerHoldings(self._store, self.device, self.settings.limits)

    def admit(self, *_: object) -> tuple[None, None]:
        return None, None

    def flags_of(self, holdings: WorkerHoldings) -> int:
        return requests.HOLDS_STATE

    def outlives(self, holdings: WorkerHoldings, seconds: float) -> bool:
        """A session that has written nothing stays too, but without its memory."""
        if seconds >= self.settings.timeout and not (holdings.has_written or holdings.is_shrunk):
            holdings.shrink()
            _C.trim_heap()
        return seconds < self._keep

    def forget(self, holdings: WorkerHoldings) -> None:
        holdings.clear()
        _C.trim_heap()

    # Requests.

    def decode(self, source: Source, holdings: WorkerHoldings, request: Request) -> Any:
        """Nobody waits for a batch, so its failure must be kept for a later answer."""
        try:
            return bodies.decode(source, self.settings, holdings.ops, None)
        except Exception as error:
            if isinstance(error, LinkError) or type(request) is not requests.RunBatch:
                raise
            return error

    def run(self, holdings: WorkerHoldings, number: int, request: Request, body: Any) -> Reply:
        if type(request) is requests.RunBatch:
            try:
                self._run_batch(holdings, request, body)
            except Exception as error:
                _note_failure(holdings, request.first_op, "a batch of ops", error)
            return 0, b"", None
        if type(request) is requests.ClearFailure:
            holdings.failure = None
        answer = None if holdings.failure else self._answer(holdings, request, body)
        if holdings.failure is not None:
            return requests.OP_FAILED, self._encode(tuple(holdings.failure)), None
        return 0, self._encode(answer), None

    def _encode(self, value: Any) -> bytes:
        """A copy, since a later op may write to the tensors before the answer is acknowledged."""
        body: Any = bodies.encode(value, self.settings, self.settings.codec)[0]
        return body.to_bytes() if isinstance(body, encoding.Outgoing) else body

    def _answer(self, holdings: WorkerHoldings, request: Request, body: Any) -> Any:
        match request:
            case requests.ReadTensors():
                return [self._to_send(holdings, holdings.find(number)) for number in body]
            case requests.FindSharing():
                return _sharing(holdings, body)
            case requests.RunOp(first_handle):
                try:
                    return self._run_op(holdings, first_handle, *body)
                except Exception as error:
                    return _note_failure(holdings, holdings.next_op, str(body[0]), error)
            case requests.OfferWeights():
                holdings.nonce = secrets.token_bytes(16)
                return holdings.nonce, [self._store.has(_checked(digest)) for digest in body]
            case requests.ClaimWeights():
                nonce, holdings.nonce = holdings.nonce, None
                return [nonce is not None and self._claim(holdings, nonce, *x) for x in body]
            case requests.KeepWeights():
                for number, is_shared in body:
                    self._keep_weight(holdings, number, is_shared)
        return None

    def _to_send(self, holdings: WorkerHoldings, tensor: Tensor | None) -> Tensor | None:
        if tensor is not None and not tensor.is_cpu:
            holdings.table.check_walk(tensor)
        return None if tensor is None else tensor.cpu()

    # Ops.

    def _run_batch(self, holdings: WorkerHoldings, request: requests.RunBatch, body: Any) -> None:
        holdings.has_written |= request.has_written
        if isinstance(body, Exception):
            raise body
        program, arguments, kept, released = body
        if request.first_op < holdings.next_op:
            return
        inputs = [each if isinstance(each, Tensor) else holdings.find(each) for each in arguments]
        for number in released:
            holdings.release(number)
        expected, holdings.next_op = holdings.next_op, request.first_op + program.op_count
        if holdings.failure is not None:
            return
        if request.first_op != expected:
            raise LinkError("some ops before it never arrived, as when the client is interrupted")
        used_bytes = holdings.table.used_bytes
        results, failure = program.run_until_failure([LOST if x is None else x for x in inputs])
        del inputs
        for number, result in zip(kept, results, strict=True):
            if isinstance(result, Tensor):
                holdings.keep(number, result)
        if isinstance(failure, OpFailure):
            _note_failure(holdings, request.first_op + failure.index, failure.name, failure.cause)
        elif failure is not None:
            raise failure
        # A client that is over its cap can still read what it has.
        elif holdings.table.used_bytes > used_bytes:
            holdings.table.check_room(0)

    def _run_op(
        self, holdings: WorkerHoldings, number: int, name: str, args: Any, kwargs: Any
    ) -> Any:
        def find(item: dict[str, int]) -> Tensor:
            return LOST if (found := holdings.find(item["handle"])) is None else found

        args = map_instances(find, args, dict)
        kwargs = {key: map_instances(find, value, dict) for key, value in kwargs.items()}
        kwargs |= {"device": self.device} if "device" in kwargs else {}
        ((function, op, check, _),) = holdings.ops.resolve([name])
        for tensor in tensors_in((args, kwargs)):
            holdings.table.check_walk(tensor)
            if tensor.layout != torch.strided and not (op and operators.written_places(op)):
                raise GraphError("a worker takes a sparse tensor only to write to a dense one")
        if check is not None:
            check(args, kwargs, None)
        holdings.has_written |= bool(op and operators.written_places(op))
        result = function(*args, **kwargs)
        memory = {_torch.storage_id(each) for each in tensors_in((args, kwargs))}

        def place(tensor: Tensor) -> Any:
            nonlocal number
            is_exact = not (tensor.is_floating_point() or tensor.is_complex())
            is_own = _torch.storage_id(tensor) not in memory
            if tensor.layout != torch.strided or (
                is_exact and is_own and tensor.nbytes <= _SMALL_BYTES
            ):
                return tensor.cpu()
            holdings.table.check_room(tensor.nbytes * is_own)
            holdings.keep(number := number + 1, tensor)
            return worker_ops.describe(tensor, number)

        return map_instances(place, tuple(result) if isinstance(result, tuple) else result)

    # Weights.

    def _claim(
        self,
        holdings: WorkerHoldings,
        nonce: bytes,
        number: int,
        digest: bytes,
        proof: bytes,
        *geometry: Any,
    ) -> bool:
        memory = self._store.find(_checked(digest))
        if memory is None or not hmac.compare_digest(digest_of(memory, nonce), proof):
            return False
        holdings.table.check_room(memory.nbytes)
        holdings.keep_shared(number, SharedWeight(digest, *geometry), memory)
        return True

    def _keep_weight(self, holdings: WorkerHoldings, number: int, is_shared: bool) -> None:
        if (tensor := holdings.find(number)) is None:
            raise FormatError("the client names a weight that it has not uploaded")
        holdings.weights[number] = None
        if is_shared:
            memory = storages.storage_bytes(tensor)
            weight = SharedWeight(digest_of(memory), tensor.shape, tensor.stride(), tensor.dtype)
            holdings.keep_shared(number, weight, memory)


def _sharing(holdings: WorkerHoldings, numbers: list[int]) -> list[list[int]]:
    groups: dict[int | None, list[int]] = {}
    for number in numbers:
        if (tensor := holdings.find(number)) is not None and tensor.numel():
            groups.setdefault(_torch.storage_id(tensor), []).append(number)
    return [each for each in groups.values() if len(each) > 1]


def _checked(digest: object) -> bytes:
    if not isinstance(digest, bytes) or len(digest) != _DIGEST_BYTES:
        raise FormatError("a weight's digest is not one of SHA-256")
    return digest


def _note_failure(
    holdings: WorkerHoldings, op_number: int, what: str, error: BaseException
) -> None:
    logger.info("%s failed: %s", what, error)
    is_limit = isinstance(error, LimitError | MemoryError | torch.OutOfMemoryError)
    is_limit |= "can't allocate memory" in str(error)
    cause = frames.describe_error(error)
    holdings.failure = holdings.failure or Failure(op_number, what, is_limit, cause)
