"""Finds the local tensors that share memory with weights which are about to move."""

from collections.abc import Iterator, Mapping

from torch import Tensor, nn

from gradwire import _torch
from gradwire._offload.weights import can_move
from gradwire._remote_tensors.tensor import Geometry
from gradwire.errors import GraphError


def find_aliases(tensors: Mapping[str, Tensor]) -> list[tuple[str, Tensor]]:
    """The views, state dict entries and the like that would stop following each named weight.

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
        aliases.append((moving[id(first)], second))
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
