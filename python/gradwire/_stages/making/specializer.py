"""Finds the programs that a module runs, and checks each against the module itself."""

import contextlib
import dataclasses
import itertools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from gradwire._objects.randomness import random_states, restore_random_states
from gradwire._stages.making import functions, precision
from gradwire._stages.making.compare import Outcome, first_difference
from gradwire._stages.making.cuts import Cuts, counting_calls
from gradwire._stages.making.emit import pattern_of, variant_payload
from gradwire._stages.making.example import Example, Place
from gradwire._stages.making.export import export
from gradwire._stages.making.functional_module import FunctionalModule, Mode, SlotKind
from gradwire._stages.making.graph import Graph
from gradwire._stages.making.lower import Lowered, Lowering
from gradwire._stages.making.outputs import check_output
from gradwire._stages.making.partition import Flow, drop_unused, partition
from gradwire._stages.making.trials import SECOND_CALL, Forward, Listener, Tensors, run_trial
from gradwire._stages.making.watch import USE_REMOTE, forbid_python_draws, watched
from gradwire._stages.variants import Variant, choose_variant
from gradwire._torch.export import without_memory
from gradwire.errors import GraphError

# Each combination of free sizes is tried at 1, so their number must stay small.
_MOST_FREE_SIZES = 6

MODE_NAMES = {True: "in train mode", False: "in eval mode", None: "in its present mode"}

Corner = frozenset[Place]  # The free sizes that are 1.


@dataclasses.dataclass
class ReferenceRun:
    """A real run of the module: what it produced, and the names of the torch calls it made."""

    outcome: Outcome
    calls: list[str]
    modules: list[str]  # The paths of the modules to cut after, each time that one returned.


@dataclasses.dataclass
class ModePrograms:
    """One mode's programs. torch.export's general program assumes that no free size is 1."""

    run: ReferenceRun
    general: Graph
    # For each corner that the general program does not serve: its own, or why there is none.
    corners: dict[Corner, Graph | str]


