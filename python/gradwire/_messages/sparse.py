"""Makes a message's sparse tensors from their parts, in a time that the message's size bounds."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from gradwire import _C
from gradwire._contract import TensorRow
from gradwire.limits import check_limit

# For the limit, a message counts as holding at least this many bytes.
_LEAST_STORED = 1 << 16


def check_cost(message: _C.Message, rows: Sequence[int], bound: Iterable[Tensor]) -> None:
    """Raises a LimitError if checking the sparse tensors' indices would take too long.

    The check reads every index, however often it is expanded or shared. `rows` are the sparse
    tensors to be made. Their parts may lie in the `bound` tensors.
    """
    described = [message.tensor(row) for row in rows]
    parts = {row: message.tensor(row) for row in {row for sent in described for row in sent.parts}}
    sizes = {row: _walked_bytes(part) for row, part in parts.items()}
    walked = 0
    for sent in described:
        check_limit(message.limits, "tensor_bytes", sum(sizes[row] for row in sent.parts))
        walked += sum(sizes[row] for row in sent.parts[:-1])
    storages = {part.storage for part in parts.values()}
    blocks = [block for storage in storages for block in message.storage(storage).blocks]
    own = sum(tensor.nbytes for tensor in bound if tensor.layout == torch.strided)
    stored = max(own + sum(block.stored_size for block in blocks), _LEAST_STORED)
    # One pass over the decoded bytes does not count, so a good codec cannot trip the limit.
    repeated = walked - sum(block.size for block in blocks)
    check_limit(message.limits, "index_reuse", -(-repeated // stored))


def _walked_bytes(part: TensorRow) -> int:
    """The bytes of a part, with each size of 0 counted as 1.

    Empty indices may still claim many entries, and torch does some work for each.
    """
    element_size: int = getattr(torch, part.dtype).itemsize
    return element_size * math.prod(size or 1 for size in part.sizes)


def assemble(sent: TensorRow, parts: Sequence[Tensor]) -> Tensor:
    *indices, values = parts
    check = not values.is_meta
    if sent.layout == "sparse_coo":
        coalesced = bool(sent.flags & _C.TENSOR_COALESCED)
        return torch.sparse_coo_tensor(
            indices[0], values, sent.sizes, is_coalesced=coalesced, check_invariants=check
        )
    layout = getattr(torch, sent.layout)
    return torch.sparse_compressed_tensor(
        indices[0], indices[1], values, sent.sizes, layout=layout, check_invariants=check
    )
