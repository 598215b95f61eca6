"""The hooks on offloaded modules.

Each forward hook slows every call of its module, so only the outermost modules have them. They note
which module issues each op, for the sake of errors. They mark what the last module returns and the
entries of state dicts, so that what the client computes from those runs on the client. When a
parameter is added, as an adapter's is, all modules have a hook until the next forward moves it.
"""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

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
    is_on,
    this_thread,
    update_copies,
)
from gradwire.errors import GraphError

# An output of up to this size is fetched as its module returns. A larger one waits to be read.
EAGER_BYTES = 256 << 10

# By the id of each module that they are on. They keep that module alive.
_all_hooks: "weakref.WeakValueDictionary[int, ModuleHooks]" = weakref.WeakValueDictionary()


@functools.cache
def _watch_registrations() -> None:
    all_modules.register_module_module_registration_hook(_note_registration)
    all_modules.register_module_parameter_registration_hook(_note_registration)


def _note_registration(parent: nn.Module, *_: object) -> None:
    if (hooks := hooks_on(parent)) is not None:
        hooks.expect_new_parts()


class IdleHook:
    """A copy of a module is local, so a copy of one of these hooks does nothing."""

    def __call__(self, *_: Any) -> Any:
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        return IdleHook, ()


class _Mark(IdleHook):
    def __init__(self, worker: WorkerProxy, label: str | None) -> None:
        self._queue, self._note, self._label = worker.queue, worker.marks.append, label

    def __call__(self, *_: Any) -> None:
        self._note((self._queue.total_op_count, self._label))


class _Hook(IdleHook):
    """Calls a method of `ModuleHooks`, so any one of the modules keeps those alive."""

    def __init__(self, method: Callable[..., None]) -> None:
        self._method = method

    def __call__(self, *args: Any) -> None:
        self._method(*args)


def _outputs_in(value: Any) -> Iterator[RemoteTensor]:
    """It opens only plain containers, so a cache stays unmarked. So does a module's own weight."""
    if isinstance(value, RemoteTensor):
        if value._local_class is None:
            yield value
    elif isinstance(value, tuple | list | dict) or dataclasses.is_dataclass(type(value)):
        parts = walking.take_apart(value)
        for item in parts.items if parts else ():
            yield from _outputs_in(item)


@contextlib.contextmanager
def _converting() -> Iterator[None]:
    was_converting, this_thread.is_converting_module = this_thread.is_converting_module, True
    try:
        yield
    finally:
        this_thread.is_converting_module = was_converting


def _takes_hooks(module: object) -> bool:
    return isinstance(module, nn.Module) and not isinstance(module, torch.jit.ScriptModule)


def _may_not_be_called(module: nn.Module, is_root: bool) -> bool:
    """A slice of a Sequential is a new one, which its parent never calls."""
    is_slice = is_root and type(module).forward is nn.Sequential.forward
    return is_slice or isinstance(module, nn.ModuleList | nn.ModuleDict)


