"""A call to a server, and the autograd node that leads back to it."""

import weakref
from collections.abc import Iterable
from types import NoneType
from typing import Any

import torch
from torch import Tensor

from gradwire import _C, _torch
from gradwire._links import bodies, cuts
from gradwire._links.cuts import Gradients, Targets
from gradwire._objects.nodes import InternalHook
from gradwire._remote_tensors.sealed import WithheldGradient, is_sealed, withheld_error
from gradwire._remote_tensors.tensor import Flag, Geometry, RemoteTensor, make_remote
from gradwire._serving import arguments
from gradwire._serving.client import manual_steps, relay, steps, unused_arguments
from gradwire._serving.client.proxy import ServerProxy
from gradwire._sessions import requests
from gradwire._sessions.client import ClientSession, Pending
from gradwire._transport.connection import Connection
from gradwire._transport.frames import Frame
from gradwire.errors import FormatError, GraphError

# It makes an output require grad when no input does, and stands for the parameters that the client
# does not see: the engine runs its node in exactly the passes that would accumulate into them.
_UNSEEN_PARAMETERS = cuts.Anchor()


def _autocast_number(device: torch.device) -> int:
    if not torch.amp.is_autocast_available(device.type):
        return 0
    dtype = torch.get_autocast_dtype(device.type)
    is_on = torch.is_autocast_enabled(device.type) and dtype in requests.AUTOCAST_DTYPES
    return requests.AUTOCAST_DTYPES.index(dtype) if is_on else 0


def _new_handles(
    server: ServerProxy, parameters: list[RemoteTensor]
) -> tuple[int, dict[int, _C.Handle]]:
    """The first number of a range, and by each parameter's place a handle for its gradient."""
    first = server.queue.reserve(max(each._handle.number for each in parameters) + 1)
    return first, {
        each._handle.number: server.queue.handle(
            server, first + each._handle.number, Flag.GRADIENT * is_sealed(each), each.nbytes
        )
        for each in parameters
    }


class _OutputWatch(InternalHook):
    """A hook on one of several outputs, which finds out whether the user watches its gradient.

    The served graph is one node here. So if another output depends on this one, the gradient that
    arrives here lacks that part, and a hook, `retain_grad` or `autograd.grad` would be wrong.
    """

    def __init__(self, call: "RemoteCall", row: int, output: Tensor) -> None:
        self._call, self._row, self._output = weakref.ref(call), row, weakref.ref(output)
        self._node = weakref.ref(output.grad_fn)
        output.register_hook(self)
        self._hooks = weakref.ref(_torch.leaf_hooks(output))

    def __call__(self, gradient: Tensor | None) -> None:
        call, node, output = self._call(), self._node(), self._output()
        if call is None or node is None:
            return
        is_retained = output is not None and output.retains_grad and output.grad_fn is node
        if not any(_torch.is_wanted(each) for each, _ in node.next_functions if each is not None):
            # The pass ends here, so nothing will show which other outputs have gradients.
            call.check_outputs([self._row], node.rows)
        elif is_retained or any(not isinstance(x, InternalHook) for x in self._hooks().values()):  # type: ignore[union-attr]
            call.watched_rows.add(self._row)


