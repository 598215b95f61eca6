"""What a client asks of a server or of a worker, and what the server says about itself in return.

`client` names whose state a request is about. It is 0 for the Remote's own. A server in a chain has
one Remote for all its clients, and gives each of them a number.
"""

import dataclasses
import enum
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar, dataclass_transform

import torch

from gradwire._transport import frames
from gradwire._transport.frames import Frame
from gradwire.errors import LinkError

# By the number that a Call has for them.
AUTOCAST_DTYPES = (None, torch.float16, torch.bfloat16)


_BY_KIND: dict[int, type["Request"]] = {}


@dataclass_transform()
class Request:
    """Each subclass is a dataclass, with its frame's kind and its fields' `struct` format."""

    kind: ClassVar[int]
    layout: ClassVar[str]
    """The byte order, and then one character for each field."""

    def __init_subclass__(cls, kind: int, layout: str = "") -> None:
        cls.kind, cls.layout = kind, f"<{layout}"
        _BY_KIND[kind] = dataclasses.dataclass(cls)


class Sync(Request, kind=16):
    """Does nothing. Its reply says that the requests before it are done."""


class Describe(Request, kind=17):
    """Asks for the served module's `Description`, or for a worker's memory limit and device."""


class Call(Request, kind=18, layout="QQ?B"):
    client: int
    caller: int
    """The thread at the head of the chain, which must never wait for its own turn."""
    grad_mode: bool
    autocast: int


class Backward(Request, kind=19, layout="QQQ??B"):
    client: int
    call: int
    """The number of the Call."""
    first_handle: int
    """The gradient of the description's tensor `i` gets the handle `first_handle + i`."""
    keep_graph: bool
    accumulates: bool
    """False for `autograd.grad` and `backward(inputs=...)`."""
    autocast: int


class Free(Request, kind=20, layout="Q"):
    """No backward will come for this call."""

    call: int


class CheckOutputs(Request, kind=21, layout="Q"):
    """Fails if some outputs of a call depend on others whose gradients the client watches."""

    call: int


class Step(Request, kind=22, layout="?d"):
    """Makes the server's own optimizer step, on the gradients whose handles the body has."""

    check_only: bool
    timeout: float
    """How long the client will wait for the other clients of a parallel step."""


class ClearGradients(Request, kind=23):
    """Clears the `.grad` of parameters that nothing trains, down the whole chain."""


class StateDict(Request, kind=28, layout="?"):
    """Reads or loads the state dict of a server that its client has spawned."""

    loads: bool


class ForgetClient(Request, kind=24, layout="Q"):
    client: int


class ReadModes(Request, kind=25):
    """Asks what each layer's `training` is after some changes of mode."""


class CountFor(enum.IntEnum):
    SAVING = 0
    """A server that has lost steps is counted as it was."""
    COMPARING = 1
    ACCEPTING = 2
    """The user has loaded a state, so a server that has lost steps may be used again."""


class CountSteps(Request, kind=26, layout="B"):
    """Asks how often each optimizer of the chain has stepped, and for its buffers' checksum."""

    purpose: int


class RandomStates(Request, kind=27, layout="?"):
    """Reads or sets the generators of the chain's servers that the client trains."""

    sets: bool


# The requests for remote tensors. docs/link-protocol.md has their bodies.


class StepPart(enum.IntEnum):
    """Where some ops stand in a step of the client's optimizer on a served module."""

    NONE = 0
    UNFINISHED = 1
    """The step goes on after them, so the server keeps what it needs to undo their writes."""
    LAST = 2
    FAILED = 3
    """The optimizer raised. The step's writes to weights are to be undone."""
    BEFORE = 4
    """A step follows, so the server must make this client its writer or refuse."""


class RunOps(Request, kind=32, layout="QB?"):
    """Runs a batch. If an op fails, the server runs no more until a ClearFailure."""

    first_op: int
    """How many ops came before these."""
    step_part: int
    has_written_weights: bool
    """Whether the client has changed a weight there, and so may have no other copy of it."""


