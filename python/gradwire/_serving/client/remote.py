"""A module that stands for one on a server."""

import copy
import math
import threading
import warnings
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from itertools import filterfalse
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple, Self, Unpack

import torch
from torch import nn

from gradwire import _torch
from gradwire._links.link import Link, endpoint_of
from gradwire._remote_tensors.sealed import is_sealed
from gradwire._remote_tensors.tensor import RemoteTensor
from gradwire._serving.client import mirror, optimizers, step_counts, steps
from gradwire._serving.client.calls import RemoteCall
from gradwire._serving.client.modes import RemoteModes
from gradwire._serving.client.proxy import ServerProxy
from gradwire._serving.description import Description, ModeChange, Training
from gradwire._sessions import requests
from gradwire._sessions.requests import CountFor
from gradwire._transport.address import AddressLike
from gradwire._transport.connection import Connection
from gradwire._transport.settings import Options
from gradwire.errors import GraphError, LinkError

# What a Remote has of its own, and a copy makes anew.
_NOT_COPIED = ("_server", "_modes", "_layer", "_info", "_own_class", "_shape", "_load_hook")
_FOLLOWS_OPTIMIZER = (Training.CLIENT, Training.AUTO)
_mirror_lock = threading.RLock()


class _Shape(NamedTuple):
    """What a Remote has taken from its server's description."""

    description: Description
    parameters: list[RemoteTensor]
    trained: list[RemoteTensor]
    """Those of the parameters that get gradients here: all but a fixed server's."""


