"""What a server tells a client of the served module, and how a client asks for a mode."""

import enum
import struct
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from gradwire.errors import FormatError

# A bit of the `autocast` field of a call or a backward, for `cache_enabled=False`.
AUTOCAST_WITHOUT_CACHE = 128


class Training(enum.IntEnum):
    """What changes a server's weights."""

    NOTHING = 0
    CLIENT = 1
    """`trainable=True`"""
    AUTO = 2
    """`optimizer=`"""
    MANUAL = 3
    """`optimizer=` with `step="manual"`"""


class TensorInfo(NamedTuple):
    """A parameter or a buffer. Its place in the description is its handle."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    is_parameter: bool
    requires_grad: bool
    sealed: bool
    """The client can neither read nor write it."""
    is_fixed: bool
    """Nothing trains it. It is sealed, and its gradient accumulates on its server."""


class LayerInfo(NamedTuple):
    class_name: str
    torch_class: str
    """The nearest of its classes that `torch.nn` has."""
    training: bool
    attributes: dict[str, Any]
    children: dict[str, int]
    parameters: dict[str, int | None]
    buffers: dict[str, int | None]
    transient: list[str]
    """The buffers that a state dict leaves out."""


class Description(NamedTuple):
    training: int
    layers: list[LayerInfo]
    """The root comes first."""
    tensors: list[TensorInfo]
    float_dtypes: list[torch.dtype]
    """Those of all its weights, described or not."""
    counts_steps: bool
    """It has an optimizer, or a server below it has."""
    steps_manually: bool
    """The same, with `step="manual"`."""
    is_chain: bool
    irregular_keys: list[str]
    """Where its state dict is not simply its parameters and buffers."""
    memory_limit: int
    """The bytes that one client's own tensors may take."""
    shares_state: bool
    """Whether the client may read and load the state dict although the weights are sealed."""

    @property
    def has_trained_tensors(self) -> bool:
        return not all(each.is_fixed for each in self.tensors)

    def to_plain(self) -> tuple[Any, ...]:
        layers, tensors = list(map(tuple, self.layers)), list(map(tuple, self.tensors))
        return tuple(self._replace(layers=layers, tensors=tensors))  # type: ignore[arg-type]

    @classmethod
    def from_plain(cls, plain: Any) -> "Description":
        try:
            found = cls(*plain)
            layers = list(map(LayerInfo._make, found.layers))
            return found._replace(layers=layers, tensors=list(map(TensorInfo._make, found.tensors)))
        except TypeError as error:
            raise FormatError(f"the server's description is malformed: {error}") from None

    def has_same_tensors(self, other: "Description") -> bool:
        """Whether handles and parameters that were made for one are good for the other."""

        def outline(description: Description) -> tuple[Any, ...]:
            tensors = [each._replace(requires_grad=False) for each in description.tensors]
            return tensors, [(x.children, x.parameters, x.buffers) for x in description.layers]

        return outline(self) == outline(other)


class ModeChange(NamedTuple):
    """A call runs as after these, made in order to the module as it was served."""

    layer: int
    calls_train: bool
    """Otherwise it assigns to `training`."""
    mode: bool


_MODE_CHANGE = struct.Struct("<I??")


def pack_modes(changes: Iterable[ModeChange]) -> bytes:
    return b"".join(_MODE_CHANGE.pack(*change) for change in changes)


def unpack_modes(data: bytes, layer_count: int) -> list[ModeChange]:
    if len(data) % _MODE_CHANGE.size or len(data) > 2 * layer_count * _MODE_CHANGE.size:
        raise FormatError("the changes of mode have the wrong size")
    changes = list(map(ModeChange._make, _MODE_CHANGE.iter_unpack(data)))
    if any(each.layer >= layer_count for each in changes):
        raise FormatError("a change of mode names a layer that the module lacks")
    return changes
