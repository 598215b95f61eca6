"""Finds the programs that a module runs, and checks each against the module itself."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from gradwire._objects.randomness import random_states, restore_random_states
from gradwire._stages.making import functions, precision
from gradwire._stages.making.compare import (
    SECOND_CALL,
    Forward,
    Outcome,
    Tensors,
    first_difference,
    observe,
)
from gradwire._stages.making.emit import pattern_of, variant_payload
from gradwire._stages.making.example import Example, Place
from gradwire._stages.making.export import export
from gradwire._stages.making.functional_module import FunctionalModule, Mode, SlotKind
from gradwire._stages.making.graph import Graph
from gradwire._stages.making.lower import Lowered, Lowering
from gradwire._stages.making.partition import Flow, drop_unused, partition
from gradwire._stages.making.watch import USE_REMOTE, forbid_python_draws, watched
from gradwire._stages.variants import Variant, choose_variant
from gradwire.errors import GraphError

# Each combination of free sizes is tried at 1, so their number must stay small.
_MOST_FREE_SIZES = 6

Corner = frozenset[Place]  # The free sizes that are 1.


@dataclasses.dataclass
class ReferenceRun:
    """A real run of the module: what it produced, and the names of the torch calls it made."""

    outcome: Outcome
    calls: list[str]


@dataclasses.dataclass
class ModePrograms:
    """One mode's programs. torch.export's general program assumes that no free size is 1."""

    run: ReferenceRun
    general: Graph
    # For each corner that the general program does not serve: its own, or why there is none.
    corners: dict[Corner, Graph | str]


class Specializer:
    """Traces a module for each mode and corner. See the package's docstring for corners."""

    def __init__(
        self,
        functional: FunctionalModule,
        example: Example,
        cuts: dict[tuple[str, int | None], str],
    ) -> None:
        self.functional = functional
        self.example = example
        self._cuts = cuts
        tensors = [*(slot.tensor for slot in functional.slots.values()), *example.tensors]
        floating = [tensor for tensor in tensors if tensor.is_floating_point()]
        reference = (floating or tensors or [torch.empty(0)])[0]
        self._dtype = reference.dtype if floating else torch.get_default_dtype()
        self._device = reference.device
        if any(tensor.is_meta for tensor in tensors):
            raise GraphError("a stage is checked on real values, and meta tensors have none")
        # A stage can be unfrozen later, so it is made as if everything needed a gradient.
        self._thawed = True
        self._random_states = random_states()

    def find(self, mode: Mode) -> ModePrograms:
        """The general program for a mode, and one for each corner where that does not serve."""
        try:
            run = self._first_run(mode)
        except Exception as error:
            if self.example.doubled and not isinstance(error, GraphError):
                error.add_note(
                    f"The example was doubled in {', '.join(self.example.doubled)}, since a free "
                    "size cannot be traced at 1. Give a larger one, or name the sizes with free="
                )
            raise
        general = self._trace(mode, self.example, run, repeats=2)
        programs = ModePrograms(run, general, {})
        variant = self._variant(general, self.example)
        for corner in self.corners_of(general):
            example = self.example.with_ones(corner)
            try:
                small = self._run_module(mode, example, repeats=1)
            except Exception as error:
                programs.corners[corner] = self._refusal(corner, error)
                continue
            beyond_another = any(other < corner for other in programs.corners)
            if (
                beyond_another
                or small.calls != run.calls
                or not self._serves(variant, example, small)
            ):
                programs.corners[corner] = self.trace_corner(mode, corner)
        return programs

    def corners_of(self, graph: Graph) -> list[Corner]:
        """Every combination of the independent free sizes, smaller ones first."""
        places: dict[Any, set[Place]] = {}
        for index, dimension in sorted(self.example.free):
            size = (graph.inputs[index].shape or ())[dimension]
            if not isinstance(size, int):
                places.setdefault(size, set()).add((index, dimension))
        if len(places) > _MOST_FREE_SIZES:
            raise ValueError(
                f"the example has {len(places)} independent free sizes, and a stage can have "
                f"{_MOST_FREE_SIZES}: name fewer with free="
            )
        return [
            frozenset().union(*chosen)
            for count in range(1, len(places) + 1)
            for chosen in itertools.combinations(places.values(), count)
        ]

    def trace_corner(self, mode: Mode, corner: Corner) -> Graph | str:
        """The corner's own program, or the reason why it has none."""
        example = self.example.with_ones(corner)
        try:
            return self._trace(mode, example, self._run_module(mode, example, 1), repeats=1)
        except Exception as error:
            return self._refusal(corner, error)

    def corner_name(self, corner: Corner) -> str:
        return " and ".join(f"{self.example.size_name(place)} is 1" for place in sorted(corner))

    def observe(self, call: Forward, example: Example, state: Tensors, repeats: int) -> Outcome:
        restore_random_states(self._random_states)
        return observe(call, self._inputs(example), state, repeats)

    def _inputs(self, example: Example) -> dict[str, torch.Tensor]:
        return {
            name: self._thaw(tensor.clone())
            for name, tensor in zip(example.names, example.tensors, strict=True)
        }

    def state(self) -> dict[str, torch.Tensor]:
        state = self.functional.copy_state()
        for name, slot in self.functional.slots.items():
            if slot.kind is SlotKind.PARAMETER:
                self._thaw(state[name])
        return state

    def require_same(self, actual: Outcome, run: ReferenceRun, mode: Mode) -> None:
        difference = first_difference(actual, run.outcome)
        if difference is not None:
            described = {True: "in train mode", False: "in eval mode", None: "in its present mode"}
            cause = (
                "The module keeps state that a stage cannot. If it sets itself up from its first "
                "batch, run it once first; otherwise use a buffer of a fixed shape"
                if difference.endswith(SECOND_CALL)
                else "The module does something that tracing cannot see, such as a C++ Function, "
                f"saved-tensor hooks, seeding or changing requires_grad. {USE_REMOTE}"
            )
            raise GraphError(
                f"the traced program differs from the module {described[mode]}, in {difference}. "
                + cause
            )

    def _thaw(self, tensor: torch.Tensor) -> torch.Tensor:
        """Unfreezes a tensor, unless the module has turned out not to run so."""
        if self._thawed and (tensor.is_floating_point() or tensor.is_complex()):
            tensor.requires_grad_()
        return tensor

    def _refusal(self, corner: Corner, error: Exception) -> str:
        return f"the stage cannot run when {self.corner_name(corner)}: {error}"

    def _first_run(self, mode: Mode) -> ReferenceRun:
        try:
            return self._run_module(mode, self.example, repeats=2)
        except RuntimeError:
            # Try again with frozen tensors left frozen: the forward may write to one in place.
            if not self._thawed:
                raise
        self._thawed = False
        return self._run_module(mode, self.example, repeats=2)

    def _run_module(self, mode: Mode, example: Example, repeats: int) -> ReferenceRun:
        functional, state = self.functional, self.state()
        calls: list[list[str]] = []

        def call(tensors: Sequence[torch.Tensor]) -> tuple[Any, Tensors]:
            args, kwargs = example.call_arguments(tensors)
            before = functional.plain_attributes()
            with watched() as watch:
                output = functional.call(args, kwargs)
            after = functional.plain_attributes()
            changed = [name for name, value in before.items() if after.get(name) != value]
            if calls and changed:  # The first call may fill caches.
                raise GraphError(
                    f"each call changes {', '.join(changed)}, which a stage would keep at one "
                    "value. Hold it in a buffer"
                )
            calls.append(watch.calls)
            return output, functional.current_state(state)

        with functional.borrowed(state, mode), forbid_python_draws():
            return ReferenceRun(self.observe(call, example, state, repeats), calls[0])

    def _trace(self, mode: Mode, example: Example, run: ReferenceRun, repeats: int) -> Graph:
        lowered = self._lower(mode, example, self._dtype)
        graph = lowered.graph
        if precision.mentions_dtype(lowered):
            other = precision.other_dtype(self._dtype)
            try:
                precision.follow_dtype(lowered, self._lower(mode, example, other))
            except GraphError:
                graph.dtype_refusal = f"the module cannot be traced in {other}"
        for op, call in lowered.calls.items():
            functions.fold(op, call)
        self._settle_state(graph)
        variant = self._variant(graph, example)
        try:
            outcome = self._run_variant(variant, example, repeats)
        except RuntimeError as error:
            raise GraphError(f"the traced program fails where the module runs: {error}") from error
        self.require_same(outcome, run, mode)
        return graph

    def _lower(self, mode: Mode, example: Example, dtype: torch.dtype) -> Lowered:
        def stand_in(tensor: torch.Tensor) -> torch.Tensor:
            # Export reads no values, and would mistake shared memory for a tie.
            empty = torch.empty_like(tensor, dtype=dtype if tensor.dtype == self._dtype else None)
            if isinstance(tensor, torch.nn.Parameter):
                return torch.nn.Parameter(empty, tensor.requires_grad)
            return empty.requires_grad_(tensor.requires_grad)

        inputs = [stand_in(tensor) for tensor in self._inputs(example).values()]
        state = {name: stand_in(tensor) for name, tensor in self.state().items()}
        exported = export(self.functional, mode, example, inputs, state)
        return Lowering(self.functional, example, self._cuts, dtype, self._device).run(exported)

    def _settle_state(self, graph: Graph) -> None:
        """Drops unused ops, and refuses a graph whose state a stage could not keep."""
        slots = self.functional.slots
        drop_unused(
            graph, {name for name, slot in slots.items() if slot.kind is SlotKind.PARAMETER}
        )
        flow = Flow(graph)
        for op in graph.ops:
            for variable in op.reads():
                if variable.formula is not None and flow.writers.get(flow.memory.find(variable)):
                    raise GraphError(
                        f"{op.scope or 'the forward'} changes a tensor that is neither a "
                        "parameter nor a buffer. Register it as a buffer"
                    )
                slot = slots.get(graph.state.get(variable, ""))
                if slot and slot.kind is SlotKind.ATTRIBUTE and slot.tensor.requires_grad:
                    raise GraphError(
                        f"{graph.state[variable]} requires grad but is not a parameter. "
                        "Register it as one, or detach it"
                    )

    def _variant(self, graph: Graph, example: Example) -> Variant:
        """The whole graph as one variant."""
        (piece,) = partition(graph, dict.fromkeys(graph.ops, 0), 1)
        inputs = example.pattern([pattern_of(variable) for variable in graph.inputs])
        names = {name: name for name in self.functional.slots}
        return Variant(variant_payload(graph, piece, inputs, piece.outputs, names))

    def _run_variant(self, variant: Variant, example: Example, repeats: int) -> Outcome:
        state = self.state()
        current = dict(state)

        def call(tensors: Sequence[torch.Tensor]) -> tuple[Any, Mapping[str, torch.Tensor]]:
            _, inputs = choose_variant([variant], example.named_arguments(tensors))
            output, updates = variant.run(current, inputs)
            current.update(updates)
            return output, current

        return self.observe(call, example, state, repeats)

    def _serves(self, variant: Variant, example: Example, run: ReferenceRun) -> bool:
        """Whether a variant gives the real run's results on this example."""
        try:
            return first_difference(self._run_variant(variant, example, 1), run.outcome) is None
        except (GraphError, RuntimeError, IndexError, ValueError):
            return False
