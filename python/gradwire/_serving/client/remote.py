"""A module that stands for one on a server."""

import copy
import math
import multiprocessing.reduction
import threading
import warnings
from collections.abc import Iterator
from typing import Any, Self, Unpack

import torch
from torch import nn

from gradwire import _torch
from gradwire._links.link import Link, endpoint_of
from gradwire._remote_tensors.sealed import is_sealed
from gradwire._remote_tensors.tensor import RemoteTensor
from gradwire._serving.client import manual_steps, mirror, step_counts, steps
from gradwire._serving.client.calls import RemoteCall
from gradwire._serving.client.modes import RemoteModes
from gradwire._serving.client.proxy import ServerProxy
from gradwire._serving.description import Description, ModeChange, Training
from gradwire._sessions import requests
from gradwire._sessions.requests import CountFor
from gradwire._transport.address import AddressLike
from gradwire._transport.connection import Connection
from gradwire._transport.settings import Options, make_settings
from gradwire.errors import GraphError, LinkError

_NOT_TRACEABLE = "a Remote cannot be traced: its result would become a constant"
# What a Remote has of its own, and a copy makes anew.
_LIVE = {
    "_server",
    "_modes",
    "_layer",
    "_info",
    "_own_class",
    "_mirrored",
    "_served_parameters",
    "_trained_parameters",
    "_frozen_names",
    "_load_hook",
}
_mirror_lock = threading.RLock()


