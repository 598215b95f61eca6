"""Runs a user's code again without changing what the user, or another thread, can see."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from gradwire import _torch
from gradwire._capture.lifter.private_draws import PrivateDraws
from gradwire._capture.lifter.python_state import PythonState
from gradwire._capture.recorder.private_writes import PrivateWrites
from gradwire._torch import diverting, redispatching
from gradwire.errors import GraphError


def _geometry(tensor: Tensor) -> tuple[object, ...]:
    strides = tensor.stride() if tensor.layout == torch.strided else None
    return tensor.shape, strides, tensor.dtype, tensor.device


class StateGuard(PrivateWrites):
    """Gives the code its own tensors, buffers and generators, until `restore`."""

    def __init__(self) -> None:
        super().__init__()
        self._draws = PrivateDraws()
        self._python_state = PythonState()
        self._forked_modules: dict[int, nn.Module] = {}
        self._replaced_data: list[tuple[Tensor, Tensor]] = []

    def run_op(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if redispatching.loses_autocast(func.name()):
            raise GraphError(f"{func.name()} cannot be run again as autocast would run it")
        return self._draws.run(self, func, args, kwargs)

    def generator_for(self, real: torch.Generator) -> torch.Generator:
        return self._draws.generator_for(real)

    def before_buffer_assignment(self, module: nn.Module) -> None:
        if id(module) not in self._forked_modules:
            self._forked_modules[id(module)] = module
            diverting.fork_buffers(module)

    def before_assignment(self, module: nn.Module, name: str, value: Any) -> None:
        self._python_state.note_assignment(module, name, value)

    def takes_data(self, tensor: Tensor, data: Tensor) -> bool:
        if not self.is_shared(tensor):
            return False
        stand_in = tensor.detach()
        diverting.assign_data(stand_in, data)
        if _geometry(stand_in) == _geometry(tensor):
            self.stand_in(tensor, stand_in)
            return True
        # Python reads a shape from the tensor itself, so this has to be done and undone.
        self._stand_ins.pop(id(tensor), None)
        with _torch.unobserved():
            self._replaced_data.append((tensor, tensor.data))
        return False

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._draws.start_again()
        self._python_state.note_generators()
        try:
            with diverting.this_thread_to(self), self:
                yield
        finally:
            self._uncount(self._counted)

    def restore(self) -> None:
        super().restore()
        self._python_state.restore()
        while self._replaced_data:
            diverting.assign_data(*self._replaced_data.pop())
        while self._forked_modules:
            diverting.drop_forked_buffers(self._forked_modules.popitem()[1])
