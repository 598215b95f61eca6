"""`save_checkpoint`."""

import functools
import os
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

import torch

from gradwire._checkpoints import background, layout, ranks, remotes, replicas
from gradwire._checkpoints.frozen import digests_of
from gradwire._checkpoints.references import LiveObjects, ReferenceEncoder
from gradwire._checkpoints.run import members_of
from gradwire._format import files
from gradwire._messages.encoding import encode
from gradwire._objects.randomness import random_states


def save_checkpoint(
    file: Any,
    model: torch.nn.Module,
    optimizer: Any = None,
    *,
    state: Mapping[str, Any] | None = None,
    extra: Any = None,
    group: Any = None,
    blocking: bool = True,
    frozen: bool = True,
    key: bytes | None = None,
) -> Future[None] | None:
    """Saves weights, buffers, gradients, the optimizer and the random state.

    A path is replaced at once, when the new checkpoint is on the disk.

    Args:
        state: Maps names to further modules, optimizers, generators, and objects with
            `state_dict` and `load_state_dict`.
        extra: Whatever else `dumps` takes. Only its values are kept.
        group: A process group, all of whose ranks make this call. They write one folder.
        blocking: If false, it copies the state, and returns a Future of the writing.
        frozen: If false, a digest stands for each parameter that does not require grad.
    """
    ranks.check_group(group)
    background.wait()
    with ranks.together(group):
        if files.is_path(file, "write"):
            file = files.expand(file)
            # The working folder may change before the writing begins.
            file = file if blocking or os.path.isabs(file) else os.path.join(os.getcwd(), file)
        elif group is not None:
            raise TypeError("with group=, a checkpoint is a folder, so it needs a path")
        objects, members = members_of(model, optimizer, state)
        encoder = ReferenceEncoder(LiveObjects(objects), keeps_frozen=frozen)
        saved = {name: member.save(encoder) for name, member in members.items()}
        with_digests = [member for member in saved.values() if "digests" in member]
        extra = encoder.encode(extra, "extra")
        encoder.download()
        is_first_version = group is None and not with_digests
        checkpoint = {
            "format": layout.FORMAT,
            "version": layout.FIRST_VERSION if is_first_version else layout.VERSION,
            "rank": ranks.position(group),
            "members": saved,
            "random": random_states() | remotes.random_states(objects),
            "extra": extra,
        }
    if group is None:
        ranks.check_whole(saved)
    # These are collectives, which a rank that has failed would not join.
    with ranks.together(group):
        for member in with_digests:
            member["digests"] = digests_of(member["digests"])
        if group is not None and (orders := replicas.bucket_orders(model, group)):
            saved["model"]["bucket_orders"] = orders
    write: Callable[[], None]
    if group is not None:
        from gradwire._checkpoints.folders.writing import prepare_folder

        write = prepare_folder(file, checkpoint, group, key, blocking)
    else:
        outgoing = encode(checkpoint, graph=False, key=key, replies=False)
        if blocking:
            write = functools.partial(outgoing.save, file, durable=True)
        else:
            write = functools.partial(files.write_all, file, outgoing.to_bytes(), durable=True)
    if not blocking:
        return background.start(write)
    write()
    return None
