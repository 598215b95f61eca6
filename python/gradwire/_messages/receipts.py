"""What a sender remembers of a message, to know where the gradients of a reply go."""

import os
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from gradwire import _torch
from gradwire._objects import subclasses


class SentTensor(NamedTuple):
    tensor: Callable[[], Tensor | None]
    """A weak reference to the tensor."""
    edge: GradientEdge | None
    """Its edge when it was sent, which an in-place op may since have changed. None for a leaf."""
    shape: torch.Size
    dtype: torch.dtype | None
    """The dtype that its gradient must have, or None if any is accepted."""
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


def _sent(tensor: Tensor) -> SentTensor:
    owner = subclasses.owner_of(tensor)
    reference = weakref.ref(owner)
    if not owner.is_leaf:
        return SentTensor(reference, edge_of(tensor), tensor.shape, tensor.dtype, tensor.device)
    if owner is tensor:
        return SentTensor(reference, None, tensor.shape, tensor.grad_dtype, tensor.device)
    # The edge of a part would keep its leaf alive, so the part is made again when it is needed.
    index = vars(tensor)[subclasses.PART_OF][1]

    def part() -> Tensor | None:
        return (
            None if (leaf := reference()) is None else subclasses.differentiable_parts(leaf)[index]
        )

    return SentTensor(part, None, tensor.shape, tensor.dtype, tensor.device)


def issue(targets: dict[int, Tensor], roots: dict[int, Tensor]) -> bytes:
    """The id for a message. Sending the same tensors with the same history gives the same id.

    The receipt is dropped when one of the object's tensors is freed, because `backward` can then
    no longer be given that object.
    """
    # Only a root can be a part of a subclass, and a graph may have many other leaves.
    owners = targets | {row: subclasses.owner_of(roots[row]) for row in roots if row in targets}
    key = tuple([(row, id(item), item.grad_fn, item.output_nr) for row, item in owners.items()])
    message_id = _ids.get(key)
    if message_id is not None:
        return message_id
    message_id = os.urandom(16)

    def forget(_: object, receipts: Any = _receipts, ids: Any = _ids) -> None:
        ids.pop(key, None)
        receipts.pop(message_id, None)

    kept = [root for root in map(subclasses.owner_of, roots.values()) if root.requires_grad]
    _receipts[message_id] = Receipt(
        {row: _sent(item) for row, item in targets.items()},
        frozenset(map(id, kept)),
        [weakref.ref(root, forget) for root in kept],
    )
    _ids[key] = message_id
    return message_id


def find(message_id: bytes) -> Receipt | None:
    return _receipts.get(message_id)
