"""Saves and restores the parts of a model that are on servers."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gradwire._checkpoints.names import plain_modules
from gradwire._remote_tensors import RemoteTensor, WithheldGradient, fetch, is_sealed
from gradwire._serving.client import step_counts
from gradwire._serving.client.remote import Remote
from gradwire.errors import GraphError


def by_prefix(model: nn.Module) -> dict[str, Remote]:
    """The model's Remotes, by the prefix of their keys in a checkpoint's state dict."""
    modules = plain_modules(model)
    return {f"{path}.".lstrip("."): each for path, each in modules if isinstance(each, Remote)}


def progress_names(remotes: Mapping[str, Remote]) -> set[str]:
    """The entries that say how far servers have trained. A file may lack them."""
    return {prefix + key for prefix in remotes for key in step_counts.KEYS}


def progress_misfit(remotes: Mapping[str, Remote], state: Mapping[str, Any]) -> Iterator[str]:
    for prefix, remote in remotes.items():
        if problem := step_counts.misfit(remote._server, state, prefix):
            yield f"{problem}, or pass strict=False"


def _among(objects: Mapping[str, Any]) -> Iterator[tuple[str, Remote]]:
    for name, each in objects.items():
        for prefix, remote in by_prefix(each).items() if isinstance(each, nn.Module) else ():
            yield f"{name}.{prefix}".rstrip("."), remote


def random_states(objects: Mapping[str, Any]) -> dict[str, Any]:
    """The random states of the servers whose weights the checkpoint holds."""
    found = {name: remote._server.random_states() for name, remote in _among(objects)}
    found = {name: states for name, states in found.items() if states is not None}
    return {"servers": found} if found else {}


def restore_random_states(objects: Mapping[str, Any], states: Mapping[str, Any]) -> None:
    for name, remote in _among(objects) if "servers" in states else ():
        remote._server.set_random_states(states["servers"].get(name))


def withheld_gradients(tensors: Mapping[str, Tensor]) -> dict[str, bool]:
    """The gradients for servers' own optimizers, which cannot be read, and whether each is zero.

    It raises if a step has yet to apply them.
    """
    held: dict[str, Any] = {name: each.grad for name, each in tensors.items() if is_sealed(each)}
    present = {name: x.norm(torch.inf) for name, x in held.items() if isinstance(x, RemoteTensor)}
    norms = dict(zip(present, fetch([*present.values()]), strict=True))
    due = {name: each for name, each in norms.items() if held[name]._handle.proxy.step_is_due}
    # Zeros add nothing, and an overflow means that the step will be skipped.
    if any(each > 0 for each in due.values()) and all(each.isfinite() for each in due.values()):
        raise GraphError(
            f"{next(iter(due))} has a gradient that its server's own optimizer has yet to apply, "
            "which a checkpoint cannot hold. Save after step(), or serve it with trainable=True"
        )
    loaded = {name: each.is_zero for name, each in held.items() if type(each) is WithheldGradient}
    return loaded | {name: bool(each == 0) for name, each in norms.items()}


def outdated_prefixes(model: nn.Module) -> tuple[str, ...]:
    """The prefixes of the Remotes whose servers have restarted with older weights.

    Such a server refuses to send its weights, so a backup has to leave them out.
    """
    found = ((path, each) for path, each in model.named_modules() if isinstance(each, Remote))
    return tuple(f"{path}.".lstrip(".") for path, each in found if each._server.has_lost_steps())
