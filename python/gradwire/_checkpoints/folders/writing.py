"""gradwire as the storage of torch.distributed.checkpoint."""

import contextlib
import dataclasses
import functools
import os
import shutil
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.storage import WriteResult

from gradwire._checkpoints import ranks
from gradwire._checkpoints.folders import manifest, storing
from gradwire._format import files
from gradwire._format.signing import Key
from gradwire._messages.encoding import encode
from gradwire._messages.public import load
from gradwire.errors import Error

_side_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def plan_folder(
    folder: str, checkpoint: dict[str, Any], group: Any, key: Key | None, blocking: bool
) -> Callable[[], None]:
    """Returns what writes and commits. Unless `blocking`, that has a copy, and any thread may run
    it."""
    with ranks.together(group):
        tensors = storing.take_out_tensors(checkpoint)
    writer = _FolderWriter(folder, checkpoint, key, copies=not blocking)
    planner = dcp.DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    try:
        with ranks.naming_lost_ranks():
            dcp.save(tensors, storage_writer=writer, planner=planner, process_group=group)
    except dcp.CheckpointException as failures:
        error, _ = failures.failures.get(ranks.position(group)[0]) or next(
            iter(failures.failures.values())
        )
        raise error from None
    return functools.partial(writer.flush, group if blocking else _side_group(group))


def _side_group(group: Any) -> Any:
    """The same ranks, for collectives that run while the training's own do."""
    if group not in _side_groups:
        members = dist.get_process_group_ranks(group)
        _side_groups[group] = dist.new_group(
            members, backend="gloo", use_local_synchronization=True
        )
    return _side_groups[group]


class _FolderWriter(dcp.StorageWriter):
    """torch's calls only settle what goes where. Nothing touches the disk before `flush`."""

    def __init__(
        self, folder: str, checkpoint: dict[str, Any], key: Key | None, copies: bool
    ) -> None:
        self._folder, self._checkpoint, self._key, self._copies = folder, checkpoint, key, copies
        self._rank, self._size = checkpoint["rank"]
        self._save = ""
        self._writes: list[Callable[[], None]] = []
        self._manifest: dict[str, Any] | None = None

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return True

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        pass

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        save = manifest.new_save_name()
        return [dataclasses.replace(plan, storage_data=save) for plan in plans]

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Any:
        self._save = plan.storage_data
        pieces = {
            (item.index.fqn, tuple(item.index.offset or ())): planner.resolve_data(item)
            for item in plan.items
        }
        label = {"save": self._save, "writer": self._rank}
        contents = self._checkpoint | label, {"pieces": pieces} | label
        paths = manifest.files_of(self._folder, self._save, self._rank)
        for path, content in zip(paths, contents, strict=True):
            outgoing = encode(content, graph=False, key=self._key, replies=False)
            write = functools.partial(outgoing.save, path, durable=True)
            if self._copies:
                write = functools.partial(files.write_all, path, outgoing.to_bytes(), durable=True)
            self._writes.append(write)
        done: Any = torch.futures.Future()
        done.set_result([WriteResult(item.index, 0, self._rank) for item in plan.items])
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
                        writers[dcp.metadata.MetadataIndex(name, x.offsets)],
                    )
                    for x in found.chunks
                ],
            )
            for name, found in metadata.state_dict_metadata.items()
        }
        self._manifest = {
            "format": manifest.FORMAT,
            "version": manifest.VERSION,
            "save": self._save,
            "ranks": self._size,
            "tensors": tensors,
        }

    def flush(self, group: Any) -> None:
        """Whatever fails or is killed before the manifest is replaced, the last save stays
        whole."""
        is_leader = self._manifest is not None
        with ranks.together(group):
            if is_leader:
                self._make_room()
        with ranks.together(group):
            if not os.path.isdir(os.path.join(self._folder, self._save)):
                raise Error(f"{self._folder} is not on a file system that all the ranks share")
            while self._writes:
                self._writes.pop()()
        with ranks.together(group):
            if is_leader:
                self._commit()

    def _make_room(self) -> None:
        os.makedirs(self._folder, exist_ok=True)
        path = os.path.join(self._folder, manifest.MANIFEST)
        files.refuse_read_only(path)
        # With a manifest that cannot be read, it is unknown which save counts.
        with contextlib.suppress(Error, OSError, LookupError, TypeError):
            self._remove_saves_but(load(path, graph=False)["save"] if os.path.exists(path) else "")
        os.mkdir(os.path.join(self._folder, self._save))
        files.sync_folder(self._folder)
        files.sync_folder(os.path.dirname(os.path.realpath(self._folder)))

    def _commit(self) -> None:
        outgoing = encode(self._manifest, graph=False, key=self._key, replies=False)
        outgoing.save(os.path.join(self._folder, manifest.MANIFEST), durable=True)
        self._remove_saves_but(self._save)

    def _remove_saves_but(self, kept: str) -> None:
        for name in os.listdir(self._folder):
            if name != kept and manifest.SAVE_NAME.fullmatch(name):
                shutil.rmtree(os.path.join(self._folder, name), ignore_errors=True)
