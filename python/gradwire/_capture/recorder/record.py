"""`record`: notes the ops of a block, to be sent in place of saved tensors, or saved as a step."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_buffer_registration_hook

from gradwire import _torch
from gradwire._capture.modules import origins
from gradwire._capture.modules.module_trace import ModuleTrace, geometry_of
from gradwire._capture.recorder.recorder import Recorder
from gradwire._capture.recorder.step_log import StepLog
from gradwire._format import steps
from gradwire._objects import registry
from gradwire._objects.keras import named_layers
from gradwire._objects.kinds import Kind
from gradwire._torch import activation_checkpoints


class Record:
    """The ops of a block, for `dumps(record=...)`, `describe`, `replay` and `diff`.

    It holds the block's inputs and random draws. Only with `values=True` does it hold its
    intermediate results. It can be saved and sent like any other object.

    By default it refers to the weights and inputs, and does not copy them. If one changes after the
    block, as in an optimizer's step, saving, replaying or comparing the record raises `GraphError`.
    Save the record before that change, or record with `values=True`.
    """

    def __init__(self, model: nn.Module | None, values: bool, keeps_step: bool) -> None:
        self.model = model
        # The trace knows modules by their addresses, so none may go away while it listens.
        self._named_modules = [] if model is None else named_layers(model)
        self.recorder = Recorder()
        self.recorder.module_trace = self.module_trace = ModuleTrace(self._named_modules, values)
        if model is not None:
            origins.remember(model)
            origins.live_trees.add(self.module_trace)
        self.step_log = StepLog(self.module_trace, keeps_step)

    def _to_step(self) -> steps.Step:
        """All of the block as one program."""
        with _torch.unobserved():
            return self.step_log.to_step()

    def _note_assignment(self, _: nn.Module, name: str, __: object) -> None:
        if activation_checkpoints.pending_recomputation() is not None:
            reason = f"a checkpoint replaced the buffer {name!r}, which it may read"
            self.recorder.invalidate(reason)


class StoredRecord(Record):
    """A record that was loaded or replayed. It has a step, and no model or graph."""

    def __init__(self, step: steps.Step) -> None:
        self.model = None
        self._step = step

    def _to_step(self) -> steps.Step:
        return self._step


def _load(_: object, payload: Any) -> Record:
    step = steps.from_payload(payload)
    for value, item in step.stored.items():
        geometry = step.geometry_of(value)
        if isinstance(item, Tensor):
            fits = geometry is not None and geometry_of(item)[:2] == geometry[:2]
            step.stored[value] = item.detach()
        else:
            fits = geometry is None and isinstance(item, int | float | complex)
        if not fits:
            raise ValueError("a stored value has another shape or dtype than its table says")
    return StoredRecord(step)


_KIND = Kind(steps.KIND, lambda item: (None, item._to_step().to_payload()), _load)
registry.add_kind(Record, _KIND)


@contextmanager
def recording(model: nn.Module | None, values: bool, keeps_step: bool = False) -> Iterator[Record]:
    """`record`. Without `keeps_step`, the result is only for `describe` and `dumps(record=...)`."""
    result = Record(model, values, keeps_step)
    with ExitStack() as undo:
        undo.callback(result.step_log.finish, result._named_modules)
        undo.callback(result.recorder.stop)
        undo.enter_context(register_module_buffer_registration_hook(result._note_assignment))
        undo.enter_context(_torch.without_compiling)
        result.module_trace.listen(result.step_log, undo)
        with result.recorder:
            yield result


def record(
    model: nn.Module | None = None, *, values: bool = False
) -> AbstractContextManager[Record]:
    """Records the ops that this thread runs inside the `with` block, with those of any backward.

    It is a context manager that yields a `Record`.

    Args:
        model: Notes which of its modules ran each op, for `module_of`, `describe` and `diff`.
        values: Keeps a copy of each op's results, and of each activation's gradient.
    """
    if model is not None and not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    return recording(model, values, keeps_step=True)
