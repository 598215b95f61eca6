"""A record: every op that ran, whether or not it made a node."""

from functools import lru_cache
from typing import Any, NamedTuple

from gradwire import _torch
from gradwire._capture.recorder.record import Record
from gradwire._contract import ModuleTraceOp
from gradwire._describe.flops import flops_of
from gradwire._describe.network import INPUT, PARAMETER, Network, Op, Value, value_with
from gradwire._describe.sources.arguments import flattened, names_in, part_arguments, short_name
from gradwire._describe.sources.live import Leaves, observe
from gradwire._format.inspection.listings import Term

# Autograd and some kernels run these for their own ends. They count only if their result is used.
_INCIDENTAL = {"detach", "empty"}


class _Signature(NamedTuple):
    name: str
    arguments: tuple[str, ...]
    results: tuple[str, ...]
    """The names under which an autograd node saves them."""
    aliases: bool
    """Its results lie in the memory of its first argument."""


@lru_cache(maxsize=4096)
def _signature(overload: Any) -> _Signature:
    name = short_name(overload.name())
    schema = _torch.schema_of(overload)
    returns = [] if schema is None else schema.returns
    results = tuple(
        item.name or f"result{at if len(returns) > 1 else ''}" for at, item in enumerate(returns)
    )
    aliases = name == "_unsafe_view" or any(item.alias_info for item in returns)
    return _Signature(name, names_in(overload), results, aliases)


class _Reader:
    def __init__(self, record: Record) -> None:
        self.network = Network("record")
        self._trace = record.module_trace
        self.leaves = Leaves(
            [] if record.model is None else [record.model],
            [self._trace.surroundings] if self._trace.observations else [],
        )
        self._input_names = self._trace.input_names()
        self._shapes = self._trace.value_shapes()
        self._by_index: dict[int, Value] = {}
        self._memories: dict[Value, Value] = {}
        self._saved: set[Value] = set()

    def value(self, index: int) -> Value:
        """The value with this index. One that no op has made so far is an input or a weight."""
        if index not in self._by_index:
            tensor = self._trace.tensor(index)
            value = value_with(self._trace.shapes[self._shapes[index]], INPUT)
            value.name = self._input_names.get(index)
            if tensor is not None:
                sizes = value.shape
                value = self.leaves.value_of(tensor, value.name)
                # An op such as `t_` may have changed it since. A lazy parameter had none yet.
                value.shape = value.shape if sizes is None else sizes
            observe(value, self._trace.observations.get(index))
            self._by_index[index] = self.network.add_value(value)
        return self._by_index[index]

    def _result(self, index: int, in_graph: bool) -> Value:
        value = self._by_index[index] = value_with(self._trace.shapes[self._shapes[index]])
        value.name = self._input_names.get(index)
        self.network.results[self._trace.identity, index] = value
        value.requires_grad = in_graph and (
            "float" in (dtype := value.dtype or "") or "complex" in dtype
        )
        return observe(value, self._trace.observations.get(index))

    def add_op(self, row: ModuleTraceOp, terms: list[Any]) -> None:
        overload, call, kind_index, first, count, written_base = row
        signature = _signature(overload)
        values, settings = part_arguments(
            signature.arguments,
            terms[0],
            terms[1] if len(terms) > 1 else {},
            lambda term: self.value(term.details),
        )
        inputs = flattened(values)
        if written_base >= 0:
            inputs.append(self.value(written_base))
        kind = self._trace.kinds.get(kind_index)
        outputs = []
        for at, index in enumerate(range(first, first + count)):
            if self._shapes[index] >= 0:
                outputs.append(self._result(index, kind_index >= 0))
                if at < len(signature.results):
                    values[signature.results[at]] = outputs[-1:]
        if signature.aliases and inputs:
            self._memories.update(dict.fromkeys(outputs, self._memory(inputs[0])))
        op = Op(signature.name, self.network.call_at(call), inputs, outputs, settings)
        op.watched = bool(self._trace.modules)
        op.flops = flops_of(op, overload, terms, lambda term: self.value(term.details))
        op.node = None if kind is None else kind.name
        saved = () if kind is None else kind.saved
        op.saved_bytes = sum(self._keep(value) for name in saved for value in values.get(name, ()))
        self.network.add_op(op)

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
    reader = _Reader(record)
    network = reader.network
    network.add_outline(trace.outline())
    used = {value for _, _, inputs, outputs, _ in trace.calls for value in (*inputs, *outputs)}

    def refer(kind: str, value: int) -> Term:
        used.add(value)
        return Term(kind, value)

    starts = []
    with _torch.unobserved():
        for row, terms in zip(trace.ops(), trace.arguments(refer), strict=True):
            starts.append(len(network.ops))
            name = _signature(row.overload).name
            if not name.startswith("profiler::") and (
                name not in _INCIDENTAL or row.first_result in used
            ):
                reader.add_op(row, terms)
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
        network.notes.append(
            "No module of the model was called: use model(x), not model.forward(x)."
        )
    return network
