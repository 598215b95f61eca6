"""Keeps the gradient of an unused argument None, all the way to the leaves.

A Remote's node has an edge to every argument, so the engine also runs the nodes before one that the
loss does not depend on. In one process they would not run. PyTorch's own pass the None on, but a
custom Function turns it into zeros, on which momentum and weight decay would act. The node
also has an edge to every parameter, and the engine runs a parameter's hooks even with no gradient.
"""

import threading
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from gradwire import _torch
from gradwire._objects.nodes import InternalHook
from gradwire._torch.activation_checkpoints import is_reentrant
from gradwire.errors import GraphError

Slots = tuple[Tensor | None, ...]


def keep_none(nodes: Iterable[Any]) -> None:
    """For the running pass: those of `nodes` that get no gradient give none, and so on down."""
    watch = _Watch()
    watch.add(nodes)
    _torch.call_after_task(watch.end)


def guard_hooks(parameter: Tensor) -> None:
    """From now on, its present hooks run only in a pass that gives it a gradient."""
    before: Any = _torch.leaf_hooks(parameter)
    # The engine runs no post-accumulate hook of a parameter that has been frozen since the call.
    after: Any = _torch.post_accumulate_hooks(parameter) if parameter.requires_grad else {}
    if after and _note_gradient not in before.values():
        parameter.register_hook(_note_gradient)
    for table in (before, after):
        for key, hook in list(table.items()):
            if not isinstance(hook, InternalHook | _IfUsed) and hook is not _note_gradient:
                table[key] = _IfUsed(hook, table is after)


_latest = threading.local()


def _note_gradient(gradient: Tensor | None) -> None:
    """The engine runs a parameter's post-accumulate hooks right after this, on the same thread."""
    _latest.has_gradient = gradient is not None


class _IfUsed(NamedTuple):
    hook: Callable[[Any], Any]
    is_after: bool

    def __call__(self, value: Tensor | None) -> Any:
        is_used = _latest.has_gradient if self.is_after else value is not None
        return self.hook(value) if is_used else None


class _Watch:
    """Only the engine's list of callbacks holds it, so its hooks also go if the pass fails."""

    def __init__(self) -> None:
        self._handles: dict[Any, Any] = {}

    def add(self, nodes: Iterable[Any]) -> None:
        for node in nodes:
            if node is None or node in self._handles or isinstance(node, _torch.AccumulateGrad):
                continue
            if is_reentrant(node):
                self._handles[node] = node.register_prehook(_refuse_if_unused)
            else:
                self._handles[node] = node.register_hook(partial(_after_node, weakref.ref(self)))

    def end(self) -> None:
        while self._handles:
            self._handles.popitem()[1].remove()

    __del__ = end


def _after_node(reference: "weakref.ref[_Watch]", given: Slots, received: Slots) -> Slots | None:
    watch = reference()
    if watch is None or any(gradient is not None for gradient in received):
        return None
    watch.add(following for following, _ in _torch.current_node().next_functions)
    return (None,) * len(given)


def _refuse_if_unused(received: Slots) -> None:
    """It accumulates in a pass of its own, so its zeros cannot be taken back."""
    if all(gradient is None for gradient in received):
        raise GraphError(
            "a reentrant checkpoint made an argument of a Remote that the loss does not depend on, "
            "and would give zeros in place of None: detach it, or pass use_reentrant=False"
        )
