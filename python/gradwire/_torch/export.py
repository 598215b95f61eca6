"""The private parts of torch.export that making a stage needs."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

from torch.distributions import Distribution

from gradwire._torch.arithmetic import ARITHMETIC_OPS
from gradwire._torch.lookup import private

DataDependentError = private(
    "torch.fx.experimental.symbolic_shapes:GuardOnDataDependentSymNode", "making a stage"
)
"""Raised in a trace by a branch on a tensor's values."""

_FakeTensorMode = private("torch._subclasses.fake_tensor:FakeTensorMode", "making a stage")
_use_lazy_graph_module = private(
    "torch.fx._lazy_graph_module:_use_lazy_graph_module", "making a stage quickly"
)

ARITHMETIC = {spelling: name for name, row in ARITHMETIC_OPS.items() for spelling in row}
"""The op for each function in an exported graph, and for each class in a size's expression."""


def size_expression(size: Any) -> Any:
    """The sympy expression of a symbolic size; an int stays one."""
    return size if isinstance(size, int) else size.node.expr


def size_guards(tensors: Sequence[Any]) -> list[Any]:
    """The conditions on these fake tensors' sizes that their trace relied on, in sympy."""
    sizes = (size for tensor in tensors for size in tensor.shape if not isinstance(size, int))
    size = next(sizes, None)
    if size is None:
        return []
    environment = size.node.shape_env
    return [environment.replace(guard.expr) for guard in environment.guards]


def is_reentrant_checkpoint(function: type) -> bool:
    """Whether this autograd.Function is that of `checkpoint(..., use_reentrant=True)`."""
    return function.__name__ == "CheckpointFunction"


def only_saves_inputs(function: type) -> bool:
    """Whether this is the autograd.Function with which torch 2.11 keeps a checkpoint's inputs."""
    return function.__name__ == "_NoopSaveInputs"


def without_memory() -> Any:
    """A context in which new tensors have sizes, a dtype and a device, but no values."""
    return _FakeTensorMode()


@contextlib.contextmanager
def quick_export() -> Iterator[None]:
    """Spares export a stack trace for each op, and Python code for its graph after each pass.

    A stage uses neither, and they take a fifth of the time. A torch without these switches is just
    slower.
    """
    with contextlib.ExitStack() as undo:
        with contextlib.suppress(AttributeError, ImportError):
            undo.enter_context(mock.patch("torch.fx.config.do_not_emit_stack_traces", True))
        with contextlib.suppress(ImportError):
            undo.enter_context(_use_lazy_graph_module(True))
        yield


def unvalidated_distributions() -> contextlib.AbstractContextManager[Any]:
    """Turns off the default checks of a distribution's arguments, in every thread."""
    return mock.patch.object(Distribution, "_validate_args", False)
