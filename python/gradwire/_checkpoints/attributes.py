"""Saves the attributes that libraries set on parameters, such as float32 master weights."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from gradwire import _torch
from gradwire._checkpoints import lazy_tensors
from gradwire._checkpoints.references import ReferenceEncoder, is_data
from gradwire._objects import subclasses
from gradwire._objects.walking import take_apart, tensors_in
from gradwire._remote_tensors import OWN_ATTRIBUTES


def _is_all_data(value: Any) -> bool:
    parts = take_apart(value) if is_data(value) else None
    return is_data(value) and (parts is None or all(map(_is_all_data, parts.items)))


def _state_on(tensor: Any) -> dict[str, Any]:
    """The attributes of a tensor that a checkpoint keeps.

    Plain values are kept only beside tensors, such as the count that belongs to a running sum.
    Without any tensor they are usually settings, such as which layers to shard, and the script
    sets those.
    """
    own: set[str] = set(OWN_ATTRIBUTES)
    if subclasses.follows_protocol(type(tensor)):
        own.update(vars(tensor.detach()))
    found = {
        name: value
        for name, value in vars(tensor).items()
        if name not in own and not _torch.is_process_local(name) and _is_all_data(value)
    }
    if any(True for _ in tensors_in(found)):
        return found
    return {name: value for name, value in found.items() if value is None}


def save(tensors: Mapping[Any, Tensor], encoder: ReferenceEncoder) -> dict[Any, Any]:
    return {
        name: encoder.encode(state, f"the attributes of {name}", internal=True)
        for name, tensor in tensors.items()
        if vars(tensor) and (state := _state_on(tensor))
    }


def unsaved(tensors: Mapping[str, Tensor], saved: Mapping[str, Any]) -> list[str]:
    """The names of the tensor attributes that live tensors have and the file lacks."""
    return [
        f"{name}.{key}"
        for name, tensor in tensors.items()
        if vars(tensor)
        for key, value in _state_on(tensor).items()
        if key not in saved.get(name, ()) and any(True for _ in tensors_in(value))
    ]


def restore(tensor: Tensor, saved: dict[str, Any]) -> None:
    """Sets a tensor's saved attributes.

    A tensor attribute is copied in place if it fits, since it is often part of a flat buffer.
    """
    for name, value in saved.items():
        if hasattr(Tensor, name) or (live := vars(tensor).get(name)) is value:
            continue
        if isinstance(live, Tensor) and isinstance(value, Tensor) and _fits(live, value):
            lazy_tensors.copy_into(live.detach(), value)
        else:
            setattr(tensor, name, lazy_tensors.read_all(value, tensor))


def _fits(live: Any, saved: Tensor) -> bool:
    form = [(each.shape, each.dtype, each.layout) for each in (live, saved)]
    return form[0] == form[1] and not (live.is_meta or lazy_tensors.is_expanded(live))
