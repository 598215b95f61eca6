"""Diverts one thread's changes to torch's shared state, where no dispatch mode sees them.

These are setting a generator's state, and assigning to a module's attribute or to `.data`. While
any thread is diverted, a few of torch's names are replaced by ones that ask which thread is
calling. For every other thread they do what they did.
"""

import ctypes
import functools
import gc
import sys
import threading
from collections import UserDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol
from unittest import mock

from torch import Generator, Tensor, nn

from gradwire._torch.shared_patch import SharedPatch
from gradwire._torch.tensors import TensorBase


class Diversion(Protocol):
    def generator_for(self, real: Generator, /) -> Generator: ...

    def before_buffer_assignment(self, module: nn.Module, /) -> None: ...

    def before_assignment(self, module: nn.Module, name: str, value: Any, /) -> None: ...

    def takes_data(self, tensor: Tensor, data: Tensor, /) -> bool:
        """Called for `tensor.data = data`. With False, that happens as usual."""


class _ThisThread(threading.local):
    diversion: Diversion | None = None


_thread = _ThisThread()
_lock = threading.RLock()
_seedings = 0

# The methods of a generator that read or write its state.
_SEEDING_METHODS = "manual_seed", "seed", "set_state"
_MORE_METHODS = (
    "__reduce__",
    "clone_state",
    "get_offset",
    "get_state",
    "initial_seed",
    "set_offset",
)

# These reach the real generator on any thread.
real_state, set_real_state = Generator.get_state, Generator.set_state
real_seed, seed_real = Generator.initial_seed, Generator.manual_seed


def seedings_elsewhere() -> int:
    """Grows when a thread that is not diverted sets a generator's state, while another is."""
    return _seedings


def _diverting_method(name: str) -> Any:
    plain = getattr(Generator, name)
    is_seeding = name in _SEEDING_METHODS

    @functools.wraps(plain)
    def method(real: Generator, /, *args: Any, **kwargs: Any) -> Any:
        global _seedings
        if _thread.diversion is not None:
            own = _thread.diversion.generator_for(real)
            result = plain(own, *args, **kwargs)
            return real if result is own else result
        # Before and after, so that no one sees the new state with an old count.
        _seedings += is_seeding
        result = plain(real, *args, **kwargs)
        _seedings += is_seeding
        return result

    return method


_GENERATOR_METHODS = {name: _diverting_method(name) for name in _SEEDING_METHODS + _MORE_METHODS}
_forget_cached_attributes = ctypes.PYFUNCTYPE(None, ctypes.py_object)(
    ("PyType_Modified", ctypes.pythonapi)
)


def _set_generator_method(name: str, method: Any) -> None:
    """Replaces a method in the class's own dict, because `setattr` refuses a class from C."""
    (attributes,) = gc.get_referents(vars(Generator))
    attributes[name] = method
    _forget_cached_attributes(Generator)


def is_only_thread() -> bool:
    return len(sys._current_frames()) == 1


def assign_data(tensor: Tensor, data: Tensor) -> None:
    TensorBase.__setattr__(tensor, "data", data)


def _patch_torch(undo: ExitStack) -> None:
    plain_register, plain_set = nn.Module.register_buffer, Tensor.__setattr__
    plain_set_in_module = nn.Module.__setattr__

    # Adding one of torch's global hooks would break another thread's loop over them.
    @functools.wraps(plain_register)
    def register_buffer(module: nn.Module, *args: Any, **kwargs: Any) -> None:
        if _thread.diversion is not None:
            _thread.diversion.before_buffer_assignment(module)
        plain_register(module, *args, **kwargs)

    def set_in_module(module: nn.Module, name: str, value: Any) -> None:
        if _thread.diversion is not None:
            _thread.diversion.before_assignment(module, name, value)
        plain_set_in_module(module, name, value)

    def set_attribute(tensor: Tensor, name: str, value: Any) -> None:
        diversion = _thread.diversion if name == "data" else None
        if diversion is None or not diversion.takes_data(tensor, value):
            plain_set(tensor, name, value)

    undo.enter_context(mock.patch.object(nn.Module, "register_buffer", register_buffer))
    undo.enter_context(mock.patch.object(nn.Module, "__setattr__", set_in_module))
    undo.enter_context(mock.patch.object(Tensor, "__setattr__", set_attribute))
    for name, method in _GENERATOR_METHODS.items():
        undo.callback(_set_generator_method, name, vars(Generator)[name])
        _set_generator_method(name, method)


_patched_torch = SharedPatch(_patch_torch)


@contextmanager
def this_thread_to(diversion: Diversion | None) -> Iterator[None]:
    outer, _thread.diversion = _thread.diversion, diversion
    try:
        with _patched_torch:
            yield
    finally:
        _thread.diversion = outer


class _ForkedBuffers(UserDict[str, Any]):
    """A module's buffers, of which some threads have a copy of their own."""

    def __init__(self, shared: dict[str, Any]) -> None:
        self.shared = shared
        self.by_thread: dict[int, dict[str, Any]] = {}

    @property
    def data(self) -> dict[str, Any]:  # type: ignore[override]
        return self.by_thread.get(threading.get_ident(), self.shared)

    def copy(self) -> Any:
        return self.data.copy()

    __copy__ = copy

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.copy(),)


def fork_buffers(module: nn.Module, undo: ExitStack) -> None:
    """Until `undo` is closed, only this thread sees its assignments to the module's buffers."""
    with _lock:
        buffers = vars(module).get("_buffers")
        if isinstance(buffers, dict):
            buffers = vars(module)["_buffers"] = _ForkedBuffers(buffers)
        if isinstance(buffers, _ForkedBuffers) and threading.get_ident() not in buffers.by_thread:
            buffers.by_thread[threading.get_ident()] = buffers.shared.copy()
            undo.callback(_drop_fork, module, buffers)


def _drop_fork(module: nn.Module, buffers: _ForkedBuffers) -> None:
    with _lock:
        del buffers.by_thread[threading.get_ident()]
        if not buffers.by_thread:
            vars(module)["_buffers"] = buffers.shared
