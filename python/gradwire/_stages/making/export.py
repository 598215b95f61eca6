"""Runs torch.export on the module, with its tensors as inputs and markers in the trace."""

import collections
import contextlib
import io
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.export import Dim, ExportedProgram

from gradwire import _torch
from gradwire._objects.keras import named_layers
from gradwire._stages.making.bench import Bench
from gradwire._stages.making.example import Example
from gradwire._stages.making.export_patches import export_patches
from gradwire._stages.making.function_patch import patch_functions
from gradwire._stages.making.functional_module import FunctionalModule, Mode
from gradwire._stages.making.functions import FunctionTracer
from gradwire._stages.making.markers import Markers, fresh
from gradwire._stages.making.outputs import SYMBOLIC, check_output
from gradwire._stages.making.watch import USE_REMOTE, CallWatcher, user_line
from gradwire._torch import pytree
from gradwire._torch.export import DataDependentError, quick_export, without_memory
from gradwire.errors import GraphError

# These return their argument when it needs no conversion, and the tracer then takes every later
# use of the argument for a use of the result. That is wrong once the stage has another dtype.
_CONVERSIONS = {"to", "type_as", "float", "double", "half", "bfloat16", "cpu", "cuda", "contiguous"}
_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


class Export:
    """A program whose inputs are the example's tensors, then the state.

    Its outputs are the symbolic leaves of `output`, then the new tensors for `updated`.
    """

    program: ExportedProgram
    markers: Markers
    output: Any  # What the module returned while it was traced.
    updated: list[str]


class _Rewrite(CallWatcher):
    """Puts calls that export would miss or misread into a form that it records."""

    def __init__(self, functions: FunctionTracer) -> None:
        super().__init__()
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
            return fresh("data", args[0].detach())
        if name in _CONVERSIONS or (name == "type" and (len(args) > 1 or kwargs)):
            args = fresh("same", args[0]), *args[1:]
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
        step = fresh("same", sequence.new_empty(shape), [sequence])
        output, *hidden = function(step, *rest)
        shape = list(output.shape)
        shape[time] = length
        return fresh("resized", output.new_empty(shape), [output]), *hidden


def _stand_ins(bench: Bench, example: Example, dtype: torch.dtype) -> Iterator[torch.Tensor]:
    """The tensors to trace with, in this dtype: the example's, and then the state.

    Export reads no values, so these have none, and take no memory.
    """
    no_memory = without_memory()
    inputs, state = bench.tensors(example)
    for tensor in (*inputs.values(), *state.values()):
        wanted = dtype if tensor.dtype == bench.dtype else tensor.dtype
        if tensor.layout != torch.strided or tensor.is_quantized:
            empty = torch.empty_like(tensor, dtype=wanted)
        else:
            sizes, strides, device = tensor.shape, tensor.stride(), tensor.device
            with no_memory:
                empty = torch.empty_strided(sizes, strides, dtype=wanted, device=device)
        if isinstance(tensor, torch.nn.Parameter):
            empty = torch.nn.Parameter(empty, requires_grad=False)
        yield empty.requires_grad_(tensor.requires_grad)


def export(bench: Bench, mode: Mode, example: Example, dtype: torch.dtype) -> Export:
    """Traces one mode, with the module's floating-point tensors in `dtype`."""
    functional, found = bench.functional, Export()
    running: list[str] = []

    def run(tensors: list[torch.Tensor]) -> list[Any]:
        inputs = tensors[: len(example.tensors)]
        given = dict(zip(functional.slots, tensors[len(inputs) :], strict=True))
        markers = found.markers = Markers()
        # A forward may change its input in place, which autograd forbids on a leaf.
        args, kwargs = example.call_arguments([fresh("same", each) for each in inputs])
        modules = list(functional.module.modules())
        with functional.borrowed(given, mode), export_patches(modules):
            if dtype == bench.dtype:  # Of a trace in another, only the ops' arguments are used.
                _note_modules(functional, markers, running)
            functions = FunctionTracer(markers)
            rewrite = _Rewrite(functions)
            with rewrite, patch_functions(functions.apply):
                found.output = functional.call(args, kwargs)
            if rewrite.undecided is not None:
                raise rewrite.undecided
            now = functional.current_state(given)
        check_output(found.output)
        found.updated = [name for name in given if now[name] is not given[name]]
        results = [leaf for leaf in pytree.tree_leaves(found.output) if isinstance(leaf, SYMBOLIC)]
        return [*results, *(now[name] for name in found.updated)]

    # The module that export traces has no state, so export renames and unties no weight.
    harness = torch.nn.Module()
    harness.forward = run
    tensors = list(_stand_ins(bench, example, dtype))
    free: list[dict[int, Any]] = [{} for _ in tensors]
    for index, dimension in example.free:
        free[index][dimension] = Dim.AUTO
    try:
        with _quiet(), quick_export():
            found.program = torch.export.export(
                harness, (tensors,), dynamic_shapes=(free,), strict=False
            )
    except GraphError:
        raise
    except Exception as error:
        where = user_line(error) + (f", in {running[-1]}" if running else "")
        if isinstance(error, DataDependentError):
            raise GraphError(
                f"the module's control flow depends on its data at {where}, and a stage is one "
                f"fixed program. {USE_REMOTE}"
            ) from error
        reason = str(error).partition("\n")[0]
        raise GraphError(
            f"torch.export cannot trace {where}: {type(error).__name__}: {reason}. {USE_REMOTE}"
        ) from error
    return found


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
