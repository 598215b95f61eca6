"""Finds the hooks that a backward would run. Code does not travel, so they cannot."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import Tensor

from gradwire import _torch
from gradwire._objects.nodes import InternalHook
from gradwire._torch import node_layout
from gradwire.errors import GraphError

NameOf = Callable[[Tensor], str | None]


def _name_of(hook: Any) -> str:
    if hook is None:
        return "one written in C++, such as DistributedDataParallel's"
    # A module's backward hooks are called by closures over an object that lists them.
    for cell in getattr(hook, "__closure__", None) or ():
        owner = cell.cell_contents
        if type(owner).__name__ == "BackwardHook":
            return ", ".join(map(_name_of, [*owner.user_pre_hooks, *owner.user_hooks]))
    if isinstance(hook, partial):
        return f"partial({_name_of(hook.func)})"
    return getattr(hook, "__qualname__", None) or repr(hook)


def _refuse(hooks: Iterable[object], owner: str) -> None:
    if names := [_name_of(hook) for hook in hooks if not isinstance(hook, InternalHook)]:
        raise GraphError(
            f"{owner} has a hook that cannot travel: {', '.join(names)}; send a cut with "
            'graph=False, so that the sender runs it, or leave it out with hooks="drop"'
        )


def check_node(node: Any) -> None:
    _refuse(node_layout.hooks_of(node), f"the node {node.name()}")


def check_leaf(leaf: Tensor, name_of: NameOf) -> None:
    for hooks in (_torch.leaf_hooks(leaf), _torch.post_accumulate_hooks(leaf)):
        if hooks and not all(isinstance(hook, InternalHook) for hook in hooks.values()):
            _refuse(hooks.values(), f"the leaf {name_of(leaf) or f'of shape {list(leaf.shape)}'}")
