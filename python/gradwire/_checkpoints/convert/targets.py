"""What each format can hold, and writing it."""

import argparse
import types
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any

import torch

from gradwire._checkpoints import is_checkpoint
from gradwire._checkpoints.convert import entries, safetensors_files
from gradwire._checkpoints.convert.losses import Losses
from gradwire._format.files import replacing
from gradwire._messages.encoding import encode
from gradwire._objects.sending import sent_tensors
from gradwire._stages import Stage
from gradwire._torch import versions_of, with_versions
from gradwire.errors import Error

# What torch.load reads with weights_only=True, beside tensors and containers.
_TORCH_VALUES = (
    *(type(None), bool, int, float, complex, str, bytes, bytearray, set),
    *(torch.dtype, torch.device, torch.Size),
)


def fit(content: Any, target_format: str, losses: Losses) -> Any:
    """Returns as much of `content` as the format can hold."""
    if target_format == "gradwire":
        # Reading a graph would run its ops, so one does not survive even in this format.
        if not all(tensor.is_leaf for tensor in sent_tensors(content)):
            losses.add("backward graphs", "")
        return content
    if is_checkpoint(content):
        content = entries.model_of(content, losses)
    content = _without_graphs(content, "", losses, {})
    return _flat_and_dense(content, losses) if target_format == "safetensors" else content


def write(content: Any, target: Path, target_format: str, key: bytes | None) -> None:
    if target_format == "gradwire":
        encode(content, graph=False, grads=True, key=key, replies=False).save(target)
        return
    # A raw file may take only part of a write, which neither library checks.
    with replacing(target) as file, open(file.fileno(), "wb", closefd=False) as buffered:
        if target_format == "torch":
            torch.save(content, buffered)
        else:
            buffered.write(safetensors_files.to_bytes(content))


def _items(value: Any, path: str) -> Iterator[tuple[Any, str, Any]]:
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield key, f"{path}.{key}" if path else str(key), item


def _without_graphs(value: Any, path: str, losses: Losses, seen: dict[int, Any]) -> Any:
    """What torch.save can hold, with None for each value that it cannot.

    `_objects.walking` would keep each container's class, and `weights_only=True` reads only plain
    dicts, lists and tuples.
    """
    if isinstance(value, Stage):
        losses.add("a stage's programs", path)
        tensors = _without_graphs(value.state_dict(keep_vars=True), path, losses, seen)
        return {name: tensor.detach() for name, tensor in tensors.items()}
    if isinstance(value, torch.Tensor):
        if id(value) not in seen:
            if not value.is_leaf:
                losses.add("backward graphs", path)
            if (value.is_leaf or value.retains_grad) and value.grad is not None:
                losses.add(".grad", path)
            seen[id(value)] = value if value.is_leaf else value.detach()
        return seen[id(value)]
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        losses.add("namespaces (written as dicts)", path)
        value = vars(value)
    if isinstance(value, dict | list | tuple) and type(value) is not torch.Size:
        items = {key: _without_graphs(x, at, losses, seen) for key, at, x in _items(value, path)}
        if isinstance(value, dict):
            versions = versions_of(value) or None
            return with_versions(items, _without_graphs(versions, path, losses, seen))
        return list(items.values()) if isinstance(value, list) else tuple(items.values())
    # Empty bytes are pickled as a call that weights_only=True refuses.
    if type(value) in _TORCH_VALUES and (value or type(value) is not bytes):
        return value
    if isinstance(value, PurePath):
        losses.add("paths (written as text)", path)
        return str(value)
    if type(value).__module__ == "numpy" and value.dtype.kind in "biufc":
        losses.add("NumPy's types (written as tensors)", path)
        return torch.asarray(value, copy=True)
    losses.add(f"values of type {type(value).__name__}", path)
    return None


def _flat_and_dense(content: Any, losses: Losses) -> dict[str, torch.Tensor]:
    flat: dict[str, torch.Tensor] = {}
    memories = set()
    pending = [("tensor" if isinstance(content, torch.Tensor) else "", content)]
    for name, value in pending:
        if isinstance(value, dict | list | tuple):
            if name or not isinstance(value, dict):
                losses.add("nesting (names are joined with dots)", name)
            if versions_of(value) and (name or not safetensors_files.can_hold(versions_of(value))):
                losses.add("a state dict's _metadata", name)
            pending += [(path, item) for _, path, item in _items(value, name)]
        elif not isinstance(value, torch.Tensor):
            losses.add("values that are not tensors", name)
        elif name in flat:
            raise Error(f"two tensors would both be named {name!r}")
        elif value.is_meta or value.is_quantized or value.dtype == torch.complex128:
            losses.add("tensors of this kind, which are left out", name)
        else:
            if value.requires_grad:
                losses.add("requires_grad", name)
            if value.layout != torch.strided:
                losses.add("sparse layouts (written dense)", name)
            value = value.detach().to_dense().resolve_conj().resolve_neg()
            if not value.is_contiguous():
                losses.add("strides (written contiguous)", name)
                value = value.contiguous()
            elif (memory := value.untyped_storage().data_ptr()) in memories:
                losses.add("shared memory (each name gets a copy)", name)
                value = value.clone()
            elif memory:
                memories.add(memory)
            flat[name] = value
    versions = versions_of(content)
    return with_versions(flat, versions) if safetensors_files.can_hold(versions) else flat
