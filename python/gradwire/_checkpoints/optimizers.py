"""An optimizer's groups, state and attributes.

`Optimizer.load_state_dict` copies the modules in groups, casts state to the parameters' dtype and
knows nothing of counters kept as attributes. So an optimizer is read and written directly, unless
it has a `state_dict` of its own, which then says what its state is. Of a
ZeroRedundancyOptimizer, the groups are its own, and the state is that of this rank's share.
"""

import itertools
import warnings
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from gradwire import _torch
from gradwire._checkpoints import attributes, lazy_tensors, members, references
from gradwire._checkpoints.container_filler import Filler
from gradwire._checkpoints.members import Member
from gradwire._checkpoints.references import LiveObjects, ReferenceDecoder, ReferenceEncoder
from gradwire._remote_tensors import is_sealed, move_state
from gradwire.errors import GraphError


class OptimizerMember(Member):
    kind = "optimizer"

    def __init__(self, name: str, live: torch.optim.Optimizer) -> None:
        super().__init__(name, live)
        self._optimizers = dict(references.optimizers_in(name, live))
        local = _torch.local_optimizer(live)
        self.class_name = type(local or live).__name__
        self._has_own_state_dict = local is None and _torch.has_own_state_dict(live)
        self._attributes: dict[Any, Any] = {}
        self._insides: dict[str, dict[str, Any]] = {}
        self._loose: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]] = []

    def may_fail(self) -> bool:
        return self._has_own_state_dict

    def restore(self) -> None:
        if self._has_own_state_dict:
            super().restore()

    def finish(self) -> None:
        for name, insides in self._insides.items():
            _restore_optimizer(self._optimizers[name], insides, self._filler, self._live_objects)
            move_state(self._optimizers[name])
        for live, value, gradient in self._loose:
            lazy_tensors.copy_into(live.detach(), value)
            if self.wanted.gradients:
                members.set_gradient(live, gradient)
        for tensor, saved in self._attributes.items():
            attributes.restore(tensor, saved)

    def _save(self, encoder: ReferenceEncoder) -> dict[str, Any]:
        live = encoder.live
        own = (key for key in live.objects if key[0] == "loose" and key[1] in self._optimizers)
        # A tensor that a module or another group also holds is saved under its first reference.
        loose = {key: x for key in own if live.references[id(x := live.objects[key])] == key}
        saved: dict[str, Any] = {"parameters": self._parameter_references(live, ()), "loose": {}}
        for key, tensor in loose.items():
            saved["loose"][key] = encoder.values_of(tensor.detach()), encoder.values_of(tensor.grad)
        if found := attributes.save(loose, encoder):
            saved["attributes_of"] = found
        if self._has_own_state_dict:
            return saved | super()._save(encoder)
        insides = {name: _insides(name, each, encoder) for name, each in self._optimizers.items()}
        return saved | {"insides": insides}

    def _parameter_references(self, live: LiveObjects, left_out: Container[Any]) -> dict[str, Any]:
        """For each optimizer and each of its groups, the references to the group's parameters."""

        def of_group(group: dict[str, Any]) -> list[Any]:
            found = (live.references[id(each)] for each in group["params"])
            return [reference for reference in found if reference not in left_out]

        return {name: list(map(of_group, x.param_groups)) for name, x in self._optimizers.items()}

    def _prepare(self, saved: dict[str, Any], decoder: ReferenceDecoder) -> Iterator[str]:
        # The saved optimizer may lack parameters that a server trains itself. That is no misfit.
        sealed = {key for key, each in decoder.live.objects.items() if is_sealed(each)}
        absent = sealed.difference(*itertools.chain(*saved["parameters"].values()))
        here = self._parameter_references(decoder.live, absent)
        problems = list(_differences(saved["parameters"], here))
        if ("state_dict" in saved) != self._has_own_state_dict:
            problems.append("it has a state_dict method or hook of its own on one side only")
        yield from problems
        if problems:
            return
        for reference, (value, gradient) in saved["loose"].items():
            name, live = references.reference_name(reference), decoder.live.objects[reference]
            yield from members.misfit(name, value, live)
            yield from members.gradient_misfit(name, gradient, live)
            self._loose.append((live, value, gradient))
        for reference, found in saved.get("attributes_of", {}).items():
            self._attributes[decoder.live.objects[reference]] = decoder.decode(found)
        if self._has_own_state_dict:
            yield from super()._prepare(saved, decoder)
            return
        self._live_objects = decoder.live
        self._filler = Filler(decoder.live, _keep_predicate(self._optimizers.values()))
        for name, optimizer in self._optimizers.items():
            self._insides[name] = insides = decoder.decode(saved["insides"][name])
            groups = zip(insides["groups"], optimizer.param_groups, strict=True)
            for theirs, ours in groups if absent else ():
                theirs["params"] = list(ours["params"])


