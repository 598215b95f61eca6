"""Refuses to send a graph that has backward hooks, with an error that names them.

A hook is code, and a message holds none, so the receiver's gradients could differ silently. An
`InternalHook` is gradwire's own and changes no gradient, so it may stay behind.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils.hooks import BackwardHook

from gradwire import _torch
from gradwire._objects.nodes import InternalHook
from gradwire._torch import node_layout
from gradwire.errors import GraphError

NameOf = Callable[[Tensor], str | None]
"""Gives the name that a leaf has in the message, if it has one."""


def _hook_name(hook: Any) -> str:
    if hook is None:  # This is how `node_layout.hooks_of` lists a hook that Python cannot see.
        return "one written in C++, such as DistributedDataParallel's"
    # A module's backward hooks are called by closures over an object that lists them.
    for cell in getattr(hook, "__closure__", None) or ():
        with suppress(ValueError):  # The cell of a deleted variable is empty.
            if isinstance(owner := cell.cell_contents, BackwardHook):
                return ", ".join(map(_hook_name, [*owner.user_pre_hooks, *owner.user_hooks]))
    if isinstance(hook, partial):
        return f"partial({_hook_name(hook.func)})"
    return getattr(hook, "__qualname__", None) or repr(hook)


def _refuse(hooks: Iterable[object], owner: str) -> None:
    if names := [_hook_name(hook) for hook in hooks if not isinstance(hook, InternalHook)]:
        raise GraphError(
            f"{owner} has a hook that cannot travel: {', '.join(names)}; send a cut with "
            'graph=False, so that the sender runs it, or leave it out with hooks="drop"'
        )


def check_node(node: Any) -> None:
    _refuse(node_layout.hooks_of(node), f"the node {node.name()}")


def check_leaf(leaf: Tensor, name_of: NameOf) -> None:
    """Checks the hooks on the tensor. The lifter passes its accumulator to `check_node`."""
    for hooks in (_torch.leaf_hooks(leaf), _torch.post_accumulate_hooks(leaf)):
        if hooks and not all(isinstance(hook, InternalHook) for hook in hooks.values()):
            _refuse(hooks.values(), f"the leaf {name_of(leaf) or f'of shape {list(leaf.shape)}'}")
