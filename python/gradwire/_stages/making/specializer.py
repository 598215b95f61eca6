"""Finds the programs that a module runs in one mode, and checks each against the module itself."""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from gradwire._objects.randomness import restore_random_states
from gradwire._stages.making import functions, precision
from gradwire._stages.making.bench import Bench
from gradwire._stages.making.compare import Outcome, first_difference
from gradwire._stages.making.cuts import list_returns
from gradwire._stages.making.emit import pattern_of, variant_payload
from gradwire._stages.making.example import Corner, Place
from gradwire._stages.making.export import export
from gradwire._stages.making.functional_module import Mode
from gradwire._stages.making.graph import Graph
from gradwire._stages.making.lower import Lowering
from gradwire._stages.making.outputs import check_output
from gradwire._stages.making.partition import partition, settle_state
from gradwire._stages.making.trials import SECOND_CALL, Forward, Listener, Tensors, run_trial
from gradwire._stages.making.watch import USE_REMOTE, forbid_python_draws, watched, zeroing_padding
from gradwire._stages.variants import Variant, choose_variant
from gradwire.errors import GraphError

# Each combination of free sizes is tried at 1, so their number must stay small.
_MOST_FREE_SIZES = 6

MODE_NAMES = {True: "in train mode", False: "in eval mode", None: "in its present mode"}

# The ends of the errors of `Specializer._probe_grad_mode`.
_WITHOUT_GRAD = (
    "without grad mode {}, and a stage has one program for both. Branch on self.training, and not "
    f"on torch.is_grad_enabled() or requires_grad. {USE_REMOTE}"
)
_WITH_PADDING = (
    "in inference {}, because nn.TransformerEncoder then gives zeros at padded positions, and a "
    "stage does not. Mask those positions, or make the encoder with enable_nested_tensor=False"
)
_WHILE_FROZEN = (
    "while its weights are frozen {}, and a stage has one program for frozen and trainable "
    f"weights. Do not branch on requires_grad. {USE_REMOTE}"
)

# Given a state, this opens a context in which the module, or a program for it, can be called.
Subject = Callable[[Tensors], contextlib.AbstractContextManager[Forward]]