def _outermost(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    if _takes_hooks(module):
        yield path, module
        for name, child in module.named_children() if _may_not_be_called(module, not path) else ():
            yield from _outermost(child, f"{path}.{name}".removeprefix("."))


def _last_to_run(module: nn.Module, is_root: bool = True) -> Iterator[nn.Module]:
    if _takes_hooks(module):
        yield module
        children = list(_torch.children_of(module).values())
        last = children if isinstance(module, nn.ModuleDict) else children[-1:]
        for child in last if _may_not_be_called(module, is_root) else ():
            yield from _last_to_run(child, False)


def _is_free_to_move(tensor: Tensor) -> bool:
    is_weight = isinstance(tensor, nn.Parameter) and weights.can_move(tensor) and tensor.is_cpu
    return is_weight and not (_torch.has_other_holders(tensor) or _torch.shares_storage(tensor))


def hooks_on(module: nn.Module) -> "ModuleHooks | None":
    return _all_hooks.get(id(module))


class ModuleHooks:
    """The modules hold these, and so keep their `owner` alive."""

    def __init__(
        self, owner: Any, worker: WorkerProxy, modules: list[nn.Module], fetches_outputs: bool
    ) -> None:
        self.owner, self.worker, self._roots = owner, worker, modules
        self._fetches_outputs = fetches_outputs
        # Whether later modules share the session, and so may be the only readers of the outputs.
        self.is_followed = False
        _watch_registrations()
        self._handles: list[RemovableHandle | _torch.ConversionHook] = []
        self._adopting: list[RemovableHandle] = []
        self._hooked: set[nn.Module] = set()
        self._hook_new_modules()
        for module in _last_to_run(modules[-1]):
            self._handles.append(module.register_forward_hook(_Hook(self._exit), prepend=True))
        for _, module in _outermost(modules[0]) if worker.offloads else ():
            hook = _Hook(self._keep_on_worker)
            self._handles.append(module.register_forward_pre_hook(hook, with_kwargs=True))

    def _hook_new_modules(self) -> None:
        self.worker.note_modules(self._roots)
        for index, root in enumerate(self._roots):
            whole = f"the offloaded {type(root).__name__}"
            whole += f" at index {index}" if len(self._roots) > 1 else ""
            for path, module in _outermost(root):
                if module not in self._hooked:
                    label = f"{path} ({type(module).__name__}) of {whole}" if path else whole
                    self._handles += (
                        module.register_forward_pre_hook(_Mark(self.worker, label), prepend=True),
                        module.register_forward_hook(_Mark(self.worker, None)),
                    )
            for module in root.modules():
                if module not in self._hooked and _takes_hooks(module):
                    self._hooked.add(module)
                    _all_hooks.setdefault(id(module), self)
                    self._handles += (
                        module.register_state_dict_post_hook(_Hook(self._mark_entries)),
                        _torch.ConversionHook(module, _converting),
                    )

    def expect_new_parts(self) -> None:
        """Any of the modules may be the next to run, since wrappers call `forward` directly."""
        if not self._adopting:
            hook = _Hook(self._adopt)
            self._adopting = [x.register_forward_pre_hook(hook, prepend=True) for x in self._hooked]

    def _adopt(self, *_: Any) -> None:
        """A parameter that a graph holds, or that shares memory, stays local and works there."""
        while self._adopting:
            self._adopting.pop().remove()
        self._hook_new_modules()
        parameters = {id(each): each for root in self._roots for each in root.parameters()}
        if new := list[Tensor](filter(_is_free_to_move, parameters.values())):
            copies = weights.copy_to(self.worker, new, set(), {})
            weights.uninterrupted(weights.replace_contents, copies)

    def _keep_on_worker(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        """An output of other modules on this worker needs no download if these read it first."""
        for tensor in _outputs_in((args, kwargs)):
            copy = tensor._local_copy if is_on(self.worker, tensor) else None
            if copy is not None and copy.storage is None and not tensor._handle.memory.is_weight:
                tensor._local_copy = None

    def _exit(self, module: nn.Module, args: Any, output: Any) -> None:
        if torch.jit.is_tracing():  # type: ignore[attr-defined]
            raise GraphError("torch.jit.trace cannot follow ops to a worker: call recall() first")
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._mark_outputs)(output)  # type: ignore[no-any-return]
        self._mark_outputs(output)

    def _mark_outputs(self, output: Any) -> None:
        small = []
        for tensor in _outputs_in(output) if self._fetches_outputs else ():
            if tensor._local_copy is None:
                tensor._local_copy = LocalCopy(tensor)
                upload_gradient_of(tensor)
            small += [tensor._local_copy] if tensor.nbytes <= EAGER_BYTES else []
        if small and not self.is_followed:
            update_copies(small)
        else:
            self.worker.aliases.check_local_writes()
            self.worker.stream()

    def _mark_entries(self, module: nn.Module, state: Any, prefix: str, _: object) -> None:
        parameters, buffers, _ = _torch.module_tensors(module)
        for name, tensor in (*parameters.items(), *buffers.items()):
            entry = state.get(prefix + name)
            is_alias = isinstance(entry, RemoteTensor) and entry is not tensor
            if is_alias and not entry._handle.flags & UNREADABLE:
                state[prefix + name] = entry._handle.proxy.as_entry(entry)

    def remove(self) -> None:
        for handles in (self._handles, self._adopting):
            while handles:
                handles.pop().remove()
        for module in self._hooked:
            if hooks_on(module) is self:
                del _all_hooks[id(module)]
        self._hooked.clear()


for _method in (ModuleHooks._mark_outputs, ModuleHooks._adopt, ModuleHooks._keep_on_worker):
    _torch.never_compile(_method)
