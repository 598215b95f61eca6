"""What `record(values=True)` notes of the tensors around a pass: its leaves, and its loss.

Weights are too large to copy, and change at every step. So each leaf is looked at when the pass
first uses it, and its `.grad` when a backward through the pass has ended. Only what is not finite
then is copied, and only that can be blamed later.
"""

import math
import threading
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from gradwire import _torch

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


@dataclass
class Leaf:
    """Each copy is None if that tensor was finite."""

    activation: Tensor | None
    had_finite_gradient: bool
    """If not, what is wrong with its `.grad` is older than the pass."""
    gradient: Tensor | None = None


class Loss(NamedTuple):
    activation: Tensor
    line: Line | None
    """Where its backward was called."""


def _gradient_of(tensor: Tensor) -> Tensor | None:
    return tensor.grad if tensor.is_leaf else None


class Surroundings:
    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.loss: Loss | None = None
        """The first that was not finite."""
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
                    self.loss = Loss(copy_of(root), _torch.user_line(thread))

    def _note_gradients(self) -> None:
        for tensor, leaf in list(self.leaves.items()):
            gradient = _gradient_of(tensor)
            is_open = leaf.had_finite_gradient and leaf.gradient is None
            if gradient is not None and is_open and not is_finite(gradient):
                leaf.gradient = copy_of(gradient)
