"""Reads and writes safetensors files, with a state dict's `_metadata` among their metadata."""

import importlib
import json
from pathlib import Path
from types import ModuleType
from typing import Any

from gradwire._checkpoints.convert.losses import Losses
from gradwire._torch import versions_of, with_versions
from gradwire.errors import Error, FormatError

_VERSIONS_KEY = "state_dict._metadata"


def _library() -> ModuleType:
    try:
        importlib.import_module("safetensors.torch")
    except ImportError:
        raise Error("this needs the safetensors package: pip install safetensors") from None
    return importlib.import_module("safetensors")


def can_hold(versions: dict[str, Any]) -> bool:
    try:
        return bool(json.loads(json.dumps(versions)) == versions)
    except (TypeError, ValueError):
        return False


def read(source: Path, losses: Losses) -> dict[str, Any]:
    safetensors = _library()
    try:
        with safetensors.safe_open(source, "pt") as opened:
            metadata = opened.metadata() or {}
        versions = json.loads(metadata.get(_VERSIONS_KEY, "{}"))
        tensors = safetensors.torch.load_file(source)
    except (safetensors.SafetensorError, json.JSONDecodeError) as error:
        raise FormatError(f"{source} is not a valid safetensors file: {error}") from error
    for name in sorted(metadata.keys() - {"format", _VERSIONS_KEY}):
        losses.add("safetensors metadata", name)
    return with_versions(tensors, versions)


def to_bytes(tensors: dict[str, Any]) -> bytes:
    metadata = {"format": "pt"}
    if versions := versions_of(tensors):
        metadata[_VERSIONS_KEY] = json.dumps(versions)
    data: bytes = _library().torch.save(tensors, metadata)
    return data
