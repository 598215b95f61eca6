"""The bodies of frames: objects and their gradients, as messages."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from gradwire import _C, _torch, decoding, encoding
from gradwire.errors import FormatError, GraphError
from gradwire.link.connection import Body, Source
from gradwire.link.history import Gradients, Targets
from gradwire.link.settings import Settings

# Up to this size, one copy and one system call are quicker than streaming.
_SMALL = 64 * 1024


def encode(obj: Any, codec: str | None, **options: Any) -> tuple[Body, dict[int, Tensor]]:
    """The body, and by row the tensors whose gradients may come back. It is a cut, with no
    `.grad`, unless the options of `dumps` say otherwise."""
    options = {"graph": False, "grads": False, "replies": False, **options}
    outgoing = encoding.encode(obj, codec=codec, **options)
    return outgoing.to_bytes() if outgoing.size <= _SMALL else outgoing, outgoing.targets


def open_message(source: Source, settings: Settings) -> _C.Message:
    return _C.Message(source, settings.limits)


def decode(join: decoding.Join, settings: Settings, device: torch.device, source: Source) -> Any:
    """A cut, whose tensors go to `device` unless the settings say where."""
    message = open_message(source, settings)
    if message.route is not None:
        raise GraphError("calls and their results are cuts, and this one holds a graph")
    return decoding.decode(message, settings.context_on(device), join=join)


def decode_gradients(targets: Targets, settings: Settings, source: Source) -> Gradients:
    device = next(iter(targets.values())).device if targets else _torch.CPU
    context = settings.context_on(device, always=True)
    gradients = decoding.decode(open_message(source, settings), context, graph=False, join=dict)
    if not isinstance(gradients, dict):
        raise FormatError("the peer's gradients are not a dict")
    for row, gradient in gradients.items():
        target = targets.get(row)
        if (
            target is None
            or not isinstance(gradient, Tensor)
            or gradient.shape != target.shape
            or gradient.dtype != target.dtype
        ):
            raise GraphError("the peer sent a gradient that fits no tensor of its message")
        if target.device != device:
            gradients[row] = gradient.to(target.device)
    return gradients


def encode_gradients(gradients: Mapping[int, Tensor], codec: str | None) -> Body:
    return encode(gradients, codec)[0]


def device_of(values: Iterable[Any]) -> torch.device:
    return next((value.device for value in values if isinstance(value, Tensor)), _torch.CPU)
