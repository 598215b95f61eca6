"""A batch of ops as it travels: the body of a RunOps request.

Each token and each step repeats the ops of the last one on other handles. So a worker keeps the op
records that it is sent, and a later batch names one by the number of its first op. Handles travel
as differences, which are small numbers.
"""

import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from gradwire import _C
from gradwire._contract import OpBatch
from gradwire.errors import FormatError

_MOST_KEPT_BYTES = 4 << 20
KEEP, FORGET_OTHERS, SYNCHRONIZE = 1, 2, 4


class Body(NamedTuple):
    program: _C.Program | int
    inputs: list[Any]
    kept: list[int]
    released: tuple[int, ...]
    flags: int


def _differences(numbers: Sequence[int]) -> list[int]:
    return list(map(operator.sub, numbers, itertools.chain([0], numbers)))


class SentPrograms:
    """The client's list of the op records that its worker has kept."""

    def __init__(self, is_enabled: bool) -> None:
        self._is_enabled = is_enabled
        self.clear()

    def clear(self) -> None:
        self._numbers: dict[bytes, int] = {}
        self._size = 0

    def pack(self, batch: OpBatch, synchronizes: bool) -> Body:
        """It changes nothing, since Ctrl-C may keep the batch from being sent."""
        encoded, flags, last = batch.program.encoded, SYNCHRONIZE * synchronizes, 0
        program = self._numbers.get(encoded, batch.program)
        is_wanted = batch.program.op_count and len(encoded) <= _MOST_KEPT_BYTES
        if self._is_enabled and is_wanted and program is batch.program:
            is_full = self._size + len(encoded) > _MOST_KEPT_BYTES
            flags |= KEEP | FORGET_OTHERS * (is_full or not self._numbers)
        inputs = [-last + (last := x) if isinstance(x, int) else x for x in batch.inputs]
        released = tuple(_differences(sorted(batch.released)))
        return Body(program, inputs, _differences(batch.kept), released, flags)

    def note_sent(self, batch: OpBatch, body: Body) -> None:
        if body.flags & FORGET_OTHERS:
            self.clear()
        if body.flags & KEEP:
            self._size += len(encoded := batch.program.encoded)
            self._numbers[encoded] = batch.first_op


def unpack(value: Any) -> Body:
    types = [*map(type, value)] if type(value) is tuple else []
    if types[1:] != [list, list, tuple, int] or types[0] not in (_C.Program, int):
        raise FormatError("the body is not an op record with its handles")
    if {*map(type, (*value[2], *value[3]))} - {int}:
        raise FormatError("a batch's handles are not all numbers")
    (program, differences, kept, released, flags), last = value, 0
    inputs = [(last := last + x) if isinstance(x, int) else x for x in differences]
    differences.clear()  # Each upload is to be freed at its last use.
    kept, released = itertools.accumulate(kept), itertools.accumulate(released)
    return Body(program, inputs, list(kept), tuple(released), flags)


class KeptPrograms:
    """The worker's side of `SentPrograms`."""

    def __init__(self) -> None:
        self._programs: dict[int, _C.Program] = {}
        self._size = 0

    def program_of(self, body: Body, first_op: int) -> _C.Program:
        if body.flags & FORGET_OTHERS:
            self._programs, self._size = {}, 0
        if isinstance(body.program, int):
            if body.program not in self._programs:
                raise FormatError("the batch names an op record that was not kept")
            return self._programs[body.program]
        if body.flags & KEEP:
            self._size += len(body.program.encoded)
            if self._size > _MOST_KEPT_BYTES:
                raise FormatError("the client has asked for too many op records to be kept")
            self._programs[first_op] = body.program
        return body.program
