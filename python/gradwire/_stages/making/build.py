"""Makes stages: traces each mode, cuts the programs, and checks the result against the module."""

import contextlib
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from gradwire._objects.randomness import random_states, restore_random_states
from gradwire._replay.ops import is_allowed
from gradwire._stages.making.assemble import Assembly, TracedMode
from gradwire._stages.making.compare import Tensors
from gradwire._stages.making.example import make_example
from gradwire._stages.making.functional_module import FunctionalModule, Mode, SlotKind
from gradwire._stages.making.graph import Graph, Op
from gradwire._stages.making.partition import place_exits
from gradwire._stages.making.specializer import Specializer
from gradwire._stages.module import Stage
from gradwire.errors import GraphError

_lock = threading.RLock()  # torch.export keeps its state in globals.


def build_stages(
    module: torch.nn.Module, args: Any, kwargs: Mapping[str, Any], after: Sequence[str], free: Any
) -> list[Stage]:
    with _lock, _neutral_settings():
        functional = FunctionalModule(module)
        forward = getattr(module, "call", None) if functional.keras.layers else None
        example = make_example(forward or module.forward, args, kwargs, free)
        cuts = _parse_cuts(functional, after)
        specializer = Specializer(functional, example, cuts)

        modes: dict[Mode, dict[str, bool]] = {
            mode: functional.training_flags(mode) for mode in (True, False)
        }
        present = functional.training_flags(False if functional.keras.frozen else None)
        if present not in modes.values():
            modes[None] = present
        found = {mode: TracedMode(modes[mode], specializer.find(mode)) for mode in modes}
        if cuts:
            _align_corners(specializer, found)
        graphs = [graph for mode in found.values() for graph in mode.graphs()]
        _check_cuts(graphs, list(cuts.values()))
        _settle_updates(functional, graphs)

        parts = {op: part for graph in graphs for op, part in place_exits(graph).items()}
        assembly = Assembly(specializer, list(found.values()), parts)
        if cuts:
            for mode, each in found.items():
                if _keeps_draw_order(each.programs.general, parts):
                    _check_chain(specializer, assembly, mode, each)
        stages = assembly.stages(functional.copy_state(), present)
    if tied := assembly.tied():
        listed = ", ".join(" = ".join(functional.slots[slot].names) for slot in tied)
        warnings.warn(
            f"tied across a cut: {listed}. These stages share one tensor, but stages saved to "
            "separate files each get a copy: freeze it there, or sum its gradients yourself",
            stacklevel=3,
        )
    if unlisted := sorted({name for graph in graphs for name in _unlisted(graph.ops)}):
        warnings.warn(
            f"to load this stage, a process needs these ops, and allow={unlisted}", stacklevel=3
        )
    return stages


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


def _parse_cuts(
    functional: FunctionalModule, after: Sequence[str]
) -> dict[tuple[str, int | None], str]:
    first_paths = {id(module): path for path, module in functional.module.named_modules()}
    cuts: dict[tuple[str, int | None], str] = {}
    for name in [after] if isinstance(after, str) else after:
        path, _, number = name.partition("#")
        if not path or path not in functional.modules or (number and not number.isdecimal()):
            known = ", ".join(name for name, _ in functional.module.named_children())
            raise ValueError(f"the model has no submodule {name!r}; its children are {known}")
        key = first_paths[id(functional.modules[path])], int(number) if number else None
        if key in cuts:
            raise ValueError(f"after= names {name} twice")
        cuts[key] = name
    return cuts


def _check_cuts(graphs: list[Graph], names: list[str]) -> None:
    for graph in graphs:
        if absent := [name for name in names if name not in graph.cuts]:
            raise ValueError(
                f"cannot cut after {', '.join(absent)}: the model must call it in both train and "
                "eval mode. For a ModuleList, name one of its items"
            )
        if list(graph.cuts) != list(graphs[0].cuts):
            raise GraphError("the modules in after= do not always run in the same order")


def _align_corners(specializer: Specializer, found: dict[Mode, TracedMode]) -> None:
    """Stages may run in different modes, so each mode has a program wherever another has one."""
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
    state = specializer.state()
    first, *others = assembly.stages(state, found.training)

    def call(tensors: Sequence[torch.Tensor]) -> tuple[Any, Tensors]:
        value = first(**specializer.example.named_arguments(tensors))
        for stage in others:
            value = stage(value)
        buffers = {name: each for stage in [first, *others] for name, each in stage.named_buffers()}
        return value, {name: each for name, each in buffers.items() if name in state}

    outcome = specializer.observe(call, specializer.example, state, repeats=2)
    specializer.require_same(outcome, found.programs.run, mode)
