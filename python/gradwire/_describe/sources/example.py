"""A model and example arguments: one recorded call, which leaves the model as it was."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn

from gradwire import _torch
from gradwire._capture.modules.observations import is_finite
from gradwire._capture.recorder.record import recording
from gradwire._describe.network import Network
from gradwire._describe.sources.record import read_record
from gradwire._objects.randomness import random_states, restore_random_states
from gradwire._objects.walking import tensors_in
from gradwire._remote_tensors import RemoteTensor
from gradwire._serving.client.remote import Remote


class Example(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def example_of(args: Any, kwargs: Mapping[str, Any] | None) -> Example:
    """As `split` reads them, but for None, which stands for no argument."""
    listed = () if args is None else tuple(args) if type(args) in (tuple, list) else (args,)
    return Example(listed, dict(kwargs or {}))


@contextmanager
def _lending_buffers(module: nn.Module, copies: dict[int, Tensor]) -> Iterator[None]:
    attributes, table = dict(vars(module)), _torch.buffer_table(module)
    own = dict(table.items())
    lent = {name: copies.get(id(each), each) for name, each in own.items()}
    try:
        for name, buffer in lent.items():
            table[name] = buffer
        yield
    finally:
        # A module that has replaced a buffer, such as a cache, has noted that in an attribute.
        present = dict(table.items())
        if any(present.get(name) is not each for name, each in lent.items()):
            vars(module).update(attributes)
        for name, buffer in own.items():
            table[name] = buffer


@contextmanager
def leaving_no_trace(model: nn.Module) -> Iterator[None]:
    """Lends the model copies of its buffers, and puts the random state back afterwards.

    A server's buffers cannot be replaced, so its layers that have any run in eval mode.
    """
    remotes = (module for module in model.modules() if isinstance(module, Remote))
    served = {layer for remote in remotes for layer in remote.modules()}
    local = [each for each in model.modules() if each not in served and _torch.buffer_table(each)]
    copies = {
        id(buffer): buffer.detach().clone().requires_grad_(buffer.requires_grad)
        for module in local
        for buffer in module.buffers(recurse=False)
        if type(buffer) in (Tensor, RemoteTensor)
    }
    with ExitStack() as undo:
        undo.callback(restore_random_states, random_states())
        for module in local:
            undo.enter_context(_lending_buffers(module, copies))
        for layer in served:
            has_state = _torch.buffer_table(layer) or getattr(layer, "track_running_stats", False)
            if has_state and layer.training:
                undo.callback(setattr, layer, "training", True)
                layer.training = False
        yield


def read_call(model: nn.Module, example: Example, values: bool) -> Network:
    with leaving_no_trace(model):
        with recording(model, values) as recorded:
            output = model(*example.args, **example.kwargs)
        network = read_record(recorded)
    if not values and not all(map(is_finite, tensors_in(output))):
        advice = "Pass values=True to find where that begins."
        network.notes.append(f"The output is not finite. {advice}")
    return network
