"""Does what requests ask of a served module. Apart from `read`, one thread at a time is in here."""

import contextlib
import logging
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from gradwire import _torch
from gradwire._link import arguments, bodies, history
from gradwire._link.client import relay
from gradwire._link.client.manual_steps import PendingGradients
from gradwire._link.client.proxy import ServerProxy
from gradwire._link.protocol import requests
from gradwire._link.protocol.description import Training
from gradwire._link.protocol.frames import Body, Frame
from gradwire._link.protocol.requests import Request
from gradwire._link.server import functions
from gradwire._link.server.buffers import PrivateBuffers
from gradwire._link.server.holdings import Holdings, SavedForward
from gradwire._link.server.ledger import Account, Ledger
from gradwire._link.server.modes import ServedModes
from gradwire._link.server.remote_ops import RemoteOps
from gradwire._link.server.served import ServedModule
from gradwire._link.server.turns import Turns
from gradwire._link.server.weights import ServedWeights
from gradwire._link.settings import Settings
from gradwire._link.transport.connection import Connection
from gradwire.encoding import Outgoing
from gradwire.errors import Error, FormatError, GraphError, LimitError

logger = logging.getLogger("gradwire.link")

# The flags and the body of a REPLY.
Reply = tuple[int, Body]
_DONE: Reply = 0, b""
_NOTHING = contextlib.nullcontext()


def _memory_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if _torch.has_storage(tensor) else 0


