"""Tells the reader of a message which module ran each op of its graph.

The sender knows this from `record(model)`. `add_notes` writes it into the message's notes as an
*outline*: a table of modules, a table of calls of those modules, and a table of shapes. After a
load, `mark_loaded_nodes` puts the same facts on the new autograd nodes, for `module_of` and
`describe`.
"""

import weakref
from bisect import bisect_right
from collections.abc import Iterable
from functools import cache
from typing import Any

from torch import Tensor, nn

from gradwire import _C, _torch
from gradwire._capture.modules import origins
from gradwire._capture.modules.module_trace import ORIGIN_KEY, ModuleTrace
from gradwire._contract import NodeOrigin
from gradwire._format.outline import NO_CALL, NO_RESULTS, CallRow, Notes, Outline, write_notes
from gradwire._objects.keras import named_layers
from gradwire._objects.nodes import nodes_under


class OutlineBuilder:
    """Builds an outline with just the module calls that the ops of one graph belong to.

    A graph may span several records and loaded messages. Each of those numbers its calls in a tree
    of its own, so every call is copied here and gets a new index.

    If `model` is given, its modules are listed under their paths in it. Otherwise paths stay as
    they were recorded, and the first tree's model counts as the message's model.
    """

    def __init__(self, model: nn.Module | None) -> None:
        self.outline = Outline([], [], [])
        self.call_indices: dict[tuple[origins.Tree, int], int] = {}
        """For a tree and the index of a call in it, that call's index in `outline`."""
        layers = None if model is None else named_layers(model)
        self._paths_by_id = layers and {id(module): path for path, module in layers}
        self._source_outlines: dict[origins.Tree, Outline] = {}
        self._module_indices: dict[tuple[origins.Tree, int], int] = {}
        self._shape_indices: dict[Any, int] = {}

    def add_shape(self, shape: Any) -> int:
        """Returns the index of a shape in the outline, and adds the shape if it is new."""
        if shape not in self._shape_indices:
            self._shape_indices[shape] = len(self.outline.shapes)
            self.outline.shapes.append(shape)
        return self._shape_indices[shape]

    def add_call(self, tree: origins.Tree, call: int) -> int:
        """Copies a call of a tree, with the calls around it, and returns its new index."""
        if call == NO_CALL or (tree, call) in self.call_indices:
            return self.call_indices.get((tree, call), NO_CALL)
        if tree not in self._source_outlines:
            self._source_outlines[tree] = tree.outline()
        source = self._source_outlines[tree]
        row = source.calls[call]
        module, parent = self._add_module(tree, call), self.add_call(tree, row.parent)
        inputs = [self.add_shape(source.shapes[shape]) for shape in row.inputs]
        outputs = [self.add_shape(source.shapes[shape]) for shape in row.outputs]
        self.outline.calls.append(CallRow(module, parent, row.number, inputs, outputs))
        return self.call_indices.setdefault((tree, call), len(self.call_indices))

    def _add_module(self, tree: origins.Tree, call: int) -> int:
        """Copies the module of a call, and returns its new index."""
        source = self._source_outlines[tree]
        index = source.calls[call].module
        if (tree, index) not in self._module_indices:
            row, module = source.modules[index], source.module_at(call)
            # A reader looks up a path in its own model only if the row has `in_model`.
            if self._paths_by_id:
                path = self._paths_by_id.get(id(module), row.path)
                row = row._replace(path=path, in_model=id(module) in self._paths_by_id)
            elif tree is not next(iter(self._source_outlines)):
                row = row._replace(in_model=False)
            if module is not None:
                self.outline.references[len(self.outline.modules)] = weakref.ref(module)
            self._module_indices[tree, index] = len(self.outline.modules)
            self.outline.modules.append(row)
        return self._module_indices[tree, index]


def add_notes(
    encoder: _C.Encoder, sources: Iterable[Any], trace: ModuleTrace | None, model: nn.Module | None
) -> None:
    """Writes the module call of each op in a message, and the result shapes of the recorded ops.

    `sources` has an item for each op of the message's graph:

    - For an op from a record, its index in `trace`, which is that record's module trace.
    - For an op that was lifted from an autograd node, that node.
    - For an op that gradwire added, None. Such an op gets the call of the op before it.
    """
    builder = OutlineBuilder(model)
    # A geometry is a tensor's dtype, sizes and strides. The trace has a number for each.
    geometry_of_value = [] if trace is None else [row[0] for row in trace.values()]
    # Many ops have results with the same geometries, and those share one row of the notes.
    result_rows: dict[tuple[int, ...], int] = {}
    add_call = cache(builder.add_call)
    op_calls, op_results = [], []
    origins.flush()
    call = NO_CALL
    for source in sources:
        result_row = NO_RESULTS
        if trace is not None and type(source) is int:
            traced_call, _, first_result, result_count, _ = trace.ops[source]
            geometries = geometry_of_value[first_result : first_result + max(result_count, 0)]
            result_row = result_rows.setdefault(tuple(geometries), len(result_rows))
            call = add_call(trace, traced_call)
        elif source is not None:
            origin = origins.origin_of(source)
            call = NO_CALL if origin is None else add_call(*origin)
        op_calls.append(call)
        op_results.append(result_row)
    if result_rows or builder.outline.calls:
        shapes = [] if trace is None else trace.shapes()
        # A negative number stands for a result that is not a tensor.
        rows = [[n if n < 0 else builder.add_shape(shapes[n]) for n in row] for row in result_rows]
        write_notes(encoder, Notes(builder.outline, op_calls, rows, op_results))


def mark_loaded_nodes(
    notes: Notes, op_ends: list[int], roots: Iterable[Tensor], model: nn.Module | None
) -> None:
    """Marks each autograd node under the loaded `roots` with the module call that made it.

    Autograd numbers its nodes in the order in which it makes them. `op_ends` has, for each op of
    the message, the number that was next when that op had been replayed. So a node belongs to the
    first op whose end is above the node's number.

    The modules of `model` stand for the sender's modules at the same paths.
    """
    outline = notes.outline
    layers = {} if model is None else dict(named_layers(model, remove_duplicate=False))
    for index, row in enumerate(outline.modules):
        if row.in_model and row.path in layers:
            outline.references[index] = weakref.ref(layers[row.path])
    origins.live_trees.add(outline)
    origin_of_call = {call: NodeOrigin(outline, call) for call in set(notes.op_calls)}
    for node in nodes_under(roots):
        if not isinstance(node, _torch.AccumulateGrad):
            # A view gets its node only when its `grad_fn` is read, which may be after the last op.
            op = bisect_right(op_ends, _torch.sequence_of(node), hi=len(op_ends) - 1)
            node.metadata[ORIGIN_KEY] = origin_of_call[notes.op_calls[op]]
