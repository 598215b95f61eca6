"""Knows a file's format by its content, reads it, and joins shards."""

from pathlib import Path
from typing import Any

from gradwire import _C
from gradwire._checkpoints import layout
from gradwire._checkpoints.convert import pickles, safetensors_files
from gradwire._checkpoints.convert.finding import Source
from gradwire._checkpoints.convert.losses import Losses
from gradwire._checkpoints.missing_classes import DeferringContext
from gradwire._checkpoints.source import ReadOptions
from gradwire._format import files, folders
from gradwire._format.inspection.text import some_of
from gradwire._messages.decoding import decode
from gradwire._messages.store import Store
from gradwire._torch import versions_of, with_versions
from gradwire.errors import FormatError
from gradwire.limits import DEFAULT_LIMITS

_PICKLES = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))


class _WithoutClasses(DeferringContext):
    """The command has none of a user's classes, so it takes the contents of their instances."""

    def __init__(self, losses: Losses) -> None:
        super().__init__("cpu")
        self._losses = losses

    def rebuild(self, kind: str, payload: Any) -> Any:
        if kind in ("enum_member", "registered") and type(payload) is tuple and len(payload) == 2:
            self._losses.add("the class", str(payload[0]))
            return payload[1]
        return super().rebuild(kind, payload)


def read(source: Source, losses: Losses, key: bytes | None) -> tuple[str, Any]:
    if source.is_checkpoint_folder:
        from gradwire._checkpoints.folders.reading import read_whole

        options = ReadOptions("cpu", key=key, context=lambda *_: _WithoutClasses(losses))
        with folders.reading_checkpoint(TypeError, ValueError):
            return "folder", read_whole(str(source.path), options)
    if not source.is_sharded:
        return _read_file(source.path, losses, key)
    joined: dict[str, Any] = {}
    versions: dict[str, Any] = {}
    formats = set()
    for path in source.files:
        shard_format, shard = _read_file(path, losses, key)
        formats.add(shard_format)
        if not isinstance(shard, dict):
            raise FormatError(f"{path} holds no state dict, as a shard must")
        versions |= versions_of(shard)
        for name, value in shard.items():
            if source.places.get(name, path) != path:
                continue
            if name in joined:
                raise FormatError(f"two shards of {source.path} have {name}")
            joined[name] = value
    if missing := [name for name in source.places if name not in joined]:
        raise FormatError(f"{source.path} lists tensors that their shards lack: {some_of(missing)}")
    if len(formats) > 1:
        raise FormatError(f"the shards of {source.path} are in several formats")
    return formats.pop(), with_versions(dict.fromkeys(source.places) | joined, versions)


def _read_appended(path: Path, losses: Losses, key: bytes | None) -> Any:
    with Store(str(path), key, DEFAULT_LIMITS) as store:
        if store.truncation is not None:
            losses.add("a truncated message", "the last one")
        if store.has_graph:
            losses.add("backward graphs", "")
        content = {name: column[:] for name, column in store.columns.items()}
    return content[None] if list(content) == [None] else content


def _read_file(path: Path, losses: Losses, key: bytes | None) -> tuple[str, Any]:
    with path.open("rb") as file:
        start = file.read(_C.HEADER_SIZE)
    # This comes first, since the length before it may look like the start of anything.
    if start[4:9] == b"\0\0\0\0{":
        return "safetensors", safetensors_files.read(path, losses)
    if start.startswith((b"PK\x03\x04", *_PICKLES)):
        return "torch", pickles.read(path)
    if start.startswith(b"version https://git-lfs"):
        raise FormatError(f"{path} is only a pointer of Git LFS: fetch the file with git lfs pull")
    if path.stat().st_size > _C.read_header(start).size:
        return "appended", _read_appended(path, losses, key)
    with files.reading(path, key=key) as message:
        context = _WithoutClasses(losses)
        context.refuses_parts = True
        content = decode(message, context, graph=False)
    layout.check_alone(content)
    return "gradwire", content
