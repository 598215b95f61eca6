"""Makes stages: traces each mode, cuts the programs, and checks the result against the module."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from gradwire._objects.randomness import random_states, restore_random_states
from gradwire._replay.ops import is_allowed
from gradwire._stages.making.assemble import Assembly, TracedMode
from gradwire._stages.making.compare import first_difference
from gradwire._stages.making.cuts import Cuts, check_cuts, cuts_in_run, parse_cuts
from gradwire._stages.making.example import make_example
from gradwire._stages.making.functional_module import FunctionalModule, Mode, SlotKind
from gradwire._stages.making.graph import Graph, Op
from gradwire._stages.making.partition import place_exits
from gradwire._stages.making.progress import Progress
from gradwire._stages.making.specializer import MODE_NAMES, ReferenceRun, Specializer
from gradwire._stages.making.trials import Forward, Tensors
from gradwire._stages.making.watch import USE_REMOTE
from gradwire._stages.module import Stage
from gradwire.errors import GraphError

_lock = threading.RLock()  # torch.export keeps its state in globals.

_NO_SUCH_MODE = (
    "the module computes something else now than in train mode or in eval mode, which are all that "
    "its stage could tell apart. Call its train() or eval() first, or give a Keras layer training="
)


def build_stages(
    module: torch.nn.Module, args: Any, kwargs: Mapping[str, Any], after: Sequence[str], free: Any
) -> list[Stage]:
    with _lock, _neutral_settings():
        functional = FunctionalModule(module)
        forward = getattr(module, "call", None) if functional.keras.layers else None
        example = functools.partial(make_example, forward or module.forward, args, kwargs)
        asked, cuts = example(free), parse_cuts(functional, after)
        size = sum(slot.tensor.numel() * slot.tensor.itemsize for slot in functional.slots.values())
        title = f"{'splitting' if cuts else 'making a stage of'} {type(module).__name__}"
        with contextlib.closing(Progress(title, size)) as progress:
            builder = _Builder(Specializer(functional, asked, cuts), cuts, progress)
            builder.run_module()
            try:
                stages, cautions = builder.build()
            except GraphError as error:
                if asked.free and "free=()" not in str(error):
                    fixed = Specializer(functional, example(()), cuts)
                    if _Builder(fixed, cuts, progress).succeeds():
                        reason = str(error).removesuffix(f". {USE_REMOTE}")
                        error.args = (f"{reason}. It works with free=(), which fixes every size",)
                raise
    for caution in cautions:
        warnings.warn(caution, stacklevel=3)
    return stages


class _Builder:
    """Takes the quick steps first, for every mode, so that a refusal comes early."""

    def __init__(self, specializer: Specializer, cuts: Cuts, progress: Progress) -> None:
        self._specializer = specializer
        self._functional = specializer.functional
        self._cuts = cuts
        self._progress = progress
        self._flags: dict[Mode, dict[str, bool]] = {}
        self._runs: dict[Mode, ReferenceRun] = {}
        self._present: Mode = None  # The mode that computes what a call of the module does now.

    def succeeds(self) -> bool:
        try:
            self.run_module()
            self.build()
        except Exception:
            return False
        return True

    def run_module(self) -> None:
        functional = self._functional
        flags = self._flags = {mode: functional.training_flags(mode) for mode in (True, False)}
        self._progress.expect(len(flags) * (3 if self._cuts else 2))
        for mode in flags:
            self._runs[mode] = self._run(mode)
        now = functional.training_flags(None)
        if functional.keras.is_block:
            # Keras has no mode. A plain call is usually as with training=False, but need not be.
            now = dict.fromkeys(now, True) | {"": False}
            candidates = [False, True]
        else:
            candidates = [mode for mode in (True, False) if flags[mode] == now]
            if candidates and functional.is_as_after_train(candidates[0]):
                self._present = candidates[0]
                return
        self._progress.expect(1)
        run = self._run(None)
        self._present = next((mode for mode in candidates if _alike(run, self._runs[mode])), None)
        if self._present is None:
            if now in flags.values():
                raise GraphError(_NO_SUCH_MODE)
            flags[None], self._runs[None] = now, run
            self._progress.expect(2 if self._cuts else 1)

    def _run(self, mode: Mode) -> ReferenceRun:
        with self._progress.step(f"running it {MODE_NAMES[mode]}"):
            run = self._specializer.run_example(mode)
        runs = [*self._runs.values(), run]
        check_cuts(self._cuts, [cuts_in_run(self._cuts, each.modules) for each in runs])
        return run

    def build(self) -> tuple[list[Stage], list[str]]:
        """The stages, and what to warn of."""
        specializer, progress = self._specializer, self._progress
        found: dict[Mode, TracedMode] = {}
        for mode, run in self._runs.items():
            with progress.step(f"tracing it {MODE_NAMES[mode]}"):
                found[mode] = TracedMode(self._flags[mode], specializer.trace_general(mode, run))
            progress.expect(len(specializer.corners_of(found[mode].programs.general)))
        self._refuse_early(found)
        for mode, each in found.items():
            for corner in specializer.corners_of(each.programs.general):
                with progress.step(f"checking it {MODE_NAMES[mode]} at sizes of 1"):
                    specializer.try_corner(mode, each.programs, corner)
        if self._cuts:
            _align_corners(specializer, found)
        assembly, parts = self._assemble(found)
        for mode, each in found.items() if self._cuts else ():
            with progress.step(f"checking the stages {MODE_NAMES[mode]}"):
                if _keeps_draw_order(each.programs.general, parts):
                    _check_chain(specializer, assembly, mode, each)
        stages = assembly.stages(self._functional.copy_state(), self._flags[self._present])
        # A stage tells that mode from eval mode by the flags of its submodules.
        is_mixed_block = self._present is None and self._functional.keras.is_block
        if is_mixed_block and not all(list(stage.children()) for stage in stages):
            raise GraphError(_NO_SUCH_MODE)
        return stages, list(self._cautions(assembly, found))

    def _refuse_early(self, found: dict[Mode, TracedMode]) -> None:
        """Assembles the general programs alone, since the corners may take as long again."""
        generals = [each.programs.general for each in found.values()]
        updates = [graph.updates for graph in generals]
        self._assemble(found)
        for graph, before in zip(generals, updates, strict=True):
            graph.updates = before  # A corner may yet read what was dropped as unread.

    def _assemble(self, found: dict[Mode, TracedMode]) -> tuple[Assembly, dict[Op, int]]:
        graphs = [graph for mode in found.values() for graph in mode.graphs()]
        check_cuts(self._cuts, [list(graph.cuts) for graph in graphs])
        _settle_updates(self._functional, graphs)
        parts = {op: part for graph in graphs for op, part in place_exits(graph).items()}
        return Assembly(self._specializer, list(found.values()), parts), parts

    def _cautions(self, assembly: Assembly, found: dict[Mode, TracedMode]) -> Iterator[str]:
        if tied := assembly.tied():
            listed = ", ".join(" = ".join(self._functional.slots[slot].names) for slot in tied)
            yield (
                f"tied across a cut: {listed}. These stages share one tensor, but stages saved to "
                "separate files each get a copy, which must be frozen or untied"
            )
        graphs = [graph for mode in found.values() for graph in mode.graphs()]
        if unlisted := sorted({name for graph in graphs for name in _unlisted(graph.ops)}):
            yield f"to load this stage, a process needs these ops, and allow={unlisted}"


def _alike(first: ReferenceRun, second: ReferenceRun) -> bool:
    return first.calls == second.calls and first_difference(first.outcome, second.outcome) is None


def _unlisted(ops: list[Op]) -> Iterator[str]:
    """The names of the ops that `load` refuses unless they are in `allow=`."""
    for op in ops:
        if op.function is not None:
            yield from _unlisted([*op.function.forward.ops, *op.function.backward.ops])
        elif not is_allowed(op.name):
            yield op.name


@contextlib.contextmanager
def _neutral_settings() -> Iterator[None]:
    """Keeps the caller's grad mode and autocast out of the trace, and restores the generators."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    with contextlib.ExitStack() as settings:
        settings.callback(restore_random_states, random_states())
        settings.enter_context(torch.inference_mode(False))
        settings.enter_context(torch.enable_grad())
        for device_type in {"cpu", accelerator.type if accelerator else "cpu"}:
            settings.enter_context(torch.autocast(device_type, enabled=False))
        yield


