"""Refuses a part of the gradient of a weight that is tied across a cut.

Stages that were loaded apart, or that run in different processes, each see only their own use of
such a weight. Any update from that gradient would be wrong, so the backward pass raises before the
gradient reaches `.grad`.
"""

import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gradwire import _torch
from gradwire._objects.nodes import InternalHook
from gradwire.errors import GraphError


class _TieCheck(InternalHook):
    """A weight's hook, which knows the stages that have run with this very tensor."""

    def __init__(self) -> None:
        self.names: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()

    def __call__(self, _: Tensor) -> None:
        seen = set().union(*self.names.values())
        for stage, names in self.names.items():
            for every_name in filter(None, map(stage.tied_names.get, names)):
                if len(self.names) < 2 or not seen.issuperset(every_name):
                    raise GraphError(
                        f"{' = '.join(every_name)} is tied across a cut, and this copy gets only "
                        "one side's part of its gradient. Freeze it on both sides; or call untie() "
                        "on each stage, if you sum the gradients yourself or want the copies to "
                        "differ"
                    )


def note_run(stage: Any, tied: Mapping[str, Tensor]) -> None:
    """Notes that a stage runs with its tied weights, and gives each a hook that checks the tie.

    `tied` has the stage's tensors that another stage holds too, by each of their names.
    """
    for name, weight in tied.items():
        if weight.requires_grad and torch.is_grad_enabled():
            hooks = _torch.backward_hooks(weight)
            check = next((hook for hook in hooks if isinstance(hook, _TieCheck)), None)
            if check is None:
                with _torch.without_function_modes():  # The stage may be inside a traced module.
                    weight.register_hook(check := _TieCheck())
            check.names.setdefault(stage, set()).add(name)
