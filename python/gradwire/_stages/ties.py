"""Refuses an optimizer's step on a part of the gradient of a weight that is tied across a cut.

Stages that were loaded apart, or whose fellows run in another process, each see only their own use
of such a weight. A backward pass does no harm by itself, so the step is what raises.
"""

import collections
import functools
import weakref
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradwire.errors import GraphError


class Holder(Protocol):
    @property
    def tied_names(self) -> dict[str, list[str]]: ...

    def named_parameters(self, *, remove_duplicate: bool) -> Any: ...


_have_run: "weakref.WeakSet[Holder]" = weakref.WeakSet()


def note_run(stage: Holder) -> None:
    """For a stage that has tied tensors."""
    if torch.is_grad_enabled():
        _watch_steps()
        _have_run.add(stage)


@functools.cache
def _watch_steps() -> None:
    register_optimizer_step_pre_hook(_check_step)


def _partly_seen() -> dict[Tensor, list[str]]:
    """The trained weights that not all of their stages have run with, and their names."""
    uses: dict[Tensor, list[tuple[Holder, str]]] = collections.defaultdict(list)
    for stage in list(_have_run):
        tied = stage.tied_names
        for name, weight in stage.named_parameters(remove_duplicate=False):
            if name in tied and (weight.requires_grad or weight.grad is not None):
                uses[weight].append((stage, name))
    found = {}
    for weight, seen in uses.items():
        stages, names = map(set, zip(*seen, strict=True))
        every_name = seen[0][0].tied_names[seen[0][1]]
        if len(stages) < 2 or not names.issuperset(every_name):
            found[weight] = every_name
    return found


def _check_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if not _have_run or not (partly_seen := _partly_seen()):
        return
    for group in optimizer.param_groups:
        for weight in group["params"]:
            if weight in partly_seen:
                raise GraphError(
                    f"{' = '.join(partly_seen[weight])} is tied across a cut, and this copy gets "
                    "only one side's part of its gradient. Freeze it on both sides; or call "
                    "untie() on each stage, if you sum the gradients yourself or want the copies "
                    "to part"
                )
