"""What one rank's file may give another, and how the ranks of a group fail together."""

import contextlib
import importlib.util
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from gradwire._checkpoints import layout
from gradwire._checkpoints.lazy_tensors import is_distributed
from gradwire._checkpoints.references import is_tagged
from gradwire._objects.walking import tensors_in
from gradwire.errors import Error, GraphError, LinkError

PASS_GROUP = "pass group= on every rank"

_OS_ERRORS = [each for each in OSError.__subclasses__() if each.__module__ == "builtins"]
_BUILT_IN_ERRORS = (*_OS_ERRORS, OSError, TypeError, ValueError)

Note = tuple[str, str]
"""A part of a checkpoint, and a warning for a load that wants that part.

Reading adds a list of these to the checkpoint's dict, under "notes". No file has that key.
"""


def position(group: Any = None) -> tuple[int, int]:
    """This process's rank, and how many there are."""
    if not (dist.is_available() and dist.is_initialized()):
        return 0, 1
    return dist.get_rank(group), dist.get_world_size(group)


def check_group(group: object) -> None:
    if group is not None and not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise TypeError(
            "group must be a process group that this rank is in, such as "
            f"torch.distributed.group.WORLD, not {group!r}"
        )
    # Without it, torch's collectives of objects fail with what looks like a lost rank.
    if group is not None and importlib.util.find_spec("numpy") is None:
        raise ImportError("torch.distributed needs NumPy for group=: pip install numpy")


@contextlib.contextmanager
def together(group: Any) -> Iterator[None]:
    """If the block fails on any rank of the group, it raises on all."""
    if group is None:
        yield
        return
    try:
        yield
    except Exception as error:
        # Ranks that catch the same class go on in step.
        is_portable = isinstance(error, Error) or type(error) in _BUILT_IN_ERRORS
        kind = type(error) if is_portable else Error
        with contextlib.suppress(LinkError):
            gather(group, (kind, str(error) if kind is not Error else repr(error)))
        raise
    for rank, failure in enumerate(gather(group, None)):
        if failure is not None:
            raise failure[0](f"on rank {rank}: {failure[1]}")


def gather(group: Any, value: Any) -> list[Any]:
    values = [None] * dist.get_world_size(group)
    with naming_lost_ranks():
        dist.all_gather_object(values, value, group)
    return values


@contextlib.contextmanager
def naming_lost_ranks() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        # torch logs each failed call, and that raises a ValueError for an unregistered group.
        cause: BaseException | None = error
        while isinstance(cause, ValueError):
            cause = cause.__context__
        if not isinstance(cause, RuntimeError):
            raise
        raise LinkError(f"a rank was lost in the middle of a checkpoint: {cause}") from cause


# A file of one rank.


def check_whole(members: dict[str, Any]) -> None:
    """For a save without a group: raises if a member has parts on other ranks."""
    for name, member in members.items():
        is_shared = layout.is_partitioned(member) and position()[1] > 1
        if is_shared or any(map(has_parts_elsewhere, tensors_in(member))):
            raise GraphError(
                f"{name} is spread over the ranks, and no one file holds it: {PASS_GROUP}"
            )


def has_parts_elsewhere(tensor: Any) -> bool:
    return is_distributed(tensor) and tensor.device_mesh.size() > 1


def _may_be_nonzero(value: Any) -> bool:
    """A reference to a tensor in a folder's data file counts, since its values are not read yet."""
    if isinstance(value, torch.Tensor):
        return type(value) is not torch.Tensor or value.layout != torch.strided or bool(value.any())
    if is_tagged(value):
        return True
    items = value.values() if isinstance(value, dict) else value
    return isinstance(value, dict | list | tuple) and any(map(_may_be_nonzero, items))


def drop_gradients(member: dict[str, Any]) -> bool:
    """Takes out what a rank has accumulated by itself. Returns whether that was anything."""
    had = _may_be_nonzero([member.get("gradients"), member.get("attributes")])
    for reference, (value, gradient) in member.get("loose", {}).items():
        had |= _may_be_nonzero(gradient)
        member["loose"][reference] = value, None
    if "gradients" in member:
        member.update(gradients=dict.fromkeys(member["gradients"]), attributes={})
    return had


def withhold_from_others(checkpoint: dict[str, Any]) -> list[Note]:
    """If another rank wrote the file, removes that rank's random state and its own gradients."""
    (rank, size), (writer, writers) = position(), checkpoint["rank"]
    if size == 1 or rank == writer:
        return []
    checkpoint["random"], lost = None, [("random", "its random state")]
    for name, member in checkpoint["members"].items() if writers != 1 else ():
        if not member.get("synchronized") and drop_gradients(member):
            lost.append(("grads", f"the gradients that it had for {name}"))
    opening = f"the checkpoint is rank {writer}'s, so rank {rank} does not get"
    remedy = f"To resume each rank as it was, {PASS_GROUP} when saving and loading"
    return [(part, f"{opening} {what}. {remedy}") for part, what in lost]
