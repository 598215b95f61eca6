"""Runs a module or its stage on the example, forward and backward, and keeps no gradient.

A model's gradients are as large as its weights. So each is taken from the node that makes it, shown
to a listener and dropped, and never reaches `.grad`.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from gradwire._objects.nodes import nodes_under
from gradwire._stages.making.outputs import named_leaves

SECOND_CALL = "in a second call"

Tensors = Mapping[str, torch.Tensor]
# Takes the inputs, and returns the output and the state after it.
Forward = Callable[[Sequence[torch.Tensor]], tuple[Any, Tensors]]
# Takes a gradient's description, one term of its sum, and whether that is the last.
Listener = Callable[[str, torch.Tensor | None, bool], None]
# Makes one run, always from the same state. It returns its values, each under a description that an
# error can quote. They are valid only until the next run.
Trial = Callable[[Listener], dict[str, Any]]


def run_trial(
    call: Forward, inputs: Tensors, state: Tensors, repeats: int, listener: Listener
) -> dict[str, Any]:
    """Makes `repeats` calls, and a backward pass from the first.

    A second call reveals state that is kept in Python. Its floating inputs are halved, which keeps
    them in the usual ranges and exposes anything that the first call derived from its data.
    """
    values = {}
    leaves = {name: each for name, each in {**inputs, **state}.items() if each.requires_grad}
    for repeat in range(repeats):
        copies = [
            tensor / 2 if repeat and tensor.is_floating_point() else tensor.clone()
            for tensor in inputs.values()
        ]
        output, after = call(copies)
        named = dict(named_leaves(output))
        if repeat == 0:
            _backward(list(named.values()), leaves, listener)
        named |= dict(zip(inputs, copies, strict=True))
        if repeat == repeats - 1:
            named |= after
            named |= {f"the history of {name}": each.is_leaf for name, each in after.items()}
        for name, value in named.items():
            description = f"{name} {SECOND_CALL}" if repeat else name
            values[description] = value.detach() if torch.is_tensor(value) else value
    return values


def _backward(outputs: list[Any], leaves: Tensors, listener: Listener) -> None:
    roots = [each for each in outputs if isinstance(each, torch.Tensor) and each.requires_grad]
    if not (roots and leaves):
        return
    roots = [root.clone() if root.is_leaf else root for root in roots]
    names = {id(leaf): f"the gradient of {name}" for name, leaf in leaves.items()}
    terms_left: collections.Counter[str] = collections.Counter()

    def divert(edges: dict[int, str], gradients: Sequence[Any], _: Any) -> tuple[Any, ...]:
        for position, name in edges.items():
            terms_left[name] -= 1
            listener(name, gradients[position], terms_left[name] == 0)
        return tuple(None if at in edges else each for at, each in enumerate(gradients))

    hooks = contextlib.ExitStack()
    for node in nodes_under(roots):
        targets = (id(getattr(each, "variable", None)) for each, _ in node.next_functions)
        if edges := {at: names[target] for at, target in enumerate(targets) if target in names}:
            terms_left.update(edges.values())
            hooks.enter_context(node.register_hook(functools.partial(divert, edges)))
    generator = torch.Generator().manual_seed(0)
    weights = [torch.randn(root.shape, generator=generator).to(root) for root in roots]
    with hooks:
        # autograd.grad would fail on a reentrant checkpoint, before tracing could give advice.
        torch.autograd.backward(roots, weights)
    for name, leaf in leaves.items():
        if leaf.grad is not None:
            listener(f"the .grad that a backward itself gives {name}", leaf.grad, True)
            leaf.grad = None