def _align_corners(specializer: Specializer, found: dict[Mode, TracedMode]) -> None:
    """Gives every mode a program for each corner for which any mode has one.

    Stages may run in different modes, and each must take what the one before it returns.
    """
    special = {
        corner
        for each in found.values()
        for corner, graph in each.programs.corners.items()
        if isinstance(graph, Graph)
    }
    for mode, each in found.items():
        for corner in specializer.corners_of(each.programs.general):
            if corner in special and corner not in each.programs.corners:
                each.programs.corners[corner] = specializer.trace_corner(mode, corner)


def _settle_updates(functional: FunctionalModule, graphs: list[Graph]) -> None:
    """Drops updates of attributes that are never read, and refuses updates that change a shape.

    weight_norm, for one, stores its weight in an attribute on each call, which is no state. State
    that is read must keep its shape, because the programs hold that as constants.
    """
    read = {graph.state.get(each) for graph in graphs for op in graph.ops for each in op.reads()}
    for graph in graphs:
        graph.updates = {
            name: value
            for name, value in graph.updates.items()
            if name in read or functional.slots[name].kind is not SlotKind.ATTRIBUTE
        }
        for name, value in graph.updates.items():
            shape = functional.slots[name].tensor.shape
            if name in read and value.shape != shape:
                raise GraphError(
                    f"the forward changes the shape of {name} from {list(shape)} to "
                    f"{list(value.shape or ())}, and a stage's state has fixed shapes. Pass it as "
                    "an argument and return it, or fix the sizes with free=()"
                )


def _keeps_draw_order(graph: Graph, parts: dict[Op, int]) -> bool:
    """Whether random ops still run in the model's order, so that results can be compared."""
    order = [parts[op] for op in graph.ops if op.random]
    return order == sorted(order)


def _check_chain(
    specializer: Specializer, assembly: Assembly, mode: Mode, found: TracedMode
) -> None:
    """Compares the finished stages, run one after another, with the real run."""

    def make_call(state: dict[str, torch.Tensor]) -> Forward:
        stages = assembly.stages(state, found.training)

        def call(tensors: Sequence[torch.Tensor]) -> tuple[Any, Tensors]:
            value = stages[0](**specializer.example.named_arguments(tensors))
            for stage in stages[1:]:
                value = stage(value)
            buffers = {name: each for stage in stages for name, each in stage.named_buffers()}
            return value, {name: each for name, each in buffers.items() if name in state}

        return call

    outcome = specializer.observe(make_call, specializer.example, repeats=2)
    specializer.require_same(outcome, found.programs.run, mode)
