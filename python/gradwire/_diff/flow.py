"""How values flow through a step, and which of them are its results."""

import re
from typing import NamedTuple

from gradwire._describe.sources.arguments import short_name
from gradwire._format import steps
from gradwire._format.steps import (
    BACKWARD,
    FORWARD,
    NONE,
    UPDATE,
    Step,
    StepOp,
    is_floating,
    values_in,
)

OUTPUT, GRADIENT, WEIGHT, STATE, OTHER = "output", "gradient", "weight", "state", "result"

# If a result of one of these has as many elements as the operand, it has just those elements.
_COPYING = {
    *("_reshape_alias", "_to_copy", "_unsafe_view", "alias", "clone", "contiguous", "copy_"),
    *("detach", "detach_", "expand", "flatten", "lift_fresh", "reshape", "slice", "squeeze"),
    *("squeeze_", "t", "to", "unsqueeze", "unsqueeze_", "view"),
}
_IGNORING_FIRST = re.compile(r"new_\w+|\w+_like|zero_|fill_|copy_")
_OVER_LISTS = ("_foreach_", "_fused_ad", "_fused_sgd", "_amp_foreach")
_FROM_WEIGHTS, _FROM_DATA = 1, 2


class Result(NamedTuple):
    """A value that must be the same in two runs that compute the same function."""

    value: int
    kind: str
    owner: int
    """The input that it is the gradient or the new value of, or that it belongs to; or NONE."""


