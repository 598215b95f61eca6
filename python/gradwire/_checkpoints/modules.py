"""A module's weights, buffers and gradients."""

import numbers
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy

from gradwire import _torch
from gradwire._checkpoints import attributes, frozen, lazy_tensors, ranks, remotes, replicas, source
from gradwire._checkpoints.downloads import local_values
from gradwire._checkpoints.members import Member, gradient_misfit, misfit, set_gradient
from gradwire._checkpoints.names import plain_modules, plain_name, unwrapped
from gradwire._checkpoints.references import ReferenceDecoder, ReferenceEncoder, protect_groups
from gradwire._format.inspection.text import some_of
from gradwire._remote_tensors import WithheldGradient, is_blank, is_sealed
from gradwire._serving.client.mirror import Mirror
from gradwire.errors import GraphError


class ModuleMember(Member):
    """A module. Names here leave out wrappers such as DDP's, except the keys of `_current`."""

    kind = "module"

    def __init__(self, name: str, live: nn.Module) -> None:
        super().__init__(name, live)
        self.class_name = type(unwrapped(live)).__name__
        # This comes first, since it has FSDP put its sharded parameters back.
        self._current = live.state_dict()
        self._keys = {plain_name(live, key): key for key in self._current}
        self._layers = list(plain_modules(live))
        self._saved: dict[str, Any] = {}
        self._self_loading: set[str] = set()

    def _tensors(self) -> dict[str, torch.Tensor]:
        return {
            f"{path}.{key}".lstrip("."): tensor
            for table_of in (_torch.parameter_table, _torch.buffer_table)
            for path, module in self._layers
            for key, tensor in table_of(module).items()
            if tensor is not None
        }

    def _numbers(self) -> dict[str, int | float]:
        return {
            f"{path}.{key}".lstrip("."): _plain_number(value)
            for path, module in self._layers
            if _torch.wrapped_child(module) is None and not isinstance(module, Mirror)
            if not isinstance(module, LazyModuleMixin)  # It sets its own at its first call.
            for key, value in vars(module).items()
            if issubclass(type(value), numbers.Real) and type(value) is not bool
        }

    # Saving.

    def _save(self, encoder: ReferenceEncoder) -> dict[str, Any]:
        tensors = self._tensors()
        self._check_savable(tensors)
        state = {name: self._current[key] for name, key in self._keys.items()}
        entries: dict[int, Any] = {}
        for name in (x for x in state if x in tensors and lazy_tensors.is_distributed(tensors[x])):
            # Memory cannot tell a tie on a rank whose shard is empty.
            state[name] = entries.setdefault(id(tensors[name]), state[name])
        left_out = {} if encoder.keeps_frozen else self._frozen(tensors, encoder)
        versions = _torch.versions_of(self._current)
        further = {
            "withheld": remotes.withheld_gradients(tensors),
            "digests": left_out,  # `saving` digests them, once no rank has failed.
            "attributes": attributes.save(tensors, encoder),
            "numbers": self._numbers(),
            **replicas.notes_on(self.live),
        }
        kept = {name: each for name, each in state.items() if name not in left_out}
        return {
            "state_dict": encoder.encode(kept, self.name),
            "versions": {plain_name(self.live, path): dict(x) for path, x in versions.items()},
            "gradients": {
                name: encoder.values_of(tensor.grad)
                for name, tensor in tensors.items()
                if isinstance(tensor, nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)
                if not is_sealed(tensor)
            },
            "transient": {name: encoder.values_of(x.detach()) for name, x in self._transient()},
            **{key: each for key, each in further.items() if each != {}},
        }

    def _check_savable(self, tensors: dict[str, torch.Tensor]) -> None:
        if lazy := [name for name, tensor in tensors.items() if is_lazy(tensor)]:
            raise ValueError(f"{', '.join(lazy)} is not initialized yet: run the model once first")
        if empty := [name for name in self._keys if name in tensors and tensors[name].is_meta]:
            raise GraphError(
                f"{some_of(empty)} of {self.name} is on the meta device, and has no values"
            )
        if unreduced := list(_torch.unreduced_gradients(self.live)):
            raise GraphError(
                f"FSDP holds gradients in {unreduced[0] or self.name} that it has not reduced, and "
                "a checkpoint cannot. Save after a backward pass that synchronizes them"
            )

    def _frozen(self, tensors: dict[str, Any], encoder: ReferenceEncoder) -> dict[str, Any]:
        """The frozen parameters, for which `frozen=False` saves only a digest.

        One that has optimizer state is saved whole, since it has been trained and no base model has
        it.
        """
        trained: set[int] = set()
        for optimizer in (x for key, x in encoder.live.objects.items() if key[0] == "optimizer"):
            trained.update(map(id, optimizer.state))
            if _torch.local_optimizer(optimizer) is not None:  # Any rank may have state for these.
                trained.update(id(x) for group in optimizer.param_groups for x in group["params"])
        return {
            name: tensor
            for name, tensor in tensors.items()
            if isinstance(tensor, nn.Parameter) and name in self._keys
            if not tensor.requires_grad and id(tensor) not in trained
        }

    def _transient(self) -> Iterator[tuple[str, torch.Tensor]]:
        """The non-persistent buffers, with their names."""
        for path, module in self._layers:
            _, buffers, transient = _torch.module_tensors(module)
            for key, tensor in buffers.items():
                if key in transient and tensor is not None:
                    yield f"{path}.{key}".lstrip("."), tensor

    # Checking.

    def _prepare(self, saved: dict[str, Any], decoder: ReferenceDecoder) -> Iterator[str]:
        self._saved = saved = dict(saved)
        tensors, wanted = self._tensors(), self.wanted
        # Each rank has its own gradients inside `no_sync`, and a shard would keep only a part.
        is_sharded = any(map(ranks.has_parts_elsewhere, tensors.values()))
        is_lost = is_sharded and saved.get("synchronized") is False
        if is_lost and ranks.drop_gradients(saved) and wanted.gradients:
            self.warnings.append(
                f"the gradients of {self.name} were saved inside no_sync, which a sharded model "
                "cannot go on from, and are dropped"
            )
        self._self_loading = {path for path, each in self._layers if _torch.loads_itself(each)}
        saved["state_dict"] = state = decoder.decode(saved["state_dict"])
        self._attributes = decoder.decode(saved.get("attributes", {})) if wanted.attributes else {}
        if wanted.attributes and (later := attributes.unsaved(tensors, self._attributes)):
            self.warnings.append(
                f"the checkpoint has no {some_of(later)} of {self.name}, which stays as it is"
            )
        if wanted.values:
            yield from self._weights_misfit(state, tensors)
        # A parameter that has no gradient in the file loses its own.
        self._gradients = {name: None for name, x in tensors.items() if isinstance(x, nn.Parameter)}
        for name, gradient in dict(saved["gradients"]).items() if wanted.gradients else ():
            if name in tensors and not is_sealed(live := tensors[name]):
                self._gradients[name] = gradient
                problems = list(misfit(name, state[name], live)) if name in state else []
                yield from problems or gradient_misfit(name, gradient, live)
            elif name not in tensors and wanted.strict:
                yield f"{name} is in the file, but not here"

    def _weights_misfit(self, state: dict[str, Any], tensors: dict[str, Any]) -> Iterator[str]:
        digests, servers = dict(self._saved.get("digests", {})), remotes.by_prefix(self.live)
        counts = remotes.progress_names(servers)
        known = {name: tensors[name] for name in digests if name in tensors}
        found = frozen.digests_of({k: x for k, x in known.items() if not (x.is_meta or is_lazy(x))})
        differing = [name for name in known if found.get(name) != digests[name]]
        missing = [x for x in self._keys if x not in state and x not in counts and x not in digests]
        surplus = [x for x in (*state, *digests) if x not in self._keys and x not in counts]
        if self.wanted.strict:
            yield from (f"{name} is missing from the file" for name in missing)
            yield from remotes.progress_misfit(servers, state)
            yield from (f"{name} was frozen, and has other values here" for name in differing)
        elif passed := [*missing, *surplus, *differing]:
            self.warnings.append(f"{some_of(passed)} of {self.name} was passed over")
        for name in (*state, *digests):
            if name not in self._keys and name not in counts:
                yield from [f"{name} is in the file, but not here"] if self.wanted.strict else ()
            elif name in state and name not in counts and not self._may_resize(name, tensors):
                live = self._current[self._keys[name]]
                yield from misfit(name, state[name], live) if torch.is_tensor(live) else ()
        yield from _new_ties(state, tensors)

    def _may_resize(self, name: str, tensors: dict[str, torch.Tensor]) -> bool:
        """Whether a module's own loading code may give this buffer the saved shape.

        Quantization observers do that.
        """
        is_parameter = isinstance(tensors.get(name), nn.Parameter)
        return not is_parameter and name.rpartition(".")[0] in self._self_loading

    # Restoring.

    def may_fail(self) -> bool:
        return bool(self._self_loading) and self.wanted.values

    def backup(self) -> Callable[[], object]:
        outdated = remotes.outdated_prefixes(self.live)
        values = {
            key: each
            for key, each in self._current.items()
            if not (is_lazy(each) or is_blank(each) or key.startswith(outdated))
        }
        state = _torch.with_versions(source.back_up(values), _torch.versions_of(self._current))
        return lambda: self._load_keys(state, strict=False)

    def restore(self) -> None:
        if not self.wanted.values:
            return
        saved, tensors = self._saved, self._tensors()
        if not self._self_loading and self._keys.keys() <= tensors.keys():
            # `load_state_dict` would make the same copies, in a time that is quadratic in the
            # number of a module's children.
            with torch.no_grad():
                for name in filter(saved["state_dict"].__contains__, self._keys):
                    lazy_tensors.copy_into(tensors[name], saved["state_dict"][name])
            return
        state = {
            self._keys[name]: each if name in tensors else lazy_tensors.read_all(each, None)
            for name, each in saved["state_dict"].items()
            if name in self._keys
        }
        paths = _torch.versions_of(self._current)
        versions = {path: saved["versions"].get(plain_name(self.live, path), {}) for path in paths}
        is_whole = self.wanted.strict and not saved.get("digests")
        self._load_keys(_torch.with_versions(protect_groups(state), versions), is_whole)

    def _load_keys(self, state: dict[str, Any], strict: bool) -> None:
        with lazy_tensors.ReadingCopies():
            self.live.load_state_dict(state, **({} if strict else {"strict": False}))
        # A module's own way of loading may have kept a tensor that is still in the file.
        for module in (each for path, each in self._layers if path in self._self_loading):
            held = (*module.parameters(), *module.buffers(), *vars(module).values())
            for tensor in filter(torch.is_tensor, held):
                lazy_tensors.read(tensor)

    def finish(self) -> None:
        saved, tensors = self._saved, self._tensors()
        if self.wanted.gradients:
            replicas.restore_notes(self.live, saved)
            _torch.drop_unreduced_gradients(self.live)
            for name, gradient in self._gradients.items():
                if tensors[name].is_leaf:
                    set_gradient(tensors[name], gradient)
            replicas.restore_use(self.live, saved)
            for name, is_zero in saved.get("withheld", {}).items():
                if is_sealed(tensors.get(name)):
                    tensors[name].grad = WithheldGradient(tensors[name], is_zero)
        for name, found in self._attributes.items():
            if name in tensors:
                attributes.restore(tensors[name], found)
        if self.wanted.values:
            self._restore_transient(tensors)
            self._compare_numbers()

    def _restore_transient(self, tensors: dict[str, torch.Tensor]) -> None:
        transient, unrestored = self._saved["transient"], []
        buffers = (tensors.get(name) for name in transient)
        readable = (None if x is None or x.is_meta or is_blank(x) else x for x in buffers)
        for (name, saved), values in zip(transient.items(), local_values(readable), strict=True):
            if values is not None and _equal(values, saved):
                continue
            live = tensors.get(name)
            # These are often caches, so one that does not fit is no reason to fail.
            if live is None or any(misfit(name, saved, live)):
                unrestored.append(f"{self.name}.{name}")
            else:
                live.detach().copy_(saved)
        if unrestored:
            self.warnings.append(f"the checkpoint's {', '.join(unrestored)} was not restored")

    def _compare_numbers(self) -> None:
        here = self._numbers()
        if differing := [
            f"{name} is {here[name]} here and {value} in the file"
            for name, value in self._saved.get("numbers", {}).items()
            if name in here and repr(here[name]) != repr(value) and here[name] != value
        ]:
            self.warnings.append(
                f"of {self.name}, {some_of(differing)}. A plain number is not restored: set it, or "
                "make it a buffer"
            )


def _plain_number(value: Any) -> int | float:
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def _new_ties(state: dict[str, Any], tensors: dict[str, torch.Tensor]) -> Iterator[str]:
    """Yields a problem for each pair of names that are tied here and differ in the file."""
    first_names: dict[int, str] = {}
    for name in tensors:
        if name in state:
            first = first_names.setdefault(id(tensors[name]), name)
            if state[first] is not state[name] and not _equal(state[first], state[name]):
                yield f"{first} and {name} are tied here, but differ in the file"


def _equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    if not type(first) is type(second) is torch.Tensor:
        return frozen.digest_of(_whole(first)) == frozen.digest_of(_whole(second))
    first, second = first.to_dense(), second.to_dense().to(first.device)
    return first.is_set_to(second) or torch.equal(first, second)


def _whole(tensor: Any) -> Any:
    """A tensor's values on this rank. It runs no collective, which other ranks might not join."""
    return tensor.to_local() if lazy_tensors.is_distributed(tensor) else lazy_tensors.read(tensor)
