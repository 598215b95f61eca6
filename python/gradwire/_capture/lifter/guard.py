"""Runs a user's code again without changing the user's state."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_buffer_registration_hook

from gradwire import _torch
from gradwire._capture.recorder.op_traits import written_arguments
from gradwire._format import storages
from gradwire._objects.walking import tensors_in
from gradwire._torch import redispatching
from gradwire.errors import GraphError


class StateGuard(redispatching.SideMode):
    """Notes what ops overwrite, such as running statistics, so that `restore` can put it back."""

    def __init__(self) -> None:
        super().__init__()
        self._made: set[int | None] = {None}
        self._overwritten: set[int | None] = set()
        self._copies: list[tuple[Tensor, Tensor, int]] = []
        self._generators: list[tuple[torch.Generator, Tensor]] = []
        self._replaced_buffers: list[tuple[dict[str, Any], str, Tensor | None]] = []
        self._sources: dict[int, tuple[Tensor, Tensor]] = {}
        """By id, each tensor that an op has read, with its `.data` at that time."""
        self._thread = threading.get_ident()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if redispatching.loses_autocast(func.name()):
            raise GraphError(f"{func.name()} cannot be run again as autocast would run it")
        for position, name in written_arguments(func).items():
            for tensor in tensors_in(args[position] if position < len(args) else kwargs.get(name)):
                if _torch.storage_id(tensor) not in self._made:
                    self._overwritten.add(_torch.storage_id(tensor))
                    self._copies.append((tensor, tensor.clone(), _torch.version_of(tensor)))
        for item in (*args, *kwargs.values()):
            if isinstance(item, torch.Generator):
                self._generators.append((item, item.get_state()))
        tensors = list(tensors_in((args, kwargs)))
        for tensor in tensors:
            if id(tensor) not in self._sources and _torch.storage_id(tensor) not in self._made:
                self._sources[id(tensor)] = tensor, tensor.data
        result = redispatching.run(func, *args, **kwargs)
        inputs = set(map(_torch.storage_id, tensors))
        self._made.update({*map(_torch.storage_id, tensors_in(result))} - inputs)
        return result

    def _note_assignment(self, module: nn.Module, name: str, _: object) -> None:
        buffers = _torch.module_tensors(module)[1]
        if name in buffers and threading.get_ident() == self._thread:
            self._replaced_buffers.append((buffers, name, buffers[name]))

    @contextmanager
    def watching(self) -> Iterator[None]:
        devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
        assignments = register_module_buffer_registration_hook(self._note_assignment)
        with assignments, torch.random.fork_rng(devices), self:
            yield

    def as_it_is_now(self, tensor: Tensor) -> Tensor:
        """The tensor, or a copy if `restore` is going to change it."""
        return (
            storages.snapshot(tensor) if _torch.storage_id(tensor) in self._overwritten else tensor
        )

    def restore(self) -> None:
        while self._sources:
            tensor, data = self._sources.popitem()[1]
            if _torch.storage_id(tensor) != _torch.storage_id(data):
                tensor.data = data
        while self._copies:
            tensor, values, version = self._copies.pop()
            tensor.detach().copy_(values)
            _torch.set_versions((tensor,), (version,))
        while self._generators:
            generator, state = self._generators.pop()
            generator.set_state(state)
        while self._replaced_buffers:
            buffers, name, buffer = self._replaced_buffers.pop()
            buffers[name] = buffer
        self._overwritten.clear()
