"""The frames of docs/link-protocol.md: their kinds, flags and bodies."""

import enum
import json
import mmap
import struct
from typing import Any, NamedTuple

from torch import Tensor

from gradwire import _C
from gradwire._contract import Frame as Frame
from gradwire._messages.encoding import Outgoing
from gradwire.errors import Error, FormatError, GraphError, LimitError, LinkError, LinkTimeout

VERSION = 3


class Kind(enum.IntEnum):
    # On any connection.
    HELLO = 1
    PROOF = 2
    FAILURE = 3
    GOODBYE = 4
    # Between links.
    MESSAGE = 5
    GRADIENT = 6
    RELEASE = 7
    # Between a Remote and its server. `requests` has the kinds from 16 on.
    ATTACH = 8
    ATTACHED = 9
    REPLY = 10
    # At the end of a handshake on one host.
    MEMORY = 11
    # Between ranks with NCCL, before the frame whose tensors it holds.
    TENSOR_BYTES = 14
    # A receiver skips the kinds above this one.
    HEARTBEAT = 128


# The flag of a MESSAGE, of a GRADIENT, and of a server's HEARTBEAT.
WANTS_GRADIENT = 1
KEEP_GRAPH = 1
QUEUE_MOVED = 1

ROW = struct.Struct("<I")  # The fields of TENSOR_BYTES are rows.
MOST_ROWS = 65535 // ROW.size


class TwoParts(NamedTuple):
    """A message, and the values of some of its rows, which a tensor transport carries."""

    message: bytes | mmap.mmap
    rows: list[int]
    memory: Tensor

    @property
    def size(self) -> int:
        return len(self.message) + len(self.memory)


# An `Outgoing` is a body too large to be worth copying into one piece.
Body = bytes | Outgoing | TwoParts
Source = bytes | mmap.mmap | _C.Channel | TwoParts

_ERRORS = {kind.__name__: kind for kind in (FormatError, GraphError, LimitError, LinkTimeout)}
_LONGEST_MESSAGE = 4000


def size_of(body: Body) -> int:
    return len(body) if isinstance(body, bytes) else body.size


def with_body(frame: Frame, body: mmap.mmap | TwoParts) -> Frame:
    return frame._replace(body=body)


def reason_of(goodbye: Frame) -> str:
    return goodbye.fields.decode(errors="replace") or "the peer closed the link"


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


def describe_error(error: BaseException) -> str:
    message = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
    return message[:_LONGEST_MESSAGE]


def pack_failure(error: BaseException, **more: object) -> bytes:
    name = type(error).__name__ if isinstance(error, Error) else "LinkError"
    return pack_json(error=name, message=describe_error(error), **more)


def unpack_failure(fields: bytes, peer: str) -> Error:
    """The peer's error, as the same class if it is one of ours and as a LinkError if not."""
    members = unpack_json(fields)
    kind = _ERRORS.get(str(members.get("error")), LinkError)
    return kind(f"{peer} reported: {members.get('message')}")
