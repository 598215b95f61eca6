"""Gives a rank its description back from a folder, with tensors that are still in their files."""

import functools
import os
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)

from gradwire._checkpoints import layout, ranks, source, unread
from gradwire._checkpoints.folders import manifest, resizing, storing
from gradwire._checkpoints.references import TAG
from gradwire._checkpoints.source import OpenFile, ReadOptions
from gradwire.errors import FormatError


def read_folder(
    path: str, options: ReadOptions, group: Any
) -> tuple[dict[str, Any], list[ranks.Note]]:
    """A group shares the work of verifying. Without one, this process verifies all."""
    rank, size = ranks.position(group)
    with ranks.together(group):
        folder = _Folder(path, options)
        for writer in range(folder.ranks)[
            slice(None) if group is None else slice(rank, None, size)
        ]:
            folder.verify(writer)
    with ranks.together(group):
        notes: list[ranks.Note] = []
        if size == folder.ranks:
            checkpoint = folder.description(rank)
        if size != folder.ranks or resizing.is_partitioned(checkpoint):
            descriptions = [folder.description(writer) for writer in range(folder.ranks)]
            checkpoint, notes = resizing.fit(descriptions, rank, size)
        for name, holder, key in layout.bulk_of(checkpoint):
            holder[key] = storing.map_places(folder.find, holder[key], name)
        return checkpoint, notes


class _Folder:
    def __init__(self, path: str, options: ReadOptions) -> None:
        self._path, self._options = path, options
        if not os.path.exists(os.path.join(path, manifest.MANIFEST)):
            raise FormatError(f"{path} has no {manifest.MANIFEST}, so no save there was completed")
        found = source.read_file(os.path.join(path, manifest.MANIFEST), options)
        if not isinstance(found, dict) or found.get("format") != manifest.FORMAT:
            raise FormatError(f"{path} is not a folder that save_checkpoint wrote with group=")
        if found["version"] != manifest.VERSION:
            raise FormatError(f"this checkpoint has version {found['version']!r}; upgrade gradwire")
        self._save, self.ranks, self._tensors = found["save"], found["ranks"], found["tensors"]
        if not manifest.SAVE_NAME.fullmatch(str(self._save)) or type(self.ranks) is not int:
            raise FormatError("the checkpoint's manifest is malformed")
        self._files: dict[str, OpenFile] = {}
        self._data: dict[int, dict[str, Any]] = {}
        self._sharded: dict[str, Tensor] = {}

    def _open(self, path: str) -> OpenFile:
        if path not in self._files:
            try:
                self._files[path] = OpenFile(path)
            except FileNotFoundError:
                raise FormatError(f"the checkpoint lacks its file {path}") from None
        return self._files[path]

    def verify(self, writer: int) -> None:
        for path in manifest.files_of(self._path, self._save, writer):
            file = self._open(path)
            try:
                file.verify(self._options)
            except FormatError as error:
                raise FormatError(f"{path}: {error}") from None

    def _decode(self, writer: int, which: int, bulk: source.Bulk) -> Any:
        path = manifest.files_of(self._path, self._save, writer)[which]
        found = self._open(path).decode(self._options, bulk)
        if (found["save"], found["writer"]) != (self._save, writer):
            raise FormatError(f"{path} belongs to another save or another rank")
        return found

    def _data_of(self, writer: int) -> dict[str, Any]:
        if writer not in self._data:
            self._data[writer] = self._decode(writer, 1, lambda obj: [obj])
        return self._data[writer]

    def description(self, writer: int) -> dict[str, Any]:
        """Its references have the names that the ranks share, so that they can be compared."""
        layout.check(found := self._decode(writer, 0, source.bulk_of_checkpoint))
        names = self._data_of(writer)["names"]

        def rename(value: Any, path: str) -> Any:
            return (*value[:2], names[value[2]], value[3]) if _is_stored(value) else value

        for name, holder, key in layout.bulk_of(found):
            holder[key] = storing.map_places(rename, holder[key], name)
        return found  # type: ignore[no-any-return]

    def find(self, value: Any, path: str) -> Any:
        """The tensor that a reference stands for."""
        if not _is_stored(value):
            return value
        name, dimensions = value[2:]
        sizes, dtype, chunks = self._tensors[name]
        # Finding every piece now leaves nothing to fail while the model is being written.
        pieces = {
            offsets: self._data_of(writer)["pieces"][name, offsets] for offsets, _, writer in chunks
        }
        if dimensions is None:
            return next(iter(pieces.values()))
        fill = functools.partial(_fill, name, sizes, dtype, pieces)
        return self._sharded.setdefault(name, unread.sharded_value(sizes, dtype, dimensions, fill))


def _is_stored(value: Any) -> bool:
    return not isinstance(value, Tensor) and value[:2] == (TAG, storing.STORED)


def _fill(
    name: str, sizes: Any, dtype: torch.dtype, pieces: dict[Any, Tensor], target: Tensor
) -> None:
    """torch says which part of which piece goes where in the target, or in this rank's shard."""
    chunks = [ChunkStorageMetadata(torch.Size(at), each.shape) for at, each in pieces.items()]
    stored = TensorStorageMetadata(TensorProperties(dtype), torch.Size(sizes), chunks)
    is_direct = unread.is_distributed(target) or type(target.detach()) is Tensor
    whole = target.detach() if is_direct else torch.empty(sizes, dtype=dtype)
    planner = DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    planner.set_up_planner({name: whole}, Metadata({name: stored}))
    with torch.no_grad():
        for item in planner.create_local_plan().items:
            piece = pieces[tuple(item.storage_index.offset or ())]
            window = tuple(
                map(
                    slice,
                    item.storage_offsets,
                    map(sum, zip(item.storage_offsets, item.lengths, strict=True)),
                )
            )
            unread.copy_into(planner.resolve_tensor(item), piece[window])
        if not is_direct:
            target.copy_(whole)
