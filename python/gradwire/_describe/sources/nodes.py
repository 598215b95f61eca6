"""Live tensors: an op for each node of their autograd graph."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from gradwire import _C, _torch
from gradwire._capture.lifter.plans import NODE_TYPES
from gradwire._capture.modules import origins
from gradwire._capture.modules.annotating import OutlineBuilder
from gradwire._capture.modules.module_trace import ModuleTrace, shape_of
from gradwire._capture.modules.observations import watcher_of
from gradwire._capture.modules.settings import settings_of
from gradwire._describe.network import PARAMETER, Network, Op, Value, value_with
from gradwire._describe.sources.arguments import short_name
from gradwire._describe.sources.live import Leaves, observe
from gradwire._format.inspection.listings import as_json
from gradwire._objects.keras import named_layers, own_parameters
from gradwire._objects.nodes import nodes_under
from gradwire._objects.walking import map_instances


@lru_cache(maxsize=1024)
def _fields_of(node_type: Any) -> tuple[str | None, list[str], set[str]]:
    """A node's op, its fields that hold settings, and its saved tensors that are no arguments."""
    if (plan := NODE_TYPES[node_type].plan) is None:
        return None, [], set()
    settings = [item.field for item in plan.arguments if item.source == _C.SOURCE_FIELD]
    saved = (item.field for item in plan.results if item.raw_field)
    results = {field.removeprefix(_torch.SAVED_PREFIX) for field in saved}
    return short_name(plan.name), settings, results


def _signed(number: int) -> int:
    """A node gives negative integers as unsigned ones."""
    return number - (1 << 64) if number >> 63 == 1 else number


def _storage_of(tensor: Tensor) -> tuple[int, int]:
    """What identifies its memory, and that memory's size."""
    # A subclass with a storage method of its own, such as a remote tensor, may have no memory.
    is_plain = type(tensor).untyped_storage is Tensor.untyped_storage
    identity = _torch.storage_id(tensor) if is_plain and tensor.layout == torch.strided else None
    if identity is None:
        return id(tensor), 0
    return identity, tensor.untyped_storage().nbytes()


def _in_order(tensors: list[Tensor]) -> list[Any]:
    """Each node after those that it leads to, and otherwise in the order of their making."""
    nodes = [node for node in nodes_under(tensors) if not isinstance(node, _torch.AccumulateGrad)]
    waiting = set(nodes)
    ordered = []
    for first in sorted(nodes, key=_torch.sequence_of):
        stack = [first]
        while stack:
            earlier = [node for node, _ in stack[-1].next_functions if node in waiting]
            stack += earlier
            if not earlier and (node := stack.pop()) in waiting:
                waiting.remove(node)
                ordered.append(node)
    return ordered


