"""The bodies of frames: objects and their gradients, as messages."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradwire import _C, _torch
from gradwire._links.cuts import Gradients, Targets
from gradwire._messages import decoding, encoding
from gradwire._objects import registry
from gradwire._replay.context import LoadContext
from gradwire._transport import packing
from gradwire._transport.frames import Body, Source, TwoParts
from gradwire._transport.settings import Settings
from gradwire.errors import FormatError, GraphError

# Up to this size, one copy and one system call are quicker than streaming.
_SMALL = 64 * 1024

REFUSED_GRAPH = "the message holds a graph, which is a program: a Link needs accept_graph=True"


def encode(obj: Any, settings: Settings, codec: str | None) -> tuple[Body, dict[int, Tensor]]:
    """A cut's body, and by row the tensors whose gradients may come back."""
    device = settings.nccl_device
    # This is the encoder that `encoding.encode` drives, with the steps taken in C for a cut that
    # needs no names, views or codec. Those steps in Python would double a small message's cost.
    if not (codec or device or _torch.mode_count() or _torch.in_forward_mode()):
        plain = _C.write_plain_message(obj, registry.reduce_cut, _SMALL)
        if plain is not None:
            body, size, targets = plain
            if isinstance(body, bytes):
                return body, targets
            return encoding.Outgoing(body, size, targets, None), targets
    on_device: dict[int, Tensor] = {}
    take = partial(packing.take_out, device, on_device) if device and not codec else None
    outgoing = encoding.encode(
        obj, graph=False, grads=False, codec=codec, replies=False, keeps_gaps=True, set_aside=take
    )
    if not on_device:
        return outgoing, outgoing.targets
    parts = TwoParts(outgoing.to_bytes(), list(on_device), packing.pack(on_device.values()))
    return parts, outgoing.targets


def decode(
    source: Source, settings: Settings, context: LoadContext, join: decoding.Join | None
) -> Any:
    """A cut. Without `join`, nothing in it requires grad."""
    fill = None
    if isinstance(source, TwoParts):
        fill = partial(packing.unpack, source.memory, source.rows)
        source = source.message
    message = _C.Message(source, settings.limits)
    is_special = fill or _torch.mode_count() or torch.is_inference_mode_enabled()
    if not is_special and (plain := message.read_plain_message(context.for_message(message), join)):
        return plain[0]
    if message.capture_method is not None:
        raise GraphError(REFUSED_GRAPH)
    return decoding.decode(message, context, join=join or without_history, fill=fill)


def without_history(tensors: dict[int, Tensor]) -> dict[int, Tensor]:
    """The `join` for tensors whose gradients cannot be sent back."""
    return {row: tensor.requires_grad_(False) for row, tensor in tensors.items()}


def decode_near(source: Source, settings: Settings, targets: Targets) -> Any:
    """A body with gradients in it, which arrive on the device of their targets."""
    device = next(reversed(targets.values())).device if targets else _torch.CPU
    return decode(source, settings, settings.context_for_gradients(device), None)


def checked_gradients(gradients: Any, targets: Targets) -> Gradients:
    if not isinstance(gradients, dict):
        raise FormatError("the peer's gradients are not a dict")
    for row, gradient in gradients.items():
        place = targets.get(row)
        form = (gradient.shape, gradient.dtype) if isinstance(gradient, Tensor) else None
        if place is None or form != (place.shape, place.dtype):
            raise GraphError("the peer sent a gradient that fits no tensor of its message")
        if place.device != gradient.device:
            gradients[row] = gradient.to(place.device)
    return gradients


def accelerator_of(values: Iterable[Any]) -> torch.device:
    """The device of the first tensor that is not on the CPU. If there is none, the CPU."""
    devices = (each.device for each in values if isinstance(each, Tensor) and not each.is_cpu)
    return next(devices, _torch.CPU)
