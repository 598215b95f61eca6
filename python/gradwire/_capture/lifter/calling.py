"""Calls one node's backward as the engine would, but frees nothing and fires no hook."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from gradwire import _torch
from gradwire._torch import node_layout
from gradwire.errors import GraphError

Gradients = Sequence[Tensor | None]


class _ContextCopy:
    """Stands in for a Python node's `ctx`, so that what its backward sets or deletes is lost."""

    def __init__(self, node: Any, saved_tensors: Gradients) -> None:
        for name, value in vars(node).items():
            self.__dict__[name] = value.copy() if type(value) in (dict, list, set) else value
        self.__dict__.update(_node=node, saved_tensors=saved_tensors, saved_variables=saved_tensors)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._node, name)

    def maybe_clear_saved_tensors(self) -> None:
        pass


class NodeCall:
    """A function from the gradients of a node's `used` outputs to those on its real edges."""

    def __init__(self, node: Any, used: list[int], unpack: Callable[[Any, str], Any]) -> None:
        self._node = node
        self.used = used
        self._metadata = _torch.outputs_of(node)
        self._is_python = isinstance(node, _torch.PythonNode)
        self.edges = [at for at, (edge, _) in enumerate(node.next_functions) if edge is not None]
        self.materializes = self._is_python and node_layout.materializes_gradients(node)
        self.saved: tuple[Tensor | None, ...] = ()
        """What a Python node saved. A call may be given other tensors in their places."""
        if self._is_python:
            if getattr(_torch.function_of(node), "clear_saved_tensors_on_access", False):
                raise GraphError("it clears its saved tensors when they are read")
            self.saved = unpack(node, "saved_tensors")

    @property
    def outputs(self) -> list[Any]:
        return [self._metadata[index] for index in self.used]

    def saved_outputs(self) -> list[Tensor]:
        return [item for item in self.saved if item is not None and item.grad_fn is self._node]

    def saved_inputs(self) -> dict[int, int]:
        """For the id of each saved tensor that has the history of an input: that input's edge."""
        edges = self._node.next_functions
        trained = (tensor for tensor in self.saved if tensor is not None and tensor.requires_grad)
        found = {id(tensor): get_gradient_edge(tensor)[:2] for tensor in trained}
        return {key: edges.index(edge) for key, edge in found.items() if edge in edges}

    def __call__(self, given: Gradients, saved: Gradients | None = None) -> list[Tensor | None]:
        gradients: list[Tensor | None] = [None] * len(self._metadata)
        for index, gradient in zip(self.used, given, strict=True):
            gradients[index] = gradient
        if self._is_python:
            return self._call_python(gradients, tuple(self.saved if saved is None else saved))
        results = self._node(*gradients)
        results = results if isinstance(results, tuple) else (results,)
        return [results[position] for position in self.edges]

    def _call_python(self, gradients: list[Tensor | None], saved: Gradients) -> list[Tensor | None]:
        for index, like in enumerate(self._metadata if self.materializes else ()):
            if gradients[index] is None:
                gradients[index] = torch.zeros(like.shape, dtype=like.dtype, device=like.device)
        if _torch.is_compiled_node(self._node):
            # Compiled kernels may reuse the memory of saved tensors, unseen by any mode.
            saved = tuple(tensor if tensor is None else tensor.clone() for tensor in saved)
        results = type(self._node).apply(_ContextCopy(self._node, saved), *gradients)
        results = results if isinstance(results, tuple) else (results,)
        needed = self._node.needs_input_grad
        if len(results) < len(needed) or sum(needed) != len(self.edges):
            raise GraphError("its backward does not return a gradient for each input")
        return [result for result, need in zip(results, needed, strict=False) if need]
