"""Weights that the worker supplies: from a source that it reads, or from a named session."""

import contextlib
import re
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from gradwire import _C, _torch
from gradwire._format.inspection.text import some_of
from gradwire._offload import weights
from gradwire._offload.proxy import WorkerProxy
from gradwire._offload.worker.sources import Location, contiguous_geometry
from gradwire._remote_tensors import uploads
from gradwire._remote_tensors.tensor import Geometry, RemoteTensor, make_remote
from gradwire._sessions import requests
from gradwire.errors import GraphError

_POLL_SECONDS = 0.05
# For the worker to notice that a client has just died.
_GRACE_SECONDS = 1.0


class StoredWeight:
    """A weight of the open source. It has the interface of a safetensors slice, so transformers
    has it read only when that needs it, and can free it after a cast."""

    def __init__(self, worker: WorkerProxy, name: str, shape: Any, dtype: torch.dtype) -> None:
        self._worker, self._name, self.shape, self.dtype = worker, name, torch.Size(shape), dtype

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def read(self) -> RemoteTensor:
        worker, geometry = self._worker, contiguous_geometry(self.shape, self.dtype)
        worker.reserve(geometry.end, f"reading {self._name}")
        tensor = worker.expect(geometry)
        worker.tell(requests.ReadWeight(tensor._handle.number), self._name)
        worker.shared_memories.add(tensor._handle.memory)
        return tensor

    def __getitem__(self, index: Any) -> Tensor:
        return self.read()[index]


@contextlib.contextmanager
def opening(
    worker: WorkerProxy, location: Location
) -> Iterator[tuple[dict[str, StoredWeight], dict[str, str]]]:
    """Yields a source's weights, and the text of its config files."""
    with weights.progress_bar("Downloading", []) as bar:
        while "progress" in (answer := worker.ask(requests.OpenSource(), tuple(location))):
            if answer["progress"] is not None:
                file, bar.n, bar.total = answer["progress"]
                bar.set_description(f"Downloading {file} to the worker", refresh=False)
                bar.update(0)
            time.sleep(_POLL_SECONDS)
    found = {name: StoredWeight(worker, name, *each) for name, each in answer["weights"].items()}
    with _torch.outside_inference():
        yield found, answer["configs"]
    worker.ask(requests.OpenSource(), None)


def saved_tensors(whole: nn.Module) -> dict[str, Tensor]:
    """The parameters and buffers that a state dict has, under each of their names."""
    found: dict[str, Tensor] = {}
    for prefix, module in whole.named_modules(remove_duplicate=False):
        parameters, buffers, unsaved = _torch.module_tensors(module)
        for name, tensor in (*parameters.items(), *buffers.items()):
            if tensor is not None and name not in unsaved:
                found.update(weights.plain_parts(f"{prefix}.{name}".removeprefix("."), tensor))
    return found


def read(worker: WorkerProxy, source: str, whole: nn.Module) -> dict[int, RemoteTensor]:
    """Values from the source for each tensor of the modules' state dict, by that tensor's id."""
    tensors, copies = saved_tensors(whole), {}
    with opening(worker, Location(source)) as (stored, _), torch.no_grad():
        names = {id(x): name for name, x in tensors.items() if name in stored}
        everything = weights.tensors_of(whole) | tensors
        lacking = [
            name
            for name, each in everything.items()
            if id(each) not in names and (name in tensors or each.is_meta)
        ]
        if lacking:
            raise GraphError(
                f"{source} has no values for {some_of(lacking)}. Its names are such as "
                f"{some_of(stored, 4)}. A buffer that no state dict has, such as a rotary "
                "table, must be made on the CPU and not on the meta device"
            )
        # A slice of a ModuleList counts from 0, and so would get the weights of other layers.
        if isinstance(whole, nn.ModuleList) and (others := [x for x in stored if x not in tensors]):
            raise GraphError(f"{source} is not of this list of modules: it has {some_of(others)}")
        # So would a part of a model, if the model has the same names at its top level.
        tails = {
            x[dot.end() :] for x in stored if x not in tensors for dot in re.finditer(r"\.", x)
        }
        if tensors and tails >= tensors.keys():
            raise GraphError(
                f"{source} has these modules' names both at its top level and further in, so it "
                "may be of a model that contains them: save their own state dict"
            )
        for name in names.values():
            tensor, weight = tensors[name], stored[name]
            if weight.shape != tensor.shape:
                raise GraphError(
                    f"{name} has the shape {list(weight.shape)} in {source}, and "
                    f"{list(tensor.shape)} here"
                )
            copy = weight.read()
            if (copy.dtype, copy.stride()) != (tensor.dtype, tensor.stride()):
                copy = uploads.allocate(worker, tensor).copy_(copy)  # type: ignore[assignment]
            copies[id(tensor)] = copy
    return copies


def take_over(worker: WorkerProxy, name: str, whole: nn.Module) -> dict[int, RemoteTensor]:
    """Names the session. If a lost one had that name, it returns its weights as `read` would."""
    tensors = {key: x for key, x in saved_tensors(whole).items() if weights.will_move(x)}
    wanted = {key: (tuple(each.shape), each.dtype) for key, each in tensors.items()}
    request = requests.NameSession(worker.queue.reserve(len(wanted)))
    deadline = time.monotonic() + _GRACE_SECONDS
    while (found := worker.ask(request, (name, wanted))) is False:
        if time.monotonic() >= deadline:
            raise GraphError(
                f"the session {name!r} at {worker.peer} has a client that is alive. One that has "
                "lost its network counts as gone after the worker's timeout"
            )
        time.sleep(_POLL_SECONDS)
    worker.outlives_client, copies = bool(found), {}
    memories: dict[int, _C.Memory] = {}
    for key, (number, geometry, storage, size) in found.items():
        handle = worker.queue.handle(worker, number, 0, memories.get(storage, size))
        worker.shared_memories.add(memories.setdefault(storage, handle.memory))
        with _torch.outside_inference():
            copies[id(tensors[key])] = make_remote(handle, Geometry(*geometry))
    return copies
