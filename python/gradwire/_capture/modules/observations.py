"""The activations and gradients that `record(values=True)` keeps."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradwire import _torch
from gradwire._capture.modules.surroundings import Line, Surroundings
from gradwire._objects.nodes import InternalHook

_KEY = "gradwire.values"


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
            elif self.gradient.is_sparse:
                self.gradient = gradient + self.gradient
            else:
                self.gradient = self.gradient + gradient


class _Watcher(InternalHook):
    """Runs before a node, and so after the hooks of the tensors that the node made."""

    def __init__(self, surroundings: Surroundings) -> None:
        self.surroundings = surroundings
        self.outputs: dict[Observation, int] = {}

    def __call__(self, gradients: tuple[Tensor | None, ...]) -> None:
        self.surroundings.note_backward()
        for observation, output in self.outputs.items():
            if (gradient := gradients[output]) is not None:
                observation.add_gradient(gradient)


def watch(node: Any, output: int, observation: Observation, surroundings: Surroundings) -> None:
    watcher = node.metadata.get(_KEY)
    if watcher is None:
        watcher = node.metadata[_KEY] = _Watcher(surroundings)
        node.register_prehook(watcher)
    watcher.outputs[observation] = output


def observations_of(node: Any) -> dict[int, Observation]:
    """By the node's output."""
    watcher = node.metadata.get(_KEY)
    return {} if watcher is None else {at: item for item, at in watcher.outputs.items()}


def surroundings_of(node: Any) -> Surroundings | None:
    watcher: _Watcher | None = node.metadata.get(_KEY)
    return None if watcher is None else watcher.surroundings
