"""A module's names without the wrappers of `torch.compile` and of data parallelism.

A file has only these, so it fits a model however either side has wrapped it.
"""

from collections.abc import Iterator

from torch import nn

from gradwire import _torch


def plain_modules(root: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Like `named_modules` with duplicates, but a wrapper and its child have the same path."""
    yield path, root
    wrapped = _torch.wrapped_child(root)
    for name, child in _torch.children_of(root).items():
        if child is not None:
            child_path = path if name == wrapped else f"{path}.{name}".lstrip(".")
            yield from plain_modules(child, child_path)


def plain_name(root: nn.Module, name: str) -> str:
    """A module's path or a state dict's key, without the names of wrappers.

    Some wrappers have already taken their own name out of a state dict's keys.
    """
    first, _, rest = name.partition(".")
    children, wrapped = _torch.children_of(root), _torch.wrapped_child(root)
    if wrapped is not None and (first == wrapped or first not in children):
        return plain_name(children[wrapped], rest if first == wrapped else name)
    if children.get(first) is None or not rest:
        return name
    return f"{first}.{plain_name(children[first], rest)}".rstrip(".")


def unwrapped(module: nn.Module) -> nn.Module:
    wrapped = _torch.wrapped_child(module)
    return module if wrapped is None else unwrapped(_torch.children_of(module)[wrapped])
