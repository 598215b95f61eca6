"""The activations and gradients that `record(values=True)` keeps.

Each result of an op is copied into an `Observation`, and a hook on its node adds the gradient.

`Surroundings` covers the tensors that no op of the record made: its leaves and its loss. Weights
are too large to copy, and change at every step. So each leaf is looked at when the pass first uses
it, and its `.grad` when a backward through the pass has ended. Only what is not finite then is
copied, and only that can be blamed later.
"""

import math
import threading
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from gradwire import _torch
from gradwire._objects.nodes import InternalHook

_KEY = "gradwire.values"

Line = tuple[str, int]
"""A source file, and a line in it."""


def copy_of(tensor: Tensor) -> Tensor:
    with _torch.unobserved(), torch.no_grad():
        return tensor.clone()


def is_finite(tensor: Tensor | None) -> bool:
    """True also for a tensor whose values cannot be looked at here."""
    if tensor is None or type(tensor) not in (Tensor, nn.Parameter) or tensor.is_meta:
        return True
    with _torch.unobserved(), torch.no_grad():
        try:
            values = tensor.coalesce().values() if tensor.is_sparse else tensor
            return math.isfinite(values.sum().abs()) or bool(values.isfinite().all())
        except (NotImplementedError, RuntimeError):
            return True


@dataclass(eq=False, slots=True)
class Observation:
    """One tensor at one moment. Like `.grad`, its gradient is the sum over all backward passes."""

    activation: Tensor
    line: Line | None
    gradient: Tensor | None = None

    def add_gradient(self, gradient: Tensor) -> None:
        with _torch.unobserved(), torch.no_grad():
            if self.gradient is None:
                self.gradient = gradient.clone()
            elif self.gradient.is_sparse:  # A sparse tensor cannot be the left one of a mixed sum.
                self.gradient = gradient + self.gradient
            else:
                self.gradient = self.gradient + gradient


@dataclass
class Leaf:
    """Each copy is None if that tensor was finite."""

    activation: Tensor | None
    had_finite_gradient: bool
    """If not, what is wrong with its `.grad` is older than the pass."""
    gradient: Tensor | None = None


def _gradient_of(tensor: Tensor) -> Tensor | None:
    return tensor.grad if tensor.is_leaf else None


class Surroundings:
    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.loss: Observation | None = None
        """The first loss that was not finite, with the line that called its backward."""
        self.leaves: Any = WeakTensorKeyDictionary()
        """The `Leaf` of each tensor that is still alive."""
        self._task = -1

    def note_leaf(self, tensor: Tensor) -> None:
        copy = None if is_finite(tensor) else copy_of(tensor)
        self.leaves[tensor] = Leaf(copy, is_finite(_gradient_of(tensor)))

    def note_backward(self) -> None:
        """Call it from a hook, as often as need be."""
        if (task := _torch.current_task()) in (self._task, -1):
            return
        self._task = task
        _torch.call_after_task(self._note_gradients)
        # A device's hooks run in a thread of autograd's own.
        for thread in (threading.get_ident(), self.thread):
            for root in _torch.roots_of_backward(thread):
                if self.loss is None and not is_finite(root):
                    self.loss = Observation(copy_of(root), _torch.user_line(thread))

    def _note_gradients(self) -> None:
        for tensor, leaf in list(self.leaves.items()):
            gradient = _gradient_of(tensor)
            is_open = leaf.had_finite_gradient and leaf.gradient is None
            if gradient is not None and is_open and not is_finite(gradient):
                leaf.gradient = copy_of(gradient)


class Watcher(InternalHook):
    """A hook that runs before a node, and so after the hooks of the tensors that the node made."""

    def __init__(self, surroundings: Surroundings) -> None:
        self.surroundings = surroundings
        self.outputs: dict[Observation, int] = {}
        """For each observed tensor, which of the node's outputs it is."""

    def __call__(self, gradients: tuple[Tensor | None, ...]) -> None:
        self.surroundings.note_backward()
        for observation, output in self.outputs.items():
            if (gradient := gradients[output]) is not None:
                observation.add_gradient(gradient)


def watcher_of(node: Any) -> Watcher | None:
    watcher: Watcher | None = node.metadata.get(_KEY)
    return watcher


def watch(node: Any, output: int, observation: Observation, surroundings: Surroundings) -> None:
    """Has every backward through a node add the gradient of one output to an observation."""
    if (watcher := watcher_of(node)) is None:
        watcher = node.metadata[_KEY] = Watcher(surroundings)
        node.register_prehook(watcher)
    watcher.outputs[observation] = output
