"""The errors of ops on remote tensors. Each is also an instance of the error that torch raises."""

import functools
from typing import Any, NamedTuple

import torch

from gradwire._transport.frames import describe_error
from gradwire.errors import Error, GraphError, LimitError, LinkError

# The more specific classes come first.
_CAUSES: dict[str, type[Exception]] = {
    each.__name__: each
    for each in (
        torch.OutOfMemoryError,
        torch.linalg.LinAlgError,  # type: ignore[attr-defined]
        NotImplementedError,
        RuntimeError,
        IndexError,
        ValueError,
        TypeError,
        ZeroDivisionError,
        OverflowError,
        LinkError,
    )
}
_OUT_OF_MEMORY = torch.OutOfMemoryError.__name__


class DeviceLost(LinkError):
    """On a server: its accelerator's context is dead, so the process can serve nobody."""


@functools.cache
def _error_class(cause: str) -> type[Error]:
    """It is always a subclass, which tells it from a refusal that would be raised again."""
    own = LimitError if cause == _OUT_OF_MEMORY else GraphError

    def reduce(self: Error) -> tuple[Any, ...]:
        return make_error, (cause, *self.args)

    members = {"__module__": own.__module__, "__reduce__": reduce}
    return type(own.__name__, (own, _CAUSES.get(cause, Exception)), members)


def make_error(cause: str, message: str) -> Error:
    """A gradwire error that is also an instance of the class named `cause`."""
    return _error_class(cause)(message)


def out_of_memory(subject: str, needed: int, limit: int) -> Error:
    """Libraries that retry with a smaller batch look for the words "out of memory."."""
    return make_error(
        _OUT_OF_MEMORY,
        f"{subject} ran out of memory. This client's tensors would take {needed} bytes there, and "
        f"it allows {limit}: use less, or raise Limits(tensor_bytes=) there",
    )


def lost_tensor(use: str) -> Error:
    return make_error(
        LinkError.__name__,
        f"{use}: the server does not have this tensor. Either the op that was to make it failed or "
        "came after one that failed, or the session that made it has ended",
    )


class Failure(NamedTuple):
    """The body of a reply with OP_FAILED."""

    serial: int
    """A random number that tells it from the session's other failures."""
    op_number: int
    op_name: str
    cause: str
    """The name of the error's class."""
    message: str

    @classmethod
    def of(cls, serial: int, op_number: int, op_name: str, error: BaseException) -> "Failure":
        cause = next((name for name, each in _CAUSES.items() if isinstance(error, each)), "")
        # The CPU's allocator has no exception class of its own.
        if isinstance(error, LimitError | MemoryError) or "can't allocate memory" in str(error):
            cause = _OUT_OF_MEMORY
        return cls(serial, op_number, op_name, cause, describe_error(error))