class Specializer:
    """Traces a module for each mode and corner. See the package's docstring for corners."""

    def __init__(self, functional: FunctionalModule, example: Example, cuts: Cuts) -> None:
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
        self._unfreezes = True
        self._fills_zeros = False
        self.refuses_autocast = False
        self._random_states = random_states()

    def run_example(self, mode: Mode) -> ReferenceRun:
        try:
            return self._first_run(mode)
        except Exception as error:
            if self.example.doubled and not isinstance(error, GraphError):
                error.add_note(
                    f"The example was doubled in {', '.join(self.example.doubled)}, since a free "
                    "size cannot be traced at 1. Give a larger one, or name the sizes with free= "
                    "(free=() for none)"
                )
            raise

    def trace_general(self, mode: Mode, run: ReferenceRun) -> ModePrograms:
        graph = self._trace(mode, self.example, run, repeats=2)
        # A weight that starts at zero, as a gate's or an adapter's does, would hide its branch.
        self._fills_zeros = True
        variant = self._variant(graph, self.example)
        self._require_same_without_grad(mode, variant)
        # In the module's own dtype, autocast rounds nothing, so only a branch on it makes a
        # difference, or a block that takes its dtype from the caller. The usual dtype tells which.
        dtypes = self._dtype, torch.get_autocast_dtype(self._device.type)
        self.refuses_autocast |= all(self._differs_under_autocast(mode, variant, x) for x in dtypes)
        self._fills_zeros = False
        return ModePrograms(run, graph, {})

    def _require_same_without_grad(self, mode: Mode, variant: Variant) -> None:
        """Raises if the module and its program give different results without grad mode.

        A trace has grad mode on, and so holds only one side of a branch on that. Inference mode is
        tried first, since it shows a branch on either setting, but some modules cannot run in it.
        """
        for without_grad in (torch.inference_mode, torch.no_grad):
            with without_grad(), contextlib.suppress(AssertionError, RuntimeError):
                expected = self._run_module(mode, self.example, repeats=1).outcome
                if name := first_difference(self._run_variant(variant, self.example, 1), expected):
                    raise GraphError(
                        f"the module gives another result without grad mode {MODE_NAMES[mode]}, in "
                        f"{name}, and a stage has one program for both. Branch on self.training, "
                        f"and not on torch.is_grad_enabled() or requires_grad. {USE_REMOTE}"
                    )
                return

    def _differs_under_autocast(self, mode: Mode, variant: Variant, dtype: torch.dtype) -> bool:
        """Whether the module and its program give different results under autocast to `dtype`.

        A trace has autocast off, and so holds only one side of a branch on that.
        """
        device_type = self._device.type
        # `torch.autocast` refuses float32, but at its end it undoes what was set inside it.
        with torch.no_grad(), torch.autocast(device_type, enabled=False):
            torch.set_autocast_enabled(device_type, True)
            torch.set_autocast_dtype(device_type, dtype)
            with warnings.catch_warnings(action="ignore"), contextlib.suppress(Exception):
                expected = self._run_module(mode, self.example, repeats=1).outcome
                return bool(first_difference(self._run_variant(variant, self.example, 1), expected))
        return False

    def try_corner(self, mode: Mode, programs: ModePrograms, corner: Corner) -> None:
        """Gives a corner its own program, or a refusal, if the general one does not serve it."""
        example = self.example.with_ones(corner)
        try:
            small = self._run_module(mode, example, repeats=1)
        except Exception as error:
            programs.corners[corner] = self._refusal(corner, error)
            return
        if (
            any(other < corner for other in programs.corners)
            or small.calls != programs.run.calls
            or not self._serves(self._variant(programs.general, self.example), example, small)
        ):
            programs.corners[corner] = self.trace_corner(mode, corner, small)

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

    def trace_corner(
        self, mode: Mode, corner: Corner, run: ReferenceRun | None = None
    ) -> Graph | str:
        """The corner's own program, or the reason why it has none."""
        example = self.example.with_ones(corner)
        try:
            return self._trace(mode, example, run or self._run_module(mode, example, 1), repeats=1)
        except Exception as error:
            return self._refusal(corner, error)

    def corner_name(self, corner: Corner) -> str:
        return " and ".join(f"{self.example.size_name(place)} is 1" for place in sorted(corner))

    def observe(
        self,
        make_call: Callable[[dict[str, torch.Tensor]], Forward],
        example: Example,
        repeats: int,
    ) -> Outcome:
        """The outcome of what `make_call` makes of a fresh state."""

        def trial(listener: Listener) -> dict[str, Any]:
            state = self.state()
            return self._run(make_call(state), example, state, repeats, listener)

        return Outcome(trial)

    def _run(
        self, call: Forward, example: Example, state: Tensors, repeats: int, listener: Listener
    ) -> dict[str, Any]:
        restore_random_states(self._random_states)
        return run_trial(call, self._inputs(example), state, repeats, listener)

    def _inputs(self, example: Example) -> dict[str, torch.Tensor]:
        return {
            name: self._unfreeze(tensor.clone())
            for name, tensor in zip(example.names, example.tensors, strict=True)
        }

    def state(self, *, values: bool = True) -> dict[str, torch.Tensor]:
        state = self.functional.copy_state(values=values)
        for name, slot in self.functional.slots.items():
            if slot.kind is SlotKind.PARAMETER:
                weight = self._unfreeze(state[name]).detach()
                if self._fills_zeros and weight.is_floating_point() and not weight.any():
                    weight.fill_(0.125)
        return state

    def require_same(self, actual: Outcome, run: ReferenceRun, mode: Mode) -> None:
        difference = first_difference(actual, run.outcome)
        if difference is not None:
            cause = (
                "The module keeps state that a stage cannot. If it sets itself up from its first "
                "batch, run it once first; otherwise use a buffer of a fixed shape"
                if difference.endswith(SECOND_CALL)
                else "The module does something that tracing cannot see, such as a C++ Function, "
                f"saved-tensor hooks, seeding or changing requires_grad. {USE_REMOTE}"
            )
            raise GraphError(
                f"the traced program differs from the module {MODE_NAMES[mode]}, in {difference}. "
                + cause
            )

    def _unfreeze(self, tensor: torch.Tensor) -> torch.Tensor:
        """Unfreezes a tensor, unless the module has turned out not to run so."""
        if self._unfreezes and (tensor.is_floating_point() or tensor.is_complex()):
            tensor.requires_grad_()
        return tensor

    def _refusal(self, corner: Corner, error: Exception) -> str:
        return f"the stage cannot run when {self.corner_name(corner)}: {error}"

    def _first_run(self, mode: Mode) -> ReferenceRun:
        try:
            return self._run_module(mode, self.example, repeats=2)
        except RuntimeError:
            # Try again with frozen tensors left frozen: the forward may write to one in place.
            if not self._unfreezes:
                raise
        self._unfreezes = False
        return self._run_module(mode, self.example, repeats=2)

    def _run_module(self, mode: Mode, example: Example, repeats: int) -> ReferenceRun:
        functional = self.functional
        made: list[tuple[list[str], list[str]]] = []

        def trial(listener: Listener) -> dict[str, Any]:
            state = self.state()
            made.clear()

            def call(tensors: Sequence[torch.Tensor]) -> tuple[Any, Tensors]:
                args, kwargs = example.call_arguments(tensors)
                before = functional.plain_attributes()
                with counting_calls(functional, self._cuts) as modules, watched() as watch:
                    output = functional.call(args, kwargs)
                check_output(output)
                after = functional.plain_attributes()
                changed = [name for name, value in before.items() if after.get(name) != value]
                if made and changed:  # The first call may fill caches.
                    raise GraphError(
                        f"each call changes {', '.join(changed)}, which a stage would keep at one "
                        "value. Hold it in a buffer"
                    )
                made.append((watch.calls, modules))
                return output, functional.current_state(state)

            with functional.borrowed(state, mode), forbid_python_draws():
                return self._run(call, example, state, repeats, listener)

        return ReferenceRun(Outcome(trial), *made[0])

    def _trace(self, mode: Mode, example: Example, run: ReferenceRun, repeats: int) -> Graph:
        lowered = self._lower(mode, example, self._dtype)
        graph = lowered.graph
        if precision.mentions_dtype(lowered):
            graph.dtype_refusal = self._follow_dtype(mode, example, lowered)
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

    def _follow_dtype(self, mode: Mode, example: Example, lowered: Lowered) -> str | None:
        """Lets the program follow `.to(dtype)`, or says why it cannot.

        A trace with fixed sizes is much quicker, and serves unless fixing them changes the ops.
        """
        other = precision.other_dtype(self._dtype)
        for attempt in [example.fixed(), example] if example.free else [example]:
            try:
                second = self._lower(mode, attempt, other)
                refusal = precision.follow_dtype(lowered, second, fixed=attempt is not example)
            except GraphError:
                refusal = f"the module cannot be traced in {other}"
            if refusal is None:
                break
        return refusal

    def _lower(self, mode: Mode, example: Example, dtype: torch.dtype) -> Lowered:
        is_own = dtype == self._dtype
        no_memory = contextlib.nullcontext() if is_own else without_memory()
        addresses: set[int] = set()

        def stand_in(tensor: torch.Tensor) -> torch.Tensor:
            # Export reads no values, and would mistake shared memory for a tie.
            wanted = dtype if tensor.dtype == self._dtype else tensor.dtype
            if tensor.layout != torch.strided or tensor.is_quantized:
                empty = torch.empty_like(tensor, dtype=wanted)
            elif is_own and tensor.data_ptr() not in addresses:
                addresses.add(tensor.data_ptr())
                empty = tensor.detach()
            else:
                sizes, strides, device = tensor.shape, tensor.stride(), tensor.device
                with no_memory:
                    empty = torch.empty_strided(sizes, strides, dtype=wanted, device=device)
            if isinstance(tensor, torch.nn.Parameter):
                return torch.nn.Parameter(empty, tensor.requires_grad)
            return empty.requires_grad_(tensor.requires_grad)

        inputs = [stand_in(tensor) for tensor in self._inputs(example).values()]
        state = {name: stand_in(tensor) for name, tensor in self.state(values=False).items()}
        # Of a trace in another dtype, only the ops' arguments are used.
        exported = export(self.functional, mode, example, inputs, state, marks_modules=is_own)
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
        def make_call(state: dict[str, torch.Tensor]) -> Forward:
            current = dict(state)

            def call(tensors: Sequence[torch.Tensor]) -> tuple[Any, Mapping[str, torch.Tensor]]:
                _, inputs = choose_variant([variant], example.named_arguments(tensors))
                output, updates = variant.run(current, inputs)
                current.update(updates)
                return output, current

            return call

        return self.observe(make_call, example, repeats)

    def _serves(self, variant: Variant, example: Example, run: ReferenceRun) -> bool:
        """Whether a variant gives the real run's results on this example."""
        try:
            return first_difference(self._run_variant(variant, example, 1), run.outcome) is None
        except (GraphError, RuntimeError, IndexError, ValueError):
            return False