class Specializer:
    """Traces a module in one mode. It begins with a real run, which each program must match.

    With a corner, it does so for the example with those sizes at 1. The package's docstring
    explains corners.
    """

    general: Graph  # It assumes that no free size is 1.

    def __init__(self, bench: Bench, mode: Mode, corner: Corner = frozenset()) -> None:
        self._bench, self.mode = bench, mode
        self._example = bench.example.with_ones(corner) if corner else bench.example
        self._repeats = 1 if corner else 2
        # For each corner that the general program does not serve: its own, or why there is none.
        self.corners: dict[Corner, Graph | str] = {}
        # What the first real call did: the names of its torch calls, and the path of a module to
        # cut after, each time that one returned.
        self.calls: list[str] = []
        self.returns: list[str] = []
        self.outcome = self._observe(self._calling_module, self._repeats)

    def trace_general(self) -> None:
        bench = self._bench
        self.general = self._trace()
        program = self._program(self.general)
        bench.is_probing = True
        self._probe_grad_mode(program)
        # In the module's own dtype, autocast rounds nothing, so only a branch on it makes a
        # difference, or a block that takes its dtype from the caller. The usual dtype tells which.
        dtypes = bench.dtype, torch.get_autocast_dtype(bench.device.type)
        self.refuses_autocast = all(self._differs_under_autocast(program, each) for each in dtypes)
        bench.is_probing = False

    def _difference_now(self, program: Subject) -> str | None:
        """Where the module and a program differ, under this thread's present settings."""
        expected = self._observe(self._calling_module, repeats=1)
        return first_difference(self._observe(program, repeats=1), expected)

    def _probe_grad_mode(self, program: Subject) -> None:
        """Raises if the module and its program differ where gradients are not wanted.

        A trace has grad mode on and no frozen weight, and so holds only one side of a branch on
        those. Inference mode is tried first, since it shows a branch on grad mode too, but some
        modules cannot run in it.
        """

        def require_same(problem: str) -> None:
            if name := self._difference_now(program):
                where = f"{MODE_NAMES[self.mode]}, in {name}"
                raise GraphError(f"the module gives another result {problem.format(where)}")

        functional = self._bench.functional
        for without_grad in (torch.inference_mode, torch.no_grad):
            with without_grad(), contextlib.suppress(AssertionError, RuntimeError):
                require_same(_WITHOUT_GRAD)
                with zeroing_padding(functional.module) as has_encoder:
                    if has_encoder:
                        require_same(_WITH_PADDING)
                break
        if any(x.is_parameter and not x.tensor.requires_grad for x in functional.slots.values()):
            require_same(_WHILE_FROZEN)

    def _differs_under_autocast(self, program: Subject, dtype: torch.dtype) -> bool:
        """Whether the module and its program give different results under autocast to `dtype`.

        A trace has autocast off, and so holds only one side of a branch on that.
        """
        device_type = self._bench.device.type
        # `torch.autocast` refuses float32, but at its end it undoes what was set inside it.
        with torch.no_grad(), torch.autocast(device_type, enabled=False):
            torch.set_autocast_enabled(device_type, True)
            torch.set_autocast_dtype(device_type, dtype)
            with warnings.catch_warnings(action="ignore"), contextlib.suppress(Exception):
                return bool(self._difference_now(program))
        return False

    def all_corners(self) -> list[Corner]:
        """Every combination of the independent free sizes, smaller ones first."""
        places: dict[Any, set[Place]] = {}
        for place in sorted(self._example.free):
            if not isinstance(size := self.general.input_size(place), int):
                places.setdefault(size, set()).add(place)
        if len(places) > _MOST_FREE_SIZES:
            raise ValueError(
                f"the example has {len(places)} independent free sizes, and a stage can have "
                f"{_MOST_FREE_SIZES}: name fewer with free="
            )
        choices = (itertools.combinations(places.values(), n + 1) for n in range(len(places)))
        return [frozenset().union(*chosen) for chosen in itertools.chain(*choices)]

    def try_corner(self, corner: Corner, *, must_trace: bool = False) -> None:
        """Gives a corner its own program, or a refusal, if the general one does not serve it."""
        try:
            small = Specializer(self._bench, self.mode, corner)
            if (
                must_trace
                or any(other < corner for other in self.corners)
                or small.calls != self.calls
                or not small._is_served_by(self._program(self.general))
            ):
                self.corners[corner] = small._trace()
        except Exception as error:
            name = self._example.corner_name(corner)
            self.corners[corner] = f"the stage cannot run when {name}: {error}"

    def _is_served_by(self, program: Subject) -> bool:
        with contextlib.suppress(GraphError, RuntimeError, IndexError, ValueError):
            return first_difference(self._observe(program, repeats=1), self.outcome) is None
        return False

    def require_same(self, program: Subject) -> None:
        """Raises unless a program gives the results of the real run."""
        try:
            outcome = self._observe(program, self._repeats)
        except RuntimeError as error:
            raise GraphError(f"the traced program fails where the module runs: {error}") from error
        if (difference := first_difference(outcome, self.outcome)) is not None:
            cause = (
                "The module keeps state that a stage cannot. If it sets itself up from its first "
                "batch, run it once first; otherwise use a buffer of a fixed shape"
                if difference.endswith(SECOND_CALL)
                else "The module does something that tracing cannot see, such as a C++ Function, "
                f"saved-tensor hooks, seeding or changing requires_grad. {USE_REMOTE}"
            )
            raise GraphError(
                f"the traced program differs from the module {MODE_NAMES[self.mode]}, in "
                f"{difference}. {cause}"
            )

    def _observe(self, subject: Subject, repeats: int) -> Outcome:
        """Runs the module or a program on the example, from a fresh state."""

        def trial(listener: Listener) -> dict[str, Any]:
            inputs, state = self._bench.tensors(self._example)
            with subject(state) as call:
                restore_random_states(self._bench.random_states)
                return run_trial(call, inputs, state, repeats, listener)

        return Outcome(trial)

    @contextlib.contextmanager
    def _calling_module(self, state: Tensors) -> Iterator[Forward]:
        """The module itself as a `Subject`, with the checks that need a real run."""
        functional, numbers = self._bench.functional, itertools.count()

        def call(tensors: Sequence[torch.Tensor]) -> tuple[Any, Tensors]:
            args, kwargs = self._example.call_arguments(tensors)
            before = functional.plain_attributes()
            with watched() as watch:
                output = functional.call(args, kwargs)
            check_output(output)
            after = functional.plain_attributes()
            changed = [name for name, value in before.items() if after.get(name) != value]
            if next(numbers) and changed:  # The first call may fill caches.
                raise GraphError(
                    f"each call changes {', '.join(changed)}, which a stage would keep at one "
                    "value. Hold it in a buffer"
                )
            if not self.calls:
                self.calls, self.returns = watch.calls, list(returns)
            return output, functional.current_state(state)

        with functional.borrowed(state, self.mode), forbid_python_draws():
            returns = list_returns(functional, self._bench.cuts)
            yield call

    def _program(self, graph: Graph) -> Subject:
        """The whole graph as one variant, ready to run."""
        (piece,) = partition(graph, 1)
        pattern = self._example.pattern([pattern_of(variable) for variable in graph.inputs])
        names = {name: name for name in self._bench.functional.slots}
        variant = Variant(variant_payload(graph, piece, pattern, piece.outputs, names))

        def call(state: dict[str, Any], tensors: Sequence[torch.Tensor]) -> tuple[Any, Tensors]:
            _, inputs = choose_variant([variant], self._example.named_arguments(tensors))
            output, updates = variant.run(state, inputs)
            state.update(updates)
            return output, state

        return lambda state: contextlib.nullcontext(functools.partial(call, dict(state)))

    def _trace(self) -> Graph:
        graph = self._lower(self._bench.dtype)
        if precision.mentions_dtype(graph):
            graph.dtype_refusal = self._follow_dtype(graph)
        for op in graph.ops:
            functions.fold(op)
        settle_state(graph, self._bench.functional.slots)
        self.require_same(self._program(graph))
        return graph

    def _follow_dtype(self, graph: Graph) -> str | None:
        """Lets the program follow `.to(dtype)`, or says why it cannot.

        A trace with fixed sizes is much quicker, and serves unless fixing them changes the ops.
        """
        other = torch.float32 if graph.dtype == torch.float64 else torch.float64
        for fixed in (True, False) if self._example.free else (False,):
            try:
                refusal = precision.follow_dtype(graph, self._lower(other, fixed), fixed=fixed)
            except GraphError:
                refusal = f"the module cannot be traced in {other}"
            if refusal is None:
                break
        return refusal

    def _lower(self, dtype: torch.dtype, fixed: bool = False) -> Graph:
        example = self._example.fixed() if fixed else self._example
        exported = export(self._bench, self.mode, example, dtype)
        return Lowering(self._bench, example, dtype).run(exported)
