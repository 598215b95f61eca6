"""A step: a record that was loaded or replayed. Its backward ops give the values' gradients."""

from torch import Tensor

from gradwire._capture.modules.observations import is_finite
from gradwire._describe import network as roles
from gradwire._describe.analysis import enclosing
from gradwire._describe.network import Network, Value
from gradwire._describe.sources.arguments import read_op
from gradwire._format import steps
from gradwire._format.inspection.listings import Term
from gradwire._format.steps import BACKWARD, NONE, UPDATE, Step, StepOp

_ROLES = {steps.PARAMETER: roles.PARAMETER, steps.BUFFER: roles.BUFFER}
_ROLES[steps.CONSTANT] = roles.CONSTANT


class _Reader:
    def __init__(self, step: Step) -> None:
        self.network = Network("record")
        self.values: dict[int, Value] = {}
        self._step = step

    def tensor(self, index: int) -> Tensor | None:
        """Views are not stored, so one that has all of its base's elements shows those."""
        step = self._step
        while index not in step.stored and (operands := step.producers[index].operands):
            if step.count_of(operands[0]) != step.count_of(index) or operands[1:]:
                return None
            index = operands[0]
        found = step.stored.get(index) if step.has_values else None
        return found if isinstance(found, Tensor) else None

    def _new_value(self, index: int) -> Value:
        geometry = self._step.geometry_of(index)
        value = Value(None, None) if geometry is None else roles.value_with(geometry[:2])
        self.values[index] = value
        if self._step.places[self._step.producers[index].number].phase != BACKWARD:
            value.activation = self.tensor(index) if index in self._step.stored else None
        return value

    def value(self, index: int) -> Value:
        """One that no op has made so far is an input, or a gradient that the update reads."""
        if index not in self.values:
            value = self.network.add_value(self._new_value(index))
            value.role = _ROLES.get(self._step.role_of(index) or "", roles.INPUT)
            value.name = self._step.name_of(index)
        return self.values[index]

    def _resolve(self, term: Term) -> Value | None:
        return self.value(term.details) if term.kind == "value" else None

    def add_op(self, op: StepOp) -> None:
        found, _ = read_op(op.name, (op.args, op.kwargs), self._resolve)
        if op.name in (steps.UPDATED_OP, "aten::detach") and len(op.results) == 1 and op.operands:
            self.values[op.results[0]] = self.value(op.operands[-1])
            return
        found.outputs = [self._new_value(at) for at in op.results if self._step.geometry_of(at)]
        for value in found.outputs:
            value.line = self._step.line_of(op)
        found.call = self.network.call_at(self._step.places[op.number].call)
        self.network.add_op(found)

    def add_gradients(self) -> None:
        """A node reads the gradient of its op's result, and makes those of the op's operands."""
        step, read = self._step, set()
        for op, (phase, _, origin, _) in zip(step.ops, step.places, strict=True):
            if phase != BACKWARD or origin == NONE or op.name == steps.INPUT_OP:
                continue
            forward = step.ops[origin]
            for index in op.results if op.name != "aten::detach" else ():
                self._assign(index, [at for at in forward.operands if at not in read])
            for index in op.operands:
                made = step.places[step.producers[step.values[index].memory].number]
                is_gradient = made.phase == BACKWARD and made.origin not in (origin, NONE)
                if is_gradient and (unread := [at for at in forward.results if at not in read]):
                    read.update(self._assign(index, unread))

    def _assign(self, gradient: int, candidates: list[int]) -> list[int]:
        """Gives a gradient to the first of these values that has its shape, and returns that."""
        geometry = self._step.geometry_of(gradient)
        for index in candidates:
            value = self.values.get(index)
            fits = value and geometry and value.shape == list(geometry.sizes)
            if value and fits and "float" in (value.dtype or ""):
                value.gradient, value.requires_grad = self.tensor(gradient), True
                return [index]
        return []


def read_step(step: Step) -> Network:
    reader = _Reader(step)
    network = reader.network
    network.add_outline(step.outline)
    updated: list[int] = []
    for op, place in zip(step.ops, step.places, strict=True):
        if place.phase != BACKWARD and op.name != steps.INPUT_OP:
            reader.add_op(op)
            updated += op.results if place.phase == UPDATE else ()
    network.outputs += map(reader.value, step.outputs)
    reader.add_gradients()
    for call in {call for op in network.ops for call in enclosing(op.call) if step.has_values}:
        # The outline has only their shapes. Without those, the values themselves are found.
        call.inputs, call.outputs = [], []
    if updated and not all(is_finite(value.gradient) for value in network.values):
        # The update only passes on what is wrong with the gradients.
        for index in reader.values.keys() & set(updated):
            if reader.values[index].producer is not None:
                reader.values[index].activation = None
    if not step.has_values:
        network.notes.append("The record has no values. Describe its replay to see findings.")
    return network
