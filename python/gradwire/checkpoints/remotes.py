"""What a checkpoint does about the parts of a model that are on servers."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gradwire._link.client.remote import STEPS_KEY, Remote
from gradwire._link.tensors import routing
from gradwire._link.tensors.tensor import RemoteTensor, fetch, is_sealed
from gradwire.errors import GraphError


def step_counts(model: nn.Module) -> dict[str, Remote]:
    """Its Remotes, by the names that their counts of steps have in a state dict."""
    modules = model.named_modules(remove_duplicate=False)
    return {
        f"{path}.{STEPS_KEY}".lstrip("."): module
        for path, module in modules
        if isinstance(module, Remote)
    }


def steps_misfit(remotes: Mapping[str, Remote], state: Mapping[str, Any]) -> Iterator[str]:
    for name in remotes.keys() & state.keys():
        if problem := remotes[name]._steps_misfit(state[name]):
            yield f"{problem}, or pass strict=False"


def check_no_step_is_due(tensors: Mapping[str, Tensor]) -> None:
    """Gradients that a server's own optimizer has yet to apply cannot be read, and so not saved."""
    due = {
        name: each.grad
        for name, each in tensors.items()
        if isinstance(each, RemoteTensor) and is_sealed(each) and each._handle.server.step_is_due
    }
    norms = fetch([each.norm(torch.inf) for each in due.values() if each is not None])
    # Zeros add nothing, and an overflow means that the step will be skipped.
    if any(norm > 0 for norm in norms) and all(norm.isfinite() for norm in norms):
        raise GraphError(
            f"{next(iter(due))} has a gradient that its server's own optimizer has yet to apply, "
            "which a checkpoint cannot hold. Save after step(), or serve it with trainable=True"
        )


def beside(live: Tensor, saved: Tensor) -> Tensor:
    """A saved gradient, in the place where its parameter's are."""
    if isinstance(live, RemoteTensor) and type(saved) is Tensor and saved.layout == torch.strided:
        return routing.upload(live._handle.server, saved)
    return saved
