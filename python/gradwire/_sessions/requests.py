"""What a client asks of a server or of a worker, and what the server says about itself in return.

`client` names whose state a request is about. It is 0 for the Remote's own. A server in a chain has
one Remote for all its clients, and gives each of them a number.
"""

import enum
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from gradwire._transport import frames
from gradwire._transport.frames import Frame
from gradwire.errors import LinkError

# By the number that a Call has for them.
AUTOCAST_DTYPES = (None, torch.float16, torch.bfloat16)


class Sync(NamedTuple):
    """Does nothing. Its reply says that the requests before it are done."""


class Describe(NamedTuple):
    """Asks for the served module's `Description`, or for a worker's memory limit and device."""


class Call(NamedTuple):
    client: int
    caller: int
    """The thread at the head of the chain, which must never wait for its own turn."""
    grad_mode: bool
    autocast: int


class Backward(NamedTuple):
    client: int
    call: int
    """The number of the Call."""
    first_handle: int
    """The gradient of the description's tensor `i` gets the handle `first_handle + i`."""
    keep_graph: bool
    accumulates: bool
    """False for `autograd.grad` and `backward(inputs=...)`."""
    autocast: int


class Free(NamedTuple):
    """No backward will come for this call."""

    call: int


class CheckOutputs(NamedTuple):
    """Fails if some outputs of a call depend on others whose gradients the client watches."""

    call: int


class Step(NamedTuple):
    """Makes the server's own optimizer step, on the gradients whose handles the body has."""

    check_only: bool
    timeout: float
    """How long the client will wait for the other clients of a parallel step."""


class ClearGradients(NamedTuple):
    """Clears the `.grad` of parameters that nothing trains, down the whole chain."""


class StateDict(NamedTuple):
    """Reads or loads the state dict of a server that its client has spawned."""

    loads: bool


class ForgetClient(NamedTuple):
    client: int


class ReadModes(NamedTuple):
    """Asks what each layer's `training` is after some changes of mode."""


class CountFor(enum.IntEnum):
    SAVING = 0
    """A server that has lost steps is counted as it was."""
    COMPARING = 1
    ACCEPTING = 2
    """The user has loaded a state, so a server that has lost steps may be used again."""


class CountSteps(NamedTuple):
    """Asks how often each optimizer of the chain has stepped, and for its buffers' checksum."""

    purpose: int


class RandomStates(NamedTuple):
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


class RunOps(NamedTuple):
    """Runs a batch. If an op fails, the server runs no more until a ClearFailure."""

    first_op: int
    """How many ops came before these."""
    step_part: int
    has_written_weights: bool
    """Whether the client has changed a weight there, and so may have no other copy of it."""


class RunOp(NamedTuple):
    """Runs one op whose results no meta kernel can give."""

    first_handle: int
    step_part: int


class ReadTensors(NamedTuple):
    """Asks for the values behind some handles."""


class ClearFailure(NamedTuple):
    """The client has heard of the op that failed."""

    serial: int


# A worker's own requests.


class OfferWeights(NamedTuple):
    """Asks which of some digests the worker has weights for."""


class ClaimWeights(NamedTuple):
    """Proves that the client has those weights too, and gets handles for them."""


class KeepWeights(NamedTuple):
    """Says which tensors are weights that other clients may share."""


class Reserve(NamedTuple):
    """Says how many bytes the client may soon hold, so that the worker evicts kept weights."""

    size: int


class OpenSource(NamedTuple):
    """Asks for the weights that a file, a folder or the hub has, or for a download's progress."""


class ReadWeight(NamedTuple):
    """Has the worker read one weight of the open source."""

    handle: int


class NameSession(NamedTuple):
    """Names the session, which takes over the weights of a lost one that had this name."""

    first_handle: int


class NameWeights(NamedTuple):
    """Says which handles are the weights of a named session, by their state dict names."""


class Status(NamedTuple):
    """Asks for what `gradwire status` prints."""


Request = tuple[Any, ...]
"""One of the classes above."""

# The kind of each request's frame, and the format of its fields.
_LAYOUTS: dict[type[Any], tuple[int, str]] = {
    Sync: (16, "<"),
    Describe: (17, "<"),
    Call: (18, "<QQ?B"),
    Backward: (19, "<QQQ??B"),
    Free: (20, "<Q"),
    CheckOutputs: (21, "<Q"),
    Step: (22, "<?d"),
    ClearGradients: (23, "<"),
    ForgetClient: (24, "<Q"),
    ReadModes: (25, "<"),
    CountSteps: (26, "<B"),
    RandomStates: (27, "<?"),
    StateDict: (28, "<?"),
    RunOps: (32, "<QB?"),
    RunOp: (33, "<QB"),
    ReadTensors: (34, "<"),
    ClearFailure: (35, "<Q"),
    OfferWeights: (36, "<"),
    ClaimWeights: (37, "<"),
    KeepWeights: (38, "<"),
    Reserve: (39, "<Q"),
    OpenSource: (40, "<"),
    ReadWeight: (41, "<Q"),
    NameSession: (42, "<Q"),
    NameWeights: (43, "<"),
    Status: (44, "<"),
}
_BY_KIND = {kind: (request, layout) for request, (kind, layout) in _LAYOUTS.items()}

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
    kind, layout = _LAYOUTS[type(request)]
    return kind, struct.pack(layout + "Q" * len(acknowledged), *request, *acknowledged)


def unpack(frame: Frame) -> tuple[Request, tuple[int, ...]] | None:
    """A request and the answers that it acknowledges, or None for another kind of frame."""
    if frame.kind not in _BY_KIND:
        return None
    request, layout = _BY_KIND[frame.kind]
    values, count = _reader(layout, len(frame.fields))(frame.fields), len(request._fields)
    return tuple.__new__(request, values[:count]), values[count:]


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
