"""What a tensor has beside its values and its graph: its Python attributes, and its `grad_dtype`.

Both travel in a message's notes, by row. The attributes are a message of their own, with no
tensors.
"""

import warnings
from typing import Any

import torch
from torch import Tensor

from gradwire import _C, _torch
from gradwire._format.inspection import listings
from gradwire._objects import registry
from gradwire._objects.subclasses import PART_OF
from gradwire._objects.trial_encoding import try_encoding
from gradwire.errors import FormatError

_ATTRIBUTES, _GRAD_DTYPES = "attributes", "grad_dtypes"
_MAY_GET_GRADIENTS = _C.TENSOR_REQUIRES_GRAD | _C.TENSOR_PARAMETER | _C.TENSOR_HAS_GRAD
KEPT_ALIVE = "_gradwire_kept_alive"
_OWN = (KEPT_ALIVE, PART_OF)


def _encode(value: Any) -> _C.Encoder | None:
    """Encodes a value, or returns None if it has tensors or classes that a reader might lack."""
    encoder = try_encoding(value, registry.reduce_standard)
    return None if encoder is None or encoder.tensors(0) else encoder


def add_attributes(encoder: _C.Encoder, by_reference: list[Tensor]) -> None:
    """Adds the Python attributes of the message's tensors to its notes.

    It skips the weights in `by_reference`, whose values are not sent either.
    """
    skipped = set(map(id, by_reference))
    found: dict[int, dict[str, Any]] = {}
    left_out = set()
    for row, tensor in encoder.tensors_with_attributes().items():
        for name, value in () if id(tensor) in skipped else vars(tensor).items():
            if name in _OWN or _torch.is_process_local(name):
                continue
            if not hasattr(Tensor, name) and (type(value) in (bool, int, str) or _encode(value)):
                found.setdefault(row, {})[name] = value
            else:
                left_out.add(name)
    if left_out:
        warnings.warn(
            "these attributes of tensors are left out of the message, since only plain values "
            f"travel with a tensor: {', '.join(sorted(left_out))}. Send them beside it",
            stacklevel=4,
        )
    if found and (plain := _encode(found)):
        plain.seal(_C.NO_ID, False, 0)
        encoder.add_notes({_ATTRIBUTES: plain.to_bytes(None)})


def add_grad_dtypes(encoder: _C.Encoder) -> None:
    """Notes each leaf's own `grad_dtype`, and flags its row.

    An older reader would ignore the note, but it refuses a flag that it does not know.
    """
    dtypes = {
        row: tensor.grad_dtype
        for row, tensor in encoder.tensors(_MAY_GET_GRADIENTS).items()
        if tensor.is_leaf and tensor.grad_dtype != tensor.dtype
    }
    for row in dtypes:
        encoder.add_flags(row, _C.TENSOR_GRAD_DTYPE)
    if dtypes:
        encoder.add_notes({_GRAD_DTYPES: dtypes})


def read_grad_dtypes(message: _C.Message, rows: list[int]) -> dict[int, torch.dtype | None]:
    names = listings.note_of(message, _GRAD_DTYPES)
    try:
        return {row: None if names[row] is None else vars(torch)[names[row]] for row in rows}
    except (LookupError, TypeError):
        raise FormatError("malformed message: a leaf's grad_dtype is missing") from None


def restore_attributes(
    message: _C.Message, tensors: list[Any], bound: set[int], context: Any
) -> None:
    """Sets the loaded tensors' attributes. Rows in `bound` are the reader's, and are skipped."""
    if (data := listings.note_of(message, _ATTRIBUTES)) is None:
        return
    try:
        inner = _C.Message(memoryview(data), message.limits)
        if any(inner.counts):
            raise ValueError("they hold tensors or a graph")
        for row, attributes in inner.decode_object([], context).items():
            if row < 0 or any(hasattr(Tensor, name) or name in _OWN for name in attributes):
                raise ValueError("one would hide a member of torch.Tensor")
            if tensors[row] is not None and row not in bound:
                vars(tensors[row]).update(attributes)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise FormatError(f"malformed message: its tensors' attributes are bad: {error}") from error
