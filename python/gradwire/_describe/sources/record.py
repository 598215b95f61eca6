"""A live record: every op of its forward and its update, whether or not it made a node."""

from functools import lru_cache
from typing import Any

from torch import nn

from gradwire import _C, _torch
from gradwire._capture.node_table import result_names
from gradwire._capture.recorder.record import Record
from gradwire._describe.flops import flops_of
from gradwire._describe.network import INPUT, PARAMETER, Network, Op, Value, value_with
from gradwire._describe.sources.arguments import read_op, short_name
from gradwire._describe.sources.live import Leaves, observe
from gradwire._format.inspection.listings import Term
from gradwire._format.steps import NONE, UPDATED_OP, values_in
from gradwire._replay.context import STEP_RESOLVER
from gradwire._replay.ops import defaults_of, find_overload

# Autograd and some kernels run these for their own ends. They count only if their result is used.
_INCIDENTAL = {"detach", "empty"}


@lru_cache(maxsize=4096)
def _schema(name: str) -> tuple[Any, list[str], list[str], bool]:
    """An op's overload, the names of its arguments and of its results, and whether those results
    lie in the memory of its first argument."""
    if (overload := find_overload(name)) is None:
        return None, [], [], False
    returns = _torch.schema_of(overload).returns
    aliases = name == "aten::_unsafe_view" or any(item.alias_info for item in returns)
    return overload, [*defaults_of(overload)], result_names(overload), aliases


class _Reader:
    def __init__(self, record: Record) -> None:
        self.network = Network("record")
        self._trace = trace = record.module_trace
        models = [] if record.model is None else [record.model]
        self.leaves = Leaves(models, [trace.surroundings] if trace.observations else [])
        self.aliases = dict(trace.aliases)
        """A value that no described op made, and an earlier one of the same tensor."""
        self._input_names = trace.input_names()
        self._stored = record.step_log.stored if trace.keeps_values else {}
        self._rows, self._shapes = trace.values(), trace.shapes()
        self._geometries = trace.value_geometries()
        self._by_index: dict[int, Value] = {}
        self._weights: dict[int, Value] = {}
        self._memories: dict[Value, Value] = {}
        self._known_flops: dict[str, int] = {}
        self._saved: set[Value] = set()

    def _new_value(self, index: int) -> Value:
        value = self._by_index[index] = value_with(self._shapes[self._geometries[index]])
        value.name = self._input_names.get(index)
        return value

    def value(self, index: int) -> Value:
        """The value with this index. One that no op has made so far is an input or a weight."""
        index = self.aliases.get(index, index)
        if index not in self._by_index:
            # A parameter is a new input of the trace after each assignment to its `.data`.
            if id(tensor := self._trace.tensor(index)) in self._weights:
                return self._weights[id(tensor)]
            value = self._new_value(index)
            value.role = INPUT
            if tensor is not None:
                self.leaves.identify(value, tensor)
            elif index >= 0:
                # A gradient that the update has read may be gone, and the step log has its copy.
                value.activation = self._stored.get(index, self._stored.get(self._rows[index][1]))
            if isinstance(tensor, nn.Parameter):
                self._weights[id(tensor)] = value
            self.network.add_value(observe(value, self._trace.observations.get(index)))
        return self._by_index[index]

    def _resolve(self, term: Term) -> Value:
        return self.value(term.details)

    def _result(self, index: int, in_graph: bool) -> Value:
        value = self.network.results[self._trace.identity, index] = self._new_value(index)
        dtype = value.dtype or ""
        value.requires_grad = in_graph and ("float" in dtype or "complex" in dtype)
        return observe(value, self._trace.observations.get(index))

    def add_op(self, name: str, terms: list[Any], row: tuple[Any, ...], count: int) -> None:
        call, kind_key, first, returned, _ = row
        overload, arguments, results, aliases = _schema(name)
        op, values = read_op(name, terms, self._resolve, arguments)
        for at, index in enumerate(range(first, first + returned)):
            if self._geometries[index] != NONE:
                op.outputs.append(self._result(index, kind_key != 0))
                if at < len(results):
                    values[results[at]] = op.outputs[-1:]
        if count > returned:
            # What an op writes to and does not return, such as running statistics, keeps its value.
            operands = {self._rows[at][1]: self.aliases.get(at, at) for at in values_in(terms[0])}
            for index in range(first + returned, first + count):
                self.aliases[index] = operands.get(self._rows[index][1], index)
        if aliases and op.inputs:
            self._memories.update(dict.fromkeys(op.outputs, self._memory(op.inputs[0])))
        op.call, op.watched = self.network.call_at(call), bool(self._trace.modules)
        op.flops = flops_of(op, overload, terms, self._resolve, self._known_flops)
        op.node, saved = self._trace.kinds.get(kind_key, (None, ()))
        op.saved_bytes = sum(self._keep(value) for name in saved for value in values.get(name, ()))
        self.network.add_op(op)

    def add_written_base(self, op: Op, before: int, after: int) -> None:
        """An op that writes to a view also reads and makes that view's base."""
        op.inputs.append(self.value(before))
        base = self.network.add_value(self._result(after, bool(op.outputs[0].requires_grad)))
        base.producer, self._memories[base] = op, self._memory(op.inputs[-1])
        op.outputs.append(base)

    def _memory(self, value: Value) -> Value:
        return self._memories.get(value, value)

    def _keep(self, value: Value) -> int:
        """The bytes that saving a value adds to those kept already."""
        memory = self._memory(value)
        if memory.role == PARAMETER or memory in self._saved:
            return 0
        self._saved.add(memory)
        return memory.bytes or 0


def read_record(record: Record) -> Network:
    trace = record.module_trace
    trace.flush()
    listed = _C.list_program(trace.to_program(STEP_RESOLVER).encoded, Term).ops
    ops = list(zip(listed, trace.ops, strict=False))
    reader = _Reader(record)
    network = reader.network
    network.add_outline(trace.outline())
    used = {value for call in trace.calls for value in (*call.inputs, *call.outputs)}
    for (_, _, _, terms), row in ops:
        if row[3] != NONE:
            used.update(values_in([terms[0], *terms[-1].values()] if terms[1:] else terms[0]))
    starts = []
    with _torch.unobserved():
        for (name, _, count, terms), row in ops:
            starts.append(len(network.ops))
            first, is_described = row[2], row[3] != NONE
            if name == UPDATED_OP:
                before = terms[0][0].details
                if is_described:
                    reader.add_written_base(network.ops[-1], before, first)
                else:
                    reader.aliases[first] = reader.aliases.get(before, before)
            elif is_described and (first in used or short_name(name) not in _INCIDENTAL):
                reader.add_op(name, terms, row, count)
        starts.append(len(network.ops))
        for call, (_, _, inputs, outputs, start) in zip(network.calls, trace.calls, strict=True):
            call.inputs = list(map(reader.value, inputs))
            call.outputs = list(map(reader.value, outputs))
            call.start = starts[start]
            network.outputs += call.outputs if call.parent is None and not call.path else []
        reader.leaves.add_surroundings(network)
    if unknown := [op.name for op in network.ops if op.flops is None]:
        network.notes.append(f"The FLOPs leave out {', '.join(dict.fromkeys(unknown))}.")
    if trace.modules and network.ops and not trace.calls:
        advice = "use model(x), not model.forward(x)"
        network.notes.append(f"No module of the model was called: {advice}.")
    return network
