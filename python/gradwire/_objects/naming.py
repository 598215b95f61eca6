"""Names a message's leaves, and binds them to the reader's own tensors."""

import hashlib
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gradwire import _C
from gradwire._contract import NameRow, TensorRow
from gradwire._format import storages
from gradwire.errors import GraphError


class Named(NamedTuple):
    tensor: Tensor
    flags: int
    is_weight: bool


def collect_names(model: nn.Module | None, names: Mapping[str, Tensor] | None) -> dict[str, Named]:
    found: dict[str, Named] = {}
    if model is not None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
        seen = set()
        for name, parameter in model.named_parameters(remove_duplicate=False):
            alias = _C.NAME_ALIAS if id(parameter) in seen else 0
            found[name] = Named(parameter, _C.NAME_FROM_MODEL | alias, True)
            seen.add(id(parameter))
    if names is not None and not isinstance(names, Mapping):
        raise TypeError(f"names must map names to tensors, not be a {type(names).__name__}")
    for name, tensor in (names or {}).items():
        if not isinstance(name, str) or not isinstance(tensor, Tensor):
            raise TypeError(f"names must map names to tensors, not {name!r} to {type(tensor)}")
        if not tensor.is_leaf:
            raise GraphError(f"names[{name!r}] has a grad_fn, and only leaves can be named")
        if name in found and found[name].tensor is not tensor:
            raise GraphError(f"model and names give the name {name!r} to different tensors")
        is_weight = model is None or isinstance(tensor, nn.Parameter)
        found.setdefault(name, Named(tensor, 0, is_weight))
    return found


class NameFinder:
    """Gives a tensor's first name, quoted, or None."""

    def __init__(self, named: dict[str, Named]) -> None:
        self._named = named

    @cached_property
    def _by_id(self) -> dict[int, str]:
        return {id(item.tensor): repr(name) for name, item in reversed(self._named.items())}

    def __call__(self, tensor: Tensor) -> str | None:
        return self._by_id.get(id(tensor))


def _digest(tensor: Tensor) -> bytes:
    if tensor.is_meta:
        raise GraphError("a meta tensor has no values to refer to")
    return hashlib.sha256(_C.memory_of(storages.value_bytes(tensor).cpu())).digest()


def name_leaves(encoder: _C.Encoder, named: dict[str, Named], by_reference: bool) -> None:
    digests: dict[int, bytes] = {}
    weights = {id(item.tensor) for item in named.values() if item.is_weight and by_reference}
    for name, (tensor, flags, _) in named.items():
        if (row := encoder.find_leaf(tensor)) is not None:
            if row not in digests:
                digests[row] = _digest(tensor) if id(tensor) in weights else b""
            encoder.add_name(row, name, flags, digests[row])


def _has_layout_of(own: Tensor, sent: TensorRow) -> bool:
    """Whether the strides agree in each dimension that has more than one element."""
    dimensions = zip(sent.sizes, own.stride(), sent.strides, strict=False)
    return 0 in sent.sizes or all(ours == theirs for size, ours, theirs in dimensions if size > 1)


def _difference(own: Tensor, sent: TensorRow, device: torch.device | None) -> str | None:
    dtype, layout = (str(item).removeprefix("torch.") for item in (own.dtype, own.layout))
    if (dtype, layout, tuple(own.shape)) != (sent.dtype, sent.layout, sent.sizes):
        return f"is {dtype} {list(own.shape)} here, but was sent as {sent.dtype} {list(sent.sizes)}"
    if device is not None and own.device != device:
        return f"is on {own.device}, but the message goes to {device}; pass map_location"
    if layout == "strided" and not _has_layout_of(own, sent):
        return f"has the strides {own.stride()} here, but was sent with {sent.strides}"
    if sent.flags & _C.TENSOR_REQUIRES_GRAD and not own.requires_grad:
        return "is frozen here, but required grad for its sender"
    has_grad_dtype = bool(sent.flags & _C.TENSOR_GRAD_DTYPE)
    if sent.flags & _C.TENSOR_REQUIRES_GRAD and has_grad_dtype != (own.grad_dtype != own.dtype):
        return "has a grad_dtype of its own on one side only"
    return None


class Binder:
    """Finds the reader's tensor for each name, and checks that it is the one that was sent."""

    def __init__(self, model: nn.Module | None, names: Mapping[str, Tensor] | None) -> None:
        self._own = collect_names(model, names)
        self.asked = model is not None or names is not None
        self._has_names = names is not None
        self._bound_ids: set[int] = set()
        self.bound: dict[int, Tensor] = {}

    def find(self, entry: NameRow, sent: TensorRow) -> Tensor | None:
        if entry.name in self._own:
            return self._own[entry.name].tensor
        from_model = entry.flags & _C.NAME_FROM_MODEL or sent.flags & _C.TENSOR_PARAMETER
        expected = self.asked if from_model else self._has_names
        is_bound_alias = entry.flags & _C.NAME_ALIAS and entry.row in self.bound
        if (expected or entry.digest) and not is_bound_alias:
            how = "was sent by reference" if entry.digest else "was sent"
            raise GraphError(f"{entry.name!r} {how}, but is missing from model= and names= here")
        return None

    def bind(
        self, entry: NameRow, sent: TensorRow, values: Tensor | None, device: torch.device | None
    ) -> None:
        own = self.find(entry, sent)
        if own is None or self.bound.get(entry.row) is own:
            return
        if entry.row in self.bound or id(own) in self._bound_ids:
            raise GraphError(f"{entry.name!r} is tied to another leaf on one side only")
        problem = _difference(own, sent, device)
        if problem is None and not own.is_meta:
            if values is None:
                same = _digest(own) == entry.digest
            else:
                same = storages.have_same_bytes(own, values)
            problem = None if same else "has different values here than those that were sent"
        if problem is not None:
            raise GraphError(f"{entry.name!r} {problem}")
        self._bound_ids.add(id(own))
        self.bound[entry.row] = own