def _differences(saved: dict[str, Any], live: dict[str, Any]) -> Iterator[str]:
    if saved.keys() != live.keys():
        yield f"the file has the optimizers {list(saved)}, and this run {list(live)}"
        return
    for name, groups in saved.items():
        if len(groups) != len(live[name]):
            yield f"it has {len(groups)} groups in the file, and {len(live[name])} here"
        for index, (theirs, ours) in enumerate(zip(groups, live[name], strict=False)):
            in_file, here = set(theirs), set(ours)
            for each in filter((in_file ^ here).__contains__, [*theirs, *ours]):
                side = "here, but not in the file" if each in here else "in the file, but not here"
                yield f"group {index} has {references.reference_name(each)} {side}"
            if in_file == here and theirs != ours:
                yield f"group {index} has its parameters in another order in the file"


def _insides(
    name: str, optimizer: torch.optim.Optimizer, encoder: ReferenceEncoder
) -> dict[str, Any]:
    """An optimizer's groups, state and other attributes, ready to save."""
    local = _torch.local_optimizer(optimizer)
    state = encoder.encode(dict((local or optimizer).state), f"{name}.state", internal=True)
    if encoder.left_out:  # A new run can supply its own settings, but not its own state.
        raise GraphError(f"{encoder.left_out[0]}. Give the optimizer a state_dict of its own")
    groups = [dict(group) for group in optimizer.param_groups]
    insides = {
        "groups": encoder.encode(groups, f"{name}.param_groups", internal=True),
        "state": state,
        "attributes": {
            key: encoder.encode(value, f"{name}.{key}", internal=True)
            for key, value in vars(local or optimizer).items()
            if key not in ("state", "param_groups") and not _torch.is_optimizer_hook_table(key)
        },
    }
    while encoder.left_out:
        warnings.warn(f"{encoder.left_out.pop(0)}; it is left out", stacklevel=2)
    return insides if local is None else insides | {"partitioned": True}


def _keep_predicate(optimizers: Iterable[torch.optim.Optimizer]) -> Callable[[Any], bool]:
    """Returns a function that says whether loading must keep a live value.

    It keeps whatever is not data, such as a hook, and the flat buffers that hold gradients.
    """
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    gradients = [parameter.grad for group in groups for parameter in group["params"]]
    buckets = set(map(references.memory_of, filter(members.is_in_bucket, gradients)))

    def stays(value: Any) -> bool:
        if isinstance(value, torch.Tensor):
            return references.memory_of(value) in buckets and not members.is_in_bucket(value)
        return not references.is_data(value)

    return stays


def _move_state(entries: dict[Any, Any], owner: torch.Tensor, is_fused: bool) -> None:
    """Puts state on its owner's device. Step counts stay on the CPU, as torch's optimizers need."""

    def move(value: Any, device: torch.device) -> Any:
        if isinstance(value, list):  # In place, unlike map_instances: an attribute may share it.
            value[:] = [move(item, device) for item in value]
        is_elsewhere = isinstance(value, torch.Tensor) and value.device != device
        return value.to(device) if is_elsewhere else value

    for key, value in entries.items():
        entries[key] = move(value, _torch.CPU if key == "step" and not is_fused else owner.device)
        if is_fused and isinstance(value, torch.Tensor):
            entries[key] = members.laid_out_as(owner, entries[key])


def _restore_optimizer(
    optimizer: torch.optim.Optimizer, insides: dict[str, Any], filler: Filler, objects: LiveObjects
) -> None:
    # Remove the keys that were added since the save, except settings that have a default.
    defaults, state = getattr(optimizer, "defaults", {}), insides["state"]
    for group, saved in zip(optimizer.param_groups, insides["groups"], strict=True):
        for key in group.keys() - saved.keys() - defaults.keys():
            del group[key]
        filler.update(group, saved)
    if (local := _torch.local_optimizer(optimizer)) is not None:
        for group, share in zip(optimizer.param_groups, local.param_groups, strict=True):
            share.update({key: value for key, value in group.items() if key != "params"})
        optimizer = local
        state = {x: state[x] for group in local.param_groups for x in group["params"] if x in state}
    fused = {
        id(parameter)
        for group in optimizer.param_groups
        if group.get("capturable") or group.get("fused")
        for parameter in group["params"]
    }
    for key in optimizer.state.keys() - state.keys():
        del optimizer.state[key]
    # One owner at a time, so that the old state is freed as the new is read.
    for owner, entries in state.items():
        spare = lazy_tensors.spare_memory(filler.take_replaced(optimizer.state.get(owner), entries))
        like = next(owner.parameters(), None) if isinstance(owner, nn.Module) else owner
        entries = lazy_tensors.read_all(entries, like, objects.references, spare)
        if isinstance(like, torch.Tensor) and isinstance(entries, dict):
            _move_state(entries, like, id(owner) in fused)
        filler.update(optimizer.state, {owner: entries})
    filler.update(vars(optimizer), insides["attributes"])