class ModuleExecutor:
    """It is also the `Relay` of the Remotes inside its module."""

    def __init__(
        self,
        served: ServedModule,
        settings: Settings,
        keep_eval: Collection[str],
        patience: float,
        after_step: Callable[[], object],
    ) -> None:
        self.served, self.settings = served, settings
        trains = served.training != Training.NOTHING or bool(served.remotes)
        self.turns: Turns[Any] = Turns(patience if trains else 0.0, settings.timeout)
        self.modes = ServedModes(served, keep_eval)
        self.weights = ServedWeights(served, self.turns, after_step)
        self._ledger = Ledger(self.weights, self.turns)
        self._ops = RemoteOps(served, settings, self.weights, self.turns)
        private = self.modes.served_in_eval() if served.training == Training.NOTHING else []
        self._buffers = PrivateBuffers(private) or None
        self._shared_buffers = [
            layer
            for layer in served.own_layers
            if _torch.module_tensors(layer)[1] and not any(layer is each for each in private)
        ]
        self._known_layers = {id(layer) for layer in served.own_layers}
        # How often a forward has begun to update shared buffers, after one in other modes.
        self._statistics_changes, self._latest_modes = 0, b""
        self._below: set[ServerProxy] = set()
        # The request that is running.
        self.client = self.caller = 0
        self._asker: tuple[Holdings, int] | None = None
        self._is_accumulating = False

    # Requests.

    def read(
        self, holdings: Holdings, request: Request, connection: Connection, frame: Frame
    ) -> Any:
        """Decodes a request's body. It runs on the reading thread, beside other requests."""
        settings = self.settings
        if isinstance(request, requests.Call):
            saved = SavedForward(request)
            join = saved.arguments.join if request.grad_mode else None
            context = settings.context_on(self.served.device)
            match connection.read_body(frame, bodies.decode, settings, context, join):
                case (tuple() as args, dict() as kwargs, bytes() as modes, list() as freezing):
                    saved.modes, saved.freezing = modes, freezing
                    return saved, args, kwargs
            raise FormatError("a call's body is not arguments, keywords, modes and freezing")
        if isinstance(request, requests.Backward):
            targets = self._saved(holdings, request).targets
            return connection.read_body(frame, bodies.decode_near, settings, targets)
        if isinstance(request, requests.RunOps):
            return connection.read_body(frame, self._ops.decode, holdings)
        if isinstance(request, requests.ReadModes):
            return connection.read_body(
                frame, bodies.decode, settings, settings.context_on(None), None
            )
        return None

    def run(self, holdings: Holdings, number: int, request: Request, body: Any) -> Reply:
        client = getattr(request, "client", 0)
        self._asker, self.client = (holdings, client), holdings.name_of(client)
        relay.this_thread.relay = self
        try:
            if isinstance(request, requests.Call):
                return self._call(holdings, number, *body)
            if isinstance(request, requests.Backward):
                return self._backward(holdings, request, body)
            return self._run_other(holdings, request, body)
        finally:
            relay.this_thread.relay = self._asker = None

    def _run_other(self, holdings: Holdings, request: Request, body: Any) -> Reply:
        match request:
            case requests.RunOps():
                return 0, self._ops.run(holdings, request, body)
            case requests.Free(call):
                self._free(holdings, call)
            case requests.Describe():
                description = self.served.describe(self.modes.flags(b""), self.modes.are_plain)
                return self._plain(description.to_plain())
            case requests.ReadModes():
                return self._plain(bytes(self.modes.flags(body)))
            case requests.CountSteps(purpose):
                return self._plain(self._count_steps(requests.CountFor(purpose)))
            case requests.ApplyGradients():
                return self._apply_gradients(holdings, request), b""
            case requests.DiscardGradients(client):
                self._discard_gradients(holdings, client)
            case requests.ForgetClient(client):
                self._forget_client(holdings, client)
        return _DONE

    def _plain(self, value: Any) -> Reply:
        return 0, bodies.encode(value, self.settings, None)[0]

    def flags_of(self, holdings: Holdings) -> int:
        """What each reply says about its session."""
        flags = requests.IS_WRITER if self.weights.writer is holdings else 0
        if holdings.buffers or (
            holdings.relayed and any(each.holds_buffers for each in self._below)
        ):
            flags |= requests.HOLDS_BUFFERS
        if (
            flags
            or holdings.calls
            or (holdings.handles is not None and holdings.handles.tensors)
            or (holdings.accounts and any(each.awaits_step for each in holdings.accounts.values()))
        ):
            flags |= requests.HOLDS_STATE
        return flags

    # Forward and backward.

    def _call(
        self,
        holdings: Holdings,
        number: int,
        saved: SavedForward,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Reply:
        if not saved.request.grad_mode:
            return self._forward(holdings, saved, args, kwargs)
        try:
            if number not in holdings.calls:
                raise GraphError("the client gave this call up while it waited")
            if len(holdings.calls) > self.settings.limits.pending:
                raise LimitError(
                    f"the server holds {len(holdings.calls) - 1} graphs for this client, all that "
                    "its limits= allow: run backward, drop the outputs, or call under "
                    "torch.no_grad()"
                )
            return self._forward(holdings, saved, args, kwargs)
        finally:
            if not saved.targets:
                holdings.calls.pop(number, None)
                self.turns.drop(saved)

    def _forward(
        self, holdings: Holdings, saved: SavedForward, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Reply:
        request, flags = saved.request, 0
        self.caller = request.caller
        self.modes.apply(saved.modes)
        if self._shared_buffers:
            self._note_statistics(saved)
        before = (
            arguments.ArgumentSnapshot(args, kwargs) if arguments.may_change(args, kwargs) else None
        )
        with torch.set_grad_enabled(request.grad_mode), self._as_client_has_it(holdings, saved):
            with self._autocast(request.autocast), self._checking_modes():
                result = self.served.target(*args, **kwargs)
            if before is not None and (changes := before.changes()) is not None:
                result, flags = (result, changes), requests.ARGUMENTS_CHANGED
            body, outputs = bodies.encode(result, self.settings, self.settings.codec)
            if request.grad_mode:
                saved.targets, saved.state = (
                    history.targets_of(outputs),
                    self._state(holdings, saved),
                )
            return flags, self._owned(body)

    def _saved(self, holdings: Holdings, request: requests.Backward) -> SavedForward:
        if (saved := holdings.calls.get(request.call)) is None:
            raise GraphError("the server has freed this call's graph")
        return saved

    def _backward(self, holdings: Holdings, request: requests.Backward, body: Any) -> Reply:
        saved = self._saved(holdings, request)
        caught = saved.arguments
        try:
            match body:
                case (gradients, list() as places):
                    gradients = bodies.checked_gradients(gradients, saved.targets)
                case _:
                    raise FormatError("a backward's body is not gradients and places")
            if saved.state != self._state(holdings, saved):
                raise GraphError(
                    "the server's weights have changed since this call's forward, as by a step of "
                    "this client's or another's, or by a later forward that updates weights or "
                    "statistics: run the forward again"
                )
            # Activation checkpointing runs parts of the forward again.
            self.modes.apply(saved.modes)
            self.caller, caught.expected = saved.request.caller, True
            with self._as_client_has_it(holdings, saved):
                found = self._differentiate(holdings, request, saved, gradients, places)
            kept = self._ops.keep_gradients(holdings, request.first_handle, found) if found else {}
            result = caught.gradients or {}, kept
        finally:
            caught.expected, caught.gradients = False, None
            if not request.keep_graph:
                self._free(holdings, request.call)
        is_exact = any(isinstance(each, Tensor) for each in kept.values())
        return 0, bodies.encode(result, self.settings, None if is_exact else self.settings.codec)[0]

    def _differentiate(
        self,
        holdings: Holdings,
        request: requests.Backward,
        saved: SavedForward,
        gradients: history.Gradients,
        places: list[int],
    ) -> dict[int, Tensor]:
        """Returns the gradients of the parameters at these places."""
        parameters = self._ops.parameters_at(places)
        if not request.accumulates:
            live = {at: each for at, each in parameters.items() if each.requires_grad}
            found = history.run_grad(saved.targets, gradients, request.keep_graph, [*live.values()])
            return history.by_row(live, found)
        if self.served.training == Training.MANUAL:
            account = self._account(holdings, request.client)
            self._ledger.credit(account)
            self.turns.claim_gradients(self.client, account)
        elif parameters:
            self._ops.before_backward(holdings)
            self.turns.claim_gradients(self.client, holdings)
        self._is_accumulating = True
        try:
            history.run_backward(saved.targets, gradients, request.keep_graph)
        except BaseException:
            if request.client in holdings.accounts:
                holdings.accounts[request.client].below.is_whole = False
            self._ops.take_gradients(None)
            raise
        finally:
            self._is_accumulating = False
        return self._ops.take_gradients(parameters)

    def _free(self, holdings: Holdings, number: int) -> None:
        if (saved := holdings.calls.pop(number, None)) is not None:
            self.turns.drop(saved)

    def _as_client_has_it(
        self, holdings: Holdings, saved: SavedForward
    ) -> contextlib.AbstractContextManager[object]:
        if self._buffers is not None:
            return self._with_own_buffers(self._buffers, holdings, saved.request.client)
        return self._with_freezing(saved.freezing) if saved.freezing else _NOTHING

    @contextlib.contextmanager
    def _with_own_buffers(
        self, buffers: PrivateBuffers, holdings: Holdings, client: int
    ) -> Iterator[None]:
        own = holdings.buffers.get(client, {})
        try:
            with buffers.lent(own):
                yield
        finally:
            if own:
                self._check_room_for(client, holdings.buffers)
                holdings.buffers[client] = own

    @contextlib.contextmanager
    def _with_freezing(self, places: list[int]) -> Iterator[None]:
        """The client has frozen these, or thawed them, since it was told of them."""
        parameters = self._ops.parameters_at(places)
        served = [(each, each.requires_grad) for each in parameters.values()]
        try:
            for place, parameter in parameters.items():
                parameter.requires_grad_(not self.served.first_flags[place])
            self.served.check_ties()
            yield
        finally:
            for parameter, flag in served:
                parameter.requires_grad_(flag)

    def _autocast(self, number: int) -> contextlib.AbstractContextManager[Any]:
        dtype = requests.AUTOCAST_DTYPES[number]
        return _NOTHING if dtype is None else torch.autocast(self.served.device.type, dtype)

    def _checking_modes(self) -> contextlib.AbstractContextManager[Any]:
        if not self.served.is_function or self.modes.asked is None:
            return _NOTHING
        return functions.refusing_other_modes(self._known_layers, self.modes.asked)

    def _note_statistics(self, saved: SavedForward) -> None:
        modes = [layer.training for layer in self._shared_buffers]
        self._statistics_changes += any(modes) and saved.modes != self._latest_modes
        saved.reads_statistics, self._latest_modes = not all(modes), saved.modes

    def _state(self, holdings: Holdings, saved: SavedForward) -> tuple[int, ...]:
        """What must not change between a forward and its backward.

        Fused optimizers move no version counter, and the server's own code counts no step. Nor does
        a training forward move the counters of the statistics that an evaluating backward reads. A
        client's own writes are left to autograd, as they would be in one process.
        """
        statistics = self._statistics_changes * saved.reads_statistics
        if self.served.training == Training.CLIENT:
            return self.weights.steps - holdings.own_steps, statistics
        versions = sum(map(_torch.version_of, self.served.own_parameters))
        return self.weights.steps, versions, statistics

    def _owned(self, body: Body) -> Body:
        """A large body is sent from its tensors' memory, when a later request may be changing the
        module's own."""
        if isinstance(body, Outgoing):
            layers = self.served.own_layers
            buffers = (each for layer in layers for each in layer.buffers(recurse=False))
            own = set(map(_memory_of, (*self.served.own_parameters, *buffers)))
            if any(_memory_of(tensor) in own for tensor in body.encoder.tensors(0).values()):
                return body.to_bytes()
        return body

    # Gradients that stay here.

    def _check_room_for(self, client: int, table: Collection[int]) -> None:
        """A server of a chain is one session, with an entry for each client of its own."""
        if client not in table and len(table) >= 2 * self.settings.limits.connections:
            raise LimitError("this session acts for more clients than the server's limits= allow")

    def _account(self, holdings: Holdings, client: int) -> Account:
        if client not in holdings.accounts:
            self._check_room_for(client, holdings.accounts)
            holdings.accounts[client] = Account(holdings.name_of(client))
        return holdings.accounts[client]

    def _apply_gradients(self, holdings: Holdings, request: requests.ApplyGradients) -> int:
        if (account := holdings.accounts.get(request.client)) is None:
            return 0
        is_over = True
        try:
            if not account.below.is_whole:
                account.below.apply(request.grad_scale)
            outcome = self._ledger.apply(account, request.grad_scale, request.check_only)
            is_over = not request.check_only
            return outcome
        finally:
            if is_over:
                self._ledger.close(holdings.accounts.pop(request.client))

    def _discard_gradients(self, holdings: Holdings, client: int) -> None:
        if self.served.optimizer is None:
            for parameter in self.served.own_parameters:
                parameter.grad = None
        if (account := holdings.accounts.pop(client, None)) is not None:
            try:
                account.below.clear()
            finally:
                self._ledger.close(account)

    def _count_steps(self, purpose: requests.CountFor) -> list[int]:
        counts = [] if self.served.optimizer is None else [self.weights.version]
        return counts + [
            n for each in self.served.remotes for n in each._server.count_steps(purpose)
        ]

    # The end of a client.

    def _forget_client(self, holdings: Holdings, client: int) -> None:
        holdings.buffers.pop(client, None)
        if (account := holdings.accounts.pop(client, None)) is not None:
            self._ledger.close(account)
        if client in holdings.relayed:
            holdings.relayed.remove(client)
            for server in self._below:
                server.post(requests.ForgetClient(holdings.name_of(client)))

    def forget(self, holdings: Holdings) -> None:
        """Frees all that a session has left."""
        for number in list(holdings.calls):
            self._free(holdings, number)
        self.turns.drop(holdings)
        holdings.handles = holdings.runner = None
        try:
            for client in {*holdings.buffers, *holdings.accounts, *holdings.relayed}:
                self._forget_client(holdings, client)
            self.weights.release(holdings)
        except Exception as error:
            logger.warning(
                "a session's end failed: %s", error, exc_info=not isinstance(error, Error)
            )

    # The Relay.

    @property
    def is_stepping(self) -> bool:
        return self.weights.is_stepping

    def note_call(self, below: ServerProxy) -> None:
        assert self._asker is not None
        holdings, client = self._asker
        self._below.add(below)
        holdings.relayed.add(client)

    def note_backward(
        self, below: ServerProxy, parameters: list[Tensor]
    ) -> PendingGradients | None:
        if not self._is_accumulating or self._asker is None:
            return None
        follows_optimizer = self.served.training in (Training.CLIENT, Training.AUTO)
        if follows_optimizer and below.describe().steps_manually:
            raise GraphError(
                f"this chain would leave a tier unstepped: the server at {below.peer} steps "
                "manually, and the one above it follows the client's optimizer. Serve both in the "
                "same way"
            )
        if not self.served.trained.issuperset(map(id, parameters)):
            raise GraphError(
                "this chain would leave a tier unstepped: no step reaches the server at "
                f"{below.peer} from the one above it. Serve that one with trainable=True, or with "
                "an optimizer that holds its Remote's parameters, or freeze them there"
            )
        return self._account(*self._asker).below
