"""A served module's forward and backward, each run as its client has the module."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from gradwire import _torch
from gradwire._links import bodies, cuts
from gradwire._links.cuts import Gradients
from gradwire._messages.encoding import Outgoing
from gradwire._objects.nodes import nodes_from
from gradwire._serving import arguments
from gradwire._serving.client.relay import Relay, this_thread
from gradwire._serving.description import AUTOCAST_WITHOUT_CACHE, Training
from gradwire._serving.server import cpu_arguments, functions
from gradwire._serving.server.buffers import PrivateBuffers
from gradwire._serving.server.modes import ServedModes
from gradwire._serving.server.session_state import SavedForward, SessionState
from gradwire._serving.server.weights import ServedWeights
from gradwire._sessions import requests
from gradwire._sessions.requests import Backward, Call
from gradwire._sessions.service import Reply
from gradwire._transport.frames import Body, Source
from gradwire._transport.settings import Settings
from gradwire.errors import FormatError, GraphError, LimitError

Arguments = tuple[SavedForward, tuple[Any, ...], dict[str, Any]]


def _memory_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if _torch.has_storage(tensor) else 0


class CallRunner:
    def __init__(self, weights: ServedWeights, modes: ServedModes, settings: Settings) -> None:
        self._served = served = weights.served
        self._weights, self._modes, self._settings = weights, modes, settings
        self._context = settings.context_on(served.device)
        if served.device.type not in ("cpu", "meta"):
            cpu_arguments.fetch_from(served.device.type)
        # The count of steps at the latest backward, if that may have left sums in the optimizer.
        self._unstepped_since: int | None = None
        private = modes.served_in_eval if served.training == Training.NOTHING else []
        self._private_buffers = PrivateBuffers(private, 2 * settings.limits.connections)
        shared = {*served.own_layers} - {*private}
        self._with_shared_buffers = list(filter(_torch.buffer_table, shared))
        # How often a forward has begun to update shared buffers, after one in other modes.
        self._statistics_changes, self._latest_modes = 0, b""

    # The forward.

    def decode_call(self, source: Source, request: Call) -> Arguments:
        saved = SavedForward(request.client)
        join = saved.arguments.attach if request.grad_mode else None
        body = bodies.decode(source, self._settings, self._context, join)
        if type(body) is not tuple or tuple(map(type, body)) != (tuple, dict, bytes, list):
            raise FormatError("a call's body is not arguments, keywords, modes and freezing")
        args, kwargs, saved.modes, saved.freezing = body
        return saved, args, kwargs

    def call(self, session: SessionState, number: int, request: Call, body: Arguments) -> Reply:
        (saved, args, kwargs), served, keeps_graph = body, self._served, False
        client = session.name_of(request.client)
        saved.relay = Relay(client, request.caller, served.training, served.trained)
        try:
            if request.grad_mode:
                self._check_room(session, number)
            flags, before = 0, arguments.snapshot(args, kwargs)
            with contextlib.ExitStack() as stack:
                self._set_up_as_client(stack, session, saved, request.autocast)
                if request.grad_mode != torch.is_grad_enabled():
                    stack.enter_context(torch.set_grad_enabled(request.grad_mode))
                if served.root is not served.target and (asked := self._modes.asked) is not None:
                    stack.enter_context(functions.refuse_modes(served.own_layers, asked))
                if self._with_shared_buffers:
                    self._note_statistics(saved)
                result = served.target(*args, **kwargs)
                if before is not None and (changes := before.changes(before.value)) is not None:
                    result, flags = (result, changes), requests.ARGUMENTS_CHANGED
                reply, outputs = bodies.encode(result, self._settings, self._settings.codec)
                reply = self._owned(reply) if isinstance(reply, Outgoing) else reply
            keeps_graph = bool(outputs) and request.grad_mode
        finally:
            if saved.relay.called:
                session.below.setdefault(request.client, set()).update(saved.relay.called)
            if not keeps_graph:
                self.free(session, number, saved)

        def save() -> None:
            saved.targets, saved.state = cuts.targets_of(outputs), self._state(session, saved)

        return flags, reply, save if keeps_graph else None

    def _check_room(self, session: SessionState, number: int) -> None:
        if number not in session.calls:
            raise GraphError("the client gave this call up while it waited")
        if len(session.calls) > self._settings.limits.pending:
            raise LimitError(
                f"the server holds {len(session.calls) - 1} graphs for this client, all that its "
                "limits= allow: run backward, drop the outputs, or call under torch.no_grad()"
            )

    def _owned(self, body: Outgoing) -> Body:
        """A large body is sent from its tensors' memory. It is copied if that is the module's own,
        which a later request may change meanwhile."""
        buffers = (x for layer in self._served.own_layers for x in layer.buffers(recurse=False))
        own = set(map(_memory_of, (*self._served.own_parameters, *buffers)))
        is_shared = any(_memory_of(tensor) in own for tensor in body.encoder.tensors(0).values())
        return body.to_bytes() if is_shared else body

    # The backward.

    def _saved(self, session: SessionState, call: int) -> SavedForward:
        if not hasattr(saved := session.calls.get(call), "targets"):
            raise GraphError("the server has freed this call's graph")
        return saved  # type: ignore[return-value]

    def decode_backward(self, source: Source) -> Any:
        context = self._settings.context_for_gradients(self._served.device)
        body = bodies.decode(source, self._settings, context, None)
        if type(body) is not tuple or len(body) != 2 or type(body[1]) is not list:
            raise FormatError("a backward's body is not gradients and places")
        return body

    def backward(self, session: SessionState, request: Backward, body: Any) -> Reply:
        saved = self._saved(session, request.call)
        caught, codec = saved.arguments, self._settings.codec
        try:
            gradients = bodies.checked_gradients(body[0], saved.targets)
            if saved.state != self._state(session, saved):
                raise GraphError(
                    "the server's weights have changed since this call's forward, as by a step of "
                    "this client's or another's, or by a later forward that updates weights or "
                    "statistics: run the forward again"
                )
            caught.is_expected, saved.relay.is_accumulating = True, request.accumulates
            with contextlib.ExitStack() as stack:
                # Activation checkpointing runs parts of the forward again.
                self._set_up_as_client(stack, session, saved, request.autocast)
                wanted = self._parameters_at(body[1])
                if request.accumulates:
                    found = self._accumulate(session, request, gradients, wanted)
                else:
                    found = cuts.run_grad(saved.targets, gradients, request.keep_graph, wanted)
            kept = session.ops.keep_gradients(request.first_handle, found) if found else {}
            result = caught.gradients or {}, kept
            if codec and any(isinstance(each, Tensor) for each in kept.values()):
                codec = None  # A weight's gradient is never rounded.
        finally:
            caught.is_expected, caught.gradients, saved.relay.is_accumulating = False, None, False
            if not request.keep_graph:
                self.free(session, request.call)
        # The graph is freed with this function, after the answer has left.
        return 0, bodies.encode(result, self._settings, codec)[0], lambda: saved

    def _parameters_at(self, places: list[int]) -> dict[int, Tensor]:
        exposed = self._served.exposed
        if places and not all(type(at) is int and 0 <= at < len(exposed) for at in places):
            raise FormatError("the request names a parameter that the module lacks")
        return {at: exposed[at].tensor for at in places}

    def _accumulate(
        self, session: SessionState, request: Backward, gradients: Gradients, wanted: Gradients
    ) -> Gradients:
        """Runs a real backward, with hooks. The client adds up, so it starts from no gradients."""
        weights = self._weights
        if wanted:
            is_abandoned = self._unstepped_since == weights.steps and self._served.optimizer
            if is_abandoned and not session.ops.has_sealed_gradients():
                weights.clear_gradients()
            self._unstepped_since = weights.steps
            self._take_gradients()
            weights.turns.claim_gradients(session.name_of(request.client), session)
        try:
            cuts.run_backward(session.calls[request.call].targets, gradients, request.keep_graph)
        finally:
            found = self._take_gradients()
        if extra := found.keys() - wanted.keys():
            raise GraphError(
                f"{self._served.exposed[min(extra)].name} has been thawed on the server, and is "
                "frozen for this client, so its gradient would be lost: thaw it on the client"
            )
        # DistributedDataParallel may make a gradient a view of a bucket, which it uses again.
        return {at: x if _torch.base_of(x) is x else x.clone() for at, x in found.items()}

    def _take_gradients(self) -> Gradients:
        """Empties the `.grad` of each parameter that a client trains."""
        found = {}
        for place, (_, tensor, _, info) in enumerate(self._served.exposed):
            if info.is_parameter and not info.is_fixed and tensor.grad is not None:
                found[place], tensor.grad = tensor.grad, None
        return found

    def inner_outputs(self, session: SessionState, call: int, rows: list[int]) -> list[int]:
        """The rows of the outputs on which the outputs in `rows` depend."""
        edges = {row: each.edge[:2] for row, each in self._saved(session, call).targets.items()}
        nodes = nodes_from(edges[row][0] for row in rows if row in edges)
        inner = {edge for node in nodes for edge in node.next_functions}
        return [row for row, edge in edges.items() if edge in inner]

    def free(self, session: SessionState, number: int, saved: SavedForward | None = None) -> None:
        if (saved := session.calls.pop(number, saved)) is not None:
            self._weights.turns.drop(saved)

    # The module as one client has it.

    def _set_up_as_client(
        self, stack: contextlib.ExitStack, session: SessionState, saved: SavedForward, autocast: int
    ) -> None:
        """Gives the module the client's modes, freezing, buffers and autocast, within `stack`."""
        self._modes.apply(saved.modes)
        stack.callback(setattr, this_thread, "relay", None)
        this_thread.relay = saved.relay
        if saved.freezing:
            # The client has frozen these parameters, or thawed them, since it was told of them.
            for place, parameter in self._parameters_at(saved.freezing).items():
                stack.callback(parameter.requires_grad_, parameter.requires_grad)
                parameter.requires_grad_(not self._served.exposed[place].info.requires_grad)
            self._served.check_ties()
        if self._private_buffers.layers:
            stack.enter_context(self._private_buffers.lent(session.buffers, saved.client))
        if dtype := requests.AUTOCAST_DTYPES[autocast & ~AUTOCAST_WITHOUT_CACHE]:
            caches = not autocast & AUTOCAST_WITHOUT_CACHE
            stack.enter_context(torch.autocast(self._served.device.type, dtype, True, caches))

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
        if self._served.training == Training.CLIENT:
            return self._weights.steps - session.own_steps, statistics
        versions = sum(map(_torch.version_of, self._served.own_parameters))
        return self._weights.steps, versions, statistics
