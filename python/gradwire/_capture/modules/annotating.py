"""Carries the module of each op, and the shapes of recorded ones, through a message."""

import weakref
from bisect import bisect_right
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from gradwire import _C, _torch
from gradwire._capture.modules import origins
from gradwire._capture.modules.module_trace import ORIGIN_KEY, ModuleTrace
from gradwire._contract import NodeOrigin
from gradwire._format.outline import NO_CALL, NO_RESULTS, CallRow, Notes, Outline, write_notes
from gradwire._objects.keras import named_layers
from gradwire._objects.nodes import nodes_under


class Excerpt:
    """The calls that some ops belong to, from any number of outlines, as one outline."""

    def __init__(self, model: nn.Module | None) -> None:
        self.outline = Outline([], [], [])
        self.sources: list[tuple[origins.Tree, int]] = []
        """Where each call came from."""
        layers = None if model is None else named_layers(model)
        self._paths = layers and {id(module): path for path, module in layers}
        self._outlines: dict[origins.Tree, Outline] = {}
        self._calls: dict[tuple[origins.Tree, int], int] = {}
        self._module_rows: dict[object, int] = {}
        self._shapes: dict[Any, int] = {}

    def add_shape(self, shape: Any) -> int:
        if shape not in self._shapes:
            self._shapes[shape] = len(self.outline.shapes)
            self.outline.shapes.append(shape)
        return self._shapes[shape]

    def add_call(self, tree: origins.Tree, call: int) -> int:
        if call == NO_CALL:
            return NO_CALL
        if (known := self._calls.get((tree, call))) is not None:
            return known
        if tree not in self._outlines:
            self._outlines[tree] = tree.outline()
        source = self._outlines[tree]
        row = source.calls[call]
        module, parent = self._add_module(tree, call), self.add_call(tree, row.parent)
        inputs = [self.add_shape(source.shapes[shape]) for shape in row.inputs]
        outputs = [self.add_shape(source.shapes[shape]) for shape in row.outputs]
        self._calls[tree, call] = len(self.outline.calls)
        self.outline.calls.append(CallRow(module, parent, row.number, inputs, outputs))
        self.sources.append((tree, call))
        return self._calls[tree, call]

    def _add_module(self, tree: origins.Tree, call: int) -> int:
        source = self._outlines[tree]
        index = source.calls[call].module
        if (tree, index) not in self._module_rows:
            row, module = source.modules[index], source.module_at(call)
            if self._paths:
                path = self._paths.get(id(module), row.path)
                row = row._replace(path=path, in_model=id(module) in self._paths)
            elif tree is not next(iter(self._outlines)):
                row = row._replace(in_model=False)
            if module is not None:
                self.outline.references[len(self.outline.modules)] = weakref.ref(module)
            self._module_rows[tree, index] = len(self.outline.modules)
            self.outline.modules.append(row)
        return self._module_rows[tree, index]


def add_notes(
    encoder: _C.Encoder, sources: Iterable[Any], trace: ModuleTrace | None, model: nn.Module | None
) -> None:
    """`sources` has, for each op of the graph, its index in the module trace, its node, or None.

    An op with no source is one of gradwire's own, and goes with the op before it.
    """
    excerpt = Excerpt(model)
    results: dict[tuple[int, ...], int] = {}
    op_calls, op_results = [], []
    geometries = [] if trace is None else [row[0] for row in trace.values()]
    noted: dict[tuple[int, ...], tuple[int, int]] = {}
    origins.flush()
    call = NO_CALL
    for source in sources:
        result = NO_RESULTS
        if trace is not None and type(source) is int:
            call, _, first, count, _ = trace.ops[source]
            if (key := (call, *geometries[first : first + max(count, 0)])) not in noted:
                result = results.setdefault(key[1:], len(results))
                noted[key] = excerpt.add_call(trace, call), result
            call, result = noted[key]
        elif source is not None:
            origin = origins.origin_of(source)
            call = NO_CALL if origin is None else excerpt.add_call(*origin)
        op_calls.append(call)
        op_results.append(result)
    if results or excerpt.outline.calls:
        known = [] if trace is None else trace.shapes()
        rows = [[at if at < 0 else excerpt.add_shape(known[at]) for at in row] for row in results]
        write_notes(encoder, Notes(excerpt.outline, op_calls, rows, op_results))


def mark_loaded(
    notes: Notes, ends: list[int], roots: Iterable[Tensor], model: nn.Module | None
) -> None:
    """`ends` has, for each op, the sequence number of the first node made after that op."""
    outline = notes.outline
    own = {} if model is None else dict(named_layers(model, remove_duplicate=False))
    for index, row in enumerate(outline.modules):
        if row.in_model and row.path in own:
            outline.references[index] = weakref.ref(own[row.path])
    origins.remember(None, outline)
    # A view gets its node only when asked, which may be after the last op.
    calls = [*notes.op_calls, notes.op_calls[-1]]
    origins_by_call = {call: NodeOrigin(outline, call) for call in set(calls)}
    for node in nodes_under(roots):
        if not isinstance(node, _torch.AccumulateGrad):
            call = calls[bisect_right(ends, _torch.sequence_of(node))]
            node.metadata[ORIGIN_KEY] = origins_by_call[call]
