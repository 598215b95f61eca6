"""gradwire as the storage of torch.distributed.checkpoint."""

import contextlib
import functools
import os
import shutil
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult

from gradwire._checkpoints import ranks
from gradwire._checkpoints.folders import manifest, storing
from gradwire._format import files
from gradwire._format.signing import Key
from gradwire._messages.encoding import encode
from gradwire._messages.public import load
from gradwire.errors import Error

_side_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def prepare_folder(
    folder: str, checkpoint: dict[str, Any], group: Any, key: Key | None, blocking: bool
) -> Callable[[], None]:
    """Returns what plans, writes and commits. Unless `blocking`, that has a copy of all that it
    needs, and any thread may run it."""
    names = [manifest.new_save_name()]
    with ranks.naming_lost_ranks():
        dist.broadcast_object_list(names, group=group, group_src=0)
    with ranks.together(group):
        tensors, (rank, size) = storing.take_out_tensors(checkpoint), checkpoint["rank"]
        label = {"save": names[0], "writer": rank}
        description = encode(checkpoint | label, graph=False, key=key, replies=False).to_bytes()
        if not blocking:
            tensors = {path: each.to("cpu", copy=True) for path, each in tensors.items()}
    writer = _FolderWriter(folder, names[0], rank, size, key, description)
    return functools.partial(_save, tensors, writer, group if blocking else _side_group(group))


def _save(tensors: dict[str, Any], writer: "_FolderWriter", group: Any) -> None:
    writer.names = {
        path: storing.shared_name(path, x, writer.size > 1) for path, x in tensors.items()
    }
    named = {writer.names[path]: each for path, each in tensors.items()}
    planner = DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    try:
        with ranks.naming_lost_ranks():
            save(named, storage_writer=writer, planner=planner, process_group=group)
    except CheckpointException as caught:
        error, _ = caught.failures.get(writer.rank) or next(iter(caught.failures.values()))
        raise error from None


def _side_group(group: Any) -> Any:
    """The same ranks, for collectives that run while the training's own do."""
    if group not in _side_groups:
        members = dist.get_process_group_ranks(group)
        _side_groups[group] = dist.new_group(
            members, backend="gloo", use_local_synchronization=True
        )
    return _side_groups[group]


class _FolderWriter(StorageWriter):
    """Whatever fails or is killed before the manifest is replaced, the last save stays whole.

    Only rank 0 is asked to `prepare_global_plan` and to `finish`.
    """

    def __init__(
        self, folder: str, save: str, rank: int, size: int, key: Key | None, description: bytes
    ) -> None:
        self.rank, self.size = rank, size
        self.names: dict[str, str] = {}
        self._folder, self._save, self._key, self._description = folder, save, key, description

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return True

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        pass

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        os.makedirs(self._folder, exist_ok=True)
        path = os.path.join(self._folder, manifest.MANIFEST)
        files.refuse_read_only(path)
        # With a manifest that cannot be read, it is unknown which save counts.
        with contextlib.suppress(Error, OSError, LookupError, TypeError):
            self._remove_saves_but(load(path, graph=False)["save"] if os.path.exists(path) else "")
        os.mkdir(os.path.join(self._folder, self._save))
        files.sync_folder(self._folder)
        files.sync_folder(os.path.dirname(os.path.realpath(self._folder)))
        return plans

    def _write(self, content: dict[str, Any], path: str) -> None:
        encode(content, graph=False, key=self._key, replies=False).save(path, durable=True)

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Any:
        if not os.path.isdir(os.path.join(self._folder, self._save)):
            raise Error(f"{self._folder} is not on a file system that all the ranks share")
        pieces = {
            (item.index.fqn, tuple(item.index.offset or ())): planner.resolve_data(item)
            for item in plan.items
        }
        description, data = manifest.files_of(self._folder, self._save, self.rank)
        files.write_all(description, self._description, durable=True)
        self._write(
            {"save": self._save, "writer": self.rank, "names": self.names, "pieces": pieces}, data
        )
        done: Any = torch.futures.Future()
        done.set_result([WriteResult(item.index, 0, self.rank) for item in plan.items])
        return done

    def finish(self, metadata: Any, results: list[list[WriteResult]]) -> None:
        writers = {each.index: each.storage_data for result in results for each in result}
        tensors = {
            name: (
                tuple(found.size),
                found.properties.dtype,
                [
                    (
                        tuple(x.offsets),
                        tuple(x.sizes),
                        writers[MetadataIndex(name, x.offsets)],
                    )
                    for x in found.chunks
                ],
            )
            for name, found in metadata.state_dict_metadata.items()
        }
        content = {
            "format": manifest.FORMAT,
            "version": manifest.VERSION,
            "save": self._save,
            "ranks": self.size,
            "tensors": tensors,
        }
        self._write(content, os.path.join(self._folder, manifest.MANIFEST))
        self._remove_saves_but(self._save)

    def _remove_saves_but(self, kept: str) -> None:
        for name in os.listdir(self._folder):
            if name != kept and manifest.SAVE_NAME.fullmatch(name):
                shutil.rmtree(os.path.join(self._folder, name), ignore_errors=True)
