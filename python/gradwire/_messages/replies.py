"""`dumps_grads` and `backward`, which return gradients to a sender over any transport."""

from typing import Any

import torch
from torch import Tensor

from gradwire import _C
from gradwire._format import codecs, files
from gradwire._format.signing import Key
from gradwire._messages import collectors, receipts
from gradwire._messages.decoding import decode
from gradwire._messages.encoding import encode
from gradwire._objects.sending import sent_tensors
from gradwire._objects.subclasses import follows_protocol
from gradwire._replay.context import LoadContext
from gradwire.errors import GraphError
from gradwire.limits import Limits

_ON_HOST = LoadContext("cpu")


def dumps_grads(received: Any, *, codec: str | None = None, key: Key | None = None) -> bytes:
    """The gradients that have reached a loaded object since it was loaded, or since the last reply.

    The sender passes the reply to `backward`. A leaf that no gradient has reached is left out, so
    the sender's `.grad` is unchanged. A lossy `codec` applies only in the reply to a cut.
    """
    tensors = [tensor for tensor in sent_tensors(received) if tensor.requires_grad]
    if odd := [type(each) for each in tensors if each.is_leaf and follows_protocol(type(each))]:
        raise GraphError(f"no reply can be made for a leaf {odd[0].__name__}: send it as a cut")
    found = {collector for collector, *_ in collectors.loaded_leaves(tensors)}
    if len(found) > 1:
        raise GraphError("these tensors come from several messages; make a reply for each")
    if tensors and not found:
        raise GraphError("dumps_grads takes what loads returned, and these tensors were not loaded")
    collector = found.pop() if found else collectors.GradientCollector(_C.NO_ID, {})
    if collector.problem is not None:
        raise GraphError(f"no reply can be made: {collector.problem}")
    reply = {"reply_to": collector.message_id, "gradients": collector.gradients()}
    codec = codec if collector.is_cut else codecs.lossless_part(codec)
    data = encode(reply, graph=False, codec=codec, key=key, keeps_gaps=True).to_bytes()
    collector.clear()
    return data


def _read_reply(reply: Any, key: Key | None, limits: Limits | None) -> tuple[bytes, dict[Any, Any]]:
    match decode(files.from_buffer(reply, key, limits), _ON_HOST, graph=False):
        case {"reply_to": bytes(message_id), "gradients": dict(gradients)}:
            return message_id, gradients
    raise GraphError("this message is not a reply; make one with dumps_grads")


def _answers(receipt: receipts.Receipt, sent: list[Tensor]) -> bool:
    """The roots of a message are the tensors of its object, and their differentiable `.grad`s."""
    known = {id(tensor) for tensor in sent if tensor.requires_grad or id(tensor) in receipt.roots}
    grads = {id(tensor.grad) for tensor in sent if tensor.is_leaf or tensor.retains_grad}
    return known <= receipt.roots <= known | grads


def backward(
    sent: Any,
    reply: Any,
    *,
    retain_graph: bool = False,
    key: Key | None = None,
    limits: Limits | None = None,
) -> None:
    """Runs the backward of the object that was given to `dumps`, from the gradients in a reply.

    Hooks and accumulation run as usual. A reply to another message is a `GraphError`.
    """
    message_id, gradients = _read_reply(reply, key, limits)
    if isinstance(sent, bytes | bytearray | memoryview):
        raise TypeError("backward takes the object that was given to dumps, not the message")
    tensors = sent_tensors(sent)
    receipt = (
        receipts.Receipt({}, frozenset(), [])
        if message_id == _C.NO_ID
        else receipts.find(message_id)
    )
    if receipt is None or not _answers(receipt, tensors):
        if not set(map(id, sent_tensors(sent))) >= {id(t) for t in tensors if t.requires_grad}:
            raise GraphError(
                "the reply cannot find the tensors that were sent, since a registered class's "
                "to_state makes new ones each time: let it return tensors that the instance keeps"
            )
        raise GraphError("the reply is to another message than the one that sent these tensors")
    outputs: list[Any] = []
    placed: list[Tensor] = []
    for row, gradient in gradients.items():
        target = receipt.targets.get(row)
        if (
            target is None
            or not isinstance(gradient, Tensor)
            or gradient.shape != target.shape
            or target.dtype not in (gradient.dtype, None)
        ):
            raise GraphError("the reply holds a gradient that fits no tensor of its message")
        output = target.edge or target.tensor()
        if output is not None and (target.edge is not None or output.requires_grad):  # type: ignore[union-attr]
            outputs.append(output)
            placed.append(gradient.detach().to(target.device))
    if any(isinstance(output, Tensor) and id(output) not in receipt.roots for output in outputs):
        _note_bypass(tensors)
    if outputs:
        torch.autograd.backward(outputs, placed, retain_graph=retain_graph)


def _note_bypass(tensors: list[Tensor]) -> None:
    """Forbids a later reply for the bound graphs under these tensors.

    The gradients of bound leaves are collected at the graph's nodes, and a reply that goes straight
    to the leaves skips those.
    """
    for collector, _, _, is_bound in collectors.loaded_leaves(tensors):
        if is_bound:
            collector.problem = "its graph was bound, and sent on; send it on as a cut instead"
