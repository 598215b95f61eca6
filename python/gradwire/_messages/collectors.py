"""Collects the gradients that reach a loaded message's leaves, apart from their `.grad`.

The state hangs on the leaves and nodes themselves, so it lives exactly as long as they do.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from gradwire import _torch
from gradwire._objects.nodes import InternalHook, nodes_under
from gradwire._objects.sending import sent_tensors

_KEY: Any = "gradwire"


class GradientCollector:
    """Sums the gradients that reach the leaves of one loaded message, by row."""

    def __init__(self, message_id: bytes, names: dict[int, list[str]]) -> None:
        self.message_id = message_id
        self.names = names
        self.is_cut = False
        self.problem: str | None = None
        """Why no reply can be made."""
        self.listener: Callable[[GradientCollector], None] | None = None
        """Called inside a backward pass, after each gradient that it adds."""
        self._sums: dict[int, Tensor] = {}
        # The engine sums each backward's parts before it adds them to the earlier ones.
        self._parts: dict[int, tuple[int, Tensor]] = {}

    def add(self, row: int, gradient: Tensor) -> None:
        gradient = gradient.detach()
        task, part = self._parts.get(row, (None, None))
        if part is not None and task == _torch.current_task():
            self._parts[row] = _torch.current_task(), _sum(part, gradient)
        else:
            self._finish_part(row)
            self._parts[row] = _torch.current_task(), _copy(gradient)
        if self.listener is not None:
            self.listener(self)

    def _finish_part(self, row: int) -> None:
        if row in self._parts:
            _, part = self._parts.pop(row)
            self._sums[row] = _sum(self._sums[row], part) if row in self._sums else part

    def gradients(self) -> dict[int, Tensor]:
        for row in list(self._parts):
            self._finish_part(row)
        return dict(sorted(self._sums.items()))

    def clear(self) -> None:
        self._sums.clear()


def _copy(gradient: Tensor) -> Tensor:
    """Copies a gradient, and keeps the places of its gaps and repeats.

    Kernels choose their path, and so their rounding, by those. Each gap becomes one element wide.
    """
    if gradient.layout != torch.strided or gradient.is_contiguous():
        return gradient.clone()
    distinct, strides = list(gradient.shape), list(gradient.stride())
    old_extent = new_extent = 1
    for axis in sorted(range(gradient.dim()), key=gradient.stride):
        if strides[axis] == 0 or distinct[axis] == 1:
            distinct[axis] = 1
            continue
        step = new_extent + (strides[axis] != old_extent)
        old_extent, new_extent = strides[axis] * distinct[axis], step * distinct[axis]
        strides[axis] = step
    values = gradient[tuple(map(slice, distinct))]
    return gradient.new_empty_strided(distinct, strides).copy_(values).expand(gradient.shape)


def _sum(total: Tensor, part: Tensor) -> Tensor:
    # A dense tensor cannot be added to a sparse one, only the other way round.
    return part + total if total.is_sparse and not part.is_sparse else total + part


class _LeafTag(InternalHook):
    """The first hook of a leaf that loading made. All that reaches it belongs to the message."""

    def __init__(self, collector: GradientCollector, row: int) -> None:
        self.collector = collector
        self.row = row

    def __call__(self, gradient: Tensor | None) -> None:
        # A hook on the accumulator sees the work of later tensor hooks, and not autograd.grad.
        # torch makes and frees accumulators as needed, so each gets that hook just before it runs.
        node = _torch.current_node()
        if isinstance(node, _torch.AccumulateGrad) and _KEY not in node.metadata:
            node.metadata[_KEY] = None
            node.register_prehook(_Collect(self.collector, self.row))


class _Collect(_LeafTag):
    def __call__(self, gradients: Any) -> None:
        if gradients[0] is not None:
            self.collector.add(self.row, gradients[0])


class _Tap(InternalHook):
    """A hook on a loaded node, which collects the gradients that it sends to bound leaves.

    Other graphs reach those leaves too, so a hook on a leaf could not tell whose gradient it saw.
    """

    def __init__(self, collector: GradientCollector, edges: list[tuple[int, int, Any]]) -> None:
        self.collector = collector
        self.edges = edges

    def __call__(self, gradients: Any, _: object) -> None:
        for position, row, accumulator in self.edges:
            if gradients[position] is not None and _accumulates(accumulator):
                self.collector.add(row, gradients[position])


def _accumulates(accumulator: Any) -> bool:
    try:
        return bool(_torch.will_execute(accumulator))
    except RuntimeError:
        return False  # It is an input of autograd.grad.


def tag_leaf(collector: GradientCollector, row: int, leaf: Tensor) -> None:
    _torch.set_leaf_hooks(leaf, OrderedDict({_KEY: _LeafTag(collector, row)}))


def untag_leaf(leaf: Tensor, problem: str) -> None:
    """Spares a freshly loaded leaf the time and memory of collecting. No reply can then be made."""
    if isinstance(tag := _torch.leaf_hooks(leaf).get(_KEY), _LeafTag):
        tag.collector.problem = problem
        _torch.set_leaf_hooks(leaf, None)


def tap_bound_leaves(
    collector: GradientCollector, bound: dict[int, Tensor], roots: Iterable[Tensor]
) -> None:
    rows = {id(leaf): row for row, leaf in bound.items()}
    for node in nodes_under(roots):
        edges = [
            (position, rows[id(following.variable)], following)
            for position, (following, _) in enumerate(node.next_functions)
            if isinstance(following, _torch.AccumulateGrad) and id(following.variable) in rows
        ]
        if edges:
            node.metadata[_KEY] = tap = _Tap(collector, edges)
            node.register_hook(tap)


def loaded_leaves(tensors: list[Tensor]) -> Iterator[tuple[GradientCollector, int, Tensor, bool]]:
    """Each loaded leaf that the tensors reach: its message, its row, itself, and if it is bound."""
    found = [tensor for tensor in tensors if tensor.is_leaf]
    for node in nodes_under(tensors):
        if isinstance(node, _torch.AccumulateGrad):
            found.append(node.variable)
        elif _torch.AccumulateGrad in (type(following) for following, _ in node.next_functions):
            tap = node.metadata.get(_KEY)
            for _, row, accumulator in tap.edges if tap else ():
                yield tap.collector, row, accumulator.variable, True
    for leaf in found:
        if isinstance(tag := _torch.leaf_hooks(leaf).get(_KEY), _LeafTag):
            yield tag.collector, tag.row, leaf, False


def leaves(obj: Any) -> dict[str, Tensor]:
    """The leaves that a loaded object's gradients reach, by name.

    One that its sender did not name is called `leaf` and a number. Across a cut, the leaves are
    stand-ins for the tensors that were cut.
    """
    result: dict[str, Tensor] = {}
    found = loaded_leaves(sent_tensors(obj))
    for collector, row, leaf, _ in sorted(found, key=lambda item: item[1]):
        for name in collector.names.get(row) or [f"leaf{row}"]:
            # Tensors from several messages may use the same name.
            while result.setdefault(name, leaf) is not leaf:
                name += "'"
    return dict(sorted(result.items(), key=lambda item: item[0].startswith("leaf")))


def sent_name(leaf: Tensor) -> str | None:
    """The name that the sender gave a loaded leaf, if any."""
    tag: Any = _torch.leaf_hooks(leaf).get(_KEY)
    return None if tag is None else next(iter(tag.collector.names.get(tag.row, ())), None)
