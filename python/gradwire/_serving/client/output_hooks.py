"""Refuses to show a partial gradient of a call's output.

The served graph is one node on the client. So if one output depends on another, as logits do on
features, the gradient that arrives at the features lacks the part that comes through the logits.
The parameters' gradients are right, but a hook, `retain_grad` or `autograd.grad` on the features
would be wrong. The server is asked about such a dependence only when a gradient may be watched.

torch does not say which tensors `autograd.grad` was asked for. But the engine keeps their gradients
until the pass has ended, while it frees all others.
"""

import weakref
from typing import Any

from torch import Tensor

from gradwire import _torch
from gradwire._links.cuts import Gradients
from gradwire._objects.nodes import InternalHook
from gradwire.errors import GraphError


def _refuse_if(is_partial: object) -> None:
    if is_partial:
        raise GraphError(
            "a hook, retain_grad or autograd.grad watches an output of a Remote on which another "
            "output depends. That part of its gradient stays on the server, so it would be missed. "
            "Watch it in the served module, or use offload()"
        )


class OutputWatch(InternalHook):
    """The first hook on an output. It holds nothing strongly, since the output's node holds it."""

    gradient: "weakref.ref[Tensor] | None" = None

    def __init__(self, row: int, output: Tensor) -> None:
        self.row, self.output, self._node = row, weakref.ref(output), weakref.ref(output.grad_fn)
        output.register_hook(self)
        self._hooks = weakref.ref(_torch.leaf_hooks(output))

    @property
    def is_watched(self) -> bool:
        output = self.output()
        is_retained = output is not None and output.retains_grad and output.grad_fn is self._node()
        hooks = (self._hooks() or {}).values()
        return is_retained or any(not isinstance(each, InternalHook) for each in hooks)

    @property
    def is_asked_for(self) -> bool:
        """At the end of a pass, whether `autograd.grad` is about to return its gradient."""
        is_kept = self.gradient is not None and self.gradient() is not None
        return is_kept and self.output() is not None

    def __call__(self, gradient: Tensor | None) -> None:
        node: Any = self._node()
        self.gradient = None if gradient is None else weakref.ref(gradient)
        if gradient is None and self.is_watched:  # The user's hook is about to be given None.
            _refuse_if(self.row in node.sender.find_inner(node.rows))
        goes_on = any(x is not None and _torch.is_wanted(x) for x, _ in node.next_functions)
        if not goes_on and self is node.sender.watches[0]:
            _torch.call_after_task(lambda: _check_pass_that_ended(node.sender))


def _check_pass_that_ended(call: Any) -> None:
    """The pass ended at the call's outputs, so it was for at least one of them."""
    asked = {each.row for each in call.watches if each.is_watched or each.is_asked_for}
    used = {each.row for each in call.watches if each.gradient is not None}
    inner = call.find_inner(used)
    _refuse_if(inner & asked if asked else inner - used)


def check_pass(call: Any, gradients: Gradients, accumulates: bool) -> None:
    """For the call's node, which is running and has been given these gradients."""
    watched = {each.row for each in call.watches if each.is_watched}
    if watched or (not accumulates and len(gradients) > 1):
        inner = call.find_inner(gradients)
        _refuse_if(inner & watched)
        suspects = [each for each in call.watches if each.row in inner and not accumulates]
        _torch.call_after_task(lambda: _refuse_if(any(each.is_asked_for for each in suspects)))
