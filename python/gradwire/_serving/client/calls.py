"""A call to a server, and the autograd node that leads back to it."""

from collections.abc import Iterable
from types import NoneType
from typing import Any

import torch
from torch import Tensor

from gradwire import _C, _torch
from gradwire._links import bodies, cuts
from gradwire._links.cuts import Gradients, Targets
from gradwire._remote_tensors.sealed import WithheldGradient, is_sealed, withheld_error
from gradwire._remote_tensors.tensor import Flag, Geometry, RemoteTensor, make_remote
from gradwire._serving import arguments
from gradwire._serving.client import optimizers, output_hooks, relay, steps, unused_arguments
from gradwire._serving.client.proxy import ServerProxy
from gradwire._serving.description import AUTOCAST_WITHOUT_CACHE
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
    number = requests.AUTOCAST_DTYPES.index(dtype) if is_on else 0
    return number | AUTOCAST_WITHOUT_CACHE * (is_on and not torch.is_autocast_cache_enabled())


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
        self.watches: list[output_hooks.OutputWatch] = []

    def run(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], modes: bytes, freezing: list[int]
    ) -> Any:
        server, settings = self._server, self._server.settings
        body, inputs = bodies.encode((args, kwargs, modes, freezing), settings, settings.codec)
        self._held = grad_mode = torch.is_grad_enabled()
        self._sent = args, kwargs, inputs
        caller = (self._relay or relay.this_thread).caller
        if self._relay is not None:
            self._relay.called.add(server)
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
        joined = cuts.receive(self, outputs, _UNSEEN_PARAMETERS.leaf, *inputs, *self._trained)
        self._has_node, found = True, dict(zip(outputs, joined, strict=True))
        for row, output in found.items() if len(found) > 1 else ():
            if output.requires_grad:
                self.watches.append(output_hooks.OutputWatch(row, output))
        return found

    def find_inner(self, rows: Iterable[int]) -> set[int]:
        """The rows of the outputs on which the outputs in `rows` depend."""
        request, body = requests.CheckOutputs(self._number), self._server.encode(list(rows))
        return set(self._server.request(request, body, session=self._session) if self._held else ())

    def backward(self, node: Any, gradients: Gradients) -> list[Tensor | None]:
        """The gradients of the arguments, and then those of the parameters."""
        accumulates = _UNSEEN_PARAMETERS.is_reached_from(node)
        if not self._held:
            raise GraphError(
                "the server has freed this call's graph: to run backward through it twice, pass "
                "retain_graph=True the first time"
            )
        if self.watches:
            output_hooks.check_pass(self, gradients, accumulates)
        server, wanted = self._server, self._trained
        if accumulates:
            self._before_accumulating()
        elif wanted:
            edges = zip(wanted, node.next_functions[-len(wanted) :], strict=True)
            wanted = [each for each, (leaf, _) in edges if _torch.is_wanted(leaf)]
        # They exist before the request does, so that the server frees them whatever becomes of it.
        first, handles = self._new_handles(wanted) if wanted else (0, {})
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
            else:
                unused_arguments.guard_hooks(parameter)
            results.append(gradient)
        if NoneType in map(type, results):
            # The first edge is the anchor's.
            edges = zip(node.next_functions[1:], results, strict=True)
            unused_arguments.keep_none(each for (each, _), gradient in edges if gradient is None)
        return results

    def _new_handles(self, parameters: list[RemoteTensor]) -> tuple[int, dict[int, _C.Handle]]:
        """The first number of a range, and by each parameter's place a handle for its gradient."""
        server, places = self._server, {each._handle.number: each for each in parameters}
        first = server.queue.reserve(max(places) + 1)
        return first, {
            at: server.queue.handle(server, first + at, Flag.GRADIENT * is_sealed(x), x.nbytes)
            for at, x in places.items()
        }

    def _before_accumulating(self) -> None:
        server, parameters = self._server, self._trained
        server.has_kept_gradients = True
        if self._relay is not None and self._relay.is_accumulating:
            self._relay.check_backward(server, parameters)
        elif parameters:
            server.step_is_due, server.found_inf = True, None
            if server.describe().steps_manually:
                steps.before_manual_backward(server, parameters)
            else:
                optimizers.check_that_one_holds(server, parameters)

    def _accept_gradients(self, connection: Connection, frame: Frame) -> tuple[Gradients, Any]:
        """The second has, by place, the strides of a gradient that stays, or one that is sparse."""
        body = connection.read_body(frame, bodies.decode_near, self._server.settings, self._targets)
        if type(body) is not tuple or len(body) != 2 or type(body[1]) is not dict:
            raise FormatError("the server's gradients are malformed")
        return bodies.checked_gradients(body[0], self._targets), body[1]

    def __del__(self) -> None:
        if self._held and self._session is not None:
            self._session.post(requests.Free(self._number))
