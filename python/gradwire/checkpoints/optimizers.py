"""An optimizer's groups, state and attributes.

`Optimizer.load_state_dict` copies the modules in groups, casts state to the parameters' dtype and
knows nothing of counters kept as attributes. So an optimizer is read and written directly, unless
it has a `state_dict` of its own, which then says what its state is.
"""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from gradwire import _torch
from gradwire.checkpoints.members import (
    Member,
    gradient_misfit,
    is_in_bucket,
    misfit,
    set_gradient,
)
from gradwire.checkpoints.references import (
    Decoder,
    Encoder,
    Opaque,
    describe,
    memory_of,
    optimizers_in,
)


class OptimizerMember(Member):
    kind = "optimizer"

    def __init__(self, name: str, live: torch.optim.Optimizer) -> None:
        super().__init__(name, live)
        self._optimizers = dict(optimizers_in(name, live))
        self._has_own_state_dict = _torch.has_own_state_dict(live)
        self._insides: dict[str, dict[str, Any]] = {}
        self._loose: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]] = []

    def may_fail(self) -> bool:
        return self._has_own_state_dict

    def restore(self) -> None:
        if self._has_own_state_dict:
            super().restore()

    def finish(self) -> None:
        for name, insides in self._insides.items():
            _put_back(self._optimizers[name], insides)
        for live, value, gradient in self._loose:
            live.detach().copy_(value)
            set_gradient(live, gradient)

    def _save(self, encoder: Encoder) -> dict[str, Any]:
        references = encoder.live.references
        saved: dict[str, Any] = {
            "parameters": self._parameters(references),
            "loose": {
                reference: (
                    tensor.detach(),
                    None if tensor.grad is None else encoder.values_of(tensor.grad),
                )
                for reference, tensor in encoder.live.objects.items()
                if reference[0] == "loose"
                and reference[1] in self._optimizers
                and references[id(tensor)] == reference
            },
        }
        if self._has_own_state_dict:
            return saved | super()._save(encoder)
        insides = {name: _insides(name, each, encoder) for name, each in self._optimizers.items()}
        return saved | {"insides": insides}

    def _parameters(self, references: dict[int, Any]) -> dict[str, list[list[Any]]]:
        return {
            name: [
                [references[id(each)] for each in group["params"]] for group in each.param_groups
            ]
            for name, each in self._optimizers.items()
        }

    def _prepare(self, saved: dict[str, Any], decoder: Decoder) -> Iterator[str]:
        problems = list(
            _differences(saved["parameters"], self._parameters(decoder.live.references))
        )
        if ("state_dict" in saved) != self._has_own_state_dict:
            problems.append("it has a state_dict method or hook of its own on one side only")
        yield from problems
        if problems:
            return
        for reference, (value, gradient) in saved["loose"].items():
            live = decoder.live.objects[reference]
            yield from misfit(describe(reference), value, live)
            yield from gradient_misfit(describe(reference), gradient, live)
            self._loose.append((live, value, gradient))
        if self._has_own_state_dict:
            yield from super()._prepare(saved, decoder)
            return
        for name, optimizer in self._optimizers.items():
            insides = self._insides[name] = decoder.decode(saved["insides"][name])
            _move_state(insides)
            kept = _kept_attributes(optimizer, Encoder(decoder.live))
            for key in kept & insides["attributes"].keys():
                del insides["attributes"][key]


def _differences(saved: dict[str, Any], live: dict[str, Any]) -> Iterator[str]:
    if saved.keys() != live.keys():
        yield f"the file has the optimizers {list(saved)}, and this run {list(live)}"
        return
    for name, groups in saved.items():
        if len(groups) != len(live[name]):
            yield f"it has {len(groups)} groups in the file, and {len(live[name])} here"
        for index, (theirs, ours) in enumerate(zip(groups, live[name], strict=False)):
            in_file, here = set(theirs), set(ours)
            for reference in (each for each in theirs if each not in here):
                yield f"group {index} has {describe(reference)} in the file, but not here"
            for reference in (each for each in ours if each not in in_file):
                yield f"group {index} has {describe(reference)} here, but not in the file"
            if in_file == here and theirs != ours:
                yield f"group {index} has its parameters in another order in the file"


def _attributes(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    return {
        key: value
        for key, value in vars(optimizer).items()
        if key not in ("state", "param_groups") and not key.startswith("_optimizer_")
    }


def _insides(name: str, optimizer: torch.optim.Optimizer, encoder: Encoder) -> dict[str, Any]:
    attributes = {}
    for key, value in _attributes(optimizer).items():
        try:
            attributes[key] = encoder.encode(value, f"{name}.{key}", internal=True)
        except Opaque as opaque:
            is_code = callable(opaque.value) and not isinstance(opaque.value, nn.Module)
            if not (is_code or isinstance(opaque.value, RemovableHandle)):
                warnings.warn(f"{opaque}; {name}.{key} is left out", stacklevel=2)
    groups = [dict(group) for group in optimizer.param_groups]
    return {
        "groups": encoder.encode(groups, f"{name}.param_groups", internal=True),
        "state": encoder.encode(dict(optimizer.state), f"{name}.state", internal=True),
        "attributes": attributes,
    }


def _kept_attributes(optimizer: torch.optim.Optimizer, encoder: Encoder) -> set[str]:
    """The live attributes that must stay: hooks' handles, and buffers that gradients live in."""
    gradients = [each.grad for group in optimizer.param_groups for each in group["params"]]
    buckets = {memory_of(gradient) for gradient in gradients if is_in_bucket(gradient)}
    kept = set()
    for key, value in _attributes(optimizer).items():
        try:
            encoder.encode(value, key, internal=True)
        except Opaque:
            kept.add(key)
        if isinstance(value, torch.Tensor) and memory_of(value) in buckets:
            kept.add(key)
    return kept


def _move_state(insides: dict[str, Any]) -> None:
    """Puts state on its owner's device. Step counts stay on the CPU, as torch's optimizers need."""
    on_device = {
        id(parameter)
        for group in insides["groups"]
        if group.get("capturable") or group.get("fused")
        for parameter in group["params"]
    }

    def move(value: Any, device: torch.device) -> Any:
        if isinstance(value, list):
            value[:] = [move(item, device) for item in value]
        return value.to(device) if isinstance(value, torch.Tensor) else value

    for owner, entries in insides["state"].items():
        tensor = next(owner.parameters(), None) if isinstance(owner, nn.Module) else owner
        if isinstance(tensor, torch.Tensor) and isinstance(entries, dict):
            for key, value in entries.items():
                stays = key == "step" and id(owner) not in on_device
                entries[key] = move(value, torch.device("cpu") if stays else tensor.device)


def _put_back(optimizer: torch.optim.Optimizer, insides: dict[str, Any]) -> None:
    """Fills the live containers, since schedulers, wrappers and hooks hold on to them."""
    for group, saved in zip(optimizer.param_groups, insides["groups"], strict=True):
        group.update(saved, params=group["params"])
    optimizer.state.clear()
    optimizer.state.update(insides["state"])
    for key, saved in insides["attributes"].items():
        live = vars(optimizer).get(key)
        if live is saved:
            continue
        if isinstance(live, dict) and isinstance(saved, dict):
            live.clear()
            live.update(saved)
        elif isinstance(live, list) and isinstance(saved, list):
            live[:] = saved
        else:
            vars(optimizer)[key] = saved
