"""The hooks on offloaded modules.

They note which module issues each op, for the sake of errors. They move parameters that have been
added since, as an adapter's are. And they bring home what the last module returns.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.nn.modules import module as all_modules
from torch.utils.hooks import RemovableHandle

from gradwire import _torch
from gradwire._objects import walking
from gradwire._offload import weights
from gradwire._offload.proxy import WorkerProxy
from gradwire._offload.tensor import WorkerTensor, bring_home
from gradwire.errors import GraphError


@functools.cache
def _watch_registrations() -> None:
    all_modules.register_module_module_registration_hook(_note_registration)
    all_modules.register_module_parameter_registration_hook(_note_registration)


def _note_registration(parent: nn.Module, *_: object) -> None:
    if (hooks := hooks_on(parent)) is not None:
        hooks.has_new_parts = True


class IdleHook:
    """A copy of a module is at home, so a copy of one of these hooks does nothing."""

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
        self._assignments = worker.assignments

    def __call__(self, module: nn.Module, args: Any, output: Any) -> Any:
        if torch.jit.is_tracing():  # type: ignore[attr-defined]
            raise GraphError("torch.jit.trace cannot follow ops to a worker: call recall() first")
        self._assignments.check()
        far: list[Tensor] = []
        _map_results(lambda each: far.append(each) or each, output)  # type: ignore[func-returns-value]
        copies = iter(bring_home(far))
        return _map_results(lambda _: next(copies), output)


def _map_results(convert: Callable[[Tensor], Tensor], value: Any) -> Any:
    """It opens only plain containers, so that a cache stays on the worker. One that has nothing to
    convert stays the same object."""
    if isinstance(value, WorkerTensor):
        return convert(value)
    is_plain = isinstance(value, tuple | list | dict) or dataclasses.is_dataclass(type(value))
    if not is_plain or (parts := walking.take_apart(value)) is None:
        return value
    items = [_map_results(convert, item) for item in parts.items]
    is_same = all(new is old for new, old in zip(items, parts.items, strict=True))
    return value if is_same else walking.with_parts(value, parts._replace(items=items))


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
    return is_weight and not _torch.has_other_holders(tensor)


def hooks_on(module: nn.Module) -> "ModuleHooks | None":
    marks = (each for each in _torch.forward_pre_hooks(module) if isinstance(each, _Mark))
    return next((each.hooks for each in marks), None)


class ModuleHooks:
    """The modules hold these, and so keep their `owner` alive."""

    def __init__(self, owner: Any, worker: WorkerProxy, modules: list[nn.Module]) -> None:
        self.owner, self.worker, self._roots = owner, worker, modules
        _watch_registrations()
        self.has_new_parts = False
        self._handles: list[RemovableHandle] = []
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
                    )

    def adopt(self) -> None:
        """A parameter that a graph holds, or that shares memory, cannot move. It works from
        home."""
        self.has_new_parts = False
        self._mark_all()
        parameters = {id(each): each for root in self._roots for each in root.parameters()}
        if not (new := list(filter(_is_free_to_move, parameters.values()))):
            return
        sharing = set(itertools.chain(*weights.overlapping_pairs(new)))
        weights.move_to(self.worker, [x for x in new if id(x) not in sharing], shares=False)

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        self._hooked.clear()
