"""Makes stages: traces each mode, cuts the programs, and checks the result against the module."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from gradwire import _torch
from gradwire._format.inspection.text import some_of
from gradwire._objects.randomness import random_states, restore_random_states
from gradwire._replay.ops import is_allowed
from gradwire._stages.making.assemble import Assembly
from gradwire._stages.making.bench import Bench
from gradwire._stages.making.compare import first_difference
from gradwire._stages.making.cuts import check_cuts, cuts_in_run
from gradwire._stages.making.example import make_example
from gradwire._stages.making.functional_module import FunctionalModule, Mode
from gradwire._stages.making.graph import Graph, Op
from gradwire._stages.making.progress import Progress
from gradwire._stages.making.specializer import MODE_NAMES, Specializer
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
    # The caller's grad mode and autocast must not get into the trace.
    with _lock, _torch.building_graph(), contextlib.ExitStack() as undo:
        undo.callback(restore_random_states, random_states())
        functional = FunctionalModule(module)
        forward = getattr(module, "call", None) if functional.keras.layers else None
        example = functools.partial(make_example, forward or module.forward, args, kwargs)
        bench = Bench(functional, example(free), after)
        size = sum(slot.tensor.numel() * slot.tensor.itemsize for slot in functional.slots.values())
        title = f"{'splitting' if bench.cuts else 'making a stage of'} {type(module).__name__}"
        with Progress(title, size) as progress:
            builder = _Builder(bench, progress)
            try:
                stages, cautions = builder.build()
            except GraphError as error:
                if bench.example.free and "free=()" not in str(error):
                    with contextlib.suppress(Exception):  # The advice is only for when it works.
                        _Builder(Bench(functional, example(()), after), progress).build()
                        reason = str(error).removesuffix(f". {USE_REMOTE}")
                        error.args = (f"{reason}. It works with free=(), which fixes every size",)
                raise
    for caution in cautions:
        warnings.warn(caution, stacklevel=3)
    return stages


class _Builder:
    """Runs the module in every mode before it traces any, so that a refusal comes early."""

    def __init__(self, bench: Bench, progress: Progress) -> None:
        self._bench, self._progress = bench, progress
        self._modes: list[Specializer] = []
        progress.total += 2
        for mode in bench.flags:
            self._modes.append(self._run(mode))
        self._present = self._find_present_mode()

    def _find_present_mode(self) -> Mode:
        """The mode that computes what a call of the module does now. It may be a third one."""
        functional, flags = self._bench.functional, self._bench.flags
        now = functional.training_flags(None)
        if functional.keras.is_block:
            # Keras has no mode. A plain call is usually as with training=False, but need not be.
            now = dict.fromkeys(now, True) | {"": False}
            candidates = self._modes[::-1]
        else:
            candidates = [each for each in self._modes if flags[each.mode] == now]
            if candidates and functional.is_as_after_train(bool(candidates[0].mode)):
                return candidates[0].mode
        self._progress.total += 1
        present = self._run(None)
        for each in candidates:
            if present.calls == each.calls and not first_difference(present.outcome, each.outcome):
                return each.mode
        if now in flags.values():
            raise GraphError(_NO_SUCH_MODE)
        flags[None] = now
        self._modes.append(present)
        return None

    def _run(self, mode: Mode) -> Specializer:
        bench = self._bench
        self._progress.begin(f"running it {MODE_NAMES[mode]}")
        try:
            run = Specializer(bench, mode)
        except Exception as error:
            if bench.unfreezes and isinstance(error, RuntimeError):
                # Try again with frozen tensors left frozen: the forward may write to one in place.
                bench.unfreezes = False
                self._progress.total += 1
                return self._run(mode)
            if bench.example.doubled and not isinstance(error, GraphError):
                error.add_note(
                    f"The example was doubled in {', '.join(bench.example.doubled)}, since a free "
                    "size cannot be traced at 1. Give a larger one, or name the sizes with free= "
                    "(free=() for none)"
                )
            raise
        runs = [*self._modes, run]
        check_cuts(bench.cuts, [cuts_in_run(bench.cuts, each.returns) for each in runs])
        return run

    def build(self) -> tuple[list[Stage], list[str]]:
        """The stages, and what to warn of."""
        bench, modes, progress = self._bench, self._modes, self._progress
        progress.total += len(modes) * (2 if bench.cuts else 1)
        for each in modes:
            progress.begin(f"tracing it {MODE_NAMES[each.mode]}")
            each.trace_general()
            progress.total += len(each.all_corners())
        for each in modes:
            for corner in each.all_corners():
                progress.begin(f"checking it {MODE_NAMES[each.mode]} at sizes of 1")
                each.try_corner(corner)
        if bench.cuts:
            _align_corners(modes)
        assembly = Assembly(bench, modes)
        for each in modes if bench.cuts else ():
            progress.begin(f"checking the stages {MODE_NAMES[each.mode]}")
            # The results can be compared only if random ops still run in the model's order.
            order = [op.part for op in each.general.ops if op.random]
            if order == sorted(order):
                each.require_same(functools.partial(self._calling_chain, assembly, each.mode))
        stages = assembly.stages(bench.functional.copy_state(), self._present)
        # A stage tells that mode from eval mode by the flags of its submodules.
        is_mixed_block = self._present is None and bench.functional.keras.is_block
        if is_mixed_block and not all(list(stage.children()) for stage in stages):
            raise GraphError(_NO_SUCH_MODE)
        return stages, list(self._cautions(assembly))

    @contextlib.contextmanager
    def _calling_chain(self, assembly: Assembly, mode: Mode, state: Tensors) -> Iterator[Forward]:
        """The finished stages, run one after another, in the form that a trial takes."""
        stages = assembly.stages(state, mode)

        def call(tensors: Sequence[torch.Tensor]) -> tuple[Any, Tensors]:
            value = stages[0](**self._bench.example.named_arguments(tensors))
            for stage in stages[1:]:
                value = stage(value)
            buffers = {name: each for stage in stages for name, each in stage.named_buffers()}
            return value, {name: each for name, each in buffers.items() if name in state}

        yield call

    def _cautions(self, assembly: Assembly) -> Iterator[str]:
        if tied := [" = ".join(self._bench.functional.slots[slot].names) for slot in assembly.tied]:
            yield (
                f"tied across a cut: {', '.join(tied)}. These stages share one tensor, but stages "
                "saved to separate files each get a copy, which must be frozen or untied"
            )
        if ruled := some_of(self._bench.functional.keras.training_rules()):
            yield f"a stage leaves out the Keras regularizers and constraints of {ruled}"
        if unlisted := sorted({name for graph in assembly.graphs for name in _unlisted(graph.ops)}):
            yield f"to load this stage, a process needs these ops, and allow={unlisted}"


def _unlisted(ops: list[Op]) -> Iterator[str]:
    """The names of the ops that `load` refuses unless they are in `allow=`."""
    for op in ops:
        if op.function is not None:
            yield from _unlisted([*op.function.forward.ops, *op.function.backward.ops])
        elif not is_allowed(op.name):
            yield op.name


def _align_corners(modes: list[Specializer]) -> None:
    """Gives every mode a program for each corner for which any mode has one.

    Stages may run in different modes, and each must take what the one before it returns.
    """
    found = (item for each in modes for item in each.corners.items())
    special = {corner for corner, graph in found if isinstance(graph, Graph)}
    for each in modes:
        for corner in each.all_corners():
            if corner in special and corner not in each.corners:
                each.try_corner(corner, must_trace=True)
