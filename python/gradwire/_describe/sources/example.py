"""A model and example arguments: one recorded call, which leaves the model as it was."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn

from gradwire import _torch
from gradwire._capture.modules.surroundings import is_finite
from gradwire._capture.recorder.record import recording
from gradwire._describe.network import Network
from gradwire._describe.sources.record import read_record
from gradwire._objects.randomness import random_states, restore_random_states
from gradwire._objects.walking import tensors_in
from gradwire._remote_tensors import RemoteTensor


class Example(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def example_of(args: Any, kwargs: Mapping[str, Any] | None) -> Example:
    """As `split` reads them, but for None, which stands for no argument."""
    listed = () if args is None else tuple(args) if type(args) in (tuple, list) else (args,)
    return Example(listed, dict(kwargs or {}))


class _Loan:
    """Copies in the place of one module's buffers."""

    def __init__(self, module: nn.Module, copies: dict[int, Tensor]) -> None:
        self._module, self._attributes = module, dict(vars(module))
        self._table = _torch.buffer_table(module)
        self._own = dict(self._table.items())
        self._lent = {name: copies.get(id(each), each) for name, each in self._own.items()}

    def _fill(self, buffers: dict[str, Any]) -> None:
        for name, buffer in buffers.items():
            self._table[name] = buffer

    def __enter__(self) -> None:
        self._fill(self._lent)

    def __exit__(self, *_: object) -> None:
        # A module that has replaced a buffer, such as a cache, has noted that in an attribute.
        present = dict(self._table.items())
        if any(present.get(name) is not each for name, each in self._lent.items()):
            vars(self._module).update(self._attributes)
        self._fill(self._own)


@contextmanager
def leaving_no_trace(model: nn.Module) -> Iterator[None]:
    """Lends the model copies of its buffers, and puts the random state back afterwards."""
    copies = {
        id(buffer): buffer.detach().clone().requires_grad_(buffer.requires_grad)
        for buffer in model.buffers()
        if type(buffer) in (Tensor, RemoteTensor)
    }
    with ExitStack() as loans:
        loans.callback(restore_random_states, random_states())
        for module in model.modules():
            if _torch.buffer_table(module):
                loans.enter_context(_Loan(module, copies))
        yield


def read_call(model: nn.Module, example: Example, values: bool) -> Network:
    with leaving_no_trace(model):
        with recording(model, values) as recorded:
            output = model(*example.args, **example.kwargs)
        network = read_record(recorded)
    if not values and not all(map(is_finite, tensors_in(output))):
        network.notes.append(
            "The output is not finite. Pass values=True to find where that begins."
        )
    return network
