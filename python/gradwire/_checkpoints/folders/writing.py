"""Writes what torch.distributed.checkpoint has planned, and commits it.

Its planner is called from here, since its `save` needs a group that torch has registered, and a
background save must outlive `destroy_process_group`.
"""

import atexit
import contextlib
import functools
import math
import os
import shutil
import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.planner import SavePlan

from gradwire import _torch
from gradwire._checkpoints import ranks
from gradwire._checkpoints.folders import storing
from gradwire._format import files, folders
from gradwire._format.signing import Key
from gradwire._messages.encoding import encode
from gradwire.errors import Error, GraphError

# For each group, the same ranks, for collectives that run while the training's own do, or
# just before the process exits.
_side_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
# Freeing a group joins its threads. One that frees a tensor while Python exits aborts the process.
atexit.register(_side_groups.clear)


def prepare_folder(
    folder: str, checkpoint: dict[str, Any], group: Any, key: Key | None, blocking: bool
) -> Callable[[], None]:
    """Returns what plans, writes and commits. Unless `blocking`, that has a copy of all that it
    needs, and any thread may run it."""
    save = ranks.gather(group, folders.new_save_name())[0]
    with ranks.together(group):
        tensors, (rank, size) = storing.take_out_tensors(checkpoint), checkpoint["rank"]
        labeled = checkpoint | {"save": save, "writer": rank}
        description = encode(labeled, graph=False, key=key, replies=False).to_bytes()
        if not blocking:
            tensors = {path: each.to("cpu", copy=True) for path, each in tensors.items()}
    # A script often ends with a save, and gloo's threads must have let go of its tensors by then.
    if not blocking or "gloo" in dist.get_backend_config(group):
        if group not in _side_groups:
            with ranks.naming_lost_ranks():
                _side_groups[group] = _torch.unregistered_group(group, f"gradwire/{save}")
        group = _side_groups[group]
    manifest = folders.Manifest(folder, save, size)
    return functools.partial(_save, description, tensors, manifest, group, key)


def _save(
    description: bytes, tensors: Any, manifest: folders.Manifest, group: Any, key: Key | None
) -> None:
    """Writes this rank's files. Rank 0 also makes the save's subfolder, and commits it.

    If a rank fails or is killed before the manifest is replaced, the previous save stays whole.
    """
    folder, save, size = manifest
    is_first = (rank := group.rank()) == 0
    planner = DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    with ranks.together(group):
        names = {path: storing.shared_name(path, each, size > 1) for path, each in tensors.items()}
        named = {names[path]: each for path, each in tensors.items()}
        planner.set_up_planner(named, is_coordinator=is_first)
        offer = planner.create_local_plan()
    plans: Any = [None] * size if is_first else None
    with ranks.naming_lost_ranks():
        dist.gather_object(offer, plans, group=group, group_dst=0)
    with ranks.together(group):
        if is_first:
            _check_covered(plans)
            plans, _ = planner.create_global_plan(plans)
            _begin(folder, save)
    own: list[Any] = [None]
    with ranks.naming_lost_ranks():
        dist.scatter_object_list(own, plans, group=group, group_src=0)
    with ranks.together(group):
        if not os.path.isdir(os.path.join(folder, save)):
            raise Error(
                f"{folder} is not the folder of rank 0: all ranks must name the same one, on a "
                "file system that they share"
            )
        pieces = {
            (item.index.fqn, tuple(item.index.offset or ())): planner.resolve_data(item)
            for item in planner.finish_plan(own[0]).items
        }
        data = {"save": save, "writer": rank, "names": names, "pieces": pieces}
        files.write_all(manifest.files_of(rank).description, description, durable=True)
        _write(data, manifest.files_of(rank).data, key)
    with ranks.together(group):
        if is_first:
            content = {"format": folders.FORMAT, "version": folders.VERSION, "save": save}
            content |= {"ranks": size, "tensors": _table_of(plans)}
            _write(content, os.path.join(folder, folders.MANIFEST), key)
            _remove_saves_but(folder, save)


def _table_of(plans: list[SavePlan]) -> dict[str, Any]:
    """The manifest's `tensors`."""
    table: dict[str, Any] = {}
    for writer, plan in enumerate(plans):
        for item in plan.items:
            found: Any = item.tensor_data
            form = tuple(found.size), found.properties.dtype
            *_, chunks = table.setdefault(item.index.fqn, (*form, []))
            chunks.append((tuple(found.chunk.offsets), tuple(found.chunk.sizes), writer))
    return table


def _check_covered(plans: list[SavePlan]) -> None:
    for name, (sizes, _, chunks) in _table_of(plans).items():
        distinct = {(offsets, lengths) for offsets, lengths, _ in chunks}
        if sum(math.prod(lengths) for _, lengths in distinct) < math.prod(sizes):
            raise GraphError(
                f"{folders.path_in(name)} has shards on ranks that are not in the group: pass a "
                "group that holds all of it"
            )


def _begin(folder: str, save: str) -> None:
    """Removes what killed saves have left, and makes the subfolder for this one."""
    os.makedirs(folder, exist_ok=True)
    files.refuse_read_only(path := os.path.join(folder, folders.MANIFEST))
    # If the manifest cannot be read, any save may be the current one, so none is removed.
    with contextlib.suppress(Error, OSError, LookupError, TypeError):
        _remove_saves_but(folder, folders.listing_of(path)["save"] if os.path.exists(path) else "")
    os.mkdir(os.path.join(folder, save))
    files.sync_folder(folder)
    files.sync_folder(os.path.dirname(os.path.realpath(folder)))


def _write(content: dict[str, Any], path: str, key: Key | None) -> None:
    encode(content, graph=False, key=key, replies=False).save(path, durable=True)


def _remove_saves_but(folder: str, kept: str) -> None:
    for name in os.listdir(folder):
        if name != kept and folders.SAVE_NAME.fullmatch(name):
            shutil.rmtree(os.path.join(folder, name), ignore_errors=True)