class _Reader:
    def __init__(self, leaves: Leaves, traces: list[ModuleTrace]) -> None:
        self.network = Network("tensor")
        self.leaves = leaves
        named = ((trace, *each) for trace in traces for each in trace.input_names().items())
        self._input_names = {id(trace.tensor(value)): name for trace, value, name in named}
        self._outputs: dict[Any, list[Value]] = {}
        self.by_id: dict[int, tuple[Value, Tensor]] = {}
        self._kept: dict[int, Tensor] = {}

    def leaf(self, tensor: Tensor) -> Value:
        if id(tensor) not in self.by_id:
            value = self.network.add_value(value_with(shape_of(tensor)))
            value.name = self._input_names.get(id(tensor))
            self.leaves.identify(value, tensor)
            self.by_id[id(tensor)] = value, tensor
            if value.role == PARAMETER:
                self._kept[_storage_of(tensor)[0]] = tensor
        return self.by_id[id(tensor)][0]

    def edge(self, node: Any, output: int) -> Value:
        if isinstance(node, _torch.AccumulateGrad):
            return self.leaf(node.variable)
        return self._outputs[node][output]

    def _keep(self, tensor: Tensor) -> int:
        identity, size = _storage_of(tensor)
        if identity in self._kept:
            return 0
        self._kept[identity] = tensor
        return size

    def add_op(self, node: Any, call: int | None) -> None:
        op_name, fields, results = _fields_of(node.__class__)
        edges = node.next_functions
        inputs = [self.edge(*edge) for edge in edges if edge[0] is not None]
        settings = {
            field.removeprefix(_torch.SAVED_PREFIX): as_json(map_instances(_signed, setting, int))
            for field in fields
            if (setting := getattr(node, field)) is not None
        }
        # An input that needs no gradient has no edge, and shows only if the node saved it.
        constants, kept = [], []
        for name, tensors in _torch.saved_tensors_of(node).items():
            for tensor in tensors:
                if not tensor.requires_grad and name not in results:
                    is_scalar = tensor.is_cpu and tensor.dim() == 0
                    if is_scalar and isinstance(number := _torch.as_number(tensor), int | float):
                        settings[name] = as_json(number)
                        continue
                    base = _torch.base_of(tensor)
                    constants.append(self.leaf(base if isinstance(base, nn.Parameter) else tensor))
                kept.append(tensor)
        inputs = [*constants, *inputs] if edges and edges[0][0] is None else [*inputs, *constants]
        watcher = watcher_of(node)
        observed = {at: seen for seen, at in watcher.outputs.items()} if watcher else {}
        metadata = enumerate(_torch.outputs_of(node))
        outputs = [observe(_output(m), observed.get(at)) for at, m in metadata]
        self._outputs[node] = outputs
        if outputs:
            self.network.results[origins.keys_of(node)[0]] = outputs[0]
        name = op_name or node.name().rpartition("::")[2]
        op = Op(name, None, inputs, outputs, settings, node.name(), sum(map(self._keep, kept)))
        op.call, op.watched = None if call is None else self.network.call_at(call), call is not None
        self.network.add_op(op)


def _output(metadata: Any) -> Value:
    shape = None if metadata.is_nested_tensor else list(metadata.shape)
    return Value(shape, str(metadata.dtype).removeprefix("torch."), requires_grad=True)


def read_nodes(tensors: list[Tensor], model: nn.Module | None) -> Network:
    origins.flush()
    nodes = _in_order(tensors)
    builder = OutlineBuilder(None)
    calls = [origin and builder.add_call(*origin) for origin in map(origins.origin_of, nodes)]
    traces = [*{tree: None for tree, _ in builder.call_indices if isinstance(tree, ModuleTrace)}]
    recorded = (trace.modules[0][2]() for trace in traces)
    models = [each for each in (model, *recorded, *origins.known_models()) if each is not None]
    surroundings = {watcher.surroundings: None for watcher in map(watcher_of, nodes) if watcher}
    reader = _Reader(Leaves(models, list(surroundings)), traces)
    network = reader.network
    network.add_outline(builder.outline)
    for call, (tree, index) in zip(network.calls, builder.call_indices, strict=True):
        if isinstance(tree, ModuleTrace):
            _, _, inputs, outputs, _ = tree.calls[index]
            for value, seen in zip([*call.inputs, *call.outputs], inputs + outputs, strict=True):
                observe(value, tree.observations.get(seen))
    with _torch.unobserved():
        for node, index_of_call in zip(nodes, calls, strict=True):
            reader.add_op(node, index_of_call)
        for tensor in tensors:
            if tensor.grad_fn is None:
                reader.leaf(tensor)
            else:
                network.outputs.append(reader.edge(tensor.grad_fn, tensor.output_nr))
        reader.leaves.add_surroundings(network)
    if None in calls:
        _name_modules(network, models, set(reader.by_id))
    if not nodes:
        network.notes.append("No tensor has a grad_fn. A record shows ops that need no gradient.")
    return network


def _name_modules(network: Network, models: list[nn.Module], parameters: set[int]) -> None:
    for model in models:
        for path, module in named_layers(model):
            if not parameters.isdisjoint(map(id, own_parameters(module).values())):
                network.modules.setdefault(path, (type(module).__name__, settings_of(module)))
