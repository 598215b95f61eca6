"""What a sender remembers of a message, to know where the gradients of a reply go."""

import os
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from gradwire import _torch


class SentTensor(NamedTuple):
    tensor: "weakref.ref[Tensor]"
    edge: GradientEdge | None
    """Its edge when it was sent, which an in-place op may since have changed. None for a leaf."""
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


class Receipt(NamedTuple):
    targets: dict[int, SentTensor]
    roots: frozenset[int]
    """The ids of the differentiable tensors of the object."""
    watchers: list[Any]


_receipts: dict[bytes, Receipt] = {}
_ids: dict[tuple[Any, ...], bytes] = {}


def edge_of(tensor: Tensor) -> GradientEdge | None:
    if tensor.grad_fn is None:
        return None
    if not isinstance(tensor.grad_fn, _torch.PythonNode):
        return GradientEdge(tensor.grad_fn, tensor.output_nr)
    with _torch.building_graph():
        return get_gradient_edge(tensor)


def issue(targets: dict[int, Tensor], roots: dict[int, Tensor]) -> bytes:
    """The id for a message. Sending the same tensors with the same history gives the same id.

    The receipt lasts until one of the roots is gone, since nobody can then name them all.
    """
    key = tuple((row, id(item), item.grad_fn, item.output_nr) for row, item in targets.items())
    message_id = _ids.get(key)
    if message_id is not None:
        return message_id
    message_id = os.urandom(16)

    def forget(_: object, receipts: Any = _receipts, ids: Any = _ids) -> None:
        ids.pop(key, None)
        receipts.pop(message_id, None)

    kept = [root for root in roots.values() if root.requires_grad]
    _receipts[message_id] = Receipt(
        {
            row: SentTensor(weakref.ref(item), edge_of(item), item.shape, item.dtype, item.device)
            for row, item in targets.items()
        },
        frozenset(map(id, kept)),
        [weakref.ref(root, forget) for root in kept],
    )
    _ids[key] = message_id
    return message_id


def find(message_id: bytes) -> Receipt | None:
    return _receipts.get(message_id)
