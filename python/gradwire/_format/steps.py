"""A step: what a `Record` holds when it travels. docs/format.md specifies it.

This needs no torch, so it serves both a loaded record and the listing of a message, in which the
program is a `ListedProgram` and each tensor a `Term`.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, NamedTuple

from gradwire import _C
from gradwire._format import outline
from gradwire._format.inspection.listings import Term, contents_of, walk
from gradwire._format.outline import NO_CALL, Outline, check_numbers
from gradwire.errors import FormatError

KIND = "record"
PHASES = FORWARD, BACKWARD, UPDATE = "forward", "backward", "update"
# The two ops that only a step has.
INPUT_OP, UPDATED_OP = "gw::input", "gw::updated"
PARAMETER, BUFFER, INPUT, STATE = "parameter", "buffer", "input", "state"
CONSTANT, DRAW, CHOICE = "constant", "draw", "choice"
ROLES = PARAMETER, BUFFER, INPUT, STATE, CONSTANT, DRAW, CHOICE
NONE = -1

_VERSION = 1
_MOST_DIMENSIONS = 1024


class Geometry(NamedTuple):
    dtype: str
    sizes: tuple[int, ...]
    strides: tuple[int, ...] | None
    """None for a sparse tensor."""
    device_type: str


class ValueRow(NamedTuple):
    geometry: int
    """NONE for a result that is no tensor."""
    memory: int
    """The first value in the same memory."""
    is_written: bool
    """Whether its op made it by writing to a tensor."""
    survives: bool
    """Whether its tensor was alive when the block ended."""


class Place(NamedTuple):
    phase: str
    call: int
    origin: int
    """For a backward op: the op that made its node, or the input whose gradient it accumulates."""
    line: int


class StepOp(NamedTuple):
    number: int
    name: str
    args: tuple[Any, ...]
    """Values are `Term`s here, and dtypes and devices are their names."""
    kwargs: dict[str, Any]
    operands: list[int]
    results: range


def values_in(nested: Any) -> list[int]:
    if isinstance(nested, Term):
        return [nested.details] if nested.kind == "value" else []
    if isinstance(nested, list | tuple):
        return [value for item in nested if type(item) is not int for value in values_in(item)]
    return []


@dataclass(eq=False, repr=False)
class Step:
    program: Any
    geometries: list[Geometry]
    values: list[ValueRow]
    places: list[Place]
    lines: list[tuple[str, int]]
    outline: Outline
    roles: dict[int, tuple[str, str | None]]
    """The role and the name of each input, draw and choice."""
    outputs: list[int]
    """The values that the model returned."""
    stored: dict[int, Any]
    """The tensor or number of each value that has a role, and with `has_values`, of each result."""
    has_values: bool
    uses_tf32: bool
    """Whether torch was allowed to multiply float32 matrices in a lower precision."""
    torch_version: str
    device: str | None = None
    dtype: str | None = None
    """In a replay, these two took the place of those that the program names."""

    @cached_property
    def ops(self) -> list[StepOp]:
        is_listed = not isinstance(self.program, _C.Program)
        listed = self.program if is_listed else _C.list_program(self.program.encoded, Term)
        if listed.parameter_count:
            raise ValueError("its program has parameters")
        ops, first = [], 0
        for number, (name, flags, count, terms) in enumerate(listed.ops):
            if flags & ~_C.OP_KEYWORDS:
                raise ValueError("an op has flags that no step has")
            args, kwargs = terms[0], terms[1] if flags else {}
            operands = values_in([*args, *kwargs.values()])
            ops.append(StepOp(number, name, args, kwargs, operands, range(first, first + count)))
            first += count
        return ops

    @cached_property
    def producers(self) -> list[StepOp]:
        """For each value, the op that made it."""
        return [op for op in self.ops for _ in op.results]

    def geometry_of(self, value: int) -> Geometry | None:
        index = self.values[value].geometry
        return None if index == NONE else self.geometries[index]

    def count_of(self, value: int) -> int:
        geometry = self.geometry_of(value)
        return 0 if geometry is None else math.prod(geometry.sizes)

    def role_of(self, value: int) -> str | None:
        return self.roles.get(value, (None, None))[0]

    def name_of(self, value: int) -> str | None:
        return self.roles.get(value, (None, None))[1]

    def line_of(self, op: StepOp) -> tuple[str, int] | None:
        index = self.places[op.number].line
        return None if index == NONE else self.lines[index]

    def path_of(self, call: int) -> str | None:
        return (
            None if call == NO_CALL else self.outline.modules[self.outline.calls[call].module].path
        )

    def to_payload(self) -> dict[str, Any]:
        payload = {field.name: getattr(self, field.name) for field in fields(self)}
        for name in "geometries", "values", "places":
            payload[name] = list(map(tuple, payload[name]))
        parts = self.outline.modules, self.outline.calls, self.outline.shapes
        payload["outline"] = [list(map(tuple, part)) for part in parts]
        return {"version": _VERSION, **payload}


def is_floating(step: Step, value: int) -> bool:
    geometry = step.geometry_of(value)
    return geometry is not None and ("float" in geometry.dtype or "complex" in geometry.dtype)


def _rows(rows: Any, *types: Any) -> list[Any]:
    if type(rows) is not list or not all(
        type(row) is tuple and len(row) == len(types) and all(map(isinstance, row, types))
        for row in rows
    ):
        raise ValueError("a table has the wrong fields")
    return rows


def _check(step: Step) -> None:
    count = sum(len(op.results) for op in step.ops)
    if len(step.values) != count or len(step.places) != len(step.ops):
        raise ValueError("its tables are about another program")
    for _, sizes, strides, _ in step.geometries:
        if len(sizes) > _MOST_DIMENSIONS or (strides is not None and len(strides) != len(sizes)):
            raise ValueError("a geometry has the wrong fields")
        check_numbers("a size or a stride", (*sizes, *(strides or ())), 0, 1 << 63)
    check_numbers("a geometry", (row.geometry for row in step.values), NONE, len(step.geometries))
    if not all(0 <= row.memory <= value for value, row in enumerate(step.values)):
        raise ValueError("a value lies in later memory")
    for number, (phase, _, origin, _) in enumerate(step.places):
        if phase not in PHASES or not NONE <= origin <= number:
            raise ValueError("an op has an unknown phase or origin")
    check_numbers("a call", (row.call for row in step.places), NO_CALL, len(step.outline.calls))
    check_numbers("a line", (row.line for row in step.places), NONE, len(step.lines))
    check_numbers("a value", (*step.roles, *step.stored, *step.outputs), 0, count)
    if any(role not in ROLES for role, _ in _rows([*step.roles.values()], str, str | None)):
        raise ValueError("a value has an unknown role")
    for op in step.ops:
        if op.name == INPUT_OP and (len(op.results) != 1 or op.results[0] not in step.roles):
            raise ValueError("an input has no role")
        if op.name == UPDATED_OP and (len(op.results), len(op.operands)) != (1, 2):
            raise ValueError(f"{UPDATED_OP} has the wrong arguments")
    if not step.roles.keys() <= step.stored.keys():
        raise ValueError("the values of an input are missing")


def from_payload(payload: Any) -> Step:
    """Checks all but the stored tensors."""
    try:
        if (version := payload["version"]) != _VERSION:
            raise FormatError(f"the record has version {version!r:.20}: it needs a newer gradwire")
        step = Step(**{field.name: payload[field.name] for field in fields(Step)})
        if isinstance(step.program, Term) and step.program.kind == "program":
            step.program = step.program.details
        elif not isinstance(step.program, _C.Program):
            raise ValueError("it has no program")
        parts = step.roles, step.stored, step.outputs, step.torch_version
        _rows([(*parts, step.has_values, step.uses_tf32)], dict, dict, list, str, bool, bool)
        _rows([(step.device, step.dtype)], str | None, str | None)
        geometries = _rows(step.geometries, str, tuple, tuple | None, str)
        step.geometries = list(map(Geometry._make, geometries))
        step.values = list(map(ValueRow._make, _rows(step.values, int, int, bool, bool)))
        step.places = list(map(Place._make, _rows(step.places, str, int, int, int)))
        step.lines = _rows(step.lines, str, int)
        step.outline = outline.from_tables(*_rows([(*payload["outline"],)], list, list, list)[0])
        _check(step)
    except (LookupError, TypeError, ValueError) as error:
        raise FormatError(f"malformed message: its record cannot be read: {error}") from error
    return step


def listed_in(obj: Any) -> Iterator[Step]:
    """The steps in the listing of a message's object."""
    for _, term in walk(obj):
        if term.kind == "object" and term.details.kind == KIND:
            yield from_payload(contents_of(term))
