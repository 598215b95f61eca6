"""Lowers an exported program to a flat list of ATen ops."""

import collections
import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule, Node

from gradwire import _torch
from gradwire._stages.making import graph as ir
from gradwire._stages.making.bench import Bench
from gradwire._stages.making.example import LITERALS, Example
from gradwire._stages.making.export import Export
from gradwire._stages.making.graph import Function, Graph, Op, OpContext, Variable
from gradwire._stages.making.markers import FRESH, NOTE
from gradwire._stages.making.outputs import SYMBOLIC
from gradwire._stages.making.sizes import Sizes
from gradwire._stages.making.watch import USE_REMOTE
from gradwire._torch import pytree
from gradwire._torch.export import ARITHMETIC, size_expression, size_guards
from gradwire.errors import GraphError

# Export's assertions of the example's dtypes and devices, and hints for compilers and profilers.
_DROPPED = ("aten::_assert_tensor_metadata", "aten::sym_constrain_range", "profiler::")
_ARGUMENTS = (*LITERALS, Variable, torch.device, torch.layout, torch.memory_format)


class Lowering:
    """Lowers one program."""

    def __init__(self, bench: Bench, example: Example, dtype: torch.dtype) -> None:
        self._slots, self._cuts, self._device = bench.functional.slots, bench.cuts, bench.device
        self._example = example
        self._graph = Graph(dtype)
        self._sizes = Sizes()
        self._scopes = [""]  # The paths of the modules that are running, the innermost last.
        self._context = OpContext()
        self._ops = self._graph.ops  # Where ops go: a Function's two halves have their own lists.
        self._call: Function | None = None  # The custom Function that is being lowered.
        self._function_results: collections.deque[Variable] = collections.deque()

    def run(self, export: Export) -> Graph:
        graph, program = self._graph, export.program
        self._events = export.markers.events
        placeholders = program.graph.find_nodes(op="placeholder")
        specs = dict(zip(placeholders, program.graph_signature.input_specs, strict=True))
        given = [node for node in placeholders if specs[node].kind is InputKind.USER_INPUT]
        examples = [node.meta["val"] for node in given[: len(self._example.tensors)]]
        self._declare_inputs(examples)
        for node, name in zip(given[len(examples) :], self._slots, strict=True):
            graph.state[self._variable(node.meta["val"])] = name
        values = dict(zip(given, [*graph.inputs, *graph.state], strict=True))
        graph.guards = self._sizes.guards(size_guards(examples), graph.inputs)

        arguments = [
            values.get(node) or self._constant(program.constants.get(spec.target or ""))
            for node, spec in specs.items()
        ]
        results = iter(self._inline(program.graph_module, arguments, OpContext()))
        graph.outputs = pytree.tree_map_only(SYMBOLIC, lambda _: next(results), export.output)
        graph.updates |= dict(zip(export.updated, results, strict=True))
        return graph

    def _declare_inputs(self, examples: list[torch.Tensor]) -> None:
        inputs = self._graph.inputs = [Variable(labels=[(0, name)]) for name in self._example.names]
        for index, dimension in sorted(self._example.free):
            symbol = size_expression(examples[index].shape[dimension])
            name = self._example.size_name((index, dimension))
            size = self._example.tensors[index].shape[dimension]
            self._sizes.declare(symbol, name, inputs[index], dimension, size)
        for variable, tensor in zip(inputs, examples, strict=True):
            variable.dtype, variable.shape = tensor.dtype, self._variable(tensor).shape
        for place in sorted(self._example.required):
            if isinstance(fixed := self._graph.input_size(place), int):
                raise GraphError(
                    f"the module fixes {self._example.size_name(place)} at {fixed}, "
                    "by a layer's size, another argument, a loop, or int(), len() or math on it. "
                    "Say with free= which sizes of each argument may change (free=() for none)"
                )

    def _variable(self, example: Any) -> Variable:
        if isinstance(example, torch.Tensor):
            sizes = map(size_expression, example.shape)
            return Variable(example.dtype, tuple(map(self._sizes.rename, sizes)))
        if isinstance(example, torch.SymInt):
            return Variable(size=self._sizes.rename(size_expression(example)))
        return Variable()

    def _constant(self, tensor: Any) -> Variable:
        """Stores a tensor that is no attribute of a module, such as a `torch.tensor([1, 2])`."""
        if not isinstance(tensor, torch.Tensor):
            raise GraphError(f"a stage cannot carry the module's {type(tensor).__name__}")
        for name, slot in self._slots.items():
            if not slot.is_attribute and _torch.same_memory(slot.tensor, tensor):
                raise GraphError(
                    f"the forward reaches {name} through a list, a closure or a view kept from "
                    "before, where a stage would keep a stale copy. Read it from its module"
                )
        if tensor.requires_grad:
            raise GraphError(
                f"the forward uses a tensor of shape {list(tensor.shape)} that requires grad but "
                "is not one of the module's parameters. Register it, or pass it as an argument"
            )
        stored = self._variable(tensor)
        self._graph.constants[stored] = tensor
        device = self._argument(tensor.device)
        placed = self._variable(tensor)
        placed.formula = Op("aten::to.device", (stored, device, tensor.dtype), results=[placed])
        self._graph.every_op.append(placed.formula)
        return placed

    def _argument(self, value: Any) -> Any:
        if not isinstance(value, _ARGUMENTS):
            raise GraphError(f"a stage cannot carry the {type(value).__name__} in {self._where()}")
        return ir.DEVICE if isinstance(value, torch.device) and value == self._device else value

    def _where(self) -> str:
        return self._scopes[-1] or "the model's forward"

    def _inline(self, module: GraphModule, arguments: Sequence[Any], context: OpContext) -> Any:
        """Lowers the nodes of a graph module, or of a nested one, and returns its outputs."""
        values = dict(zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True))

        def resolve(value: Any) -> Any:
            return ir.substitute(value, lambda item: values[item] if type(item) is Node else item)

        outer, self._context = self._context, context
        for node in module.graph.nodes:
            if node.op == "get_attr":
                values[node] = operator.attrgetter(node.target)(module)
            elif node.op not in ("placeholder", "output"):
                kwargs = {key: resolve(value) for key, value in node.kwargs.items()}
                values[node] = self._node(node, resolve(node.args), kwargs)
        self._context = outer
        return resolve(module.graph.output_node().args[0])

    def _node(self, node: Node, args: list[Any], kwargs: dict[str, Any]) -> Any:
        target: Any = node.target
        context, example = self._context, node.meta.get("val")
        if target is operator.getitem:
            return args[0][args[1]]
        if target is NOTE:
            return self._note(self._events[args[2]], args[1])
        if target is FRESH:
            return self._fresh(args[2], args[0], args[1])
        if target in ARITHMETIC:
            return ir.computed(ARITHMETIC[target], *args, size=self._variable(example).size)
        name = _torch.op_name(target)
        if name == "higher_order::wrap_with_set_grad_enabled":
            enabled, body, *operands = args
            return self._inline(body, operands, dataclasses.replace(context, no_grad=not enabled))
        if name == "higher_order::wrap_with_autocast":
            device_type, dtype, enabled, _, body, *operands = args
            autocast = None if device_type == self._device.type else device_type, dtype, enabled
            inner = dataclasses.replace(context, autocasts=(*context.autocasts, autocast))
            return self._inline(body, operands, inner)
        if name.startswith(_DROPPED):
            return None
        if name.startswith("higher_order::"):
            raise GraphError(
                f"{self._where()} uses {name.partition('::')[2]}, and a stage is one fixed "
                f"program without control flow. {USE_REMOTE}"
            )
        if "::" not in name:
            raise GraphError(f"{self._where()} calls {name}, which is no torch op. {USE_REMOTE}")
        if name.startswith("aten::sym_"):
            return ir.computed(name, *args, size=self._variable(example).size)
        # The format allows neither detach_ nor out=, so each becomes an equivalent that it allows.
        if name == "aten::detach_":  # Export puts one after every torch.tensor(...).
            detached = self._call_op(torch.ops.aten.detach.default, args, {}, example)
            self._follow_detach(args[0], detached)
            return detached
        if (functional := _torch.without_out(target)) is not None:
            others = {key: value for key, value in kwargs.items() if key != "out"}
            result = self._call_op(functional, args, others, example)
            target, args, kwargs = torch.ops.aten.copy_.default, [kwargs["out"], result], {}
        return self._call_op(target, args, kwargs, example)

    def _follow_detach(self, tensor: Variable, detached: Variable) -> None:
        """If the forward calls `detach_()` on a buffer, stores the detached tensor in that buffer.

        Otherwise the buffer would bring its history to the next call.
        """
        graph = self._graph
        for variable, name in graph.state.items():
            is_it = graph.updates.get(name, variable) is tensor
            if is_it and not self._slots[name].is_parameter:
                graph.updates[name] = detached

    def _call_op(self, target: Any, args: list[Any], kwargs: dict[str, Any], example: Any) -> Any:
        name, effects = _torch.op_name(target), _torch.op_effects(target, args, kwargs)
        nested = ir.substitute(example, self._variable) if effects.returns else []
        op = Op(
            "gw::require" if name.startswith("aten::_assert_scalar") else name,
            ir.substitute(args, self._argument),
            {key: ir.substitute(value, self._argument) for key, value in kwargs.items()},
            list(ir.variables_in(nested)),
            writes=list(ir.variables_in(effects.writes)),
            views=list(ir.variables_in(effects.views)),
            random=effects.random,
        )
        if "dropout" in name:  # When it is off it returns its input, which no schema says.
            op.views = [args[0]]
        self._add(op)
        # An in-place op returns its first argument: one tensor must not cross a cut as two.
        return args[0] if effects.returns_self else nested

    def _add(self, op: Op) -> None:
        op.context, op.scope, op.part = self._context, self._scopes[-1], len(self._graph.cuts)
        label = f"{op.scope}:{op.name.partition('::')[2].partition('.')[0]}".lstrip(":")
        for result in op.results:
            result.labels.append((op.part, label))
        self._ops.append(op)
        self._graph.every_op.append(op)

    def _fresh(self, kind: str, like: Variable, causes: list[Variable]) -> Variable:
        """The variable that a `fresh` marker stands for. `markers.fresh` lists the kinds."""
        if kind == "data":
            data = Variable(like.dtype, like.shape)
            self._add(Op("gw::data", [like], results=[data], views=[like]))
            return data
        if kind == "same":
            return causes[0] if causes else like
        if kind == "resized":
            causes[0].shape = like.shape
            return causes[0]
        if kind == "output":
            return self._function_results.popleft()
        assert self._call is not None
        self._call.backward.parameters.append(gradient := Variable(like.dtype, like.shape))
        return gradient

    def _note(self, event: tuple[str, Any], tensors: list[Any]) -> None:
        """Follows a `note` marker into or out of a module, or a half of a custom Function."""
        kind, details = event
        if kind == "enter":
            self._scopes.append(details)
        elif kind == "leave":
            self._scopes.pop()
            self._leave(tensors, *details)
        elif kind == "forward":
            self._call, self._ops = details, details.forward.ops
            details.forward.parameters = tensors
        elif kind == "backward":
            self._ops = details.backward.ops
            details.forward.outputs = tensors
        else:
            self._call, self._ops = None, self._graph.ops
            details.backward.outputs = tensors
            results = [Variable(each.dtype, each.shape) for each in details.forward.outputs]
            self._add(Op("gw::call", [], results=results, function=details))
            dirty, inputs = details.dirty, details.forward.parameters
            self._function_results.extend(
                inputs[dirty[index]] if index in dirty else result
                for index, result in enumerate(results)
            )

    def _leave(self, tensors: list[Variable], path: str, number: int) -> None:
        """Names a module's outputs, and makes a cut here if one was asked for."""
        cuts = self._graph.cuts
        for index, tensor in enumerate(tensors):
            tensor.labels.append((len(cuts), f"{path}[{index}]" if len(tensors) > 1 else path))
        name = self._cuts.get((path, number)) or self._cuts.get((path, None))
        if name is None:
            return
        if name in cuts:
            raise ValueError(f'{name} runs more than once: name one call, such as "{name}#1"')
        if self._call is not None:
            raise GraphError(f"{name} runs inside {self._call.name}, where no cut can be")
        cuts[name] = tensors
