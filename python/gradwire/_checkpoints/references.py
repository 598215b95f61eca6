"""Writes a live module or parameter as its name, and reads the name back as the live object.

A reference is a tuple that begins with TAG, so it can be a dict's key.
"""

import collections
import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from gradwire import _torch
from gradwire._checkpoints import classes, downloads, lazy_tensors
from gradwire._checkpoints.names import plain_modules
from gradwire._objects.kinds import class_name
from gradwire._objects.walking import map_children, map_instances
from gradwire._remote_tensors import RemoteTensor
from gradwire._torch import pytree

TAG = "gradwire.reference"
KEPT = object()  # Stands for a value that could not be saved. Loading keeps the live one.

PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)
_DICTS = (dict, collections.OrderedDict, collections.defaultdict, collections.Counter)
_COLLECTIONS = (list, tuple, set, frozenset)
_OTHER_DATA = (collections.deque, range, slice, torch.layout, torch.memory_format)


def optimizers_in(name: str, value: Any) -> Iterator[tuple[str, torch.optim.Optimizer]]:
    """An optimizer, and those that it holds, directly or in a list, a tuple or a dict."""
    pending, seen = [(name, value)], set()
    for path, each in pending:
        if isinstance(each, torch.optim.Optimizer) and id(each) not in seen:
            seen.add(id(each))
            yield path, each
            for key, inner in () if _torch.local_optimizer(each) else vars(each).items():
                pending.append((f"{path}.{key}", inner))
                if isinstance(inner, list | tuple | dict):
                    items = inner.values() if isinstance(inner, dict) else inner
                    pending += [(f"{path}.{key}[{at}]", item) for at, item in enumerate(items)]


class LiveObjects:
    """A run's modules, tensors, optimizers, groups and members, by the references to them.

    A "loose" tensor is one that an optimizer trains and no module holds. Paths leave wrappers out,
    so a "wrapper" is the outermost module at its path, and a "module" the innermost.
    """

    def __init__(self, members: Mapping[str, Any]) -> None:
        self.objects: dict[tuple[Any, ...], Any] = {}
        for owner, member in members.items():
            if isinstance(member, nn.Module):
                wrappers: dict[tuple[Any, ...], Any] = {}
                for path, module in plain_modules(member):
                    wrappers.setdefault(("wrapper", owner, path), module)
                    self.objects["module", owner, path] = module
                    parameters, buffers, _ = _torch.module_tensors(module)
                    for key, tensor in (*parameters.items(), *buffers.items()):
                        if tensor is not None:
                            self.objects["tensor", owner, f"{path}.{key}".lstrip(".")] = tensor
                self.objects |= wrappers
        # Of an object's several names, the first is used.
        self.references = {id(each): key for key, each in reversed(self.objects.items())}
        for owner, member in members.items():
            for name, optimizer in optimizers_in(owner, member):
                self._add(("optimizer", name), optimizer)
                for index, group in enumerate(optimizer.param_groups):
                    self._add(("group", name, index), group)
                    for position, parameter in enumerate(group["params"]):
                        self._add(("loose", name, index, position), parameter)
        for owner, member in members.items():
            self._add(("member", owner), member)

    def _add(self, reference: tuple[Any, ...], value: Any) -> None:
        self.objects[reference] = value
        self.references.setdefault(id(value), reference)

    @functools.cached_property
    def by_memory(self) -> dict[Any, tuple[Any, ...]]:
        return {
            key: reference
            for reference, value in reversed(self.objects.items())
            if isinstance(value, torch.Tensor) and (key := memory_of(value))
        }


def memory_of(tensor: torch.Tensor) -> tuple[Any, ...] | None:
    """A key that is equal for plain tensors which share memory, or None for other tensors."""
    address = tensor.untyped_storage().data_ptr() if lazy_tensors.is_plain(tensor) else None
    return (tensor.device, tensor.dtype, address) if address else None


class _Copies:
    """Converts each container once for each option, so that one that appears twice stays one."""

    def __init__(self) -> None:
        # An original is kept beside its copy, so that no other object gets its id.
        self._made: dict[tuple[int, bool], tuple[Any, Any]] = {}

    def map_children(self, convert: Callable[[Any, Any], Any], value: Any, option: bool) -> Any:
        if (key := (id(value), option)) not in self._made:
            self._made[key] = value, map_children(convert, value)
        return self._made[key][1]


