"""The client's copy of a served module's tree: its layers' names, classes and settings.

A `Remote` is the root of that tree, and a `RemoteLayer` is any other layer. Their parameters and
buffers are remote tensors. No layer runs on the client, so whatever would change the tree there,
and not on the server, raises a GraphError.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import nn

from gradwire import _torch
from gradwire._remote_tensors.sealed import is_sealed
from gradwire._remote_tensors.tensor import (
    WRAP_ONLY_THE_FRONT,
    Flag,
    Geometry,
    RemoteTensor,
    make_remote,
)
from gradwire._serving.client.modes import RemoteModes
from gradwire._serving.client.proxy import ServerProxy
from gradwire._serving.description import Description, LayerInfo, ModeChange, TensorInfo, Training
from gradwire.errors import FormatError, GraphError

_PROBE_DTYPES = (torch.float32, torch.float64)
# The only private attributes that a server sends. ParameterDict and ParameterList need them.
PRIVATE_ATTRIBUTES = ("_keys", "_size")


class Mirror(_torch.OverridableModule):
    """What a Remote and its submodules have in common."""

    _server: ServerProxy
    _modes: RemoteModes
    _layer: int
    """Its index among the description's layers. The root has 0."""
    _info: LayerInfo | None = None
    """What the server has said about this layer. It is None until the Remote has connected."""

    def _set_up(self, server: ServerProxy, modes: RemoteModes, layer: int) -> None:
        # torch's constructor assigns to `training`. That must not be sent to the server as a
        # change of mode, so a throwaway RemoteModes receives it.
        vars(self).update(_server=server, _modes=RemoteModes(server), _layer=layer)
        nn.Module.__init__(self)
        vars(self)["_modes"] = modes

    @property
    def training(self) -> bool:
        return self._modes.is_training(self._layer)

    @training.setter
    def training(self, mode: bool) -> None:
        self._modes.add(ModeChange(self._layer, False, bool(mode)))

    def train(self, mode: bool = True) -> Self:
        """The served layer runs as after its own `train(mode)`."""
        if not isinstance(mode, bool):
            raise ValueError("training mode is expected to be boolean")
        self._modes.add(ModeChange(self._layer, True, mode))
        return self

    def _convert_tensors(self, convert: Callable[..., Any], recurse: bool) -> None:
        """For `.to()` and its like: ignores a move, since the server has chosen its device, and
        refuses a cast or a memory format that the served weights do not have already."""
        # `convert` is opaque, so probes show what it does. A cast changes at least one of their two
        # dtypes, and channels_last needs four dimensions.
        probes = [torch.empty((2, 2, 2, 2), dtype=dtype, device="cpu") for dtype in _PROBE_DTYPES]
        with torch.no_grad():
            results = [(probe, convert(probe)) for probe in probes]
        casts = {new.dtype for old, new in results if new.dtype != old.dtype}
        reorders = any(new.stride() != old.stride() for old, new in results)
        if casts and not casts.issuperset(self._server.describe().float_dtypes):
            _refuse(f"a cast to {casts.pop()}", "Convert the module before it is served")
        tensors = self._server.describe().tensors if reorders else ()
        if any(len(each.sizes) == 4 and each.strides[1] != 1 for each in tensors):
            _refuse("a change of memory format", "Convert the module before it is served")

    def __setattr__(self, name: str, value: Any) -> None:
        # `layer.weight -= x` writes in place, and then assigns the same tensor. So does a buffer.
        own = _torch.parameter_table(self) | vars(self).get(_torch.BUFFERS_KEY, {})
        if name not in own or own[name] is not value:
            _check_replacement(self._info, name)
            nn.Module.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        _check_replacement(self._info, name)
        super().__delattr__(name)

    def _own_tensors(self) -> dict[str, Any]:
        parameters, buffers, _ = _torch.module_tensors(self)
        return parameters | buffers

    def _save_own_state(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        own: dict[str, Any] = {}
        super()._save_own_state(own, prefix, keep_vars)
        # The client may not read a sealed tensor. For any other, the entry is a view of the served
        # tensor, whose values are fetched when they are read.
        for key, each in own.items():
            if not is_sealed(each):
                is_entry = isinstance(each, RemoteTensor) and not keep_vars
                destination[key] = self._server.as_entry(each) if is_entry else each

    def _load_own_state(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        metadata, strict, missing, unexpected, errors = rest
        sealed = {prefix + name for name, each in self._own_tensors().items() if is_sealed(each)}
        unexpected += sorted(sealed.intersection(state_dict))
        state_dict = {key: value for key, value in state_dict.items() if key not in sealed}
        # A torch class may upgrade an old state dict, as BatchNorm does, but it needs all of the
        # layer's tensors for that. The Remote has them all only under `trainable=True`.
        has_all = self._server.describe().training == Training.CLIENT and not sealed
        cls = torch_class_named(self._info.torch_class) if has_all and self._info else nn.Module
        absent: list[str] = []
        _torch.load_own_tensors(
            cls, self, state_dict, prefix, metadata, strict, absent, unexpected, errors
        )
        missing += [key for key in absent if key not in sealed]


def _refuse(what: str, remedy: str) -> NoReturn:
    raise GraphError(f"{what} would not reach the module that a Remote stands for. {remedy}")


def _check_replacement(info: LayerInfo | None, name: str) -> None:
    """Raises if `name` is a setting, a child, a parameter or a buffer of the served layer."""
    tables = () if info is None else (info.attributes, info.children, info.parameters, info.buffers)
    if any(name in table for table in tables):
        remedy = "Write values with copy_() or load_state_dict(), change the module on its server"
        _refuse(f"replacing {name}", f"{remedy}, and {WRAP_ONLY_THE_FRONT}")


class _ServedTable(dict[str, Any]):
    """A layer's dict of parameters, buffers or children, which refuses changes to served entries.

    Containers and `functional_call` write to that dict directly, and so bypass `__setattr__`.
    """

    def __init__(self, entries: dict[str, Any], info: LayerInfo, may_grow: bool) -> None:
        super().__init__(entries)
        self._info, self._may_grow = info, may_grow

    def __setitem__(self, name: str, value: Any) -> None:
        if self.get(name, self) is not value:
            _check_replacement(self._info, name)
            if not self._may_grow:
                _refuse(f"adding {name}", "Change the module on its server, or wrap the Remote")
        super().__setitem__(name, value)

    def __delitem__(self, name: str) -> None:
        _check_replacement(self._info, name)
        super().__delitem__(name)

    def clear(self) -> None:
        for name in list(self):
            del self[name]

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)  # A copy belongs to a Remote that has not connected yet.


class RemoteLayer(Mirror):
    """A submodule of a Remote."""

    def _name_to_display(self) -> str:
        return "RemoteLayer" if self._info is None else self._info.class_name

    def extra_repr(self) -> str:
        return ""

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            raise AttributeError(
                f"this {self._name_to_display()} is part of a Remote, and its server does not show "
                f"{name!r}. A server shows the settings of torch's classes, such as in_features, "
                "and shows all of its tensors only with serve(..., trainable=True)"
            ) from None

    def _refuse_use(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise GraphError(
            f"this {self._name_to_display()} is part of a Remote, and runs on its server: it "
            "cannot be called, hooked or copied here. Do that to the served module"
        )

    # The layer never runs on the client, so a hook on it would never fire.
    forward = __reduce_ex__ = _refuse_use
    register_forward_hook = register_forward_pre_hook = register_backward_hook = _refuse_use
    register_full_backward_hook = register_full_backward_pre_hook = _refuse_use

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "forward":
            self._refuse_use()
        super().__setattr__(name, value)


def torch_class_named(name: str) -> Any:
    """The class of module that `torch.nn` has under this name, or else `nn.Module`."""
    found = getattr(nn, name, None)
    return found if isinstance(found, type) and issubclass(found, nn.Module) else nn.Module


@functools.cache
def _mixed_class(own: Any, name: str) -> Any:
    """A subclass of `own` (Remote or RemoteLayer) and of the `torch.nn` class called `name`.

    It makes `isinstance(layer, nn.LayerNorm)` work, by which trainers choose weight decay.
    """
    if (torch_class := torch_class_named(name)) is nn.Module:
        return own
    members: dict[str, Any] = {"__module__": own.__module__}
    if hasattr(torch_class, "__getitem__"):

        def item(self: Any, key: Any) -> Any:
            if isinstance(key, slice):
                raise GraphError("a slice of a Remote cannot run: serve that part by itself")
            return torch_class.__getitem__(self, key)

        members["__getitem__"] = item
    if hasattr(torch_class, "flatten_parameters"):
        # For recurrent layers. It only rearranges the weights' memory, which is the server's job.
        members["flatten_parameters"] = lambda self: None
    return type(own.__name__, (own, torch_class), members)


def build(root: Mirror, own_class: Any, description: Description) -> list[RemoteTensor]:
    """Makes `root` the mirror of a description. Returns its tensors, in the same order."""
    server = root._server
    # Attributes that were set on the Remote before it connected could not be checked then. Refuse
    # any that has the name of a part of the served module.
    own_names = (*vars(root), *_torch.children_of(root), *root._own_tensors())
    for name in own_names if root._info is None else ():
        _check_replacement(description.layers[0], name)
    try:
        tensors = [_make_tensor(server, info, at) for at, info in enumerate(description.tensors)]
        classes = [_mixed_class(RemoteLayer, info.torch_class) for info in description.layers[1:]]
        layers = [root, *map(object.__new__, classes)]
        for index, layer in enumerate(layers[1:], start=1):
            layer._set_up(server, root._modes, index)
        for layer, info in zip(layers, description.layers, strict=True):
            _fill(layer, info, layers, tensors)
        mixed = _mixed_class(own_class, description.layers[0].torch_class)
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise FormatError(f"the server's description is malformed: {error!r}") from error
    object.__setattr__(root, "__class__", mixed)
    return tensors


def _make_tensor(server: ServerProxy, info: TensorInfo, place: int) -> Any:
    # `place` is the tensor's index in the description, and also the number of its handle. Its size
    # is given as 0, because served weights do not count towards the client's memory limit.
    handle = server.queue.handle(server, place, Flag.SEALED * info.sealed, 0)
    handle.memory.is_weight = True
    with _torch.unobserved(), _torch.outside_inference():
        tensor: Any = make_remote(handle, Geometry(info.sizes, info.strides, 0, info.dtype))
        tensor = nn.Parameter(tensor, info.requires_grad) if info.is_parameter else tensor
    tensor._local_class = nn.Parameter if info.is_parameter else torch.Tensor
    return tensor


def _fill(layer: Mirror, info: LayerInfo, layers: list[Mirror], tensors: list[Any]) -> None:
    """Gives a layer the children, tensors and settings that `info` lists."""
    # After a server's restart, the root still has guarded tables with the old server's entries.
    _torch.replace_tables(layer, dict)
    parameters, buffers, transient = _torch.module_tensors(layer)
    children = _torch.children_of(layer)
    for name in (*layer._info.children, *layer._info.parameters) if layer._info else ():
        del (children if name in children else parameters)[name]
    if 0 in info.children.values():
        raise ValueError("the module contains itself")
    children.update({name: layers[index] for name, index in info.children.items()})
    for table, places in ((parameters, info.parameters), (buffers, info.buffers)):
        table.update({name: None if at is None else tensors[at] for name, at in places.items()})
    transient.update(info.transient)
    for name, value in info.attributes.items():
        is_hidden = name.startswith("_") and name not in PRIVATE_ATTRIBUTES
        if not (is_hidden or hasattr(type(layer), name)):
            vars(layer)[name] = value
    vars(layer)["_info"] = info
    # Only the root may gain entries, for a subclass of Remote that has parts of its own. A
    # container may not, because a layer that was appended to a served Sequential would never run.
    is_container = hasattr(torch_class_named(info.torch_class), "__getitem__")
    may_grow = layer is layers[0] and not is_container
    _torch.replace_tables(layer, lambda entries: _ServedTable(entries, info, may_grow))
