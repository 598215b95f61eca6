"""The walk over an autograd graph, and the mark of gradwire's own hooks in one."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from gradwire import _C


class InternalHook:
    """The base of gradwire's own hooks, which change no gradient and may stay behind."""

    __torch_unserializable__ = True


def nodes_under(tensors: Iterable[Tensor]) -> Iterator[Any]:
    return nodes_from(tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None)


def nodes_from(roots: Iterable[Any]) -> Iterator[Any]:
    pending = list(dict.fromkeys(roots))
    seen = set(pending)
    while pending:
        node = pending.pop()
        if len(seen) > _C.SHALLOW_GRAPH:
            _C.free_in_steps(node)
        yield node
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                pending.append(following)