class RunOp(Request, kind=33, layout="QB"):
    """Runs one op whose results no meta kernel can give."""

    first_handle: int
    step_part: int


class ReadTensors(Request, kind=34):
    """Asks for the values behind some handles."""


class ClearFailure(Request, kind=35, layout="Q"):
    """The client has heard of the op that failed."""

    serial: int


# A worker's own requests.


class OfferWeights(Request, kind=36):
    """Asks which of some digests the worker has weights for."""


class ClaimWeights(Request, kind=37):
    """Proves that the client has those weights too, and gets handles for them."""


class KeepWeights(Request, kind=38):
    """Says which tensors are weights that other clients may share."""


class Reserve(Request, kind=39, layout="Q"):
    """Says how many bytes the client may soon hold, so that the worker evicts kept weights."""

    size: int


class OpenSource(Request, kind=40):
    """Asks for the weights that a file, a folder or the hub has, or for a download's progress."""


class ReadWeight(Request, kind=41, layout="Q"):
    """Has the worker read one weight of the open source."""

    handle: int


class NameSession(Request, kind=42, layout="Q"):
    """Names the session, which takes over the weights of a lost one that had this name."""

    first_handle: int


class NameWeights(Request, kind=43):
    """Says which handles are the weights of a named session, by their state dict names."""


class Status(Request, kind=44):
    """Asks for what `gradwire status` prints."""


# The flags of a REPLY. About the session:
HOLDS_STATE = 1
HOLDS_BUFFERS = 2
IS_WRITER = 4
# about a Call:
ARGUMENTS_CHANGED = 8
# and when an op has failed, so that the body describes that failure in place of the answer:
OP_FAILED = 32

# The fields of a REPLY: how many times the served weights have been changed.
WEIGHTS_VERSION = struct.Struct("<Q")


def pack_numbers(numbers: Sequence[int]) -> bytes:
    return struct.pack("<" + "Q" * len(numbers), *numbers)


def unpack_numbers(data: bytes) -> tuple[int, ...]:
    return _reader("<", len(data))(data)


@functools.lru_cache(64)
def _reader(layout: str, size: int) -> Callable[[bytes], tuple[Any, ...]]:
    """For fields of this size, in which numbers follow the layout."""
    count, rest = divmod(size - struct.calcsize(layout), 8)
    if count < 0 or rest:
        raise LinkError("a frame's fields have the wrong size")
    return struct.Struct(f"{layout}{count}Q").unpack


def pack(request: Request, acknowledged: Sequence[int]) -> tuple[int, bytes]:
    """The kind and the fields of a request's frame."""
    layout = request.layout + "Q" * len(acknowledged)
    return request.kind, struct.pack(layout, *vars(request).values(), *acknowledged)


def unpack(frame: Frame) -> tuple[Request, tuple[int, ...]] | None:
    """A request and the answers that it acknowledges, or None for another kind of frame."""
    if (cls := _BY_KIND.get(frame.kind)) is None:
        return None
    values, count = _reader(cls.layout, len(frame.fields))(frame.fields), len(cls.layout) - 1
    return cls(*values[:count]), values[count:]


class Attach(NamedTuple):
    """The first frame of a client on each connection."""

    session: str
    resumes: bool
    unanswered: list  # type: ignore[type-arg]


class Attached(NamedTuple):
    known: bool
    """False if the session to resume is not there."""
    received: int
    """The number of the last request that the server has."""
    instance: str
    """It is new each time that the server starts."""
    first_version: int
    """The weights' version when the server started."""


_Greeting = TypeVar("_Greeting", Attach, Attached)


def pack_greeting(greeting: Attach | Attached) -> bytes:
    return frames.pack_json(**greeting._asdict())


def unpack_greeting(kind: type[_Greeting], fields: bytes) -> _Greeting:
    members = frames.unpack_json(fields)
    for name, expected in kind.__annotations__.items():
        if type(members.get(name)) is not expected:
            raise LinkError(f"the {kind.__name__.upper()} frame lacks a valid {name}")
    return kind._make(members[name] for name in kind._fields)
