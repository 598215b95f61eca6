"""A served module's forward and backward, each run as its client has the module."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradwire import _torch
from gradwire._links import bodies, cuts
from gradwire._messages.encoding import Outgoing
from gradwire._objects.nodes import nodes_from
from gradwire._serving import arguments
from gradwire._serving.description import Training
from gradwire._serving.server import cpu_arguments, functions
from gradwire._serving.server.buffers import PrivateBuffers
from gradwire._serving.server.chain import ChainRelay
from gradwire._serving.server.modes import ServedModes
from gradwire._serving.server.served import ServedModule
from gradwire._serving.server.session_state import SavedForward, SessionState
from gradwire._serving.server.weights import ServedWeights
from gradwire._sessions import requests
from gradwire._sessions.service import Reply
from gradwire._sessions.turns import ClientScheduler
from gradwire._transport.frames import Body, Source
from gradwire._transport.settings import Settings
from gradwire.errors import FormatError, GraphError, LimitError


class Arguments(NamedTuple):
    saved: SavedForward
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def _memory_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if _torch.has_storage(tensor) else 0


class CallRunner:
    def __init__(
        self,
        served: ServedModule,
        settings: Settings,
        modes: ServedModes,
        weights: ServedWeights,
        turns: ClientScheduler[Any],
        relay: ChainRelay,
    ) -> None:
        self._served, self._settings, self._modes, self._weights = served, settings, modes, weights
        self._turns, self._relay = turns, relay
        self._context = settings.context_on(served.device)
        if served.device.type not in ("cpu", "meta"):
            cpu_arguments.fetch_from(served.device.type)
        self._is_open = served.training == Training.CLIENT
        # Whether the optimizer may have sums of its own from backward passes that no step followed.
        self._unstepped_since: int | None = None
        private = modes.served_in_eval() if served.training == Training.NOTHING else []
        self._private_buffers = PrivateBuffers(private) or None
        self._with_shared_buffers = [
            layer
            for layer in served.own_layers
            if _torch.module_tensors(layer)[1] and not any(layer is each for each in private)
        ]
        self._known_layers = {id(layer) for layer in served.own_layers}
        # How often a forward has begun to update shared buffers, after one in other modes.
        self._statistics_changes, self._latest_modes = 0, b""

    # The forward.

    def decode_call(self, source: Source, request: requests.Call) -> Arguments:
        saved = SavedForward(request)
        join = saved.arguments.join if request.grad_mode else None
        body = bodies.decode(source, self._settings, self._context, join)
        if type(body) is not tuple or tuple(map(type, body)) != (tuple, dict, bytes, list):
            raise FormatError("a call's body is not arguments, keywords, modes and freezing")
        args, kwargs, saved.modes, saved.freezing = body
        return Arguments(saved, args, kwargs)

    def call(
        self, session: SessionState, number: int, request: requests.Call, body: Arguments
    ) -> Reply:
        saved = body.saved
        try:
            if request.grad_mode:
                self._check_room(session, number)
            flags, reply, outputs = self._forward(session, request, body)
        except BaseException:
            self.free(session, number, saved)
            raise
        if not (outputs and request.grad_mode):
            self.free(session, number, saved)
            return flags, reply, None

        def save() -> None:
            saved.targets, saved.state = cuts.targets_of(outputs), self._state(session, saved)

        return flags, reply, save

    def _check_room(self, session: SessionState, number: int) -> None:
        if number not in session.calls:
            raise GraphError("the client gave this call up while it waited")
        if len(session.calls) > self._settings.limits.pending:
            raise LimitError(
                f"the server holds {len(session.calls) - 1} graphs for this client, all that its "
                "limits= allow: run backward, drop the outputs, or call under torch.no_grad()"
            )

    def _forward(
        self, session: SessionState, request: requests.Call, body: Arguments
    ) -> tuple[int, Body, dict[int, Tensor]]:
        saved = body.saved
        self._relay.asker, self._relay.caller = request.client, request.caller
        self._modes.apply(saved.modes)
        if self._with_shared_buffers:
            self._note_statistics(saved)
        checks_modes = self._served.is_function and self._modes.asked is not None
        is_plain = request.grad_mode and torch.is_grad_enabled() and not request.autocast
        if is_plain and not (checks_modes or saved.freezing or self._private_buffers):
            return self._run_module(body)
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(request.grad_mode))
            stack.enter_context(self._as_client_has_it(session, saved, request.autocast))
            if checks_modes:
                asked = bool(self._modes.asked)
                stack.enter_context(functions.refusing_other_modes(self._known_layers, asked))
            return self._run_module(body)

    def _run_module(self, body: Arguments) -> tuple[int, Body, dict[int, Tensor]]:
        _, args, kwargs = body
        flags, before = 0, arguments.snapshot(args, kwargs)
        result = self._served.target(*args, **kwargs)
        if before is not None and (changes := before.changes()) is not None:
            result, flags = (result, changes), requests.ARGUMENTS_CHANGED
        reply, outputs = bodies.encode(result, self._settings, self._settings.codec)
        return flags, self._owned(reply) if isinstance(reply, Outgoing) else reply, outputs

    def _owned(self, body: Outgoing) -> Body:
        """A large body is sent from its tensors' memory, when a later request may be changing the
        module's own."""
        layers = self._served.own_layers
        buffers = (each for layer in layers for each in layer.buffers(recurse=False))
        own = set(map(_memory_of, (*self._served.own_parameters, *buffers)))
        is_shared = any(_memory_of(tensor) in own for tensor in body.encoder.tensors(0).values())
        return body.to_bytes() if is_shared else body

    # The backward.

    def _saved(self, session: SessionState, call: int) -> SavedForward:
        if (saved := session.calls.get(call)) is None:
            raise GraphError("the server has freed this call's graph")
        return saved

    def decode_backward(self, source: Source) -> Any:
        context = self._settings.context_for_gradients(self._served.device)
        body = bodies.decode(source, self._settings, context, None)
        if type(body) is not tuple or len(body) != 2 or type(body[1]) is not list:
            raise FormatError("a backward's body is not gradients and places")
        return body

    def backward(
        self, session: SessionState, _: int, request: requests.Backward, body: Any
    ) -> Reply:
        saved = self._saved(session, request.call)
        caught = saved.arguments
        try:
            gradients = bodies.checked_gradients(body[0], saved.targets)
            if saved.state != self._state(session, saved):
                raise GraphError(
                    "the server's weights have changed since this call's forward, as by a step of "
                    "this client's or another's, or by a later forward that updates weights or "
                    "statistics: run the forward again"
                )
            # Activation checkpointing runs parts of the forward again.
            self._modes.apply(saved.modes)
            self._relay.asker, self._relay.caller = request.client, saved.request.caller
            caught.expected = True
            if saved.freezing or self._private_buffers or request.autocast:
                with self._as_client_has_it(session, saved, request.autocast):
                    found = self._differentiate(session, request, saved, gradients, body[1])
            else:
                found = self._differentiate(session, request, saved, gradients, body[1])
            kept = session.ops.keep_gradients(request.first_handle, found) if found else {}
            result, codec = (caught.gradients or {}, kept), self._settings.codec
            if codec and any(isinstance(each, Tensor) for each in kept.values()):
                codec = None  # A weight's gradient is never rounded.
        finally:
            caught.expected, caught.gradients = False, None
            if not request.keep_graph:
                self.free(session, request.call)
        # The graph is freed with this function, after the answer has left.
        return 0, bodies.encode(result, self._settings, codec)[0], lambda: saved

    def _differentiate(
        self,
        session: SessionState,
        request: requests.Backward,
        saved: SavedForward,
        gradients: cuts.Gradients,
        places: list[int],
    ) -> dict[int, Tensor]:
        """Returns the gradients of the parameters at these places."""
        parameters = self._parameters_at(places) if places else {}
        if not request.accumulates:
            live = {at: each for at, each in parameters.items() if each.requires_grad}
            found = cuts.run_grad(saved.targets, gradients, request.keep_graph, [*live.values()])
            return cuts.by_row(live, found)
        if parameters:
            self._before_accumulating(session)
            self._turns.claim_gradients(session.name_of(request.client), session)
        self._relay.is_accumulating = True
        try:
            cuts.run_backward(saved.targets, gradients, request.keep_graph)
        except BaseException:
            self._take_gradients(None)
            raise
        finally:
            self._relay.is_accumulating = False
        return self._take_gradients(parameters)

    def _parameters_at(self, places: list[int]) -> dict[int, Tensor]:
        exposed = self._served.exposed
        if not all(type(at) is int and 0 <= at < len(exposed) for at in places):
            raise FormatError("the request names a parameter that the module lacks")
        return {at: exposed[at].tensor for at in places}

    def _before_accumulating(self, session: SessionState) -> None:
        """The client accumulates, so each backward here starts from no gradient."""
        if self._served.optimizer is not None:
            has_unstepped = self._unstepped_since == self._weights.steps
            if has_unstepped and not session.ops.has_sealed_gradients():
                self._weights.clear_gradients()
            self._unstepped_since = self._weights.steps
        self._take_gradients(None)

    def _take_gradients(self, wanted: dict[int, Tensor] | None) -> dict[int, Tensor]:
        """Empties the `.grad` of each parameter that a client trains. With None, they are dropped."""
        found = {}
        for place, exposed in enumerate(self._served.exposed):
            is_trained = exposed.buffer_of is None and not exposed.is_fixed
            if is_trained and (gradient := exposed.tensor.grad) is not None:
                exposed.tensor.grad = None
                # DistributedDataParallel may make it a view of a bucket, which it uses again.
                is_view = _torch.base_of(gradient) is not gradient
                found[place] = gradient.clone() if is_view and wanted else gradient
        if wanted is not None and (extra := found.keys() - wanted.keys()):
            raise GraphError(
                f"{self._served.exposed[min(extra)].name} has been thawed on the server, and is "
                "frozen for this client, so its gradient would be lost: thaw it on the client"
            )
        return found

    def check_outputs(
        self, session: SessionState, request: requests.CheckOutputs, body: Any
    ) -> None:
        """The body has the rows that the client watches, and those that may have gradients."""
        targets = self._saved(session, request.call).targets
        watched, used = ([targets[row].edge for row in rows if row in targets] for rows in body)
        inner = {
            edge for node in nodes_from(each.node for each in used) for edge in node.next_functions
        }
        if any((each.node, each.output_nr) in inner for each in watched):
            raise GraphError(
                "a hook, retain_grad or autograd.grad watches an output of a Remote on which another "
                "output depends. That part of its gradient stays on the server, so it would be "
                "missed. Watch it in the served module, or use offload()"
            )

    def free(self, session: SessionState, number: int, saved: SavedForward | None = None) -> None:
        if (saved := session.calls.pop(number, saved)) is not None:
            self._turns.drop(saved)

    # The module as one client has it.

    @contextlib.contextmanager
    def _as_client_has_it(
        self, session: SessionState, saved: SavedForward, autocast: int
    ) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._with_freezing(saved.freezing))
            if buffers := self._private_buffers:
                stack.enter_context(self._with_own_buffers(buffers, session, saved.request.client))
            if dtype := requests.AUTOCAST_DTYPES[autocast]:
                stack.enter_context(torch.autocast(self._served.device.type, dtype))
            yield

    @contextlib.contextmanager
    def _with_own_buffers(
        self, buffers: PrivateBuffers, session: SessionState, client: int
    ) -> Iterator[None]:
        own = session.buffers.get(client, {})
        try:
            with buffers.lent(own):
                yield
        finally:
            if own:
                session.check_room_for(client, session.buffers)
                session.buffers[client] = own

    @contextlib.contextmanager
    def _with_freezing(self, places: list[int]) -> Iterator[None]:
        """The client has frozen these, or thawed them, since it was told of them."""
        parameters = self._parameters_at(places)
        served = [(each, each.requires_grad) for each in parameters.values()]
        try:
            for place, parameter in parameters.items():
                parameter.requires_grad_(not self._served.first_flags[place])
            self._served.check_ties()
            yield
        finally:
            for parameter, flag in served:
                parameter.requires_grad_(flag)

    def _note_statistics(self, saved: SavedForward) -> None:
        modes = [layer.training for layer in self._with_shared_buffers]
        self._statistics_changes += any(modes) and saved.modes != self._latest_modes
        saved.reads_statistics, self._latest_modes = not all(modes), saved.modes

    def _state(self, session: SessionState, saved: SavedForward) -> tuple[int, ...]:
        """What must not change between a forward and its backward.

        Fused optimizers move no version counter, and the server's own code counts no step. Nor does
        a training forward move the counters of the statistics that an evaluating backward reads. A
        client's own writes are left to autograd, as they would be in one process.
        """
        statistics = self._statistics_changes * saved.reads_statistics
        if self._is_open:
            return self._weights.steps - session.own_steps, statistics
        versions = sum(map(_torch.version_of, self._served.own_parameters))
        return self._weights.steps, versions, statistics
