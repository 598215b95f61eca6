"""The numbers and layouts of docs/link-protocol.md. Numbers are only ever appended."""

import json
import mmap
import struct
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from gradwire import _C
from gradwire.errors import Error, FormatError, GraphError, LimitError, LinkError, LinkTimeout

VERSIONS = [1]

# Kinds of frame, on any connection,
HELLO, PROOF, FAILURE, GOODBYE = 1, 2, 3, 4
# between links,
MESSAGE, GRADIENT, RELEASE = 5, 6, 7
# and between a Remote and its server, which also uses RELEASE.
CALL, BACKWARD, END_PASS, STEP, DISCARD, REPLY = 8, 9, 10, 11, 12, 13
# Between ranks with NCCL, before the frame whose tensors it holds.
DEVICE_MEMORY = 14
# A receiver skips the kinds from here on unless it knows them.
HEARTBEAT = 128

# Flags of MESSAGE.
WANTS_GRADIENT = 1
# Flags of GRADIENT and BACKWARD.
KEEP_GRAPH, INPUTS_ONLY = 1, 2
# Flags of CALL.
GRAD_MODE, TRAINING, AUTOCAST_FLOAT16, AUTOCAST_BFLOAT16 = 1, 2, 4, 8
# Flags of END_PASS and STEP.
CHECK_ONLY = 1
# Flags of DISCARD.
NO_REPLY = 1
# Flags of the REPLY to a STEP.
MANUAL, AUTOMATIC, OVERFLOW = 1, 2, 4

CALL_FIELDS = struct.Struct("<Qd")  # caller, seconds that it will wait
BACKWARD_FIELDS = struct.Struct("<QQ")  # pass, client
STEP_FIELDS = struct.Struct("<d")  # gradient scale

ROW = struct.Struct("<I")  # The fields of DEVICE_MEMORY are rows.
MOST_ROWS = 65535 // ROW.size


class Streamed(Protocol):
    """A body too large to be worth copying into one piece."""

    @property
    def size(self) -> int: ...

    def write(self, file: _C.Channel, /) -> None: ...


class TwoParts(NamedTuple):
    """A message, and the values of some of its rows in device memory."""

    message: bytes | mmap.mmap
    rows: list[int]
    memory: Tensor

    @property
    def size(self) -> int:
        return len(self.message) + len(self.memory)


Body = bytes | Streamed | TwoParts
Source = bytes | mmap.mmap | _C.Channel | TwoParts
# kind, flags, number, fields, and the body or, if it has yet to be read, its size
Frame = tuple[int, int, int, bytes, bytes | mmap.mmap | TwoParts | int]

_ERRORS = {kind.__name__: kind for kind in (FormatError, GraphError, LimitError, LinkTimeout)}
_LONGEST_MESSAGE = 4000


def is_last_answer(frame: Frame) -> bool:
    return frame[0] != GRADIENT or not frame[1] & KEEP_GRAPH


def unpack(layout: struct.Struct, fields: bytes) -> tuple[Any, ...]:
    """Reads the fields that this version knows, and ignores any that follow."""
    if len(fields) < layout.size:
        raise LinkError(f"a frame has {len(fields)} bytes of fields, and needs {layout.size}")
    return layout.unpack_from(fields)


def pack_json(**members: object) -> bytes:
    return json.dumps(members, separators=(",", ":")).encode()


def unpack_json(fields: bytes) -> dict[str, Any]:
    try:
        members = json.loads(fields)
    except (ValueError, RecursionError):
        members = None
    if not isinstance(members, dict):
        raise LinkError("a frame's fields are not a JSON object")
    return members


def pack_failure(error: BaseException, **more: object) -> bytes:
    name, message = type(error).__name__, str(error)
    if not isinstance(error, Error):
        name, message = "LinkError", f"{name}: {message}"
    return pack_json(error=name, message=message[:_LONGEST_MESSAGE], **more)


def unpack_failure(fields: bytes, peer: str) -> Error:
    """The peer's error, as the same class if it is one of ours and as a LinkError if not."""
    members = unpack_json(fields)
    kind = _ERRORS.get(str(members.get("error")), LinkError)
    return kind(f"{peer} reported: {members.get('message')}")
