"""Takes the ops that the callback in C cannot queue as they stand, and finds whose they are.

An op over lists is split by place. Each op then goes to the server of the remote tensor that it
writes, or else of its largest one, and that decides where it runs.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradwire import _C, _torch
from gradwire._objects.walking import tensors_in
from gradwire._remote_tensors import operators
from gradwire._remote_tensors.tensor import WRAP_ONLY_THE_FRONT, RemoteTensor
from gradwire.errors import GraphError

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

_OVER_LISTS = ("aten::_foreach_", "aten::_fused_", "aten::_amp_foreach_")


class OpCall(NamedTuple):
    op: Any
    args: Arguments
    kwargs: Keywords
    tensors: list[Any]
    """All among the arguments,"""
    written: list[Any]
    """and those that the op may write to."""

    @classmethod
    def of(cls, op: Any, args: Arguments, kwargs: Keywords) -> "OpCall":
        written = operators.written_by(op, args, kwargs)
        tensors = list(tensors_in([*args, *kwargs.values()]))
        return cls(op, args, kwargs, tensors, written and list(tensors_in(written)))


def place_and_run(op: Any, args: Arguments, kwargs: Keywords | None) -> Any:
    kwargs = kwargs or {}
    if "c10d" in op.namespace:
        raise GraphError(
            f"{op.name()} of a remote tensor: its memory is on the server, so {WRAP_ONLY_THE_FRONT}"
        )
    if op.name().startswith(_OVER_LISTS) and len(parts := _split_by_place(op, args)) > 1:
        return _run_in_parts(op, args, kwargs, parts)
    return _run(op, args, kwargs)


def _run(op: Any, args: Arguments, kwargs: Keywords) -> Any:
    call = OpCall.of(op, args, kwargs)
    remote = [each for each in call.written if isinstance(each, RemoteTensor)][:1]
    remote = remote or [each for each in call.tensors if isinstance(each, RemoteTensor)]
    if not remote:
        return op(*args, **kwargs)
    return max(remote, key=Tensor.numel)._handle.server.place(call)


def _split_by_place(op: Any, args: Arguments) -> list[list[int]]:
    """The indices of an op's lists, grouped by where each list's tensor at that index is."""
    lists = [each for each in args if isinstance(each, list) and each and torch.is_tensor(each[0])]
    parts: dict[tuple[Any, ...], list[int]] = {}
    for index, row in enumerate(zip(*lists, strict=True)):
        place = tuple(
            (each._handle.server, each._handle.access) if isinstance(each, RemoteTensor) else None
            for each in row
        )
        parts.setdefault(place, []).append(index)
    return list(parts.values())


def _run_in_parts(op: Any, args: Arguments, kwargs: Keywords, parts: list[list[int]]) -> Any:
    names = [each.name for each in _torch.schema_of(op).arguments]

    def select(name: str, value: Any, indices: list[int]) -> Any:
        if isinstance(value, list) and value:
            return [value[index] for index in indices]
        return value[indices] if name == "scalars" and isinstance(value, Tensor) else value

    results: dict[int, Tensor] = {}
    for indices in parts:
        part = tuple(select(*pair, indices) for pair in zip(names, args, strict=False))
        if (made := _run(op, part, kwargs)) is not None:
            results.update(zip(indices, made, strict=True))
    return [results[index] for index in sorted(results)] if results else None


_torch.never_compile(place_and_run)
_C.set_remote_callbacks(
    tensor_class=RemoteTensor,
    make_tensor=_torch.make_wrapper,
    place_and_run=place_and_run,
    in_inference_mode=torch.is_inference_mode_enabled,
    default_dtype=torch.get_default_dtype,
)
_torch.allow_foreach(RemoteTensor)