class Remote(mirror.Mirror):
    """Stands for the module that `serve` runs at `address`.

    It connects at its first use, be that a call or a look at its parameters. In place of an address
    it takes a `Link`, with that link's options.
    """

    def __init__(self, address: AddressLike | Link, **options: Unpack[Options]) -> None:
        server = ServerProxy(*endpoint_of(address, options))
        self._set_up(server, RemoteModes(server), 0)
        self._start()

    def _start(self) -> None:
        self._own_class = type(self)
        self._mirrored: Description | None = None
        self._served_parameters: list[RemoteTensor] = []
        self._trained_parameters: list[RemoteTensor] = []
        # For a copy: the parameters to freeze once it has connected, or None for all of them.
        self._frozen_names: list[str] | None = []
        multiprocessing.reduction.ForkingPickler.register(type(self), _reduce_for_a_process)
        self._load_hook = self.register_load_state_dict_post_hook(_finish_loading).id

    def _mirror(self) -> Description:
        """Connects if it never has, and takes the served module's shape."""
        description = self._server.description or self._server.describe()
        if description is not self._mirrored:
            with _mirror_lock:
                if description is not self._mirrored:
                    self._take_shape(description)
        return description

    def _take_shape(self, description: Description) -> None:
        if self._mirrored is None or not self._mirrored.has_same_tensors(description):
            self._modes.changes = [each for each in self._modes.changes if each.layer == 0]
            tensors = mirror.build(self, self._own_class, description)
            self._served_parameters = [each for each in tensors if isinstance(each, nn.Parameter)]
            self._trained_parameters = [x for x in self._served_parameters if not steps.is_fixed(x)]
            if self._served_parameters:
                steps.follow(self._server, self._served_parameters)
            multiprocessing.reduction.ForkingPickler.register(type(self), _reduce_for_a_process)
            self._mirrored, frozen = description, self._frozen_names
            for name, parameter in self.named_parameters() if frozen != [] else ():
                if isinstance(parameter, RemoteTensor) and (frozen is None or name in frozen):
                    parameter.requires_grad_(False)
        self._mirrored = description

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
            raise GraphError(_NOT_TRACEABLE)
        tensors, parameters = self._mirror().tensors, self._served_parameters
        # The places of the parameters that the client has frozen or thawed.
        freezing = [
            each._handle.number
            for each in parameters
            if each.requires_grad != tensors[each._handle.number].requires_grad
        ]
        call = RemoteCall(self._server, self._trained_parameters)
        return call.run(args, kwargs, self._modes.packed, freezing)

    # Whatever looks at a module's parts finds them.

    def named_modules(
        self, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Module]]:
        self._mirror()
        yield from super().named_modules(memo, prefix, remove_duplicate)

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        self._mirror()
        yield from super().named_children()

    def _before_listing_tensors(self) -> None:
        self._mirror()

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and vars(self).get("_mirrored", True) is None:
            self._mirror()
            return getattr(self, name)
        return super().__getattr__(name)

    def __getitem__(self, key: Any) -> Any:
        """For a served Sequential, ModuleList or ModuleDict."""
        self._mirror()
        if type(self).__getitem__ is Remote.__getitem__:
            raise TypeError(f"a served {self._mirror().layers[0].class_name} has no items")
        return self[key]

    # Saving and loading.

    def _save_own_state(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        description = self._mirror()
        _check_regular(self._server)
        if description.counts_steps:
            entries = step_counts.entries(self._server)
            destination.update({prefix + key: each for key, each in entries.items()})
        super()._save_own_state(destination, prefix, keep_vars)
        if description.shares_state:
            state: dict[str, Any] = self._server.request(requests.StateDict(False))
            destination.update({prefix + key: each for key, each in state.items()})

    def _load_own_state(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        description = self._mirror()
        _check_regular(self._server)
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
            keys = [key for key in state_dict if key.startswith(prefix)]
            state = {key.removeprefix(prefix): state_dict.pop(key).clone() for key in keys}
            unexpected = self._server.ask(requests.StateDict(True), state)
            rest[-2].extend(prefix + key for key in unexpected)
        super()._load_own_state(state_dict, prefix, *rest)

    # Steps by hand.

    def step(self, grad_scale: float = 1.0) -> bool:
        """Makes the `step="manual"` servers of the chain apply and zero this client's gradients.

        They divide them by `grad_scale` first. If it is not 1 and any gradient is infinite or NaN,
        or if a GradScaler has found an overflow, none steps, all zero, and the result is False.
        """
        grad_scale = float(grad_scale)
        if not 0 < grad_scale < math.inf:
            raise ValueError(f"grad_scale must be positive and finite, not {grad_scale}")
        if self._mirror().training in (Training.CLIENT, Training.AUTO):
            raise LinkError(
                "this server follows the step of the optimizer that holds the Remote's parameters. "
                'For Remote.step(), serve it with step="manual"'
            )
        return manual_steps.step(self._server, self._trained_parameters, grad_scale)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """It also clears the `.grad` that a server which trains nothing has accumulated."""
        if self._mirrored is None:
            return
        super().zero_grad(set_to_none)
        server, is_fixed = self._server, self._mirrored.training == Training.NOTHING
        server.pass_has_failed = server.awaits_manual_step = False
        if server.has_kept_gradients and (is_fixed or self._mirrored.is_chain):
            server.request(requests.ClearGradients())
            server.has_kept_gradients = False
        server.tidy()  # Other clients may be waiting for this one's turn to end.

    # The end, and copies.

    def close(self) -> None:
        """Waits for the last step, and ends the session with all that the server held for it.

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
            self._mirror()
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
        description = self._server.description
        if (
            description is not None
            and description.training in (Training.CLIENT, Training.AUTO)
            and description.tensors
        ):
            raise GraphError(
                "a copy of this Remote would share the server's weights with it. To keep the "
                "weights, copy or save its state_dict(); for another client, make a new Remote"
            )
        frozen = self._frozen_names
        if self._mirrored is not None:
            frozen = [name for name, each in self.named_parameters() if not each.requires_grad]
        info, state = self._info, nn.Module.__getstate__(self)
        served = () if info is None else (*info.attributes, *info.children, *info.parameters)
        state = {name: each for name, each in state.items() if name not in {*_LIVE, *served}}
        hooks = state[_torch.LOAD_HOOKS_KEY].copy()
        del hooks[self._load_hook]
        children = _torch.children_of(self).items()
        parameters = _torch.parameter_table(self).items()
        return state | {
            _torch.PARAMETERS_KEY: {name: each for name, each in parameters if name not in served},
            _torch.CHILDREN_KEY: {name: each for name, each in children if name not in served},
            _torch.LOAD_HOOKS_KEY: hooks,
            "_address": self._server.peer,
            "_options": self._server.settings.options(),
            "_mode_changes": [tuple(each) for each in self._modes.changes],
            "_frozen_names": frozen,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = _upgraded(dict(state))
        Remote.__init__(self, state.pop("_address"), **state.pop("_options"))
        changes = [ModeChange(*each) for each in state.pop("_mode_changes")]
        frozen = state.pop("_frozen_names")
        vars(self).update(state)
        self._start()
        self._modes.changes, self._frozen_names = changes, frozen
        if any(each.layer for each in changes):
            self._mirror()
            self._modes.changes = changes


def local_layers(root: nn.Module) -> dict[str, nn.Module]:
    """As `named_modules`, but it stops at a Remote, whose server may not be up yet."""
    found, seen = {}, set()
    pending = [("", root)]
    while pending:
        path, layer = pending.pop()
        if layer is not None and id(layer) not in seen:
            seen.add(id(layer))
            found[path] = layer
            children = {} if isinstance(layer, Remote) else _torch.children_of(layer)
            pending += [
                (f"{path}.{name}".lstrip("."), children[name]) for name in reversed(children)
            ]
    return found


def _reduce_for_a_process(remote: Remote) -> tuple[Any, ...]:
    """multiprocessing passes the token on, since it writes to a pipe and not to a file."""
    return object.__new__, (remote._own_class,), remote.__getstate__()


def _upgraded(state: dict[str, Any]) -> dict[str, Any]:
    """The state of a Remote that an earlier release pickled, in today's form."""
    if "_target" in state:
        state["_address"] = str(state.pop("_target"))
        settings = vars(state.pop("_settings"))
        state["_options"] = {
            name: settings[name] for name in settings.keys() & make_settings().options()
        }
        state["_mode_changes"] = [] if state.pop("training") else [(0, True, False)]
    state.pop("_needs_token", None)
    state.setdefault("_frozen_names", None if state.pop("_unseen_are_frozen", False) else [])
    return state


def _check_regular(server: ServerProxy) -> None:
    if keys := server.irregular_keys():
        raise GraphError(
            "the served module's state dict is not just the parameters and buffers that it was "
            f"first served with ({', '.join(keys)}), so it can be saved and loaded only on its "
            "server"
        )


def _finish_loading(remote: Remote, _: object) -> None:
    remote._server.synchronize()
