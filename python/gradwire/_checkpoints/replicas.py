"""Saves and restores the state that DistributedDataParallel keeps beside its model."""

from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradwire import _torch
from gradwire._checkpoints import ranks
from gradwire._checkpoints.lazy_tensors import is_distributed


def _wrappers_in(model: nn.Module) -> list[DistributedDataParallel]:
    return [each for each in model.modules() if isinstance(each, DistributedDataParallel)]


def _wrappers_around(model: nn.Module) -> list[DistributedDataParallel]:
    """Searches the heap for the wrappers of a model that was given as `wrapper.module`."""
    every = _torch.live_instances(DistributedDataParallel)
    return [each for each in every if model in each.modules()]


def _may_be_accumulating(model: nn.Module) -> bool:
    parameters = list(model.parameters())
    has_state = any(each.grad is not None or vars(each) for each in parameters)
    return ranks.position()[1] > 1 and has_state and not any(map(is_distributed, parameters))


def _wrappers_of(model: nn.Module) -> list[DistributedDataParallel]:
    return _wrappers_in(model) or (_wrappers_around(model) if _may_be_accumulating(model) else [])


def notes_on(model: nn.Module) -> dict[str, bool]:
    """The state of the model's DDP wrappers, if it has any.

    `synchronized` says whether the last forward was outside `no_sync`.
    """
    wrappers = _wrappers_of(model)
    return {"synchronized": all(x.require_forward_param_sync for x in wrappers)} if wrappers else {}


def restore_notes(model: nn.Module, saved: dict[str, Any]) -> None:
    """Tells each DDP wrapper whether the checkpoint was saved inside `no_sync`.

    If it was, the next forward must not copy rank 0's buffers. Call this before restoring the
    gradients, because the model's present ones show whether it is inside `no_sync` now.
    """
    is_synchronized = saved.get("synchronized") is not False
    wrappers = _wrappers_of(model)
    if not (wrappers or is_synchronized):
        wrappers = _wrappers_around(model)
    for wrapper in wrappers:
        wrapper.require_forward_param_sync = is_synchronized


def restore_use(model: nn.Module, saved: dict[str, Any]) -> None:
    """Marks the parameters that have a saved gradient as used.

    With `find_unused_parameters`, a DDP wrapper averages only the gradients that it has seen a
    backward pass make. Call this after restoring the gradients.
    """
    if saved.get("synchronized") is False:
        for wrapper in _wrappers_of(model):
            if wrapper.find_unused_parameters and not wrapper.static_graph:
                _torch.mark_used_parameters(wrapper)


# A gradient's place in its bucket decides the order in which the ranks' values are added, and so
# the rounding if there are more than two. A wrapper lays its buckets out anew after its first
# backward pass, so the first step of a resumed run would be rounded otherwise.


def _bucketed(model: nn.Module, group: Any) -> list[DistributedDataParallel]:
    """The wrappers whose ranks all make this call."""
    present = set(dist.get_process_group_ranks(group))
    return [
        each
        for each in _wrappers_in(model)
        if each.process_group.size() > 2 and _torch.can_order_buckets(each)
        if present.issuperset(dist.get_process_group_ranks(each.process_group))
    ]


def bucket_orders(model: nn.Module, group: Any) -> list[list[int] | None]:
    """The order of each DDP wrapper's buckets. Every rank must call it."""
    return [_torch.bucket_order(each) for each in _bucketed(model, group)]


def restore_bucket_orders(model: nn.Module, orders: list[Any], group: Any) -> None:
    """Gives each DDP wrapper its saved order of buckets. Every rank must call it."""
    wrappers = _bucketed(model, group)
    pairs = list(zip(wrappers, orders, strict=True)) if len(wrappers) == len(orders) else []
    is_ready = len(pairs) == len(wrappers) and all(_torch.fits_buckets(*each) for each in pairs)
    if all(ranks.gather(group, is_ready)):
        for wrapper, order in pairs:
            _torch.order_buckets(wrapper, order)
