"""The hooks on offloaded modules.

They note which module issues each op, for the sake of errors. They move parameters that have been
added since, as an adapter's are. And they mark what the last module returns and the entries of
state dicts, so that what the client computes from those runs on the client.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.nn.modules import module as all_modules
from torch.utils.hooks import RemovableHandle

from gradwire import _torch
from gradwire._objects import walking
from gradwire._offload import weights
from gradwire._offload.proxy import WorkerProxy
from gradwire._remote_tensors.gradient_hooks import upload_gradient_of
from gradwire._remote_tensors.tensor import (
    UNREADABLE,
    LocalCopy,
    RemoteTensor,
    this_thread,
    update_copies,
)
from gradwire.errors import GraphError

# An output of up to this size is fetched as its module returns. A larger one waits to be read.
_EAGER_BYTES = 256 << 10


@functools.cache
def _watch_registrations() -> None:
    all_modules.register_module_module_registration_hook(_note_registration)
    all_modules.register_module_parameter_registration_hook(_note_registration)


def _note_registration(parent: nn.Module, *_: object) -> None:
    if (hooks := hooks_on(parent)) is not None:
        hooks.has_new_parts = True


class IdleHook:
    """A copy of a module is local, so a copy of one of these hooks does nothing."""

    def __call__(self, *_: Any) -> Any:
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        return IdleHook, ()


class _Mark(IdleHook):
    def __init__(self, hooks: "ModuleHooks", label: str | None) -> None:
        self.hooks, self._label = hooks, label
        self._queue, self._note = hooks.worker.queue, hooks.worker.marks.append

    def __call__(self, *_: Any) -> None:
        if self.hooks.has_new_parts:
            self.hooks.adopt()
        self._note((self._queue.total_op_count, self._label))


class _Exit(IdleHook):
    def __init__(self, worker: WorkerProxy) -> None:
        self._worker = worker

    def __call__(self, module: nn.Module, args: Any, output: Any) -> None:
        if torch.jit.is_tracing():  # type: ignore[attr-defined]
            raise GraphError("torch.jit.trace cannot follow ops to a worker: call recall() first")
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._mark_outputs)(output)  # type: ignore[no-any-return]
        self._mark_outputs(output)

    def _mark_outputs(self, output: Any) -> None:
        small = []
        for tensor in _outputs_in(output):
            if tensor._local_copy is None:
                tensor._local_copy = LocalCopy(tensor)
                upload_gradient_of(tensor)
            small += [tensor._local_copy] if tensor.nbytes <= _EAGER_BYTES else []
        if small:
            update_copies(small)
        else:
            self._worker.aliases.check_local_writes()
            self._worker.stream()


_torch.never_compile(_Exit._mark_outputs)


def _outputs_in(value: Any) -> Iterator[RemoteTensor]:
    """It opens only plain containers, so a cache stays unmarked. So does a module's own weight."""
    if isinstance(value, RemoteTensor):
        if value._local_class is None:
            yield value
    elif isinstance(value, tuple | list | dict) or dataclasses.is_dataclass(type(value)):
        parts = walking.take_apart(value)
        for item in parts.items if parts else ():
            yield from _outputs_in(item)


class _MarkEntries(IdleHook):
    def __call__(self, module: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
        parameters, buffers, _ = _torch.module_tensors(module)
        for name, tensor in (*parameters.items(), *buffers.items()):
            entry = state.get(prefix + name)
            is_alias = isinstance(entry, RemoteTensor) and entry is not tensor
            if is_alias and not entry._handle.flags & UNREADABLE:  # type: ignore[union-attr]
                state[prefix + name] = entry._handle.proxy.as_entry(entry)  # type: ignore[union-attr]


@contextlib.contextmanager
def _converting() -> Iterator[None]:
    was_converting, this_thread.is_converting_module = this_thread.is_converting_module, True
    try:
        yield
    finally:
        this_thread.is_converting_module = was_converting


def _takes_hooks(module: object) -> bool:
    return isinstance(module, nn.Module) and not isinstance(module, torch.jit.ScriptModule)


def _last_to_run(module: nn.Module) -> Iterator[nn.Module]:
    """A slice of a Sequential is a new one, which its parent never calls."""
    if not _takes_hooks(module):
        return
    yield module
    is_list = isinstance(module, nn.ModuleList) or type(module).forward is nn.Sequential.forward
    if is_list and len(module):  # type: ignore[arg-type]
        yield from _last_to_run(module[-1])  # type: ignore[index]
    elif isinstance(module, nn.ModuleDict):
        for child in module.children():
            yield from _last_to_run(child)


def _is_free_to_move(tensor: Tensor) -> TypeGuard[Tensor]:
    is_weight = isinstance(tensor, nn.Parameter) and weights.can_move(tensor) and tensor.is_cpu
    return is_weight and not (_torch.has_other_holders(tensor) or _torch.shares_storage(tensor))


def hooks_on(module: nn.Module) -> "ModuleHooks | None":
    marks = (each for each in _torch.forward_pre_hooks(module) if isinstance(each, _Mark))
    return next((each.hooks for each in marks), None)


class ModuleHooks:
    """The modules hold these, and so keep their `owner` alive."""

    def __init__(self, owner: Any, worker: WorkerProxy, modules: list[nn.Module]) -> None:
        self.owner, self.worker, self._roots = owner, worker, modules
        _watch_registrations()
        self.has_new_parts = False
        self._handles: list[RemovableHandle | _torch.ConversionHook] = []
        self._hooked: set[nn.Module] = set()
        self._mark_all()
        for module in _last_to_run(modules[-1]):
            self._handles.append(module.register_forward_hook(_Exit(worker), prepend=True))

    def _mark_all(self) -> None:
        for index, root in enumerate(self._roots):
            whole = f"the offloaded {type(root).__name__}"
            whole += f" at index {index}" if len(self._roots) > 1 else ""
            labels: dict[str, str] = {}
            for path, module in root.named_modules():
                labels[path] = f"{path} ({type(module).__name__}) of {whole}" if path else whole
                parent = labels.get(path.rpartition(".")[0]) if path else None
                if module not in self._hooked and _takes_hooks(module):
                    self._hooked.add(module)
                    self._handles += (
                        module.register_forward_pre_hook(_Mark(self, labels[path]), prepend=True),
                        module.register_forward_hook(_Mark(self, parent)),
                        module.register_state_dict_post_hook(_MarkEntries()),
                        _torch.ConversionHook(module, _converting),
                    )

    def adopt(self) -> None:
        """A parameter that a graph holds, or that shares memory, stays local and works there."""
        self.has_new_parts = False
        self._mark_all()
        parameters = {id(each): each for root in self._roots for each in root.parameters()}
        if new := list(filter(_is_free_to_move, parameters.values())):
            copies = weights.copy_to(self.worker, new, shares=False)
            weights.uninterrupted(weights.replace_contents, copies)

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        self._hooked.clear()
