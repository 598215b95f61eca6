"""The digests that stand for frozen weights, under `frozen=False`."""

import hashlib
from typing import Any

from torch import Tensor

from gradwire import _C
from gradwire._checkpoints.downloads import local_values
from gradwire._checkpoints.lazy_tensors import is_distributed
from gradwire._format import storages
from gradwire._objects import subclasses
from gradwire._remote_tensors import fetch


def digest_of(tensor: Any) -> bytes:
    """The SHA-256 of a tensor's dtype, shape and values.

    It does not depend on strides, devices or sharding. For a DTensor, every rank must call it.
    """
    tensor = tensor.detach()
    tensor = tensor.full_tensor() if is_distributed(tensor) else fetch([tensor])[0]
    state = hashlib.sha256(f"{tensor.dtype} {list(tensor.shape)}".encode())
    if subclasses.follows_protocol(type(tensor)):
        for name in tensor.__tensor_flatten__()[0]:
            state.update(digest_of(getattr(tensor, name)))
    else:
        state.update(_C.memory_of(storages.value_bytes(tensor).cpu()))
    return state.digest()


def digests_of(tensors: dict[str, Tensor]) -> dict[str, bytes]:
    """The digest of each tensor, by name. A tied weight is read once."""
    distinct = {id(each): each for each in tensors.values()}
    digests = dict(zip(distinct, map(digest_of, local_values(distinct.values())), strict=True))
    return {name: digests[id(each)] for name, each in tensors.items()}
