"""The form in which a traced program is edited, between torch.export and the op record."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch


@dataclasses.dataclass(eq=False)
class Variable:
    """A tensor, if it has a shape; otherwise a number or a setting."""

    dtype: torch.dtype | None = None
    shape: tuple[Any, ...] | None = None  # Integers and sympy expressions.
    size: Any = None  # A symbolic number's expression.
    formula: Op | None = None  # How to compute it wherever it is needed, in place of passing it.
    # Names to give it at a cut, each with the number of the first stage in which it applies.
    labels: list[tuple[int, str]] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class OpContext:
    """The `no_grad` and autocast blocks that an op ran in."""

    no_grad: bool = False
    # Device type (None for the stage's own), dtype and whether enabled; the innermost is last.
    autocasts: tuple[tuple[str | None, torch.dtype, bool], ...] = ()


@dataclasses.dataclass(eq=False)
class Op:
    name: str
    args: Sequence[Any]
    kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)
    results: list[Variable] = dataclasses.field(default_factory=list)
    context: OpContext = OpContext()
    scope: str = ""  # The path of the module that ran it.
    part: int = 0  # How many cuts lie before it.
    writes: list[Variable] = dataclasses.field(default_factory=list)
    views: list[Variable] = dataclasses.field(default_factory=list)  # What results may alias.
    random: bool = False
    function: Function | None = None

    def reads(self) -> Iterator[Variable]:
        return variables_in([self.args, list(self.kwargs.values())])


@dataclasses.dataclass
class Block:
    """A program on its own: `ops` read only `parameters` and each other's results."""

    parameters: list[Variable] = dataclasses.field(default_factory=list)
    ops: list[Op] = dataclasses.field(default_factory=list)
    outputs: list[Any] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Function:
    """One call of a custom autograd.Function; see the format's "function" region.

    The trace fills in `differentiable` and `dirty`, whose positions count tensors only. Lowering
    gathers the two blocks, and `functions.fold` makes them self-contained.
    """

    name: str
    forward: Block = dataclasses.field(default_factory=Block)
    backward: Block = dataclasses.field(default_factory=Block)
    differentiable: list[int] = dataclasses.field(default_factory=list)
    dirty: dict[int, int] = dataclasses.field(default_factory=dict)


# The stage's device and dtype at the time of the call.
DEVICE = Variable()
DTYPE = Variable()


@dataclasses.dataclass(eq=False)
class Graph:
    """The whole model in one mode, for one family of input shapes."""

    dtype: torch.dtype
    inputs: list[Variable] = dataclasses.field(default_factory=list)
    state: dict[Variable, str] = dataclasses.field(default_factory=dict)
    constants: dict[Variable, torch.Tensor] = dataclasses.field(default_factory=dict)
    guards: list[Op] = dataclasses.field(default_factory=list)
    ops: list[Op] = dataclasses.field(default_factory=list)
    outputs: Any = None  # What the model returns, with variables for tensors.
    updates: dict[str, Variable] = dataclasses.field(default_factory=dict)
    cuts: dict[str, list[Variable]] = dataclasses.field(default_factory=dict)  # In order.
    dtype_refusal: str | None = None
    # As traced, with the ops in Functions and those for constants. `precision` compares them.
    every_op: list[Op] = dataclasses.field(default_factory=list)

    def input_size(self, place: tuple[int, int]) -> Any:
        """The size, fixed or symbolic, of one dimension of one input."""
        return (self.inputs[place[0]].shape or ())[place[1]]

    def input_sizes(self, places: Iterable[tuple[int, int]]) -> frozenset[Any]:
        return frozenset(map(self.input_size, places))


# An op's arguments nest only in lists and tuples. `_objects.walking` does not serve here: it would
# enter a Variable, which is a dataclass, and would keep fx's immutable lists as they are.
def leaves_in(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from leaves_in(item)
    else:
        yield value


def variables_in(value: Any) -> Iterator[Variable]:
    return (leaf for leaf in leaves_in(value) if isinstance(leaf, Variable))


def substitute(value: Any, replace: Callable[[Any], Any]) -> Any:
    """Applies `replace` to each item of nested lists."""
    if isinstance(value, list | tuple):
        return [substitute(item, replace) for item in value]
    return replace(value)


def computed(name: str, *args: Any, **attributes: Any) -> Variable:
    """A variable whose formula is one op."""
    variable = Variable(**attributes)
    variable.formula = Op(name, args, results=[variable])
    return variable


def close(
    given: Sequence[Variable], ops: Sequence[Op], outputs: Sequence[Any]
) -> tuple[list[Op], list[Variable]]:
    """Makes `ops` self-contained. Returns them, and the variables to pass in beside `given`.

    A variable with a formula is computed where it is first needed. A size is read from any tensor
    at hand that has it, so that a cut hands on no more than it must.
    """
    known: set[Variable] = set()
    sources: dict[Any, tuple[Variable, int]] = {}
    closed: list[Op] = []
    missing: list[Variable] = []

    def learn(variable: Variable) -> None:
        known.add(variable)
        for dimension, size in enumerate(variable.shape or ()):
            sources.setdefault(size, (variable, dimension))

    def provide(variable: Variable) -> None:
        if variable in known:
            return
        formula = variable.formula
        if formula is not None and variable.size is not None and variable.size in sources:
            formula = Op("aten::sym_size.int", sources[variable.size], results=[variable])
        if formula is None or (
            formula.name.startswith("aten::sym_") and formula.args[0] not in known
        ):
            missing.append(variable)
        else:
            for operand in formula.reads():
                provide(operand)
            closed.append(formula)
        learn(variable)

    for variable in given:
        learn(variable)
    made = {result for op in ops for result in op.results}
    for variable in [*(read for op in ops for read in op.reads()), *variables_in(outputs)]:
        if variable.formula is None and variable not in made:
            provide(variable)
    for op in ops:
        for variable in op.reads():
            provide(variable)
        closed.append(op)
        for result in op.results:
            learn(result)
    for variable in variables_in(outputs):
        provide(variable)
    return closed, missing
