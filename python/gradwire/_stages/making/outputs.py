"""The values in what a module returns, and their names."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from gradwire._stages.making.example import LITERALS
from gradwire._torch import pytree
from gradwire.errors import GraphError

SYMBOLIC = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)


def named_leaves(value: Any, name: str = "output") -> Iterator[tuple[str, Any]]:
    """The leaves in pytree's order, with names such as `output['logits']`.

    `tree_flatten_with_path` refuses classes that were registered without keys, as diffusers' are.
    """
    if pytree.tree_is_leaf(value):
        yield name, value
        return
    node = pytree.SUPPORTED_NODES.get(type(value))
    if node is None or node.flatten_with_keys_fn is not None:
        # Only the value itself is opened. It may be a named tuple, which has no entry of its own.
        found, _ = pytree.tree_flatten_with_path(value, is_leaf=lambda each: each is not value)
        children = [(pytree.keystr(path), child) for path, child in found]
    else:
        items = list(node.flatten_fn(value)[0])
        has_keys = isinstance(value, Mapping) and [*map(id, value.values())] == [*map(id, items)]
        keys = list(value) if has_keys else range(len(items))
        children = [(f"[{key!r}]", item) for key, item in zip(keys, items, strict=True)]
    for step, child in children:
        yield from named_leaves(child, name + step)


def check_output(output: Any) -> None:
    for name, leaf in named_leaves(output):
        if not isinstance(leaf, (*SYMBOLIC, *LITERALS)):
            raise GraphError(
                f"{name} is a {type(leaf).__name__}. A stage returns tensors and plain values, in "
                "lists, tuples, dicts and registered pytree nodes"
                + (". Pass use_cache=False" if type(leaf).__name__.endswith("Cache") else "")
            )
