"""The server's side of remote tensors: gradients that get handles, and op records that use them."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradwire import _C, _torch
from gradwire._links import bodies
from gradwire._remote_tensors.operators import GRADIENT_OPS_IN_WORDS, SealedGradient
from gradwire._remote_tensors.tensor import RemoteTensor, fetch
from gradwire._serving.server.handles import HandleTable, Held, OpRunner
from gradwire._serving.server.served import ServedModule
from gradwire._serving.server.session_state import Holdings
from gradwire._serving.server.weights import ServedWeights
from gradwire._sessions import requests
from gradwire._sessions.requests import StepPart
from gradwire._sessions.turns import ClientScheduler
from gradwire._transport.frames import Body, Source
from gradwire._transport.settings import Settings
from gradwire.errors import Error, FormatError, GraphError, LinkError

# A first step allocates about this many times the weights. With less room left, it may well fail.
_STEP_ROOM = 4


class _Batch(NamedTuple):
    """The body of a RunOps."""

    program: _C.Program
    inputs: list[int | Tensor]
    kept: list[int]
    released: tuple[int, ...]
    fetched: list[int]
    gradients: list[int] | None
    """For a step of the server's optimizer: a handle or 0 for each shown tensor."""


class RemoteOps:
    def __init__(
        self,
        served: ServedModule,
        settings: Settings,
        weights: ServedWeights,
        turns: ClientScheduler[Any],
    ) -> None:
        self._served, self._settings, self._weights, self._turns = served, settings, weights, turns
        # Whether the optimizer may have sums of its own from backward passes that no step followed.
        self._has_unstepped = False
        self._writer: Holdings | None = None
        self._may_be_undone = False

    @functools.cached_property
    def _weight_bytes(self) -> int:
        return sum(each.tensor.numel() * each.tensor.itemsize for each in self._served.shown)

    def _table(self, holdings: Holdings) -> HandleTable:
        if holdings.handles is None:
            holdings.handles = HandleTable(self._settings.limits, self._weight_bytes)
        return holdings.handles

    # Gradients.

    def parameters_at(self, places: list[int]) -> dict[int, Tensor]:
        shown = self._served.shown
        if not all(type(at) is int and 0 <= at < len(shown) for at in places):
            raise FormatError("the request names a parameter that the module lacks")
        return {at: shown[at].tensor for at in places}

    def before_backward(self, holdings: Holdings) -> None:
        """The client accumulates, so each backward here starts from no gradient."""
        if self._has_unstepped and not self._table(holdings).has_gradients():
            self._weights.clear_gradients()
        self._has_unstepped = self._served.optimizer is not None
        self.take_gradients(None)

    def take_gradients(self, wanted: dict[int, Tensor] | None) -> dict[int, Tensor]:
        """Empties every shown parameter's `.grad`. With None, they are dropped."""
        found = {}
        for place, shown in enumerate(self._served.shown):
            if shown.buffer_of is None and (gradient := shown.tensor.grad) is not None:
                shown.tensor.grad = None
                # DistributedDataParallel may make it a view of a bucket, which it uses again.
                is_view = _torch.base_of(gradient) is not gradient
                found[place] = gradient.clone() if is_view and wanted else gradient
        if wanted is not None and (extra := found.keys() - wanted.keys()):
            raise GraphError(
                f"{self._served.shown[min(extra)].name} has been thawed on the server, and is "
                "frozen for this client, so its gradient would be lost: thaw it on the client"
            )
        return found

    def keep_gradients(
        self, holdings: Holdings, first_handle: int, gradients: dict[int, Tensor]
    ) -> dict[int, tuple[int, ...] | Tensor]:
        """Returns the strides of each. An open sparse one has none, and goes home as it is."""
        table, kept = self._table(holdings), dict[int, tuple[int, ...] | Tensor]()
        seen_steps = self._weights.steps - holdings.own_steps
        bases = set()
        for place, gradient in gradients.items():
            shown, is_dense = self._served.shown[place], gradient.layout == torch.strided
            if gradient.dtype != shown.tensor.dtype:
                raise GraphError(f"{shown.name} has a grad_dtype, which a Remote cannot follow")
            if not (is_dense or shown.sealed):
                kept[place] = gradient
                continue
            # `autograd.grad` gives both terms of a sum one tensor, and the client may write to
            # each.
            if is_dense and (gradient.storage_offset() or id(_torch.base_of(gradient)) in bases):
                gradient = gradient.clone()
            bases.add(id(_torch.base_of(gradient)))
            table.charge(gradient)
            held = SealedGradient(gradient, seen_steps) if shown.sealed else gradient
            table.keep(first_handle + place, held)
            kept[place] = gradient.stride() if is_dense else shown.tensor.stride()
        return kept

    # Op records.

    def decode(self, source: Source, holdings: Holdings) -> _Batch:
        if holdings.runner is None:
            table, device = self._table(holdings), self._served.device
            holdings.runner = OpRunner(table, device, self._served.training, self._before_write)
        match bodies.decode(source, self._settings, holdings.runner, None):
            case (_C.Program(), list(), list(), tuple(), list(), list() | None) as parts:
                return _Batch(*parts)
        raise FormatError("the body is not an op record with its handles")

    def _before_write(self, tensor: Tensor) -> None:
        assert self._writer is not None
        self._weights.before_write(self._writer, tensor, self._may_be_undone)

    def _find(self, table: HandleTable, number: int) -> Held:
        is_weight = 0 <= number < len(self._served.shown)
        return self._weights.open(number) if is_weight else table.find(number)

    def run(self, holdings: Holdings, request: requests.RunOps, batch: _Batch) -> Body:
        table = self._table(holdings)
        try:
            try:
                inputs = [self._input(table, each) for each in batch.inputs]
            finally:
                for number in batch.released:
                    table.tensors.pop(number, None)
            results = self._run_program(
                holdings, StepPart(request.step_part), batch.program, inputs
            )
            for number, result in zip(batch.kept, results, strict=True):
                table.keep(number, result)
            if batch.gradients is not None:
                self._step(holdings, batch.gradients)
        finally:
            if not table.tensors or (
                self._served.optimizer is not None and not table.has_gradients()
            ):
                self._turns.drop(holdings)
        return self._read(table, batch.fetched) if batch.fetched else b""

    def _input(self, table: HandleTable, item: int | Tensor) -> Held:
        if not isinstance(item, Tensor):
            return self._find(table, item)
        table.charge(item)
        return item

    def _run_program(
        self, holdings: Holdings, part: StepPart, program: _C.Program, inputs: list[Held]
    ) -> list[Held]:
        """A step's writes are kept ready to undo where there is reason to think that it may not
        end."""
        weights, table = self._weights, self._table(holdings)
        is_open = weights.writer is holdings and weights.has_unfinished_step
        is_tight = part == StepPart.LAST and table.free_bytes < _STEP_ROOM * table.weight_bytes
        self._may_be_undone = is_open or is_tight or part in (StepPart.UNFINISHED, StepPart.FAILED)
        self._writer, weights.was_written = holdings, False
        steps = weights.steps
        try:
            with torch.no_grad():
                results: list[Held] = program.run(inputs)
            if weights.was_written:
                weights.synchronize_below()
            if part == StepPart.FAILED and weights.writer is holdings:
                weights.undo_step()
        except Error as error:
            if weights.writer is holdings and not weights.undo_step() and weights.was_written:
                raise LinkError(
                    f"{error}. Some weights had been written by then: load a checkpoint"
                ) from error
            raise
        finally:
            self._writer = None
            if weights.was_written:
                weights.steps += 1
            holdings.own_steps += weights.steps - steps
        is_step = weights.was_written or is_open
        if is_step and part in (StepPart.NONE, StepPart.LAST):
            self._turns.clear()
            weights.finish_step()
        return results

    def _step(self, holdings: Holdings, numbers: list[int]) -> None:
        table, weights = self._table(holdings), self._weights
        if not self._served.trained.issuperset(map(id, self._served.optimized())):
            raise GraphError("the server's optimizer has gained parameters: start the server again")
        gradients = {}
        for shown, number in zip(self._served.shown, numbers, strict=True):
            if shown.sealed:
                held = table.find(number) if number else None
                if held is not None and not isinstance(held, SealedGradient):
                    raise GraphError(
                        f"the gradient of {shown.name} is not one that a backward gave"
                    )
                if held is not None and held.seen_steps < weights.steps - holdings.own_steps:
                    raise GraphError(
                        "another client's step changed the weights that these gradients were "
                        "computed against, so the server has not stepped: zero them, and run the "
                        "step again"
                    )
                gradients[shown.tensor] = None if held is None else held.tensor
        if not gradients:
            raise GraphError("this server has no optimizer of its own that follows a client's")
        steps, self._has_unstepped = weights.steps, False
        try:
            for parameter, gradient in gradients.items():
                parameter.grad = gradient
            weights.step()
        finally:
            holdings.own_steps += weights.steps - steps
            self.take_gradients(None)

    def _read(self, table: HandleTable, numbers: list[int]) -> Body:
        tensors = []
        for number in numbers:
            if isinstance(held := self._find(table, number), SealedGradient):
                raise GraphError(f"this gradient cannot be read: {GRADIENT_OPS_IN_WORDS}")
            table.check_walk(held)
            tensors.append(held)
        # Copies, since a later request may write to them before the answer is acknowledged.
        copies = fetch(
            [each if isinstance(each, RemoteTensor) else each.clone() for each in tensors]
        )
        return bodies.encode(copies, self._settings, None)[0]
