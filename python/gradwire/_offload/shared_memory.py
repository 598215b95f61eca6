"""Finds the local tensors that share memory with weights which are about to move.

While such an alias lives, a write to it or to its weight raises. `recall` then puts the weight back
on the memory that it had, so that the alias follows it again.
"""

import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from gradwire import _C, _torch
from gradwire._offload.weights import can_move
from gradwire._remote_tensors.tensor import Geometry, lazy_flags, without_repeats
from gradwire._remote_tensors.uploads import is_dense
from gradwire.errors import GraphError

# For each offloaded weight, a map from its live aliases to the local tensor that it was.
_originals: weakref.WeakKeyDictionary[_C.Memory, Any] = weakref.WeakKeyDictionary()


def keep_original(memory: _C.Memory, alias: Tensor, original: Tensor) -> None:
    _originals.setdefault(memory, WeakIdKeyDictionary())[alias] = original


def original_of(memory: _C.Memory) -> Tensor | None:
    """The local tensor that a weight was, if an alias of it is still alive."""
    return next(iter(_originals.get(memory, {}).values()), None)


def find_aliases(tensors: Mapping[str, Tensor]) -> list[tuple[str, Tensor, Tensor]]:
    """Lists the views, state dict entries and other aliases of the named weights.

    Each item has the weight's name, the alias, and a local tensor with the weight's own layout.
    It refuses to part two weights, whether both move or one stays.
    """
    moving = {id(each): name for name, each in tensors.items() if _has_memory(each)}
    others: list[Tensor] = []
    weights: set[int] = set()
    # torch counts a storage's tensors, but only the collector can say which they are.
    if any(_torch.shares_storage(tensors[name]) for name in moving.values()):
        found = _torch.live_instances((Tensor, nn.Module))
        others = [x for x in found if isinstance(x, Tensor) and id(x) not in moving]
        tables = (vars(x).get(_torch.BUFFERS_KEY, {}) for x in found if isinstance(x, nn.Module))
        weights = {id(buffer) for table in tables for buffer in table.values()}
    aliases = []
    for pair in _overlaps([*(tensors[name] for name in moving.values()), *others]):
        first, second = sorted(pair, key=lambda each: id(each) not in moving)
        if id(first) not in moving:
            continue
        if id(second) in moving or id(second) in weights or isinstance(second, nn.Parameter):
            kind = "parameter" if isinstance(second, nn.Parameter) else "buffer"
            raise GraphError(
                f"{moving[id(first)]} shares memory with "
                f"{moving.get(id(second), f'a {kind} that stays local')}, and would stop doing so "
                "on a worker. Tie them as one Parameter, or give each a clone"
            )
        if lazy_flags(first) or not is_dense(without_repeats(first)):
            raise GraphError(
                f"{moving[id(first)]} has a layout that a worker does not keep, and another tensor "
                "shares its memory. Delete that tensor, or give the weight a clone of its values"
            )
        aliases.append((moving[id(first)], second, first.detach()))
    return aliases


def _has_memory(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, nn.Parameter) or can_move(tensor)
    return is_plain and tensor.is_cpu and _torch.has_storage(tensor) and not tensor.is_nested


def _overlaps(tensors: list[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    spans = []
    for tensor in filter(_has_memory, tensors):
        if size := Geometry.of(tensor)._replace(offset=0).end:
            spans.append((tensor.data_ptr(), tensor.data_ptr() + size, tensor))
    open_spans: list[tuple[int, Tensor]] = []
    for start, end, tensor in sorted(spans, key=lambda span: span[0]):
        open_spans = [each for each in open_spans if each[0] > start]
        yield from ((other, tensor) for _, other in open_spans)
        open_spans.append((end, tensor))
