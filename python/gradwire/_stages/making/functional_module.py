"""Runs the user's module on tensors other than its own, and leaves it as it was."""

import contextlib
import dataclasses
import itertools
import math
import sys
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from gradwire import _torch
from gradwire._objects.keras import named_layers
from gradwire._objects.nodes import InternalHook
from gradwire._objects.walking import Parts, refill, take_apart
from gradwire._serving.client.remote import Remote, local_layers
from gradwire._stages.making.keras import KerasLayers
from gradwire._stages.making.watch import USE_REMOTE, ForbidWrites
from gradwire.errors import GraphError


@dataclasses.dataclass(eq=False)
class Slot:
    """One of the module's tensors, with all its names and each dict entry that holds it."""

    tensor: torch.Tensor
    is_parameter: bool
    is_attribute: bool  # The module holds it without registering it as a parameter or a buffer.
    names: dict[str, bool] = dataclasses.field(default_factory=dict)  # Whether in state_dict.
    entries: list[tuple[dict[str, Any], str]] = dataclasses.field(default_factory=list)


# What to pass to `train`, or None to leave each submodule's mode as it is.
Mode = bool | None


class FunctionalModule:
    """A module as a function of its state, in the manner of `torch.func.functional_call`.

    Beyond that, it covers tensors that are plain attributes, sets the mode, and undoes what a
    forward does to the module's attributes. A state is a dict with a tensor for each of `slots`.
    """

    def __init__(self, module: nn.Module) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(
                f"a stage is made from an nn.Module, not from {type(module).__name__}. "
                "A Keras layer is one with KERAS_BACKEND=torch"
            )
        self.module = module
        for path, each in local_layers(module).items():
            if isinstance(each, Remote):  # Trial runs would train its server.
                raise GraphError(f"{path or 'the module'} is a Remote, which no stage can hold")
        self.modules = dict(module.named_modules(remove_duplicate=False))
        for path, each in self.modules.items():
            if isinstance(each, torch.jit.ScriptModule):
                raise GraphError(
                    f"{path or 'the module'} is TorchScript, which cannot be traced. Use the "
                    f"module that it was made from. {USE_REMOTE}"
                )
        self.layers = dict(named_layers(module, remove_duplicate=False))  # With those of Keras.
        self.keras = KerasLayers(module)
        self.order: list[str] = []  # Every name, with those of one kind in the module's order.
        self.slots = self._find_slots()
        _refuse_backward_hooks(self.modules, self.slots)
        self._copies: dict[Any, torch.Tensor] = {}

    def training_flags(self, mode: Mode) -> dict[str, bool]:
        """Each submodule's `training` after the module's own `train(mode)`."""
        with self.borrowed(self.copy_state(), mode) as switched:
            if switched:
                raise GraphError(
                    f"the module's {'train' if mode else 'eval'}() changes requires_grad of "
                    f"{', '.join(switched)}, which a stage's cannot. If it only freezes them, "
                    "call it once first"
                )
            flags = {path: module.training for path, module in self.modules.items()}
        for path in self.layers:  # `train` does not reach a Keras layer, which follows its parent.
            flags.setdefault(path, flags[path.rpartition(".")[0]])
        return flags

    def is_as_after_train(self, mode: bool) -> bool:
        """Whether the module's own `train(mode)`, which may do anything, would replace nothing."""
        with self.borrowed(self.copy_state(), None):
            before = self._snapshots()
            self.module.train(mode)
            return not any(_has_changed(container, parts) for container, parts in before)

    def copy_state(self) -> dict[str, torch.Tensor]:
        """A copy of each slot's tensor, by its first name.

        Each call overwrites the memory of the one before, so there is one copy of the weights.
        """
        copies: dict[Any, torch.Tensor] = {}
        state: dict[str, torch.Tensor] = {}
        for name, slot in self.slots.items():
            tensor = slot.tensor.detach()
            # Distinct parameters on the same memory are tied in all but their gradients.
            key: Any = name
            if tensor.layout == torch.strided and tensor.data_ptr():
                key = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
            if key not in copies:
                copies[key] = self._copy(key, tensor)
            if slot.is_parameter:
                state[name] = nn.Parameter(copies[key], slot.tensor.requires_grad)
            else:
                wants_gradient = slot.tensor.requires_grad and slot.tensor.is_leaf
                state[name] = copies[key].detach().requires_grad_(wants_gradient)
            if slot.tensor.is_leaf and slot.tensor.grad_dtype != tensor.dtype:
                state[name].grad_dtype = slot.tensor.grad_dtype
        return state

    def _copy(self, key: Any, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.layout != torch.strided or tensor.is_quantized:
            return tensor.clone()
        copy = self._copies.get(key)
        if copy is None or copy.untyped_storage().nbytes() != copy.nbytes:  # A run resized it.
            self._copies[key] = tensor.clone()
            return self._copies[key]
        return copy.copy_(tensor)

    @contextlib.contextmanager
    def borrowed(self, state: Mapping[str, torch.Tensor], mode: Mode) -> Iterator[list[str]]:
        """Puts `state` into the module, and undoes all changes to its attributes afterwards.

        Yields the names whose requires_grad the change of mode would have switched.
        """
        snapshots = self._snapshots()
        try:
            for name, tensor in state.items():
                for table, key in self.slots[name].entries:
                    table[key] = tensor
            self.keras.prepare(mode)
            wanted = {name: tensor.requires_grad for name, tensor in state.items()}
            if mode is not None:
                with ForbidWrites():
                    self.module.train(mode)
            switched = [name for name in state if state[name].requires_grad != wanted[name]]
            for name in switched:
                state[name].requires_grad_(wanted[name])
            yield switched
        finally:
            for container, parts in snapshots:
                # Some containers are read-only, or track writes.
                if _has_changed(container, parts):
                    refill(container, parts)

    def _snapshots(self) -> list[tuple[Any, Parts]]:
        owners = [*self._holders().values(), *self.keras.layers, *self.keras.variables]
        tables = [vars(owner) for owner in owners]
        values = (value for table in tables for value in table.values())
        containers = [value for value in values if isinstance(value, dict | list | set)]
        return [(each, parts) for each in [*tables, *containers] if (parts := take_apart(each))]

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return self.module(*args, **{**self.keras.call_options, **kwargs})

    def current_state(self, given: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Inside `borrowed`: the tensor in each slot now."""
        state = {}
        for name, slot in self.slots.items():
            values = [table.get(key) for table, key in slot.entries]
            state[name] = values[0] if isinstance(values[0], torch.Tensor) else given[name]
            reassigned = any(value is not given[name] for value in values)
            if reassigned and slot.is_parameter:
                raise GraphError(f"the module's forward replaces its parameter {name}")
            if any(value is not values[0] for value in values):
                raise GraphError(f"the module's forward unties {' and '.join(slot.names)}")
        return state

    def plain_attributes(self) -> dict[str, Any]:
        """The Python numbers that the module keeps, by name, to notice a forward changing one."""
        found = {}
        for path, holder in self._holders().items():
            for key, value in vars(holder).items():
                found[name := _join(path, key)] = value
                if type(value) is list or isinstance(value, dict):
                    items = value.items() if isinstance(value, dict) else enumerate(value)
                    found |= {f"{name}[{index!r}]": item for index, item in items}
        numbers = {name: each for name, each in found.items() if type(each) in (bool, int, float)}
        return {name: number for name, number in numbers.items() if not math.isnan(number)}

    def _holders(self) -> dict[str, Any]:
        """The modules, and the plain objects that they hold, such as a schedule."""
        holders: dict[str, Any] = dict(self.modules)
        for path, module in self.modules.items():
            holders |= {_join(path, k): x for k, x in vars(module).items() if _is_plain_object(x)}
        return holders

    def _find_slots(self) -> dict[str, Slot]:
        slots: dict[int, Slot] = {}
        # Attributes come last, since one may be only another name for a parameter or a buffer.
        keys = _torch.PARAMETERS_KEY, _torch.BUFFERS_KEY, None
        for table_key, (path, module) in itertools.product(keys, self.modules.items()):
            is_parameter, is_attribute = table_key == _torch.PARAMETERS_KEY, table_key is None
            table = vars(module)[table_key] if table_key else vars(module)
            _, _, transient = _torch.module_tensors(module)
            for key, tensor in table.items():
                if isinstance(tensor, torch.Tensor):
                    _check_plain(name := _join(path, key), tensor)
                    slot = slots.setdefault(id(tensor), Slot(tensor, is_parameter, is_attribute))
                    slot.entries.append((table, key))
                    if is_attribute == slot.is_attribute:
                        slot.names[name] = not is_attribute and key not in transient
                        self.order.append(name)
        for tensor, entry, learned in self.keras.weights():
            if id(tensor) in slots:
                slots[id(tensor)].entries.append(entry)
                slots[id(tensor)].is_parameter &= learned
        return {next(iter(slot.names)): slot for slot in slots.values()}


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _is_plain_object(value: Any) -> bool:
    """Whether a value is an object whose attributes may be state of the model.

    Objects of the standard library, such as functions, queues and loggers, are not.
    """
    if isinstance(value, type | torch.Tensor) or not hasattr(value, "__dict__"):
        return False
    package = type(value).__module__.partition(".")[0]
    return type(value) is types.SimpleNamespace or package not in sys.stdlib_module_names


def _has_changed(container: Any, before: Parts) -> bool:
    """Whether a container has other keys or items than it had, by identity."""
    now: Any = take_apart(container)
    old, new = ([*(parts.keys or ()), *parts.items] for parts in (before, now))
    return list(map(id, old)) != list(map(id, new))


def _check_plain(name: str, tensor: torch.Tensor) -> None:
    if nn.parameter.is_lazy(tensor):
        raise GraphError(f"{name} is not initialized yet: run the module once first")
    if type(tensor) not in (torch.Tensor, nn.Parameter):
        raise GraphError(f"{name} is a {type(tensor).__name__}, which a stage cannot hold")


def _refuse_backward_hooks(modules: dict[str, nn.Module], slots: dict[str, Slot]) -> None:
    owners: dict[str, Any] = {path or "the model": module for path, module in modules.items()}
    owners |= {name: slot.tensor for name, slot in slots.items()}
    owners["every module"] = None
    found = [
        f"{getattr(hook, '__qualname__', None) or repr(hook)} on {name}"
        for name, owner in owners.items()
        for hook in _torch.backward_hooks(owner)
        if not isinstance(hook, InternalHook)
    ]
    if found:
        raise GraphError(
            f"a stage cannot carry a backward hook: {', '.join(found)}. Remove it, and register "
            "it again on the stage or on its parameters; or write it as an autograd.Function"
        )
