"""Tensors of one message that are autograd views of the same memory.

An in-place op on one changes the history of the others, so they must arrive as views again.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from gradwire import _C, _torch


def _span(tensor: Tensor) -> tuple[int, int]:
    """The offsets in its storage of a tensor's first byte and of the end of its last."""
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    start = int(tensor.storage_offset())
    return start * tensor.element_size(), (start + reach + 1) * tensor.element_size()


def _overlapping(members: dict[int, Tensor]) -> list[dict[int, Tensor]]:
    groups: list[dict[int, Tensor]] = []
    group_end = -1
    for (start, end), row in sorted((_span(tensor), row) for row, tensor in members.items()):
        if start >= group_end:
            groups.append({})
        groups[-1][row] = members[row]
        group_end = max(group_end, end)
    return [group for group in groups if len(group) > 1]


def _is_plain_view(view: Tensor, base: Tensor) -> bool:
    same_values = (view.is_conj(), view.is_neg()) == (base.is_conj(), base.is_neg())
    return same_values and view.dtype == base.dtype and view.requires_grad == base.requires_grad


def _link_group(
    encoder: _C.Encoder, base: Tensor, group: dict[int, Tensor], bases: dict[int, int]
) -> None:
    views = {row: view for row, view in group.items() if view is not base}
    if not base.requires_grad and len(views) == len(group):
        # No gradient has the base's shape, so one just large enough will do.
        starts, ends = zip(*map(_span, views.values()), strict=True)
        first, last = min(starts) // base.element_size(), -(-max(ends) // base.element_size())
        base = base.as_strided((last - first,), (1,), first)
    for row, view in views.items():
        has_history = view.grad_fn is not None
        if not has_history and (view.requires_grad or isinstance(view, _torch.Parameter)):
            continue
        if _is_plain_view(view, base):
            if id(base) not in bases:
                bases[id(base)] = encoder.add_base(base)
            frozen = has_history and _torch.creation_meta(view) != _torch.CreationMeta.DEFAULT
            encoder.link_view(row, bases[id(base)])
            encoder.add_flags(row, _C.TENSOR_FROZEN if frozen else 0)
        elif has_history:
            encoder.add_flags(row, _C.TENSOR_FROZEN)


def link_views(encoder: _C.Encoder) -> None:
    families: defaultdict[int, dict[int, Tensor]] = defaultdict(dict)
    # These only interleave with others, as columns do. A base would cost the reader their gaps.
    loose = set(encoder.loose_rows())
    for row, tensor in encoder.tensors(0).items():
        if row in loose or tensor.layout != torch.strided or not tensor.numel() or tensor.is_meta:
            continue
        if (base := _torch.base_of(tensor)).layout == torch.strided:
            families[id(base)][row] = tensor
    bases: dict[int, int] = {}
    for members in families.values():
        for group in _overlapping(members) if len(members) > 1 else ():
            member = next(iter(group.values()))
            _link_group(encoder, _torch.base_of(member), group, bases)


def freeze(tensor: Tensor) -> Tensor:
    """Returns a view on which autograd refuses in-place ops, and on its base while it is used."""
    view: Tensor = torch.ops.aten.alias(tensor)
    _torch.set_creation_meta(view, _torch.CreationMeta.IN_CUSTOM_FUNCTION)
    return view


class _ViewAcrossCut(torch.autograd.Function):
    """A view of `base` whose gradient goes to `own`, so that the sender's view gets just its own.

    After an in-place op, autograd sends it through the base instead, as in one process.
    """

    @staticmethod
    def forward(ctx: Any, own: Tensor, base: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return _view_like(base, own)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        return gradient, None


def _view_like(base: Tensor, view: Tensor) -> Tensor:
    return base.as_strided(view.shape, view.stride(), view.storage_offset())


def restore_view(view: Tensor, base: Tensor | None, frozen: bool) -> Tensor:
    """Makes a tensor that came as a value or a cut the view that it was."""
    if base is None:
        return freeze(view)
    if not view.requires_grad:
        return _view_like(base, view)
    result: Tensor = _ViewAcrossCut.apply(view, base)
    if not frozen:
        _torch.set_creation_meta(result, _torch.CreationMeta.DEFAULT)
    return result
