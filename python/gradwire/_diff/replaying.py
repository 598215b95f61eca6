"""`replay`, and the reading of a step from a record, a file or a message."""

import mmap
import os
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from gradwire import _C, _torch
from gradwire._capture.modules.module_trace import geometry_of
from gradwire._capture.recorder.record import Record, StoredRecord, record
from gradwire._capture.recorder.step_log import uses_tf32
from gradwire._diff.execution import Execution, Options
from gradwire._format import files, outline, steps
from gradwire._format.inspection import listings
from gradwire._format.signing import Key
from gradwire._format.steps import NONE, Geometry, Step, StepOp
from gradwire._messages.decoding import decode
from gradwire._objects.walking import instances_in
from gradwire._replay.budget import held_to
from gradwire._replay.context import LoadContext
from gradwire.errors import GraphError
from gradwire.limits import Limits


def _step_of_graph(message: _C.Message, context: LoadContext) -> Step:
    """Runs a recorded graph under a record, with the backward of a result that is one number."""
    if any(entry.digest for entry in message.names()):
        raise GraphError('the graph was saved with weights="ref", so its weights are missing')
    with _torch.unobserved(), _torch.building_graph():
        tensors = message.read_tensors(True, context, False)
        for row, flags, *_ in message.flagged(True):
            if tensors[row] is not None and flags & (_C.TENSOR_PARAMETER | _C.TENSOR_REQUIRES_GRAD):
                kind = nn.Parameter if flags & _C.TENSOR_PARAMETER else Tensor
                trains = bool(flags & _C.TENSOR_REQUIRES_GRAD)
                tensors[row] = _torch.make_subclass(kind, tensors[row], trains)
        notes, ends = outline.read_notes(message), list[int]()
        with held_to(message.limits), record() as run:
            log = run.step_log
            if notes is not None:
                # `ends` grows by one with each op of the graph.
                calls = [*notes.op_calls, outline.NO_CALL]
                log.follow_outline(notes.outline, lambda: calls[len(ends)])
            results = [*message.replay(tensors, context, ends).values()]
            log.note_outputs(results)
            for entry in message.names():
                is_weight = isinstance(tensors[entry.row], nn.Parameter)
                role = steps.PARAMETER if is_weight else steps.INPUT
                log.name(tensors[entry.row], role, entry.name)
            losses = [each for each in results if each.numel() == 1 and each.requires_grad]
            if len(losses) == 1 and losses[0].is_floating_point():
                losses[0].backward()
    return run._to_step()


def _mapped(path: files.Path, options: Options, key: Key | None) -> _C.Message:
    """It is verified as a stream, so that only the pages that are in use take memory."""
    with open(files.expand(path), "rb", buffering=0) as file:
        files.verify(file, key, options.limits)
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        options.mappings[mapping] = os.path.abspath(file.name), os.fstat(file.fileno())
    message = _C.Message(mapping, options.limits)
    message.trust_data()
    return message


def read_step(source: Any, options: Options, key: Key | None, device: str | None = "cpu") -> Step:
    """`device` is where the tensors of a file go, or None for where they were."""
    if isinstance(source, Record):
        return source._to_step()
    opened: AbstractContextManager[_C.Message]
    is_path = isinstance(source, str | os.PathLike)
    mapped = is_path and os.path.isfile(files.expand(source))
    if isinstance(source, bytes | bytearray | memoryview | mmap.mmap):
        opened = nullcontext(files.from_buffer(source, key, options.limits))
    elif mapped:
        opened = nullcontext(_mapped(source, options, key))
    elif is_path or hasattr(source, "read"):
        opened = files.reading(source, key=key, limits=options.limits)
    else:
        raise TypeError(f"expected a record or its file, not {type(source).__name__}")
    context = LoadContext(device, options.allow)
    with opened as message:
        terms = listings.walk(listings.object_of(message))
        if not any(t.kind == "object" and t.details.kind == steps.KIND for _, t in terms):
            if message.capture_method == "recorded":
                return _step_of_graph(message, context)
            found: list[Record] = []
        else:
            found = [*instances_in(decode(message, context, graph=False, mapped=mapped), Record)]
    name = os.fspath(source) if is_path else "the message"
    if not found:
        raise GraphError(
            f"{name} holds no record: save what `with gradwire.record(model) as run` yields, "
            "with gradwire.save(run, path)"
        )
    if found[1:]:
        raise GraphError(f"{name} holds {len(found)} records: load it, and pass one of them")
    return found[0]._to_step()


class _Keeper(Execution):
    """Makes the step that a record of this replay would have, with values."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._geometries: dict[Geometry, int] = {}
        self._rows: list[steps.ValueRow] = []
        self._stored: dict[int, Any] = {}

    def visit(self, op: StepOp, results: list[Any]) -> None:
        for value, result in zip(op.results, results, strict=True):
            row, index = self.step.values[value], NONE
            if isinstance(result, Tensor):
                index = self._geometries.setdefault(geometry_of(result), len(self._geometries))
            self._rows.append(row._replace(geometry=index))
            is_own = row.is_written or (row.memory == value and value not in self.placeholders)
            if result is not None and (is_own or value in self.step.roles):
                # An input may lie in the user's weights or in a file, and either may change.
                may_change = row.memory in self.written_memories or value in self.step.roles
                self._stored[value] = result.clone() if may_change and index != NONE else result

    def to_step(self) -> Step:
        return replace(
            self.step,
            geometries=list(self._geometries),
            values=self._rows,
            stored=self._stored,
            has_values=True,
            uses_tf32=uses_tf32(),
            torch_version=str(torch.__version__),
            device=None if self.target is None else str(self.target),
            dtype=None if self.dtype is None else str(self.dtype).removeprefix("torch."),
        )


def replay(
    source: Any,
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    allow: Iterable[Any] = (),
    key: Key | None = None,
    limits: Limits | None = None,
) -> Record:
    """Runs a record again, with its recorded draws, and returns a record of that with values.

    A record is a program, so replay one only from a sender that you trust.

    Args:
        source: A record or its file, or a file that `save(loss, record=...)` wrote.
        device: Where to run. By default, where the record was made.
        dtype: Takes the place of every floating-point type.
        allow, key, limits: As in `load`.

    Raises:
        GraphError: An op cannot run here. The error names it.
    """
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype must be a floating-point type such as torch.float64, not {dtype!r}")
    try:
        target = None if device is None else torch.empty(0, device=device).device
    except (AssertionError, ImportError, RuntimeError) as error:
        reason = str(error).partition("\n")[0][:200]
        raise GraphError(f"cannot replay on the device {device!r}: {reason}") from error
    options = Options("replay", allow, limits)
    try:
        with options.progress:
            step = read_step(source, options, key, None if target is None else "cpu")
            keeper = _Keeper(step, options, target, dtype)
            keeper.run()
    except GraphError as error:
        # `load` has another name for this option.
        error.args = (str(error).replace('map_location="cpu"', 'device="cpu"'),)
        raise
    return StoredRecord(keeper.to_step())
