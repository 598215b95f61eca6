"""Moves content between gradwire, torch.save and safetensors files, and notes what is lost."""

import collections
import importlib
import pickle
import zipfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from gradwire._checkpoints import is_checkpoint
from gradwire._checkpoints.references import PLAIN, memory_of
from gradwire._format import files
from gradwire._format.files import replacing
from gradwire._messages.decoding import decode
from gradwire._messages.encoding import encode
from gradwire._replay.context import LoadContext
from gradwire._stages import Stage
from gradwire.errors import Error, FormatError

# What torch.load reads with weights_only=True, beside tensors and containers.
_TORCH_VALUES = (*PLAIN, set)
_EXAMPLES = 3


class Losses:
    def __init__(self) -> None:
        self._names: dict[str, list[str]] = collections.defaultdict(list)

    def add(self, what: str, name: str) -> None:
        self._names[what].append(name or "the content")

    def lines(self) -> list[str]:
        lines = []
        for what, names in self._names.items():
            more = f" and {len(names) - _EXAMPLES} more" if len(names) > _EXAMPLES else ""
            # A name from a file must not reach the terminal as control characters.
            shown = (name if name.isprintable() else repr(name) for name in names[:_EXAMPLES])
            lines.append(f"{what}: {', '.join(shown)}{more}")
        return lines


class _WithoutClasses(LoadContext):
    """The command has none of a user's classes, so it takes the contents of their instances."""

    def __init__(self, losses: Losses) -> None:
        super().__init__("cpu")
        self._losses = losses

    def rebuild(self, kind: str, payload: Any) -> Any:
        if kind in ("enum_member", "registered") and type(payload) is tuple and len(payload) == 2:
            self._losses.add("the class", str(payload[0]))
            return payload[1]
        return super().rebuild(kind, payload)


def read(source: Path, losses: Losses, key: bytes | None) -> tuple[str, Any]:
    """Returns the file's format and its content, and runs no code or op from it."""
    with source.open("rb") as file:
        start = file.read(9)
    is_torch = start.startswith(b"PK\x03\x04") or start[:1] + start[2:4] == b"\x80\x8a\x0a"
    if start[8:] == b"{" and not is_torch:
        safetensors = _safetensors()
        try:
            with safetensors.safe_open(source, "pt") as opened:
                for name in (opened.metadata() or {}).keys() - {"format"}:
                    losses.add("safetensors metadata", name)
            return "safetensors", safetensors.torch.load_file(source)
        except safetensors.SafetensorError as error:
            raise FormatError(f"{source} is not a valid safetensors file: {error}") from error
    if is_torch:
        return "torch", _read_torch(source)
    with files.reading(source, key=key) as message:
        return "gradwire", decode(message, _WithoutClasses(losses), graph=False)


def _read_torch(source: Path) -> Any:
    try:
        return torch.load(source, "cpu", weights_only=True, mmap=zipfile.is_zipfile(source))
    except pickle.UnpicklingError as error:
        raise FormatError(
            f"{source} holds more than weights, and reading it would run code. If you trust it, "
            "load it in Python and pass its state dict to gw.save"
        ) from error
    except Exception as error:  # A damaged pickle fails in many ways.
        reason = str(error).partition("\n")[0]
        raise FormatError(f"{source} is not a valid torch.save file: {reason}") from error


def fit(content: Any, target_format: str, losses: Losses) -> Any:
    """Returns as much of `content` as the format can hold."""
    if target_format == "gradwire":
        return content
    if is_checkpoint(content):
        content = _model_of(content, losses)
    content = _without_graphs(content, "", losses, {})
    return _flat_and_dense(content, losses) if target_format == "safetensors" else content


def write(content: Any, target: Path, target_format: str, key: bytes | None) -> None:
    if target_format == "gradwire":
        encode(content, key=key, replies=False).save(target)
        return
    # A raw file may take only part of a write, which neither library checks.
    with replacing(target) as file, open(file.fileno(), "wb", closefd=False) as buffered:
        if target_format == "torch":
            torch.save(content, buffered)
        else:
            buffered.write(_safetensors().torch.save(content, {"format": "pt"}))


def _safetensors() -> ModuleType:
    try:
        importlib.import_module("safetensors.torch")
    except ImportError:
        raise Error("this needs the safetensors package: pip install safetensors") from None
    return importlib.import_module("safetensors")


def _model_of(checkpoint: dict[str, Any], losses: Losses) -> Any:
    try:
        members = dict(checkpoint["members"])
        model = members.pop("model")
        for name, gradient in model["gradients"].items():
            if gradient is not None:
                losses.add(".grad", name)
        for name in model["transient"]:
            losses.add("non-persistent buffers", name)
        extra = [] if checkpoint["extra"] is None else ["extra"]
        for name in [*members, "the random state", *extra]:
            losses.add("the rest of a checkpoint", name)
        return model["state_dict"]
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise FormatError(f"the checkpoint is malformed: {error!r}") from error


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
    if isinstance(value, dict | list | tuple) and type(value) is not torch.Size:
        items = {
            key: _without_graphs(item, name, losses, seen)
            for key, name, item in _items(value, path)
        }
        if isinstance(value, dict):
            return items
        return list(items.values()) if isinstance(value, list) else tuple(items.values())
    if type(value) in _TORCH_VALUES:
        return value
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
            elif (memory := memory_of(value)) in memories:
                losses.add("shared memory (each name gets a copy)", name)
                value = value.clone()
            elif memory is not None:
                memories.add(memory)
            flat[name] = value
    return flat
