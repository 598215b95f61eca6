"""Helpers for the two sources that have real tensors: records and autograd graphs."""

from collections.abc import Iterable

from torch import Tensor, nn

from gradwire import _torch
from gradwire._capture.modules.module_trace import shape_of
from gradwire._capture.modules.observations import Observation
from gradwire._describe.network import BUFFER, INPUT, PARAMETER, Value, value_with
from gradwire._messages import collectors


class Names:
    """Knows the tensors of some models. The first model to have a tensor names it."""

    def __init__(self, models: Iterable[nn.Module]) -> None:
        self._known: dict[int, tuple[str, str]] = {}
        for model in models:
            for path, module in model.named_modules():
                parameters, buffers, _ = _torch.module_tensors(module)
                for role, tensors in ((PARAMETER, parameters), (BUFFER, buffers)):
                    for name, tensor in tensors.items():
                        self._known.setdefault(id(tensor), (role, f"{path}.{name}".lstrip(".")))

    def value_of(self, tensor: Tensor, with_values: bool) -> Value:
        """For a tensor that no op of the description made."""
        value = value_with(
            shape_of(tensor), PARAMETER if isinstance(tensor, nn.Parameter) else INPUT
        )
        value.requires_grad = tensor.requires_grad
        value.role, value.name = self._known.get(id(tensor)) or (
            value.role,
            collectors.sent_name(tensor),
        )
        if with_values:
            value.activation = tensor.detach()
            value.gradient = tensor.grad if tensor.is_leaf else None
        return value


def observe(value: Value, observation: Observation | None) -> Value:
    if observation is not None:
        value.activation = observation.activation
        if observation.gradient is not None:
            value.gradient = observation.gradient
    return value
