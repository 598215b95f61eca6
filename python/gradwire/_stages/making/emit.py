"""Writes pieces of graphs as the payloads of variants, with their programs in the op record."""

import itertools
from collections.abc import Sequence
from typing import Any

from gradwire import _C
from gradwire._contract import ProgramOp
from gradwire._replay.context import LoadContext
from gradwire._stages.making import graph as ir
from gradwire._stages.making.graph import Block, Graph, Op, OpContext, Variable
from gradwire._stages.making.partition import Piece
from gradwire._stages.patterns import Pattern
from gradwire._torch import pytree

_PLAIN = OpContext()


def pattern_of(variable: Variable, ones: frozenset[Any] = frozenset()) -> Pattern:
    """The pattern of a tensor or a number, with the sizes in `ones` fixed at 1."""
    if variable.shape is None:
        return {"kind": "number"}
    sizes = [1 if size in ones else size for size in variable.shape]
    shape = [size if isinstance(size, int) else str(size) for size in sizes]
    return {"kind": "tensor", "dtype": variable.dtype, "shape": shape}


def variant_payload(
    graph: Graph, piece: Piece, inputs: Pattern, outputs: Any, names: dict[str, str]
) -> dict[str, Any]:
    """Writes one stage's piece of a graph as the stored form of a variant.

    `names` gives this stage's name for each of the model's tensors that it holds.
    """
    values = [*piece.state, *piece.inputs.values()]
    leaves, structure = pytree.tree_flatten(outputs)
    results = [*piece.updates.values(), *ir.variables_in(leaves)]
    literals = [leaf for leaf in leaves if not isinstance(leaf, Variable)]
    # A variant picks each leaf of its output from its results, which its literals follow.
    places = {id(leaf): position for position, leaf in enumerate([*results, *literals])}
    sources = (index for index, value in enumerate(values) if value.dtype == graph.dtype)
    return {
        "inputs": inputs,
        "reads": [names[name] for name in piece.state.values()],
        "constants": [graph.constants[variable].detach().clone() for variable in piece.constants],
        "dtype": graph.dtype,
        "dtype_source": next(sources, None),
        "dtype_refusal": graph.dtype_refusal,
        "body": _body(Block([ir.DEVICE, ir.DTYPE, *piece.constants, *values], piece.ops, results)),
        "updates": [names[name] for name in piece.updates],
        "literals": literals,
        "outputs": structure.unflatten([places[id(leaf)] for leaf in leaves]),
        "exits": piece.exits if isinstance(outputs, dict) else [],
    }


def _body(block: Block, outer: OpContext = _PLAIN) -> dict[str, Any]:
    """Writes a block as a program. Each run of ops in a context other than `outer` is a region."""
    steps: list[tuple[Op, dict[str, Any] | None]] = []
    last_use = {variable: index for index, op in enumerate(block.ops) for variable in op.reads()}
    last_use.update(dict.fromkeys(ir.variables_in(block.outputs), len(block.ops)))
    end = 0
    for context, group in itertools.groupby(block.ops, lambda op: _context_of(op, outer)):
        ops = list(group)
        end += len(ops)
        if context == outer:
            steps += [(op, _function_region(op)) for op in ops]
        else:
            made = [result for op in ops for result in op.results]
            results = [result for result in made if last_use.get(result, -1) >= end]
            steps.append(_context_region(context, ops, set(made), results))

    regions = [region for _, region in steps if region is not None]
    # A Function may be given one tensor twice, so a variable can have two positions.
    indices = {each: index for index, each in enumerate(block.parameters, len(regions))}
    count = parameter_count = len(regions) + len(block.parameters)

    def refer(value: Any) -> Any:
        return ir.substitute(value, lambda x: _C.Value(indices[x]) if type(x) is Variable else x)

    region_numbers = itertools.count()
    records, result_shapes = [], []
    shapes: dict[tuple[Any, ...] | None, int] = {}  # The distinct ones, each with its number.
    for op, region in steps:
        args = refer(op.args)
        if region is not None:
            args = [_C.Value(next(region_numbers)), args]
        kwargs = {key: refer(value) for key, value in op.kwargs.items()}
        records.append(ProgramOp(op.name, tuple(args), kwargs, len(op.results)))
        indices.update(zip(op.results, itertools.count(count), strict=False))
        count += len(op.results)
        result_shapes += [shapes.setdefault(_shape_of(each), len(shapes)) for each in op.results]
    # The module runs these ops here anyway. Whoever loads the stage decides for themselves.
    reader = LoadContext(allow=[op.name for op, _ in steps])
    return {
        "program": _C.Program(parameter_count, records, refer(block.outputs), reader),
        "regions": regions,
        "scopes": [op.scope for op, _ in steps],
        "shapes": list(shapes),
        "results": result_shapes,
    }


def _shape_of(variable: Variable) -> tuple[Any, ...] | None:
    pattern = pattern_of(variable)
    return (pattern["dtype"], *pattern["shape"]) if pattern["kind"] == "tensor" else None


def _context_of(op: Op, outer: OpContext) -> OpContext:
    is_formula = bool(op.results) and op.results[0].formula is not None
    return outer if is_formula else op.context


def _context_region(
    context: OpContext, ops: Sequence[Op], made: set[Variable], results: list[Variable]
) -> tuple[Op, dict[str, Any]]:
    reads = list(dict.fromkeys(each for op in ops for each in op.reads() if each not in made))
    region = {
        "kind": "context",
        "no_grad": context.no_grad,
        "autocasts": [list(autocast) for autocast in context.autocasts],
        "body": _body(Block(reads, list(ops), results), context),
    }
    return Op("gw::call", [ir.DEVICE, *reads], results=results, scope=ops[0].scope), region


def _function_region(op: Op) -> dict[str, Any] | None:
    function = op.function
    if function is None:
        return None
    return {
        "kind": "function",
        "name": function.name,
        "forward": _body(function.forward, op.context),
        "backward": _body(function.backward),
        "output_count": len(op.results),
        "differentiable": function.differentiable,
        "dirty": function.dirty,
    }