class Flow:
    def __init__(self, step: Step) -> None:
        self.step = step
        self.sources: list[int] = []
        """For each value: itself, or the value of which it is only a view, a copy or a cast."""
        self.transposed: set[int] = set()
        """The values that have their source's elements in another order."""
        self.parents: list[list[int]] = []
        """For each value, the sources of those that it was computed from."""
        self.owners: list[int] = []
        """For each gradient and each value of the update: its weight, if it has just one."""
        self.depends: list[int] = []
        self._weights = {step.name_of(v): v for v in step.roles if self._is_weight(v)}
        for op in step.ops:
            name = short_name(op.name)
            lists = [values_in(item) for item in op.args if type(item) is list]
            for at, value in enumerate(op.results):
                self._add(op, name, value, self._operands(op, name, at, lists))
        self.results = self._find_results()
        self.read_whole = {self.sources[result.value] for result in self.results}
        """The results, and the values that an op reads other than to make a view of them."""
        for value in self._computed():
            if step.values[value].memory == value or step.values[value].is_written:
                self.read_whole.update(self.parents[value])

    def _is_weight(self, value: int) -> bool:
        return self.step.role_of(value) == steps.PARAMETER

    def _operands(self, op: StepOp, name: str, at: int, lists: list[list[int]]) -> list[int]:
        if self.step.role_of(op.results[at]) == steps.DRAW or name == "_amp_update_scale_":
            return []
        if name == "native_dropout":
            return [*op.operands, op.results[-1]][: 2 - at]
        if name.startswith(_OVER_LISTS) and lists and lists[0]:
            # Each result comes from the same position in each list.
            singles = values_in([i for i in (*op.args, *op.kwargs.values()) if type(i) is not list])
            return [each[at % len(each)] for each in lists if each] + singles
        return op.operands[1:] if _IGNORING_FIRST.fullmatch(name) else op.operands

    def _add(self, op: StepOp, name: str, value: int, operands: list[int]) -> None:
        step = self.step
        is_literal = name == "lift_fresh" and operands and step.role_of(operands[0]) == "constant"
        is_copy = not is_literal and name in _COPYING and self._has_elements_of(value, operands)
        if is_copy and name == "t":
            # Weights and their gradients are transposed all the time, and are large.
            is_activation = self.stream_of(operands[0]) == (FORWARD, True)
            is_copy = not (is_activation and self.phase_of(value) == FORWARD)
        elif is_copy and operands[0] in self.transposed:
            is_copy = not name.endswith(("view", "reshape"))
        self.sources.append(self.sources[operands[0]] if is_copy else value)
        if is_copy and (name == "t" or operands[0] in self.transposed):
            self.transposed.add(value)
        parents = [] if is_literal else [self.sources[i] if i < value else i for i in operands]
        self.parents.append(parents)
        depends = 0
        if op.name == steps.INPUT_OP and step.role_of(value) != steps.CONSTANT:
            depends = _FROM_WEIGHTS if self._is_weight(value) else _FROM_DATA
        for parent in parents:
            depends |= self.depends[parent] if parent < value else 0
        self.depends.append(depends)
        self.owners.append(self._owner(op, value, [each for each in operands if each < value]))

    def _has_elements_of(self, value: int, operands: list[int]) -> bool:
        step = self.step
        ours, theirs = step.geometry_of(value), operands and step.geometry_of(operands[0])
        if not (ours and theirs) or step.count_of(value) != step.count_of(operands[0]):
            return False
        both_floating = is_floating(step, value) and is_floating(step, operands[0])
        return both_floating or ours.dtype == theirs.dtype

    def _owner(self, op: StepOp, value: int, operands: list[int]) -> int:
        step = self.step
        phase, _, origin, _ = step.places[op.number]
        memory = step.values[value].memory
        if step.role_of(memory) in (steps.PARAMETER, steps.BUFFER):
            return memory
        if op.name == steps.INPUT_OP:
            # An optimizer's state is named after its weight.
            return self._weights.get((step.name_of(value) or "?").rpartition(".")[0], NONE)
        if phase == BACKWARD and origin != NONE and step.ops[origin].name == steps.INPUT_OP:
            return step.ops[origin].results[0]
        owners = {self.owners[each] for each in operands} - {NONE}
        return owners.pop() if phase == UPDATE and len(owners) == 1 else NONE

    def op_of(self, value: int) -> StepOp:
        return self.step.producers[value]

    def place_of(self, value: int) -> steps.Place:
        return self.step.places[self.step.producers[value].number]

    def phase_of(self, value: int) -> str:
        return self.place_of(value).phase

    def is_forward(self, value: int) -> bool:
        return self.phase_of(value) == FORWARD or self.is_given(value)

    def has_backward(self, value: int) -> bool:
        """Whether the node of the op that made this value ran any op."""
        number = self.op_of(self.sources[value]).number
        return any(place.origin == number for place in self.step.places)

    def is_given(self, value: int) -> bool:
        """Whether it is an input or a random draw."""
        return self.step.role_of(value) not in (None, steps.CHOICE)

    def stream_of(self, value: int) -> tuple[str, bool]:
        """Its phase, and whether it is an activation, a gradient or a part of the update.

        Other values, such as masks and recomputed activations, only feed those. Runs often make
        them in different ways without harm.
        """
        phase, _, origin, _ = self.place_of(value)
        if self.is_given(value):
            return steps.INPUT, False
        if phase == FORWARD:
            return phase, self.depends[value] == _FROM_WEIGHTS | _FROM_DATA
        return phase, phase == UPDATE or origin != NONE

    def module_of(self, value: int) -> str | None:
        step, owner = self.step, self.owners[value]
        is_about_weight = self.phase_of(value) != FORWARD or self.is_given(value)
        if owner != NONE and is_about_weight and step.role_of(owner) != steps.INPUT:
            name = step.name_of(owner)
            return None if name is None else name.rpartition(".")[0]
        return step.path_of(self.place_of(value).call)

    def _find_results(self) -> list[Result]:
        step = self.step
        found = {value: Result(value, OUTPUT, NONE) for value in step.outputs}
        gradients: dict[int, int] = {}
        writes: dict[int, list[int]] = {}
        for value, row in enumerate(step.values):
            if row.is_written:
                is_whole = step.count_of(value) == step.count_of(row.memory)
                earlier = [] if is_whole else writes.get(row.memory, [])
                earlier.append(value)
                writes[row.memory] = earlier
            owner = self.owners[value]
            if self.phase_of(value) == BACKWARD and owner not in (NONE, row.memory):
                gradients[owner] = value
        found |= {value: Result(value, GRADIENT, owner) for owner, value in gradients.items()}
        for memory, values in writes.items():
            if step.role_of(memory) in (steps.PARAMETER, steps.BUFFER):
                found |= {value: Result(value, WEIGHT, memory) for value in values}
        covered = {self.sources[value] for value in found}
        of_gradients = {step.values[value].memory for value in gradients.values()}
        for value in self._other_results(writes, of_gradients):
            if self.sources[value] not in covered and step.geometry_of(value):
                covered.add(self.sources[value])
                kind = STATE if self.phase_of(value) == UPDATE else OTHER
                found[value] = Result(value, kind, self.owners[value] if kind == STATE else NONE)
        # A block may only draw numbers, or only make a view.
        tensors = [value for value in range(len(step.values)) if step.geometry_of(value)]
        return sorted(found.values()) or [Result(value, OTHER, NONE) for value in tensors[-1:]]

    def _other_results(self, writes: dict[int, list[int]], of_gradients: set[int]) -> list[int]:
        """Losses, what the update and `autograd.grad` leave behind, and whatever no op reads.

        `of_gradients` has the values whose memory holds a gradient. A gradient may be a slice or a
        transpose of such a value, which outlives the step only for that reason.
        """
        step = self.step
        read = {self.sources[each] for value in self._computed() for each in self.parents[value]}
        found = []
        for op, following in zip(step.ops, step.places[1:], strict=False):
            if op.name == "aten::ones_like" and following.phase == BACKWARD:
                found += op.operands
        surviving = {row.memory for row in step.values if row.survives} - of_gradients
        for memory in surviving | {*step.roles}:
            for value in writes.get(memory, [memory]):
                is_kept = self.phase_of(value) != FORWARD or value != memory in step.roles
                if is_kept and self.depends[value] and not self.is_given(value):
                    found.append(value)
        for value in self._computed():
            is_first = value == self.op_of(value).results[0]
            is_final = writes.get(step.values[value].memory, [value])[-1] <= value
            phase, is_main = self.stream_of(value)
            counts = {UPDATE: self.depends[value], BACKWARD: is_main and not of_gradients}
            if value not in read and is_first and is_final and self.parents[value]:
                found += [value] if counts.get(phase, True) else []
        return found

    def _computed(self) -> list[int]:
        """The tensors that are neither inputs nor copies."""
        step = self.step
        own = (value for value, source in enumerate(self.sources) if value == source)
        return [value for value in own if step.geometry_of(value) and not self.is_given(value)]

    def module_outputs(self) -> dict[tuple[str | None, int], list[int]]:
        """By a module's path and the number of its call: what it computed for other modules."""
        step, calls = self.step, self.step.outline.calls
        found: dict[tuple[str | None, int], list[int]] = {}
        for value in self._computed():
            phase, user, _, _ = self.place_of(value)
            for parent in self.parents[value] if phase == FORWARD else ():
                call, inner = self.place_of(parent).call, user
                while inner > call:
                    inner = calls[inner].parent
                if inner != call and self.stream_of(parent) == (FORWARD, True):
                    found.setdefault((step.path_of(call), calls[call].number), []).append(parent)
        return found

    def scaled_values(self) -> dict[int, int]:
        """The loss and the gradients that a `GradScaler` has scaled, each with its scale."""
        step, scaled = self.step, dict[int, int]()
        if not any(op.name.startswith("aten::_amp_") for op in step.ops):
            return scaled
        for result in self.results:
            loss = self.sources[result.value]
            if self.op_of(loss).name == "aten::mul.Tensor" and result.kind == OTHER:
                scale = self.parents[loss][-1]
                if step.count_of(scale) == 1 and not self.stream_of(scale)[1]:
                    scaled[loss] = scaled[result.value] = scale
        scales = set(scaled.values())
        for value, parents in enumerate(self.parents):
            if self.phase_of(value) == BACKWARD and self.sources[value] not in scales:
                found = (each if each in scales else scaled.get(each) for each in parents)
                if (scale_value := next((s for s in found if s is not None), None)) is not None:
                    scaled[value] = scale_value
        return scaled
