"""Symbolic sizes: their arithmetic as ops, and the conditions that a trace assumed of them."""

import functools
from collections.abc import Iterable
from typing import Any

import sympy

from gradwire._stages.making.graph import Op, Variable, computed
from gradwire._torch.export import ARITHMETIC
from gradwire.errors import GraphError


class Sizes:
    """Gives the symbols of one trace names that the user knows, such as `x.shape[0]`."""

    def __init__(self) -> None:
        self._names: dict[sympy.Symbol, sympy.Symbol] = {}
        self._declared: dict[tuple[int, int], sympy.Symbol] = {}
        self._variables: dict[Any, Variable] = {}

    def declare(
        self, symbol: Any, name: str, tensor: Variable, dimension: int, example_size: int
    ) -> None:
        """Names the symbol of one free size of an input, unless it is fixed or named already.

        If two inputs have the same size at the same index in the example, as tokens and their mask
        do, both get one name. The inputs' pattern then requires them to be equal in each call. This
        keeps the number of corners small, which doubles with each independent size.
        """
        if not isinstance(symbol, sympy.Symbol) or symbol in self._names:
            return
        if (dimension, example_size) not in self._declared:
            size = sympy.Symbol(name, integer=True, positive=True)
            self._declared[dimension, example_size] = size
            self._variables[size] = computed("aten::sym_size.int", tensor, dimension, size=size)
        self._names[symbol] = self._declared[dimension, example_size]

    def rename(self, expression: Any) -> Any:
        """An int for a fixed size, otherwise an expression in the declared names."""
        expression = sympy.sympify(expression).xreplace(self._names)
        return int(expression) if expression.is_Integer else expression

    def guards(self, conditions: Iterable[Any], inputs: list[Variable]) -> list[Op]:
        """Ops that fail unless the sizes are like those that the trace assumed.

        The inputs' pattern checks fixed sizes and plain symbols, so only expressions are checked
        here. A size of 0 is refused, because no trace covers it. An input's first label names it.
        """
        checks = {
            f"{size} > 0": computed("gw::greater", self._variables[size], 0)
            for size in self._declared.values()
        }
        for condition in map(self.rename, conditions):
            if condition is not sympy.true:
                checks[_text(condition)] = self._compute(condition)
        for tensor in inputs:
            for dimension, size in enumerate(tensor.shape or ()):
                if not isinstance(size, int | sympy.Symbol):
                    actual = computed("aten::sym_size.int", tensor, dimension)
                    text = f"{tensor.labels[0][1]}.shape[{dimension}] == {size}"
                    checks[text] = computed("gw::equal", actual, self._compute(size))
        return [
            Op("gw::require", [check, f"the stage was traced for sizes where {text}"])
            for text, check in checks.items()
        ]

    def _compute(self, expression: Any) -> Any:
        if expression in (sympy.true, sympy.false):
            return bool(expression)
        if expression.is_Number:
            return int(expression) if expression.is_Integer else float(expression)
        if expression not in self._variables:
            if (name := ARITHMETIC.get(type(expression).__name__)) is None:
                raise GraphError(
                    f"the module's program depends on {expression}, which a stage cannot check. "
                    "Name fewer sizes in free="
                )
            first, *others = map(self._compute, expression.args)
            start = first if others else computed(name, first)
            combine = functools.partial(computed, name)  # An op takes at most two operands.
            self._variables[expression] = functools.reduce(combine, others, start)
        return self._variables[expression]


def _text(condition: Any) -> str:
    if isinstance(condition, sympy.Eq | sympy.Ne):  # sympy prints these as calls.
        return f"{condition.lhs} {condition.rel_op} {condition.rhs}"
    return str(condition)
