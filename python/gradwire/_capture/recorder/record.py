"""`record`: notes a forward pass, so that a message can hold its ops and not its saved tensors."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from torch.nn.modules.module import register_module_buffer_registration_hook

from gradwire._capture.modules import origins
from gradwire._capture.modules.module_trace import ModuleTrace
from gradwire._capture.recorder import compiling
from gradwire._capture.recorder.recorder import Recorder
from gradwire._objects.keras import named_layers
from gradwire._torch import activation_checkpoints


class Record:
    """The ops of a forward pass, for `dumps(record=...)` and `describe`.

    It holds the pass's inputs and random draws. Only with `values=True` does it hold any of its
    intermediate results.
    """

    def __init__(self, model: nn.Module | None, values: bool) -> None:
        self.model = model
        # The trace knows modules by their addresses, so none may go away while it listens.
        self._named_modules = [] if model is None else named_layers(model)
        self.recorder = Recorder()
        self.recorder.module_trace = self.module_trace = ModuleTrace(self._named_modules, values)
        if model is not None:
            origins.remember(model, self.module_trace)

    def _note_assignment(self, _: nn.Module, name: str, __: object) -> None:
        if activation_checkpoints.pending_recomputation() is not None:
            self.recorder.invalidate(
                f"a checkpoint replaced the buffer {name!r}, which it may read"
            )


@contextmanager
def record(model: nn.Module | None = None, *, values: bool = False) -> Iterator[Record]:
    """Records the ops that this thread runs inside the `with` block.

    Args:
        model: Notes which of its modules ran each op, for `module_of` and `describe`.
        values: Keeps a copy of each activation, and of its gradient, for `describe`.
    """
    if model is not None and not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    result = Record(model, values)
    assignments = register_module_buffer_registration_hook(result._note_assignment)
    try:
        with assignments, compiling.eagerly, result.module_trace.listening(), result.recorder:
            yield result
    finally:
        result.recorder.stop()
