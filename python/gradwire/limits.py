"""Caps on what a message may ask of its reader."""

from typing import NamedTuple

from gradwire.errors import LimitError


class Limits(NamedTuple):
    """Caps on what a message or a peer may ask for.

    Pass `limits=Limits(ops=...)` to change some caps and keep the others.
    """

    message_bytes: int = 1 << 38
    """The size of the message itself."""

    tensor_bytes: int = 1 << 38
    """The memory of its tensors, once decoded."""

    nesting: int = 300
    """The depth of its containers."""

    tensors: int = 2_000_000
    """The number of its tensors."""

    ops: int = 2_000_000
    """The number of ops in all its programs."""

    connections: int = 64
    """The number of peers that a server or a listener has at once."""

    pending: int = 1024
    """The number of graphs held for one client, and of messages that a link reads ahead."""

    replay_bytes: int | None = None
    """The memory that a graph's ops may allocate in all, as it is loaded. A cap makes each op
    slower. With None, the only cap is what the allocator gives."""

    index_reuse: int = 256
    """How many times over its sparse tensors may use the bytes that are stored for them, as their
    indices. Checking indices takes time for each use."""


DEFAULT_LIMITS = Limits()


def checked(limits: Limits | None, default: Limits = DEFAULT_LIMITS) -> Limits:
    if limits is None or limits is default:
        return default
    if not isinstance(limits, Limits):
        raise TypeError(f"limits must be a gradwire.Limits, not {type(limits).__name__}")
    for name, limit in zip(limits._fields, limits, strict=True):
        if not (isinstance(limit, int) or (limit is None and name == "replay_bytes")):
            raise TypeError(f"the limit {name} must be an int, not {type(limit).__name__}")
        if limit and limit < 0:
            raise ValueError(f"the limit {name} must not be negative")
    return limits


def check_limit(limits: Limits, name: str, needed: int) -> None:
    limit = getattr(limits, name)
    if needed > limit:
        raise LimitError(
            f"the message needs {name}={needed} or more, and the limit is {limit}; if you trust "
            f"it, raise the limit with limits=gradwire.Limits({name}=...)"
        )
