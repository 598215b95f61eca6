"""Runs a user's code again without changing what the user, or another thread, can see."""

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from gradwire import _torch
from gradwire._capture.lifter.private_draws import PrivateDraws
from gradwire._capture.recorder.private_writes import PrivateWrites
from gradwire._torch import diverting, redispatching
from gradwire.errors import GraphError

_UNSET = object()


def _geometry(tensor: Tensor) -> tuple[object, ...]:
    strides = tensor.stride() if tensor.layout == torch.strided else None
    return tensor.shape, strides, tensor.dtype, tensor.device


class StateGuard(PrivateWrites):
    """Gives the code its own tensors, buffers and generators, until `restore`.

    That code is a checkpointed function, an unpack hook or a custom backward, which `dumps` runs to
    read a node. The sender's backward will run it again, and must find the state that it would
    have found. One guard serves one call of `dumps`.
    """

    def __init__(self) -> None:
        super().__init__()
        self._draws = PrivateDraws()
        self._undo = ExitStack()
        self._has_run = False
        self._assignments: dict[tuple[int, str], tuple[dict[str, Any], Any, Any]] = {}
        """For each attribute of a module: its dict, its original value and its latest value."""

    def run_op(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if redispatching.loses_autocast(func.name()):
            raise GraphError(f"{func.name()} cannot be run again as autocast would run it")
        return self._draws.run(self, func, args, kwargs)

    def generator_for(self, real: torch.Generator) -> torch.Generator:
        return self._draws.generator_for(real)

    def before_buffer_assignment(self, module: nn.Module) -> None:
        diverting.fork_buffers(module, self._undo)

    def before_assignment(self, module: nn.Module, name: str, value: Any) -> None:
        key, attributes = (id(vars(module)), name), vars(module)
        _, original, _ = self._assignments.get(key, (None, attributes.get(name, _UNSET), None))
        self._assignments[key] = attributes, original, value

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
            self._undo.callback(diverting.assign_data, tensor, tensor.data)
        return False

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._draws.start_again()
        # Python's and NumPy's generators are rewound afterwards, unless other threads exist, which
        # would then repeat their draws.
        if not self._has_run and diverting.is_only_thread():
            self._undo.callback(random.setstate, random.getstate())
            if (numpy := sys.modules.get("numpy.random")) is not None:
                self._undo.callback(numpy.set_state, numpy.get_state(legacy=False))
        self._has_run = True
        try:
            with diverting.this_thread_to(self), self:
                yield
        finally:
            self._uncount(self._counted)

    def restore(self) -> None:
        super().restore()
        while self._assignments:
            (_, name), (attributes, original, latest) = self._assignments.popitem()
            # A new attribute may belong to a new module, and so it stays. So does a value other
            # than the latest, which another thread must have assigned.
            if original is not _UNSET and attributes.get(name, _UNSET) is latest:
                attributes[name] = original
        self._undo.close()
