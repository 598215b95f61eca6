"""Which modules ran, and how that is written in a message's notes. This needs no torch."""

import json
import weakref
import zlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from gradwire import _C
from gradwire.errors import FormatError

if TYPE_CHECKING:
    from torch import nn

NO_CALL = _C.NO_CALL
NO_RESULTS = -1
MAX_DEPTH = 256

_NOTE = "outline"
# Far more than any model needs, and little enough that a short note cannot fill the memory.
_BYTES_ALLOWED = 1 << 24
_BYTES_ALLOWED_FOR_AN_OP = 1 << 9


class ValueShape(NamedTuple):
    dtype: str
    sizes: tuple[int, ...] | None


class ModuleRow(NamedTuple):
    path: str
    class_name: str
    settings: dict[str, Any]
    in_model: bool = True
    """Whether the path starts at the model that names the message's leaves."""


class CallRow(NamedTuple):
    module: int
    parent: int
    number: int
    """1 for a module's first call."""
    inputs: list[int]
    """`inputs` and `outputs` hold indices into the outline's shapes."""
    outputs: list[int]


class Outline:
    """A tree of module calls, in the order in which they began."""

    def __init__(
        self, modules: list[ModuleRow], calls: list[CallRow], shapes: list[ValueShape]
    ) -> None:
        self.modules = modules
        self.calls = calls
        self.shapes = shapes
        self.references: dict[int, weakref.ref[nn.Module]] = {}

    def outline(self) -> "Outline":
        return self

    def module_at(self, call: int) -> "nn.Module | None":
        reference = self.references.get(self.calls[call].module)
        return None if reference is None else reference()


class Notes(NamedTuple):
    outline: Outline
    op_calls: list[int]
    """For each op of the graph: a call, or NO_CALL."""
    results: list[list[int]]
    """Lists of shapes, with -1 for a result that is no tensor."""
    op_results: list[int]
    """For each op of the graph: an index of `results`, or NO_RESULTS."""


def write_notes(encoder: _C.Encoder, notes: Notes) -> None:
    outline = notes.outline
    fields = [outline.modules, outline.calls, outline.shapes, *notes[1:]]
    text = json.dumps(fields, separators=(",", ":"), check_circular=False)
    encoder.add_notes({_NOTE: zlib.compress(text.encode(), 1)})


def read_notes(message: _C.Message) -> Notes | None:
    section = message.listing(_C.SECTION_NOTES, lambda *_: None)
    if not isinstance(section, dict) or _NOTE not in section:
        return None
    op_count = message.counts.ops
    try:
        allowed = _BYTES_ALLOWED + _BYTES_ALLOWED_FOR_AN_OP * op_count
        text = zlib.decompressobj().decompress(section[_NOTE], allowed)
        modules, calls, shapes, op_calls, results, op_results = json.loads(text)
        notes = Notes(from_tables(modules, calls, shapes), op_calls, results, op_results)
        _check_ops(notes, op_count)
    except (RecursionError, TypeError, ValueError, zlib.error) as error:
        raise FormatError(f"malformed message: its notes cannot be read: {error}") from error
    return notes


def from_tables(modules: Any, calls: Any, shapes: Any) -> Outline:
    """Raises a TypeError or a ValueError if the tables are malformed."""
    outline = Outline(
        [ModuleRow(*row) for row in modules],
        [CallRow(*row) for row in calls],
        [ValueShape(dtype, None if sizes is None else tuple(sizes)) for dtype, sizes in shapes],
    )
    _check_outline(outline)
    return outline


def check_numbers(what: str, numbers: Iterable[Any], start: int, end: int) -> None:
    items = list(numbers)
    if items and not ({*map(type, items)} == {int} and start <= min(items) <= max(items) < end):
        raise ValueError(f"{what} is out of range")


def _check_outline(outline: Outline) -> None:
    if any(tuple(map(type, row)) != (str, str, dict, bool) for row in outline.modules):
        raise ValueError("a module has the wrong fields")
    if any(type(dtype) is not str or len(sizes or ()) > 1024 for dtype, sizes in outline.shapes):
        raise ValueError("a shape has the wrong fields")
    check_numbers("a size", (n for _, sizes in outline.shapes for n in sizes or ()), 0, 1 << 63)
    calls = outline.calls
    check_numbers("a call's module", (call.module for call in calls), 0, len(outline.modules))
    check_numbers("a call's number", (call.number for call in calls), 1, 1 << 63)
    ports = (shape for call in calls for shape in (*call.inputs, *call.outputs))
    check_numbers("a call's shape", ports, 0, len(outline.shapes))
    depths = {NO_CALL: 0}
    for index, call in enumerate(calls):
        if type(call.parent) is not int or depths.get(call.parent, MAX_DEPTH) >= MAX_DEPTH:
            raise ValueError("a call comes before its parent, or is nested too deeply")
        depths[index] = depths[call.parent] + 1


def _check_ops(notes: Notes, op_count: int) -> None:
    if any(type(items) is not list for items in (*notes[1:], *notes.results)):
        raise ValueError("a table is no list")
    if len(notes.op_calls) != op_count or len(notes.op_results) != op_count:
        raise ValueError("they are about another number of ops")
    shapes = (shape for result in notes.results for shape in result)
    check_numbers("a result's shape", shapes, -1, len(notes.outline.shapes))
    check_numbers("an op's call", notes.op_calls, NO_CALL, len(notes.outline.calls))
    check_numbers("an op's results", notes.op_results, NO_RESULTS, len(notes.results))