class Remote(mirror.Mirror):
    """Stands for the module that `serve` runs at `address`.

    It has that module's submodules and parameters, so a model that holds it trains with the usual
    loop. It connects at its first call, or at the first look at its parameters. It is a context
    manager, which closes it.

    Args:
        address: "host:port", "unix:path", or a `Link`, whose options then apply.
        options: `timeout`, `token`, `tls`, `codec` and the other options of a connection.
    """

    _shape: _Shape | None = None
    # For a copy: the parameters to freeze once it has connected, or None for all of them.
    _frozen_names: Sequence[str] | None = ()

    def __init__(self, address: AddressLike | Link, **options: Unpack[Options]) -> None:
        server = ServerProxy(*endpoint_of(address, options))
        self._set_up(server, RemoteModes(server), 0)
        self._own_class = type(self)
        ForkingPickler.register(type(self), _reduce_for_a_process)
        self._load_hook = self.register_load_state_dict_post_hook(_finish_loading).id

    def _mirror(self) -> _Shape:
        """Connects if it never has, and takes the served module's shape."""
        description = self._server.description or self._server.describe()
        if self._shape is None or self._shape.description is not description:
            with _mirror_lock:
                return self._take_shape(description)
        return self._shape

    def _take_shape(self, description: Description) -> _Shape:
        if self._shape is not None and self._shape.description.has_same_tensors(description):
            self._shape = self._shape._replace(description=description)
            return self._shape
        if self._shape is not None:  # A restarted server has other layers under the same numbers.
            self._modes.changes = {key: x for key, x in self._modes.changes.items() if not x.layer}
        tensors = mirror.build(self, self._own_class, description)
        ForkingPickler.register(type(self), _reduce_for_a_process)
        if parameters := [x for x in tensors if description.tensors[x._handle.number].is_parameter]:
            optimizers.follow_optimizers()
        self._shape = _Shape(description, parameters, [*filterfalse(steps.is_fixed, parameters)])
        frozen = self._frozen_names
        for name, parameter in self.named_parameters() if frozen != () else ():
            if isinstance(parameter, RemoteTensor) and (frozen is None or name in frozen):
                parameter.requires_grad_(False)
        return self._shape

    # Calls.

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._call)(args, kwargs)
        return self._call(args, kwargs)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _torch.current_task() >= 0:
            raise GraphError(
                "a Remote cannot be called during a backward pass, as activation checkpointing "
                "does: the server's forward would run twice, with other random draws"
            )
        if torch.jit.is_tracing():  # type: ignore[attr-defined]
            raise GraphError("a Remote cannot be traced: its result would become a constant")
        description, parameters, trained = self._mirror()
        # The places of the parameters that the client has frozen or thawed.
        freezing = [
            each._handle.number
            for each in parameters
            if each.requires_grad != description.tensors[each._handle.number].requires_grad
        ]
        return RemoteCall(self._server, trained).run(args, kwargs, self._modes.packed, freezing)

    # Whatever looks at a module's parts finds them.

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        self._mirror()
        yield from super().named_modules(*args, **kwargs)

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        self._mirror()
        yield from super().named_children()

    def _before_listing_tensors(self) -> None:
        self._mirror()

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and self._shape is None and "_load_hook" in vars(self):
            self._mirror()
            return getattr(self, name)
        return super().__getattr__(name)

    def __getitem__(self, key: Any) -> Any:
        """For a served Sequential, ModuleList or ModuleDict."""
        name = self._mirror().description.layers[0].class_name
        if type(self).__getitem__ is Remote.__getitem__:
            raise TypeError(f"a served {name} has no items")
        return self[key]

    # Saving and loading.

    def _check_state_dict(self) -> Description:
        if keys := self._server.irregular_keys():
            raise GraphError(
                "the served module's state dict is not just the parameters and buffers that it was "
                f"first served with ({', '.join(keys)}), so it can be saved and loaded only on its "
                "server"
            )
        return self._mirror().description

    def _save_own_state(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        description, entries = self._check_state_dict(), {}
        if description.counts_steps and (description.is_chain or not description.shares_state):
            entries = step_counts.entries(self._server)
        if description.shares_state:
            entries |= self._server.request(requests.StateDict(False))
        destination.update({prefix + key: each for key, each in entries.items()})
        super()._save_own_state(destination, prefix, keep_vars)

    def _load_own_state(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        description, (missing, unexpected) = self._check_state_dict(), rest[2:4]
        if problem := step_counts.misfit(self._server, state_dict, prefix):
            if _torch.loads_strictly():
                raise GraphError(
                    f"the state dict does not fit: {problem}, or call load_state_dict with "
                    "strict=False"
                )
            warnings.warn(f"the state dict is loaded, although {problem}", stacklevel=2)
        saved, _ = (state_dict.pop(prefix + key, None) for key in step_counts.KEYS)
        has_count = saved is not None or not description.counts_steps
        names = [name for name, each in self.named_parameters() if not is_sealed(each)]
        has_weights = all(prefix + name in state_dict for name in names)
        if (saved is not None or names) and has_count and has_weights:
            self._server.count_steps(CountFor.ACCEPTING)
        if description.shares_state:
            # A subclass of Remote may have tensors of its own.
            own = [name for name, _ in self.named_buffers()] + names
            keys = [x for x in state_dict if x.startswith(prefix) and x[len(prefix) :] not in own]
            state = {key.removeprefix(prefix): state_dict.pop(key) for key in keys}
            lacking, surplus = self._server.ask(requests.StateDict(True), state)
            # A state dict with only a count of steps says that the server has saved its own half.
            missing += [prefix + key for key in lacking if state or saved is None]
            unexpected += [prefix + key for key in surplus]
        super()._load_own_state(state_dict, prefix, *rest)

    # Steps by hand.

    def step(self, grad_scale: float = 1.0) -> bool:
        """Makes the `step="manual"` servers of the chain apply and zero this client's gradients.

        They divide them by `grad_scale` first. If it is not 1 and any gradient is infinite or NaN,
        or if a GradScaler has skipped the optimizer that holds this Remote's parameters, no server
        steps, all zero their gradients, and the result is False.
        """
        grad_scale = float(grad_scale)
        if not 0 < grad_scale < math.inf:
            raise ValueError(f"grad_scale must be positive and finite, not {grad_scale}")
        description, parameters, trained = self._mirror()
        if description.training in _FOLLOWS_OPTIMIZER:
            raise LinkError(
                "this server follows the step of the optimizer that holds the Remote's parameters. "
                'For Remote.step(), serve it with step="manual"'
            )
        if not trained and any(each.requires_grad for each in parameters):
            raise GraphError(
                f"the server at {self._server.peer} has no optimizer to step. Serve the module "
                'with optimizer= and step="manual", or freeze the Remote with requires_grad_(False)'
            )
        local = optimizers.local_gradients_beside(self._server)
        return steps.step_manually(self._server, trained, grad_scale, local)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """It also clears the `.grad` that a server which trains nothing has accumulated."""
        if self._shape is None:
            return
        super().zero_grad(set_to_none)
        server, description = self._server, self._shape.description
        server.unfinished_passes, server.awaits_manual_step = set(), False
        may_keep = description.training == Training.NOTHING or description.is_chain
        if server.has_kept_gradients and may_keep:
            server.request(requests.ClearGradients())
            server.has_kept_gradients = False
        server.tidy()  # Other clients may be waiting for this one's turn to end.

    # The end, and copies.

    def close(self) -> None:
        """Sends any queued writes, and ends the session with all that the server held for it.

        A later call connects again, unless `spawn` made this Remote: its process ends too.
        """
        try:
            self._server.close()
        finally:
            if self._server.after_close is not None:
                self._server.after_close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def extra_repr(self) -> str:
        return repr(self._server.peer)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Remote":
        if not isinstance(self._server.target, Connection):
            self._mirror()  # Only the server can say whether a copy would share trained weights.
        copied: Remote = object.__new__(self._own_class)
        memo[id(self)] = copied
        state = self.__getstate__()
        shared = {name: state.pop(name) for name in ("_address", "_options")}
        shared["_address"] = self._server.target  # Unlike its text, it keeps a spawned server.
        copied.__setstate__(copy.deepcopy(state, memo) | shared)
        return copied

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A pickle gets passed around, and must not let its readers into the server."""
        state = self.__getstate__()
        state["_options"] |= {"token": None}
        return object.__new__, (self._own_class,), state

    def __getstate__(self) -> dict[str, Any]:
        """A copy is a new client of the same server."""
        if isinstance(self._server.target, Connection):
            raise TypeError("a Remote over a Link cannot be copied or pickled")
        description, frozen = self._server.description, self._frozen_names
        if description and description.tensors and description.training in _FOLLOWS_OPTIMIZER:
            raise GraphError(
                "a copy of this Remote would share the server's weights with it. To keep the "
                "weights, copy or save its state_dict(); for another client, make a new Remote"
            )
        if self._shape is not None:
            frozen = [name for name, each in self.named_parameters() if not each.requires_grad]
        info, state = self._info, nn.Module.__getstate__(self)
        served = () if info is None else (*info.attributes, *info.children, *info.parameters)
        left_out = {*served, *_NOT_COPIED}
        for key in (_torch.PARAMETERS_KEY, _torch.CHILDREN_KEY, _torch.LOAD_HOOKS_KEY):
            state[key] = OrderedDict(x for x in state[key].items() if x[0] not in left_out)
        del state[_torch.LOAD_HOOKS_KEY][self._load_hook]
        return {name: each for name, each in state.items() if name not in left_out} | {
            "_address": self._server.peer,
            "_options": self._server.settings.options(),
            "_mode_changes": [tuple(each) for each in self._modes.changes.values()],
            "_frozen_names": frozen,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = _upgraded(dict(state))
        Remote.__init__(self, state.pop("_address"), **state.pop("_options"))
        for change in state.pop("_mode_changes"):
            self._modes.add(ModeChange(*change))
        vars(self).update(state)
        self._load_hook = self.register_load_state_dict_post_hook(_finish_loading).id


def local_layers(root: nn.Module) -> dict[str, nn.Module]:
    """As `named_modules`, but it stops at a Remote, whose server may not be up yet."""
    found, seen, pending = {}, set(), [("", root)]
    while pending:
        path, layer = pending.pop()
        if layer is not None and id(layer) not in seen:
            seen.add(id(layer))
            found[path] = layer
            children = {} if isinstance(layer, Remote) else _torch.children_of(layer)
            pending += [(f"{path}.{key}".lstrip("."), x) for key, x in reversed(children.items())]
    return found


def _reduce_for_a_process(remote: Remote) -> tuple[Any, ...]:
    """multiprocessing passes the token on, since it writes to a pipe and not to a file."""
    return object.__new__, (remote._own_class,), remote.__getstate__()


def _upgraded(state: dict[str, Any]) -> dict[str, Any]:
    """The state of a Remote that an earlier release pickled, in today's form."""
    if "_target" in state:
        state["_address"] = str(state.pop("_target"))
        settings = vars(state.pop("_settings")).items()
        state["_options"] = {key: x for key, x in settings if key in Options.__annotations__}
        state["_mode_changes"] = [] if state.pop("training") else [(0, True, False)]
    state.pop("_needs_token", None)
    state.setdefault("_frozen_names", None if state.pop("_unseen_are_frozen", False) else [])
    return state


def _finish_loading(remote: Remote, _: object) -> None:
    remote._server.synchronize()
