"""Helpers for the two sources that have real tensors: records and autograd graphs."""

from collections.abc import Iterable

from torch import Tensor, nn

from gradwire import _torch
from gradwire._capture.modules.module_trace import shape_of
from gradwire._capture.modules.observations import Observation, Surroundings, is_finite
from gradwire._describe.network import BUFFER, INPUT, LOSS, PARAMETER, Network, Value, value_with
from gradwire._messages import collectors
from gradwire._objects.keras import named_layers, own_parameters


class Leaves:
    """Makes values of the tensors that no op of a description made.

    The first model to have a tensor names it. `surroundings` are those of the records that kept
    values, and with none, no tensor's values are shown.
    """

    def __init__(self, models: Iterable[nn.Module], surroundings: list[Surroundings]) -> None:
        self._surroundings = surroundings
        self._spoiled_since: list[str] = []
        self._known: dict[int, tuple[str, str]] = {}
        for model in models:
            for path, module in named_layers(model):
                parameters, buffers = own_parameters(module), _torch.buffer_table(module)
                for role, tensors in ((PARAMETER, parameters), (BUFFER, buffers)):
                    for name, tensor in tensors.items():
                        self._known.setdefault(id(tensor), (role, f"{path}.{name}".lstrip(".")))

    def identify(self, value: Value, tensor: Tensor) -> Value:
        """Gives the value of a tensor its role and its name, and what is known of its elements."""
        role = PARAMETER if isinstance(tensor, nn.Parameter) else INPUT
        name = collectors.sent_name(tensor) or value.name
        value.role, value.name = self._known.get(id(tensor)) or (role, name)
        value.requires_grad = tensor.requires_grad
        if value.shape is None:  # A lazy parameter had none at the time.
            value.shape = value_with(shape_of(tensor)).shape
        if self._surroundings:
            value.activation = tensor.detach()
            value.gradient = tensor.grad if tensor.is_leaf else None
        noted = (each.leaves[tensor] for each in self._surroundings if tensor in each.leaves)
        if leaf := next(noted, None):
            name = value.name or f"the {value.role} of shape {value.shape}"
            value.activation = self._at_the_time(leaf.activation, value.activation, name)
            name = f"the .grad of {name}"
            value.gradient = self._at_the_time(leaf.gradient, value.gradient, name)
        return value

    def _at_the_time(self, then: Tensor | None, now: Tensor | None, name: str) -> Tensor | None:
        """`then` is a copy from the time of the pass, which was made only if it was not finite."""
        if then is not None or is_finite(now):
            return now if then is None else then
        self._spoiled_since.append(name)
        return None

    def add_surroundings(self, network: Network) -> None:
        """Call it last, so that a loss is the first to have a NaN only if no op made one."""
        if names := self._spoiled_since:
            network.notes.append(
                f"Not finite now, but no cause of anything in this pass: {names[0]}"
                + (f" and {len(names) - 1:,} more." if names[1:] else ".")
                + " Look at what wrote that, such as an optimizer's step."
            )
        for loss in filter(None, (each.loss for each in self._surroundings)):
            network.add_value(observe(value_with(shape_of(loss.activation), LOSS), loss))


def observe(value: Value, observation: Observation | None) -> Value:
    if observation is not None:
        value.activation, value.line = observation.activation, observation.line
        if observation.gradient is not None:
            value.gradient = observation.gradient
    return value
