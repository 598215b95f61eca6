"""A module's weights, buffers and gradients."""

import collections
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from gradwire import _torch
from gradwire._checkpoints import remotes
from gradwire._checkpoints.members import Member, gradient_misfit, misfit, set_gradient
from gradwire._checkpoints.references import (
    ReferenceDecoder,
    ReferenceEncoder,
    copy_tensors,
    protect_groups,
)
from gradwire._link.tensors.tensor import is_sealed
from gradwire._link.tensors.withheld import WithheldGradient


class ModuleMember(Member):
    kind = "module"

    def __init__(self, name: str, live: nn.Module, strict: bool) -> None:
        super().__init__(name, live)
        self._strict = strict
        self._current = live.state_dict()
        self._gradients: dict[str, Any] = {}
        self._transient: dict[str, torch.Tensor] = {}
        self._withheld: dict[str, bool] = {}
        self._self_loading: list[str] = []

    def may_fail(self) -> bool:
        return bool(self._self_loading)

    def backup(self) -> Callable[[], object]:
        values = {name: each for name, each in self._current.items() if not is_lazy(each)}
        state = _with_versions(copy_tensors(values), _torch.state_dict_versions(self._current))
        return lambda: self.live.load_state_dict(state, strict=False)

    def restore(self) -> None:
        options = {} if self._strict else {"strict": False}
        self.live.load_state_dict(protect_groups(self._state), **options)

    def finish(self) -> None:
        tensors = self._tensors()
        for name, gradient in self._gradients.items():
            if tensors[name].is_leaf:
                set_gradient(tensors[name], gradient)
        for name, is_zero in self._withheld.items():
            if is_sealed(tensors.get(name)):
                tensors[name].grad = WithheldGradient(tensors[name], is_zero)
        for name, saved in self._transient.items():
            live = tensors.get(name)
            if live is not None and not live.is_meta and _equal(live, saved):
                continue
            # These are often caches, so one that does not fit is no reason to fail.
            if live is None or any(misfit(name, saved, live)):
                self.unrestored.append(f"{self.name}.{name}")
            else:
                live.detach().copy_(saved)

    def _tensors(self) -> dict[str, torch.Tensor]:
        parameters = self.live.named_parameters(remove_duplicate=False)
        return {**dict(parameters), **dict(self.live.named_buffers(remove_duplicate=False))}

    def _save(self, encoder: ReferenceEncoder) -> dict[str, Any]:
        tensors = self._tensors()
        if lazy := [name for name, tensor in tensors.items() if is_lazy(tensor)]:
            raise ValueError(f"{', '.join(lazy)} is not initialized yet: run the model once first")
        withheld = remotes.withheld_gradients(tensors)
        return {
            "state_dict": encoder.encode(dict(self._current), self.name),
            "versions": _torch.state_dict_versions(self._current),
            "gradients": {
                name: None if tensor.grad is None else encoder.values_of(tensor.grad)
                for name, tensor in tensors.items()
                if isinstance(tensor, nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)
                if not is_sealed(tensor)
            },
            "transient": {name: tensors[name].detach() for name in self._transient_names()},
            **({"withheld": withheld} if withheld else {}),
        }

    def _transient_names(self) -> Iterator[str]:
        for path, module in self.live.named_modules():
            _, buffers, transient = _torch.module_tensors(module)
            for key, tensor in buffers.items():
                if key in transient and tensor is not None:
                    yield f"{path}.{key}".lstrip(".")

    def _prepare(self, saved: dict[str, Any], decoder: ReferenceDecoder) -> Iterator[str]:
        state, current = decoder.decode(saved["state_dict"]), self._current
        self._state = _with_versions(state, saved["versions"])
        self._gradients, self._transient = saved["gradients"], saved["transient"]
        self._withheld = dict(saved.get("withheld", {}))
        self._self_loading = [
            path for path, module in self.live.named_modules() if _torch.loads_itself(module)
        ]
        tensors = self._tensors()
        servers = remotes.by_prefix(self.live)
        counts = remotes.progress_names(servers)
        if self._strict:
            missing = (name for name in current if name not in state and name not in counts)
            yield from (f"{name} is missing from the file" for name in missing)
            yield from remotes.progress_misfit(servers, state)
        else:
            state = {name: each for name, each in state.items() if name in current}
            self._state = _with_versions(state, saved["versions"])
            self._gradients = {
                name: each
                for name, each in self._gradients.items()
                if name in tensors and not is_sealed(tensors[name])
            }
        for name, value in state.items():
            if name in counts:
                continue
            if name not in current:
                yield f"{name} is in the file, but not here"
            elif isinstance(current[name], torch.Tensor) and not self._may_resize(name, tensors):
                yield from misfit(name, value, current[name])
        for name, gradient in self._gradients.items():
            if name not in tensors:
                yield f"{name} is in the file, but not here"
            elif name not in state or not any(misfit(name, state[name], tensors[name])):
                yield from gradient_misfit(name, gradient, tensors[name])
        for name, tensor in tensors.items():
            if isinstance(tensor, nn.Parameter) and name not in self._gradients:
                self._gradients[name] = None
        yield from _new_ties(state, tensors)

    def _may_resize(self, name: str, tensors: dict[str, torch.Tensor]) -> bool:
        """Quantization observers, for one, give their buffers the saved shape as they load."""
        is_parameter = isinstance(tensors.get(name), nn.Parameter)
        return not is_parameter and name.rpartition(".")[0] in self._self_loading


def _new_ties(state: dict[str, Any], tensors: dict[str, torch.Tensor]) -> Iterator[str]:
    """One live tensor cannot take the two values that the file has for its two names."""
    first_names: dict[int, str] = {}
    for name in tensors:
        if name in state:
            first = first_names.setdefault(id(tensors[name]), name)
            if first != name and not _equal(state[first], state[name]):
                yield f"{first} and {name} are tied here, but differ in the file"


def _equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    first, second = first.to_dense(), second.to_dense().to(first.device)
    return first.is_set_to(second) or torch.equal(first, second)


def _with_versions(state: dict[str, Any], versions: dict[str, Any]) -> dict[str, Any]:
    ordered = collections.OrderedDict(state)
    _torch.set_state_dict_versions(ordered, versions)
    return ordered
