"""Gives a rank its description back from a folder, with tensors that are still in their files."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner

from gradwire._checkpoints import layout, lazy_tensors, ranks, source
from gradwire._checkpoints.folders import resizing, storing
from gradwire._checkpoints.references import TAG
from gradwire._checkpoints.source import OpenFile, ReadOptions
from gradwire._format import folders
from gradwire.errors import FormatError


def read_folder(path: str, options: ReadOptions, group: Any) -> dict[str, Any]:
    """Verifies a folder, and returns this rank's checkpoint, whose "notes" say what was lost.

    The ranks of a group share the work of verifying. Without a group, this process does all of it.
    """
    rank, size = ranks.position(group)
    with ranks.together(group):
        folder = _Folder(path, options)
        writers = range(folder.ranks)
        folder.verify(writers if group is None else writers[rank::size])
    if group is not None and len(set(ranks.gather(group, folder.save))) > 1:
        raise FormatError(
            f"the ranks have found different saves, this one in {path}: all must name the same "
            "folder, while nothing else saves there"
        )
    with ranks.together(group):
        return folder.checkpoint_for(rank, size)


def read_whole(path: str, options: ReadOptions) -> dict[str, Any]:
    """Reads a folder as a single process would, whatever rank this process has."""
    folder = _Folder(path, options)
    folder.verify(range(folder.ranks))
    return folder.checkpoint_for(0, 1)


class _Folder:
    def __init__(self, path: str, options: ReadOptions) -> None:
        found = source.read_file(folders.manifest_path(path), options)
        self._manifest = folders.parse_manifest(path, found)
        self.save, self.ranks = self._manifest.save, self._manifest.ranks
        self._options, self._tensors = options, found["tensors"]
        self._files: dict[str, OpenFile] = {}
        self._data: dict[int, dict[str, Any]] = {}
        self._sharded: dict[str, Tensor] = {}

    def verify(self, writers: range) -> None:
        # All are opened first, so that a later save that removes them does no harm.
        paths = (path for writer in writers for path in self._manifest.files_of(writer))
        for path, file in [(path, self._open(path)) for path in paths]:
            try:
                file.verify(self._options)
            except FormatError as error:
                raise FormatError(f"{path}: {error}") from None

    def checkpoint_for(self, rank: int, size: int) -> dict[str, Any]:
        checkpoint = self._description(rank) if size == self.ranks else None
        if checkpoint is None or any(map(layout.is_partitioned, checkpoint["members"].values())):
            checkpoint = resizing.fit(list(map(self._description, range(self.ranks))), rank, size)
        for name, holder, key in layout.bulk_of(checkpoint):
            holder[key] = storing.map_places(self._find, holder[key], name)
        return checkpoint

    def _open(self, path: str) -> OpenFile:
        if path not in self._files:
            try:
                self._files[path] = OpenFile(path)
            except FileNotFoundError:
                raise FormatError(f"the checkpoint lacks its file {path}") from None
        return self._files[path]

    def _decode(self, path: str, writer: int, bulk: source.Bulk) -> Any:
        found = self._open(path).decode(self._options, bulk)
        self._manifest.check_label(found, writer, path)
        return found

    def _data_of(self, writer: int) -> dict[str, Any]:
        if writer not in self._data:
            path = self._manifest.files_of(writer).data
            self._data[writer] = self._decode(path, writer, lambda obj: [obj])
        return self._data[writer]

    def _description(self, writer: int) -> dict[str, Any]:
        """Reads one rank's description of its run.

        Its references are renamed to the names that all ranks share, so that descriptions can be
        compared.
        """
        path = self._manifest.files_of(writer).description
        layout.check(found := self._decode(path, writer, source.bulk_of_checkpoint))
        names = self._data_of(writer)["names"]

        def rename(value: Any, path: str) -> Any:
            return (*value[:2], names[value[2]], value[3]) if _is_stored(value) else value

        for name, holder, key in layout.bulk_of(found):
            holder[key] = storing.map_places(rename, holder[key], name)
        return {**found, "notes": []}

    def _find(self, value: Any, path: str) -> Any:
        """The tensor that a reference stands for."""
        if not _is_stored(value):
            return value
        name, dimensions = value[2:]
        sizes, dtype, chunks = self._tensors[name]
        # Finding every piece now leaves nothing to fail while the model is being written.
        pieces = {at: self._data_of(writer)["pieces"][name, at] for at, _, writer in chunks}
        if dimensions is None:
            return next(iter(pieces.values()))
        fill = functools.partial(_fill, name, sizes, dtype, pieces)
        value = lazy_tensors.sharded_value(sizes, dtype, dimensions, fill)
        return self._sharded.setdefault(name, value)  # A tied weight stays one object.


def _is_stored(value: Any) -> bool:
    return not isinstance(value, Tensor) and value[:2] == (TAG, storing.STORED)


def _fill(name: str, sizes: Any, dtype: Any, pieces: dict[Any, Tensor], target: Tensor) -> None:
    """Copies a tensor's saved pieces into the target, or into this rank's shard of it.

    torch's load planner says which part of which piece goes where.
    """
    chunks = [dcp.ChunkStorageMetadata(torch.Size(at), each.shape) for at, each in pieces.items()]
    stored = dcp.TensorStorageMetadata(dcp.TensorProperties(dtype), torch.Size(sizes), chunks)
    is_direct = lazy_tensors.is_distributed(target) or type(target.detach()) is Tensor
    whole = target.detach() if is_direct else torch.empty(sizes, dtype=dtype)
    planner = DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    planner.set_up_planner({name: whole}, dcp.Metadata({name: stored}))
    with torch.no_grad():
        for item in planner.create_local_plan().items:
            piece = pieces[tuple(item.storage_index.offset or ())]
            spans = zip(item.storage_offsets, item.lengths, strict=True)
            window = tuple(slice(start, start + length) for start, length in spans)
            lazy_tensors.copy_into(planner.resolve_tensor(item), piece[window])
        if not is_direct:
            target.copy_(whole)
