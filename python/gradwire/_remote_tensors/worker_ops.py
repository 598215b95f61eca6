"""What a worker and its clients agree on: which ops it runs, and how a queued one is named."""

import functools
import hashlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradwire import _C, _torch
from gradwire._remote_tensors import operators
from gradwire._replay import ops

ABSENT = None
CONTIGUOUS = ()
Order = tuple[int, ...] | None
"""A result's dimensions from the outermost in memory to the innermost, or one of those two."""

SEED = "seed"
"""The keyword that a random op has in place of a generator. It is a float with a whole value."""

workers_here: set[object] = set()
"""Those that run in threads of this process."""


class WorkerOp(NamedTuple):
    """An op, with what the client has foreseen of its results. All this is its name in a batch.

    The client goes on by the strides that a meta kernel gave, so the worker must see to it that the
    real results have them too.
    """

    name: str
    orders: tuple[Order, ...] = ()
    """Of each result. With none, as for views, the results are kept as they come."""
    mebibytes: int = 0
    """What the results take, rounded down."""

    def __str__(self) -> str:
        orders = (
            "-" if each is ABSENT else ".".join(map(str, each)) or "c" for each in self.orders
        )
        return f"{self.name}|{','.join(orders)}|{self.mebibytes or ''}".rstrip("|")

    @classmethod
    def parse(cls, text: str) -> "WorkerOp":
        name, orders, mebibytes = [*text.split("|"), "", ""][:3]
        known = {"-": ABSENT, "c": CONTIGUOUS}
        parsed = tuple(
            known[each] if each in known else tuple(map(int, each.split(".")))
            for each in filter(None, orders.split(","))
        )
        return cls(name, parsed, int(mebibytes or 0))


def is_allowed(name: str) -> bool:
    """ATen's ops that a message may run, and the kernels of fused optimizers and loss scaling."""
    is_listed = name.startswith("aten::") and ops.is_allowed(name)
    return is_listed or name in operators.FUSED or name == operators.UNSCALE


@functools.cache
def argument_names(op: Any) -> list[str]:
    return [each.name for each in _torch.schema_of(op).arguments]


def draws(op: Any) -> bool:
    """The CPU's fused attention is tagged as random too, though it refuses dropout."""
    return torch.Tag.nondeterministic_seeded in op.tags and "dropout_p" not in argument_names(op)


def digest_of(tensor: Tensor, nonce: bytes = b"") -> bytes:
    """Of a dense tensor's memory. With a nonce, it proves that one has that memory."""
    state = hashlib.sha256(nonce)
    state.update(_C.memory_of(tensor.detach().cpu()))
    return state.digest()


def describe(tensor: Tensor, number: int) -> dict[str, Any]:
    """Stands for a result of a RunOp that stays on the worker."""
    return {
        "handle": number,
        "geometry": (tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), tensor.dtype),
        "lazy": (tensor.is_conj(), tensor.is_neg()),
    }