class ReferenceEncoder:
    """Prepares values for saving, with a reference in place of each of the run's objects."""

    def __init__(self, live: LiveObjects, keeps_frozen: bool) -> None:
        self.live, self.keeps_frozen = live, keeps_frozen
        self.left_out: list[str] = []  # Of the values written as KEPT, those that are not code.
        self.classes: set[str] = set()  # The classes that a reader needs to rebuild the values.
        self._detached: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._placeholders: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._copies = _Copies()

    def values_of(self, tensor: torch.Tensor | None) -> torch.Tensor | None:
        """The tensor without its history, and the same object each time, so that ties are kept.

        For a remote tensor it is an empty placeholder, until `download` has been called.
        """
        if isinstance(tensor, RemoteTensor):
            with _torch.outside_inference():
                empty = torch.empty(0, device=_torch.CPU)
            return self._placeholders.setdefault(id(tensor), (tensor, empty))[1]
        if tensor is None or tensor.grad_fn is None:
            return tensor
        return self._detached.setdefault(id(tensor), (tensor, tensor.detach()))[1]

    def download(self) -> None:
        pairs = self._placeholders.values()
        downloads.fill_placeholders([remote for remote, _ in pairs], [empty for _, empty in pairs])

    def encode(self, value: Any, path: str, *, internal: bool = False) -> Any:
        """Returns the value with references in place of the run's objects.

        `path` names the value in errors. Pass `internal` for an optimizer's state and attributes.
        There a view of a weight becomes a reference too, and whatever is not data becomes KEPT.
        """
        if type(value) in PLAIN:
            return value

        def encode(item: Any, key: Any = None) -> Any:
            if type(item) in PLAIN:
                return item
            label = repr(key) if type(key) in PLAIN else type(key).__name__
            return self.encode(item, f"{path}[{label}]", internal=internal)

        reference = self.live.references.get(id(value))
        is_model_part = isinstance(value, nn.Module | nn.Parameter)
        if reference and (internal or is_model_part or reference[0] == "member"):
            return TAG, *reference
        if isinstance(value, torch.Tensor):
            return (internal and self._as_view(value)) or self.values_of(value)
        if isinstance(value, torch.Generator):
            return TAG, "generator", str(value.device), value.get_state()
        if is_tagged(value):
            return TAG, "tuple", tuple(map(encode, value))
        if internal and not is_data(value):
            if not _is_code(value):
                kind = type(value).__name__
                self.left_out.append(f"{path} is a {kind}, which a checkpoint cannot hold")
            return TAG, "kept"
        if isinstance(value, type) and path.startswith(("model", "optimizer", "state.")):
            self.classes.add(class_name(value))
            return TAG, "class", class_name(value)
        if classes.needs_allowing(type(value)):
            self.classes.add(class_name(type(value)))
        return self._copies.map_children(encode, value, internal)

    def _as_view(self, tensor: torch.Tensor) -> tuple[Any, ...] | None:
        reference = self.live.by_memory.get(memory_of(tensor))
        if reference is None:
            return None
        owner = self.live.objects[reference]
        offset = tensor.storage_offset() - owner.storage_offset()
        return TAG, "view", reference, owner.stride(), offset, tuple(tensor.shape), tensor.stride()


class ParamGroup(dict[str, Any]):
    """A parameter group. `Optimizer.load_state_dict` would deep-copy the modules in a plain one."""

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        return dict(self)


class ReferenceDecoder:
    """Puts the run's live objects in place of the references in loaded values."""

    def __init__(self, live: LiveObjects, known: Mapping[str, type]) -> None:
        self.live, self.known_classes = live, known
        self.problems: list[str] = []
        self._copies = _Copies()

    def decode(self, value: Any, *, required: bool = True) -> Any:
        """Notes a problem for each reference to nothing, or if not `required` gives None."""
        if type(value) in PLAIN:
            return value

        def decode(item: Any, key: Any = None) -> Any:
            return self.decode(item, required=required)

        if not is_tagged(value):
            return self._copies.map_children(decode, value, required)
        _, kind, *details = value
        if kind == "kept":
            return KEPT
        if kind == "generator":
            return torch.Generator(details[0]).set_state(details[1].cpu())
        if kind == "tuple":
            return tuple(map(decode, details[0]))
        if kind == "class":
            return self.known_classes.get(details[0])
        if kind == "view":
            return self._view(*details)
        found = self.live.objects.get(value[1:])
        if found is None and required:
            self.problems.append(f"refers to {reference_name(value[1:])}, which this run lacks")
        return found

    def _view(self, reference: Any, owner_strides: Any, offset: int, *geometry: Any) -> Any:
        """Rebuilds a view of a live tensor. `geometry` is the view's shape and strides."""
        if (owner := self.decode((TAG, *reference))) is None:
            return None
        if owner.stride() == owner_strides:
            with contextlib.suppress(RuntimeError):  # The view reaches outside of the storage.
                return owner.detach().as_strided(*geometry, owner.storage_offset() + offset)
        name = reference_name(reference)
        self.problems.append(f"holds a view of {name}, whose layout has changed")
        return None


def reference_name(reference: tuple[Any, ...]) -> str:
    """The name of a reference's object, as an error shows it."""
    kind, owner, *details = reference
    if kind == "loose":
        return f"parameter {details[1]} of group {details[0]} of {owner}"
    return ".".join(str(part) for part in (owner, *details) if part != "")


def copy_tensors(value: Any) -> Any:
    """A copy of nested data, in which modules and parameters are the same objects."""
    return map_instances(lambda x: x if isinstance(x, nn.Parameter) else x.detach().clone(), value)


def protect_groups(value: Any, key: Any = None) -> Any:
    """Makes a ParamGroup of each parameter group in a state dict."""
    if type(value) is dict and "params" in value:
        return ParamGroup(value)
    return map_children(protect_groups, value)


def is_tagged(value: Any) -> bool:
    return type(value) is tuple and len(value) > 0 and type(value[0]) is str and value[0] == TAG


def is_data(value: Any) -> bool:
    """Whether a value comes back from a file as what it was."""
    if isinstance(value, torch.Tensor | torch.Generator):
        return True
    if isinstance(value, tuple) and type(value) in pytree.SUPPORTED_NODES:  # Such as eigh's result.
        return True
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(value, numpy.ndarray | numpy.generic):
        return True
    is_standard = type(value) in (*PLAIN, *_DICTS, *_COLLECTIONS, *_OTHER_DATA)
    return is_standard or classes.is_whole_data(value)


def _is_code(value: Any) -> bool:
    return inspect.isroutine(value) or isinstance(value, type | functools.partial | RemovableHandle)
