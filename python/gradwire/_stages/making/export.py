"""Runs torch.export on the module, with its tensors as inputs and markers in the trace."""

import collections
import contextlib
import dataclasses
import io
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export import Dim, ExportedProgram

from gradwire import _torch
from gradwire._objects.keras import named_layers
from gradwire._stages.making.example import Example
from gradwire._stages.making.export_patches import export_patches
from gradwire._stages.making.function_patch import patch_functions
from gradwire._stages.making.functional_module import FunctionalModule, Mode
from gradwire._stages.making.functions import FunctionTracer
from gradwire._stages.making.markers import Event, Markers
from gradwire._stages.making.outputs import SYMBOLIC, check_output
from gradwire._stages.making.watch import USE_REMOTE, CallWatcher, user_line
from gradwire._torch import pytree
from gradwire._torch.export import DataDependentError, quick_export
from gradwire.errors import GraphError

# These return their argument when it needs no conversion, and the tracer then takes every later
# use of the argument for a use of the result. That is wrong once the stage has another dtype.
_CONVERSIONS = frozenset(
    ["to", "type_as", "float", "double", "half", "bfloat16", "cpu", "cuda", "contiguous"]
)
_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


@dataclasses.dataclass
class Export:
    """A program whose inputs are the example's tensors, then the state.

    Its outputs are the symbolic leaves of `output`, then the new tensors for `updated`.
    """

    program: ExportedProgram
    events: list[Event]
    output: Any  # What the module returned, with RESULT for each symbolic leaf.
    updated: list[str]


RESULT = object()


class _Rewrite(CallWatcher):
    """Puts calls that export would miss or misread into a form that it records."""

    def __init__(self, markers: Markers, functions: FunctionTracer) -> None:
        super().__init__()
        self._markers = markers
        self._functions = functions
        # An error for a branch on data. It is kept here because the forward may catch it.
        self.undecided: Exception | None = None

    def run(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        try:
            return self._rewrite(name, function, args, kwargs)
        except DataDependentError as error:
            self.undecided = error
            raise

    def _rewrite(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if name == "data.__get__":
            return self._markers.fresh("data", args[0].detach())
        if name in _CONVERSIONS or (name == "type" and (len(args) > 1 or kwargs)):
            args = self._markers.fresh("same", args[0]), *args[1:]
            if name == "contiguous":  # The method leaves no op if the example needs none.
                function = torch.ops.aten.contiguous.default
        if _torch.is_op(function):  # A custom op stays whole, with the backward it registered.
            with self._functions.forwards_only():
                return function(*args, **kwargs)
        if function in _RECURRENT and len(args) == 9 and isinstance(args[3], bool):
            return self._recurrent(function, *args)
        return function(*args, **kwargs)

    def _recurrent(self, function: Callable[..., Any], sequence: torch.Tensor, *rest: Any) -> Any:
        """Traces an RNN op on one time step, since export would unroll it and fix the length.

        The markers around it tell lowering to give the op the whole sequence.
        """
        time = 1 if rest[-1] else 0
        shape = list(sequence.shape)
        length, shape[time] = shape[time], 1
        step = self._markers.fresh("same", sequence.new_empty(shape), [sequence])
        output, *hidden = function(step, *rest)
        shape = list(output.shape)
        shape[time] = length
        return self._markers.fresh("resized", output.new_empty(shape), [output]), *hidden


class _Harness(torch.nn.Module):
    """The module that export traces. It has no state, so export renames and unties no weight."""

    def __init__(self, run: Callable[..., Any]) -> None:
        super().__init__()
        self._run = run

    def forward(self, inputs: list[torch.Tensor], state: list[torch.Tensor]) -> Any:
        return self._run(inputs, state)


def export(
    functional: FunctionalModule,
    mode: Mode,
    example: Example,
    inputs: Sequence[torch.Tensor],
    state: Mapping[str, torch.Tensor],
    *,
    marks_modules: bool,
) -> Export:
    """Traces one mode."""
    markers = Markers()
    found: dict[str, Any] = {}
    running: list[str] = []

    def run(inputs: list[torch.Tensor], tensors: list[torch.Tensor]) -> list[Any]:
        given = dict(zip(state, tensors, strict=True))
        markers.anchor = torch.empty(0)
        # A forward may change its input in place, which autograd forbids on a leaf.
        args, kwargs = example.call_arguments([markers.fresh("same", each) for each in inputs])
        modules = list(functional.module.modules())
        with functional.borrowed(given, mode), export_patches(modules):
            if marks_modules:
                _note_modules(functional, markers, running)
            functions = FunctionTracer(markers)
            rewrite = _Rewrite(markers, functions)
            with rewrite, patch_functions(functions.apply):
                output = functional.call(args, kwargs)
            if rewrite.undecided is not None:
                raise rewrite.undecided
            now = functional.current_state(given)
        found["updated"] = [name for name in given if now[name] is not given[name]]
        found["output"], results = _separate(output)
        return [*results, *(now[name] for name in found["updated"])]

    free = [
        {dimension: Dim.AUTO for index, dimension in example.free if index == number}
        for number in range(len(inputs))
    ]
    try:
        with _quiet(), quick_export():
            program = torch.export.export(
                _Harness(run),
                (list(inputs), list(state.values())),
                dynamic_shapes=(free, [None] * len(state)),
                strict=False,
            )
    except GraphError:
        raise
    except Exception as error:
        where = user_line(error)
        if running:
            where += f", in {running[-1]}"
        if isinstance(error, DataDependentError):
            raise GraphError(
                f"the module's control flow depends on its data at {where}, and a stage is one "
                f"fixed program. {USE_REMOTE}"
            ) from error
        reason = str(error).partition("\n")[0]
        raise GraphError(
            f"torch.export cannot trace {where}: {type(error).__name__}: {reason}. {USE_REMOTE}"
        ) from error
    return Export(program, markers.events, found["output"], found["updated"])


def _note_modules(functional: FunctionalModule, markers: Markers, running: list[str]) -> None:
    """Hooks each submodule to mark its calls in the trace, and keep a stack of them in `running`.

    `FunctionalModule.borrowed` removes the hooks when it ends.
    """
    calls: collections.Counter[str] = collections.Counter()
    for path, module in named_layers(functional.module):

        def enter(module: torch.nn.Module, args: Any, path: str = path) -> None:
            running.append(f"{path or 'the model'} ({type(module).__name__})")
            markers.note("enter", path)

        def leave(module: torch.nn.Module, args: Any, output: Any, path: str = path) -> None:
            running.pop()
            calls[path] += 1
            tensors = [leaf for leaf in pytree.tree_leaves(output) if torch.is_tensor(leaf)]
            markers.note("leave", (path, calls[path]), tensors)

        # Through the base class, since the parts of a stage within the module refuse hooks.
        torch.nn.Module.register_forward_pre_hook(module, enter, prepend=True)
        torch.nn.Module.register_forward_hook(module, leave)


def _separate(output: Any) -> tuple[Any, list[Any]]:
    """The output with RESULT in place of each traced value, and those values."""
    check_output(output)
    leaves, structure = pytree.tree_flatten(output)
    marked = [RESULT if isinstance(leaf, SYMBOLIC) else leaf for leaf in leaves]
    return structure.unflatten(marked), [leaf for leaf in leaves if isinstance(leaf, SYMBOLIC)]


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silences export, which on a failure prints its partial graph and advice on its own API."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)
