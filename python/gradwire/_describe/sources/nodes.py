"""Live tensors: an op for each node of their autograd graph."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradwire import _C, _torch
from gradwire._capture.lifter.plans import NODE_TYPES
from gradwire._capture.modules import origins
from gradwire._capture.modules.annotating import Excerpt
from gradwire._capture.modules.module_trace import ModuleTrace, shape_of
from gradwire._capture.modules.observations import observations_of, surroundings_of
from gradwire._capture.modules.settings import settings_of
from gradwire._describe.network import PARAMETER, Network, Op, Value, value_with
from gradwire._describe.sources.arguments import short_name
from gradwire._describe.sources.live import Leaves, observe
from gradwire._format.inspection.listings import as_json
from gradwire._objects.keras import named_layers, own_parameters
from gradwire._objects.nodes import nodes_under
from gradwire._objects.walking import map_instances


class _NodeFields(NamedTuple):
    name: str | None
    settings: tuple[str, ...]
    results: frozenset[str]
    """The names of its saved tensors that are no arguments."""


@lru_cache(maxsize=1024)
def _fields_of(node_type: Any) -> _NodeFields:
    plan = NODE_TYPES[node_type].plan
    if plan is None:
        return _NodeFields(None, (), frozenset())
    settings = tuple(item.field for item in plan.arguments if item.source == _C.SOURCE_FIELD)
    results = frozenset(
        item.field.removeprefix(_torch.SAVED_PREFIX) for item in plan.results if item.raw_field
    )
    return _NodeFields(short_name(plan.name), settings, results)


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
    def __init__(
        self, nodes: list[Any], models: list[nn.Module], traces: list[ModuleTrace]
    ) -> None:
        self.network = Network("tensor")
        self.leaves = Leaves(models, list(dict.fromkeys(filter(None, map(surroundings_of, nodes)))))
        self._input_names = {
            id(trace.tensor(value)): name
            for trace in traces
            for value, name in trace.input_names().items()
        }
        self._outputs: dict[Any, list[Value]] = {}
        self._leaves: dict[int, tuple[Value, Tensor]] = {}
        self._kept: dict[int, Tensor] = {}

    def leaf(self, tensor: Tensor) -> Value:
        if id(tensor) not in self._leaves:
            value = self.network.add_value(value_with(shape_of(tensor)))
            value.name = self._input_names.get(id(tensor))
            self.leaves.identify(value, tensor)
            self._leaves[id(tensor)] = value, tensor
            if value.role == PARAMETER:
                self._kept[_storage_of(tensor)[0]] = tensor
        return self._leaves[id(tensor)][0]

    def parameters(self) -> set[int]:
        return set(self._leaves)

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
        node_type: Any = type(node)
        fields = _fields_of(node_type)
        edges = node.next_functions
        inputs = [self.edge(*edge) for edge in edges if edge[0] is not None]
        settings = {
            field.removeprefix(_torch.SAVED_PREFIX): as_json(map_instances(_signed, setting, int))
            for field in fields.settings
            if (setting := getattr(node, field)) is not None
        }
        # An input that needs no gradient has no edge, and shows only if the node saved it.
        constants, kept = [], []
        for name, tensors in _torch.saved_tensors_of(node).items():
            for tensor in tensors:
                if not tensor.requires_grad and name not in fields.results:
                    if tensor.dim() == 0 and isinstance(number := _as_number(tensor), int | float):
                        settings[name] = as_json(number)
                        continue
                    base = _torch.base_of(tensor)
                    constants.append(self.leaf(base if isinstance(base, nn.Parameter) else tensor))
                kept.append(tensor)
        inputs = [*constants, *inputs] if edges and edges[0][0] is None else [*inputs, *constants]
        observed = observations_of(node)
        outputs = self._outputs[node] = [
            observe(_output(metadata), observed.get(index))
            for index, metadata in enumerate(_torch.outputs_of(node))
        ]
        if outputs:
            self.network.results[origins.keys_of(node)[0]] = outputs[0]
        name = fields.name or node.name().rpartition("::")[2]
        op = Op(name, None, inputs, outputs, settings, node.name(), sum(map(self._keep, kept)))
        op.call, op.watched = None if call is None else self.network.call_at(call), call is not None
        self.network.add_op(op)


def _as_number(tensor: Tensor) -> object:
    return _torch.as_number(tensor) if tensor.is_cpu else tensor


def _output(metadata: Any) -> Value:
    shape = None if metadata.is_nested_tensor else list(metadata.shape)
    return Value(shape, str(metadata.dtype).removeprefix("torch."), requires_grad=True)


def read_nodes(tensors: list[Tensor], model: nn.Module | None) -> Network:
    origins.flush()
    nodes = _in_order(tensors)
    excerpt = Excerpt(None)
    calls = [
        None if (origin := origins.origin_of(node)) is None else excerpt.add_call(*origin)
        for node in nodes
    ]
    recorded = {
        tree: tree.modules[0][2]() for tree, _ in excerpt.sources if isinstance(tree, ModuleTrace)
    }
    models = [
        item for item in (model, *recorded.values(), *origins.known_models()) if item is not None
    ]
    reader = _Reader(nodes, models, list(recorded))
    network = reader.network
    network.add_outline(excerpt.outline)
    for call, (tree, index) in zip(network.calls, excerpt.sources, strict=True):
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
        _name_modules(network, models, reader.parameters())
    if not nodes:
        network.notes.append("No tensor has a grad_fn. A record shows ops that need no gradient.")
    return network


def _name_modules(network: Network, models: list[nn.Module], parameters: set[int]) -> None:
    for model in models:
        for path, module in named_layers(model):
            if not parameters.isdisjoint(map(id, own_parameters(module).values())):
                network.modules.setdefault(path, (type(module).__name__, settings_of(module)))