class RemoteCall:
    """Once it has run under grad mode, the server holds its graph for as long as this is alive."""

    def __init__(self, server: ServerProxy, parameters: list[RemoteTensor]) -> None:
        """The parameters are those that get gradients from the server if they require them."""
        self._server = server
        self._trained = parameters and [each for each in parameters if each.requires_grad]
        self._relay = relay.this_thread.relay
        self._client = 0 if self._relay is None else self._relay.client
        self._session: ClientSession | None = None
        self._number = 0
        self._held = self._has_node = False
        self._targets: Targets = {}
        self.watched_rows: set[int] = set()

    def run(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], modes: bytes, freezing: list[int]
    ) -> Any:
        server, settings = self._server, self._server.settings
        body, inputs = bodies.encode((args, kwargs, modes, freezing), settings, settings.codec)
        self._held = grad_mode = torch.is_grad_enabled()
        self._sent = args, kwargs, inputs
        if self._relay is None:
            caller = relay.own_caller()
        else:
            caller = self._relay.caller
            self._relay.note_call(server)
        autocast = _autocast_number(self._device()) if _torch.autocasts() else 0
        request = requests.Call(self._client, caller, grad_mode, autocast)
        try:
            return server.request(request, body, self._accept_result, on_submit=self._prepare)
        finally:
            del self._sent

    def _device(self) -> torch.device:
        args, kwargs, inputs = self._sent
        return bodies.accelerator_of((*args, *kwargs.values(), *inputs.values()))

    def _prepare(self, session: ClientSession, pending: Pending) -> None:
        """While the server is already at work."""
        self._session, self._number = session, pending.number
        self._autocast_device = self._device()
        self._context = self._server.settings.context_on(self._autocast_device)
        if self._held:
            self._targets = cuts.targets_of(self._sent[2])

    def _accept_result(self, connection: Connection, frame: Frame) -> Any:
        join = self._join if self._held else None
        settings = self._server.settings
        result = connection.read_body(frame, bodies.decode, settings, self._context, join)
        self._held = self._has_node
        if frame.flags & requests.ARGUMENTS_CHANGED:
            return arguments.apply_changes(self._sent[:2], result)
        return result

    def _join(self, outputs: dict[int, Tensor]) -> dict[int, Tensor]:
        inputs = self._sent[2].values()
        joined = _apply(self, outputs, _UNSEEN_PARAMETERS.leaf, *inputs, *self._trained)
        self._has_node = True
        for row, output in zip(outputs, joined, strict=True) if len(outputs) > 1 else ():
            if output.requires_grad:
                _OutputWatch(self, row, output)
        return dict(zip(outputs, joined, strict=True))

    def check_outputs(self, watched: list[int], others: Iterable[int]) -> None:
        if self._held:
            body = self._server.encode((watched, list(others)))
            self._server.request(requests.CheckOutputs(self._number), body, session=self._session)

    def backward(self, node: Any, gradients: Gradients) -> list[Tensor | None]:
        """The gradients of the arguments, and then those of the parameters."""
        accumulates = _UNSEEN_PARAMETERS.is_reached_from(node)
        if not self._held:
            raise GraphError(
                "the server has freed this call's graph: to run backward through it twice, pass "
                "retain_graph=True the first time"
            )
        if watched := list(self.watched_rows):
            self.watched_rows.clear()
            self.check_outputs(watched, gradients)
        server, wanted = self._server, self._trained
        if accumulates:
            self._before_accumulating()
        elif wanted:
            edges = zip(wanted, node.next_functions[-len(wanted) :], strict=True)
            wanted = [each for each, (leaf, _) in edges if _torch.is_wanted(leaf)]
        # They exist before the request does, so that the server frees them whatever becomes of it.
        first, handles = _new_handles(server, wanted) if wanted else (0, {})
        keep_graph = _torch.keeps_graph()
        body, _ = bodies.encode((gradients, [*handles]), server.settings, server.settings.codec)
        autocast = _autocast_number(self._autocast_device) if _torch.autocasts() else 0
        request = requests.Backward(
            self._client, self._number, first, keep_graph, accumulates, autocast
        )
        found, kept = server.request(request, body, self._accept_gradients, session=self._session)
        self._held = keep_graph
        results: list[Tensor | None] = list(map(found.get, self._targets))
        for parameter in self._trained:
            place = parameter._handle.number
            gradient = kept.get(place)
            if isinstance(gradient, tuple):
                geometry = Geometry(tuple(parameter.shape), gradient, 0, parameter.dtype)
                gradient = make_remote(handles[place], geometry)
                if accumulates and type(old := parameter.grad) is WithheldGradient:
                    if not old.is_zero:
                        raise withheld_error()
                    parameter.grad = None
            elif gradient is not None:
                gradient = gradient.cpu()
            results.append(gradient)
        return results

    def _before_accumulating(self) -> None:
        server, parameters, description = self._server, self._trained, self._server.describe()
        server.has_kept_gradients = True
        if (
            self._relay is not None and self._relay.note_backward(server, parameters)
        ) or not parameters:
            return
        server.step_is_due, server.found_inf = True, None
        if description.steps_manually:
            manual_steps.before_accumulating(server, parameters)
        else:
            steps.check_that_one_holds(server, parameters)

    def _accept_gradients(self, connection: Connection, frame: Frame) -> tuple[Gradients, Any]:
        """The second has, by place, the strides of a gradient that stays, or one that is sparse."""
        body = connection.read_body(frame, bodies.decode_near, self._server.settings, self._targets)
        if type(body) is not tuple or len(body) != 2 or type(body[1]) is not dict:
            raise FormatError("the server's gradients are malformed")
        return bodies.checked_gradients(body[0], self._targets), body[1]

    def __del__(self) -> None:
        if self._held and self._session is not None:
            self._session.post(requests.Free(self._number))


class _RemoteCall(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: RemoteCall, outputs: dict[int, Tensor], *inputs: Any) -> Any:
        ctx.call, ctx.rows = call, tuple(outputs)
        ctx.set_materialize_grads(False)
        return tuple(outputs.values())

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        found = ctx.call.backward(ctx, cuts.by_row(ctx.rows, gradients))
        if NoneType in map(type, found):
            # The first edge is the anchor's.
            edges = zip(ctx.next_functions[1:], found, strict=True)
            unused_arguments.keep_none(node for (node, _), gradient in edges if gradient is None)
        return None, None, None, *found


_apply = _torch.bare_apply(_RemoteCall)
