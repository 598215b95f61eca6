"""Takes the large tensors out of a rank's description, and names each for all ranks to agree on.

torch takes plain tensors of one name for copies of each other. But a buffer, or a gradient in the
middle of accumulation, differs from rank to rank. So such a name ends with a checksum of the
values.
"""

import collections
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from gradwire import _C, _torch
from gradwire._checkpoints import layout, ranks
from gradwire._checkpoints.lazy_tensors import is_distributed
from gradwire._checkpoints.references import TAG, is_tagged
from gradwire._format import storages
from gradwire._objects.walking import tensors_in
from gradwire.errors import GraphError

STORED = "stored"


def map_places(convert: Callable[[Any, str], Any], value: Any, path: str) -> Any:
    """Replaces each tensor and reference in plain containers with `convert(item, its path)`."""
    if isinstance(value, Tensor) or is_tagged(value):
        return convert(value, path)
    if type(value) is dict:
        labels = {key: ".".join(map(str, key[2:])) if is_tagged(key) else key for key in value}
        return {key: map_places(convert, x, f"{path}[{labels[key]!r}]") for key, x in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_places(convert, x, f"{path}[{at}]") for at, x in enumerate(value))
    return value


def _is_plain(tensor: Any) -> bool:
    is_dense = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_quantized
    return is_dense and not (tensor.is_meta or tensor.requires_grad or vars(tensor))


def _identity(tensor: Tensor) -> tuple[Any, ...]:
    """The same for the entries of a tied weight."""
    form = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj()
    return _torch.storage_id(tensor), *form


def _shared_storages(checkpoint: dict[str, Any]) -> Iterator[int | None]:
    """The storages that an optimizer's state shares with other tensors, as with a flat buffer.
    Those must stay in one message with them."""
    for member in checkpoint["members"].values():
        for insides in member.get("insides", {}).values():
            identities = {_identity(x) for x in tensors_in(insides["state"]) if _is_plain(x)}
            counts = collections.Counter(identity[0] for identity in identities)
            yield from (storage for storage, count in counts.items() if count > 1)
            others = tensors_in([insides["groups"], insides["attributes"]])
            yield from (_torch.storage_id(each) for each in others if _is_plain(each))


def take_out_tensors(checkpoint: dict[str, Any]) -> dict[str, Tensor]:
    """Leaves a reference in the place of each, and returns them by their paths."""
    tensors: dict[str, Tensor] = {}
    references: dict[tuple[Any, ...], tuple[Any, ...]] = {}
    shared = set(_shared_storages(checkpoint))

    def take(tensor: Any, path: str) -> Any:
        is_sharded = is_distributed(tensor) and not any(x.is_partial() for x in tensor.placements)
        local = tensor.detach().to_local() if is_sharded else tensor
        if not _is_plain(local) or (not is_sharded and _torch.storage_id(local) in shared):
            return tensor
        identity = (id(tensor),) if is_sharded or not local.numel() else _identity(local)
        if identity not in references:
            dims = [getattr(x, "dim", None) for x in tensor.placements] if is_sharded else None
            while path in tensors:  # Keys that differ may print alike.
                path += "'"
            tensors[path], references[identity] = tensor.detach(), (TAG, STORED, path, dims)
        return references[identity]

    originals = []  # No id may be used again meanwhile.
    for path, holder, key in layout.bulk_of(checkpoint):
        originals.append(holder[key])
        holder[key] = map_places(take, holder[key], path)
    for name, member in [*checkpoint["members"].items(), ("extra", checkpoint["extra"])]:
        if local := [each for each in tensors_in(member) if is_distributed(each)]:
            _check_rebuildable(name, local, checkpoint["rank"][1])
            checkpoint.setdefault("local", []).append(name)
    return tensors


def shared_name(path: str, tensor: Any, has_peers: bool) -> str:
    name = f"{path} {tensor.dtype} {list(tensor.shape)}"
    if is_distributed(tensor):
        return f"{name} on {tensor.device_mesh.mesh.min().item()}"
    return f"{name} {_C.checksum_of(storages.value_bytes(tensor).cpu()):08x}" if has_peers else name


def _check_rebuildable(name: str, tensors: list[Any], size: int) -> None:
    """Raises for DTensors that loading could not rebuild.

    These DTensors stay in their rank's description, and a message rebuilds one only on a
    one-dimensional mesh of all ranks.
    """
    everyone = list(range(ranks.position()[1]))
    if size != len(everyone) or any(each.device_mesh.mesh.tolist() != everyone for each in tensors):
        raise GraphError(
            f"{name} holds a DTensor that is no weight, gradient or plain optimizer state. Such a "
            "one can be saved only by all ranks, from a one-dimensional mesh of them"
        )
