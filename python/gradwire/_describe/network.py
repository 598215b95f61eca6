"""The parts of a description: values flow between ops, and ops belong to calls of modules."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from gradwire._capture.modules.observations import Line
from gradwire._describe.statistics import Statistics, statistics_of
from gradwire._format.inspection.listings import as_json
from gradwire._format.outline import NO_CALL, Outline

INPUT, PARAMETER, BUFFER = "input", "parameter", "buffer"
CONSTANT, ACTIVATION, VALUE, LOSS = "constant", "activation", "value", "loss"

# The result of one of these on a weight still counts as that weight.
REARRANGING = {"_to_copy", "expand", "permute", "t", "transpose", "unsqueeze", "view"}
# These compute nothing, so the views play them down.
MINOR = REARRANGING | {
    *("_unsafe_view", "alias", "clone", "contiguous", "detach", "lift_fresh", "reshape"),
    *("select", "slice", "squeeze"),
}


@dataclass(eq=False)
class Value:
    """A tensor at one moment. An in-place op makes a new value."""

    shape: list[Any] | None
    """Integers. In a stage, a size that may change is a formula, as text."""
    dtype: str | None
    role: str = ACTIVATION
    name: str | None = None
    requires_grad: bool | None = None
    index: int | None = None
    """None for a module's input or output that is not known to be one of the graph's values."""
    producer: Op | None = field(default=None, repr=False)
    activation: Tensor | None = field(default=None, repr=False)
    gradient: Tensor | None = field(default=None, repr=False)
    line: Line | None = field(default=None, repr=False)
    """Where it was computed, or for an input, first used. It is known if values were kept."""
    is_mask: bool = field(default=False, repr=False)
    """Whether its infinities are meant. The search for findings sets it."""

    @cached_property
    def count(self) -> int | None:
        if self.shape is None or any(type(size) is not int for size in self.shape):
            return None
        return min(int(math.prod(self.shape)), 1 << 63)

    @cached_property
    def bytes(self) -> int | None:
        dtype = vars(torch).get(self.dtype or "")
        if self.count is None or not isinstance(dtype, torch.dtype):
            return None
        return self.count * dtype.itemsize

    @cached_property
    def activation_statistics(self) -> Statistics | None:
        return statistics_of(self.activation)

    @cached_property
    def gradient_statistics(self) -> Statistics | None:
        return statistics_of(self.gradient)

    @property
    def is_spoiled(self) -> bool:
        """Whether it has a NaN, or an infinity that is not meant."""
        found = self.activation_statistics
        return found is not None and bool(found.nans or (found.infinities and not self.is_mask))


@dataclass(eq=False, slots=True)
class Op:
    name: str
    """The ATen op, without its namespace and overload, or a custom node's name."""
    call: Call | None = field(repr=False)
    inputs: list[Value]
    outputs: list[Value]
    settings: dict[str, Any]
    node: str | None = None
    """The name of its grad_fn."""
    saved_bytes: int | None = None
    """What it keeps for backward, apart from weights and from what an earlier op keeps."""
    watched: bool = True
    """Whether modules were being recorded. If so, a `call` of None means outside all of them."""
    index: int = 0
    flops: int | None = None
    """Of its forward."""
    dead_units: int | None = None
    """For a rectifier. The search for findings sets it."""

    @property
    def label(self) -> str:
        place = f" in {module_phrase(self.call.label)}" if self.call else ""
        return f"{self.name} (op {self.index}){place}"

    @property
    def parameters(self) -> list[Value]:
        return [value for value in self.inputs if value.role == PARAMETER]


@dataclass(eq=False)
class Call:
    """One call of one module."""

    path: str
    class_name: str | None
    number: int
    """1 for the module's first call."""
    parent: Call | None = field(repr=False)
    settings: dict[str, Any]
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    inferred: bool = False
    """The call was not recorded, but guessed from an op's use of this module's parameters."""
    index: int = 0
    depth: int = 0
    reused: bool = False
    start: int | None = None
    end: int | None = None
    """`start` is the index of its first op, and `end` is one more than that of its last."""
    ops: list[Op] = field(default_factory=list, repr=False)
    """Its own ops, and those of the calls inside it."""
    contents: list[Call | Op] = field(default_factory=list, repr=False)
    parameters: list[Value] = field(default_factory=list, repr=False)
    """Those that it used, or the calls inside it."""
    saved_bytes: int | None = None
    flops: int | None = None
    cut_bytes: int | None = None
    """What would be sent if the model were cut after it."""

    @property
    def name(self) -> str:
        """As `split` takes it."""
        return f"{self.path}#{self.number}" if self.reused else self.path

    @property
    def label(self) -> str:
        return self.name if self.path else f"(model){self.name}"

    @property
    def is_layer(self) -> bool:
        return not any(isinstance(item, Call) for item in self.contents)

    @property
    def parameter_count(self) -> int:
        return count_of(self.parameters)

    @property
    def trainable_count(self) -> int:
        return count_of(value for value in self.parameters if value.requires_grad)


@dataclass
class Network:
    source: str
    values: list[Value] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    """Each after those that it depends on."""
    calls: list[Call] = field(default_factory=list)
    """Each after its parent."""
    outputs: list[Value] = field(default_factory=list)
    """What the model returned, or the tensors that were asked about."""
    contents: list[Call | Op] = field(default_factory=list)
    """What lies in no call."""
    notes: list[str] = field(default_factory=list)
    """What this source cannot tell."""
    modules: dict[str, tuple[str, dict[str, Any]]] = field(default_factory=dict)
    """The class and settings, by path, of modules whose calls may be inferred."""
    results: dict[object, Value] = field(default_factory=dict)
    """A result of each live autograd node that it describes, by one of `origins.keys_of`."""

    def add_value(self, value: Value) -> Value:
        value.index = len(self.values)
        self.values.append(value)
        return value

    def add_op(self, op: Op) -> None:
        op.index = len(self.ops)
        self.ops.append(op)
        for value in op.outputs:
            value.producer = op
            self.add_value(value)

    def add_call(self, call: Call) -> Call:
        call.index = len(self.calls)
        call.depth = 0 if call.parent is None else call.parent.depth + 1
        self.calls.append(call)
        return call

    def add_outline(self, outline: Outline) -> None:
        """Its calls become the first of this network's."""
        settings = [as_json(module.settings) for module in outline.modules]
        for row in outline.calls:
            module = outline.modules[row.module]
            parent = None if row.parent == NO_CALL else self.calls[row.parent]
            call = Call(module.path, module.class_name, row.number, parent, settings[row.module])
            call.inputs = [value_with(outline.shapes[shape]) for shape in row.inputs]
            call.outputs = [value_with(outline.shapes[shape]) for shape in row.outputs]
            self.add_call(call)

    def call_at(self, index: int) -> Call | None:
        return None if index == NO_CALL else self.calls[index]


def module_phrase(path: str) -> str:
    """In a sentence, a path such as "3" would read as a number."""
    return f"module {path}" if path[:1].isdigit() else path


def count_of(values: Iterable[Value]) -> int:
    return sum(value.count or 0 for value in values)


def known_sum(amounts: Iterable[int | None]) -> int | None:
    """The sum of the amounts that are known, or None if none is."""
    known = [amount for amount in amounts if amount is not None]
    return sum(known) if known else None


def value_with(shape: tuple[str, Any], role: str = ACTIVATION) -> Value:
    dtype, sizes = shape
    return Value(None if sizes is None else list(sizes), dtype, role)
