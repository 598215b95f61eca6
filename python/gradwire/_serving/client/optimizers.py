"""Follows the optimizers that hold a Remote's parameters.

torch has no hook for an optimizer's construction, and its step hooks do not run after an exception.
So once a Remote has parameters, `Optimizer.add_param_group` and `load_state_dict` are wrapped, and
so is `step` in each class whose instances are given such parameters. For any other optimizer the
wrappers do nothing.

With open parameters, the step runs as it is. Its ops are queued, and sent together when the
outermost `step` returns. Sealed parameters are for the server's optimizer: while the innermost
`step` runs they have no gradients, so that it passes them over, and the server's step is sent in
its place.
"""

import contextlib
import functools
import inspect
import itertools
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradwire import _torch
from gradwire._remote_tensors import withheld
from gradwire._remote_tensors.operators import Access
from gradwire._remote_tensors.tensor import RemoteTensor, is_sealed
from gradwire._serving.client import relay
from gradwire._serving.client.proxy import ServerProxy
from gradwire.errors import Error, GraphError

Held = dict[ServerProxy, list[RemoteTensor]]

_live: weakref.WeakSet[Optimizer] = weakref.WeakSet()
_live_lock = threading.Lock()
# The sealed parameters of each server. A proxy cannot hold them, since they hold it.
_sealed: weakref.WeakKeyDictionary[ServerProxy, list[weakref.ref[RemoteTensor]]] = (
    weakref.WeakKeyDictionary()
)
# The learning rates that an optimizer had for sealed parameters, or None once it has been told.
_first_rates: weakref.WeakKeyDictionary[Optimizer, list[float] | None] = weakref.WeakKeyDictionary()


class _Thread(threading.local):
    def __init__(self) -> None:
        # The servers whose step is running, and whether their own optimizer's has been sent.
        self.stepping: dict[ServerProxy, bool] = {}


_this_thread = _Thread()


def follow(server: ServerProxy, parameters: list[RemoteTensor]) -> None:
    _sealed[server] = [weakref.ref(each) for each in parameters if is_sealed(each)]
    _wrap_optimizer_class()


def _parameters_of(optimizer: Optimizer) -> Iterator[Tensor]:
    for group in getattr(optimizer, "param_groups", ()):
        yield from group["params"]


def _held_by(optimizer: Optimizer) -> Held:
    held: Held = {}
    for parameter in _parameters_of(optimizer):
        if isinstance(parameter, RemoteTensor) and type(parameter._handle.server) is ServerProxy:
            held.setdefault(parameter._handle.server, []).append(parameter)
    return held


def check_that_one_holds(server: ServerProxy, parameters: Sequence[Tensor]) -> None:
    """For a backward pass that is about to give these parameters gradients."""
    sealed = {id(each) for each in parameters if is_sealed(each)}
    if not sealed:
        return
    with _live_lock:
        optimizers = list(_live)
    counts = [len(sealed.intersection(map(id, _parameters_of(each)))) for each in optimizers]
    if len(sealed) not in counts:
        if any(counts):
            raise _holds_some(server)
        raise GraphError(
            f"no optimizer holds the parameters of the Remote of {server.peer}, so the server "
            "would never step. Give model.parameters(), the Remote's among them, to your "
            "optimizer and call its step(). To train only this side, call requires_grad_(False) "
            "on the Remote"
        )


def _holds_some(server: ServerProxy) -> GraphError:
    return GraphError(
        f"an optimizer holds only some parameters of the Remote of {server.peer}, whose own "
        "optimizer steps them all at once. Give one optimizer all that require grad, or serve the "
        "module with trainable=True"
    )


# State.


def move_state(optimizer: Optimizer) -> Held:
    """Sends the state of remote parameters to their servers, where a step will need it.

    Single numbers, such as step counts, stay at home, as they do for a parameter on a GPU.
    """
    held = _held_by(optimizer)
    for server, parameters in held.items():
        for parameter in parameters:
            state = optimizer.state.get(parameter)
            if isinstance(state, dict) and not is_sealed(parameter):
                for key, value in state.items():
                    if type(value) is Tensor and value.dim() and value.layout == torch.strided:
                        state[key] = server.upload(value)
    return held


def load_state(optimizer: Optimizer) -> None:
    """For an optimizer that has just been given a saved state."""
    for server in move_state(optimizer):
        server.send_uploads()


def _with_sealed_places(optimizer: Optimizer, state_dict: Any) -> Any:
    """A state dict from a run whose optimizer did not hold the sealed parameters lacks their
    places."""
    saved = state_dict.get("param_groups") if isinstance(state_dict, Mapping) else None
    if not isinstance(saved, list) or len(saved) != len(optimizer.param_groups):
        return state_dict
    unused, groups = itertools.count(-1, -1), []
    for theirs, ours in zip(saved, optimizer.param_groups, strict=True):
        sealed = [is_sealed(each) for each in ours["params"]]
        if any(sealed) and len(theirs["params"]) == sealed.count(False):
            places = iter(theirs["params"])
            theirs = {**theirs, "params": [next(unused if each else places) for each in sealed]}
            theirs.pop("param_names", None)
        groups.append(theirs)
    return {**state_dict, "param_groups": groups}


# The wrappers.


@functools.cache
def _wrap_optimizer_class() -> None:
    add_param_group, load_state_dict = Optimizer.add_param_group, Optimizer.load_state_dict

    @functools.wraps(add_param_group)
    def add_and_follow(self: Optimizer, param_group: dict[str, Any]) -> None:
        add_param_group(self, param_group)
        if _held_by(self):
            with _live_lock:
                _live.add(self)
                for each in type(self).__mro__:
                    step = vars(each).get("step")
                    is_new = inspect.isfunction(step) and not hasattr(step, "follows_remotes")
                    if is_new and each is not Optimizer:
                        _torch.wrap_step(each, _following)

    @functools.wraps(load_state_dict)
    def load_and_move(self: Optimizer, state_dict: dict[str, Any]) -> None:
        if not _held_by(self):
            return load_state_dict(self, state_dict)
        load_state_dict(self, _with_sealed_places(self, state_dict))
        load_state(self)

    Optimizer.add_param_group = add_and_follow  # type: ignore[method-assign]
    Optimizer.load_state_dict = load_and_move  # type: ignore[method-assign]


def _following(step: Callable[..., Any]) -> Callable[..., Any]:
    # A subclass or a wrapper that calls another `step` sees the gradients, and may clip them.
    is_innermost = "step" not in inspect.unwrap(step).__code__.co_names

    @functools.wraps(step)
    def follow_step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if not any(isinstance(each, RemoteTensor) for each in _parameters_of(self)):
            return step(self, *args, **kwargs)
        held = move_state(self)
        with contextlib.ExitStack() as steps:
            for server in held.keys() - _this_thread.stepping.keys():
                steps.enter_context(_step_of(server))
            served = relay.this_thread.relay
            sealed = {server: [*filter(is_sealed, each)] for server, each in held.items()}
            sealed = {server: each for server, each in sealed.items() if each}
            if sealed and is_innermost and not (served and served.is_stepping):
                return _ServerStep(self, sealed).run(step, args, kwargs)
            return step(self, *args, **kwargs)

    follow_step.follows_remotes = True  # type: ignore[attr-defined]
    return follow_step


@contextlib.contextmanager
def _step_of(server: ServerProxy) -> Iterator[None]:
    server.begin_step()
    _this_thread.stepping[server] = False
    try:
        yield
    except BaseException:
        with contextlib.suppress(Error):
            server.end_step(failed=True)
        raise
    else:
        server.end_step(failed=False)
    finally:
        del _this_thread.stepping[server]


def gradient_handles(server: ServerProxy, gradients: Mapping[Any, Tensor | None]) -> list[int]:
    """What `ServerProxy.step_server` takes, from a gradient for each sealed parameter."""
    numbers = [0] * len(server.describe().tensors)
    for parameter, gradient in gradients.items():
        if isinstance(gradient, withheld.WithheldGradient):
            raise withheld.refusal()
        if gradient is not None:
            handle = gradient._handle if isinstance(gradient, RemoteTensor) else None
            if handle is None or handle.access != Access.GRADIENT or handle.server is not server:
                raise GraphError(
                    "a server's own optimizer takes only the gradients that its backward gave. To "
                    "assign others, serve the module with trainable=True"
                )
            numbers[parameter._handle.number] = handle.number
    return numbers


class _ServerStep:
    """One step of a client's optimizer, in place of which the servers' own optimizers step."""

    def __init__(self, optimizer: Optimizer, sealed: Held) -> None:
        self._optimizer, self._sealed = optimizer, sealed
        self._hidden: dict[ServerProxy, dict[Tensor, Tensor | None]] = {}
        self._own_gradients: list[Tensor] = []
        self._evaluations = 0

    def run(self, step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._check(kwargs)
        if args and callable(args[0]):
            args = (functools.partial(self._evaluate, args[0]), *args[1:])
        elif callable(kwargs.get("closure")):
            kwargs = {**kwargs, "closure": functools.partial(self._evaluate, kwargs["closure"])}
        self._hide()
        try:
            result = step(self._optimizer, *args, **kwargs)
        finally:
            self._restore()
        self._send()
        # An optimizer that has cleared its gradients would have cleared these too.
        if self._own_gradients and all(each.grad is None for each in self._own_gradients):
            for parameter in itertools.chain(*self._sealed.values()):
                parameter.grad = None
        return result

    def _check(self, kwargs: dict[str, Any]) -> None:
        if "grad_scaler" in kwargs:
            raise GraphError(
                "this optimizer unscales its gradients itself, which a server's own optimizer "
                "would miss: serve the module with trainable=True"
            )
        if len({server.status.instance or server for server in self._sealed}) < len(self._sealed):
            raise GraphError(
                "this optimizer holds two Remotes of one server, which would step twice: call one "
                "Remote twice"
            )
        for server, parameters in self._sealed.items():
            held = set(map(id, parameters))
            for each in (reference() for reference in _sealed[server]):
                if each is not None and each.requires_grad and id(each) not in held:
                    raise _holds_some(server)
        self._check_rates()

    def _check_rates(self) -> None:
        first = _first_rates.get(self._optimizer, [])
        if first is None:
            return
        groups = self._optimizer.param_groups
        groups = [group for group in groups if any(map(is_sealed, group["params"]))]
        rates = [float(group.get("lr") or 0) for group in groups]
        _first_rates[self._optimizer] = first or rates
        if (first and rates[: len(first)] != first) or 0 in rates or len(set(rates)) > 1:
            _first_rates[self._optimizer] = None
            warnings.warn(
                "the learning rate of a Remote's parameters has been changed or set apart here, "
                "but their server has its own optimizer, whose rate applies. Set it there, or "
                "serve the module with trainable=True",
                stacklevel=2,
            )

    def _hide(self) -> None:
        for server, parameters in self._sealed.items():
            self._hidden[server] = {each: each.grad for each in parameters}
            for parameter in parameters:
                parameter.grad = None
        own = _parameters_of(self._optimizer)
        self._own_gradients = [each for each in own if each.grad is not None]

    def _restore(self) -> None:
        while self._hidden:
            for parameter, gradient in self._hidden.popitem()[1].items():
                parameter.grad = gradient

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        self._evaluations += 1
        if self._evaluations > 1:
            raise GraphError(
                "this optimizer evaluates its closure twice in a step, and a server's own "
                "optimizer steps only once, afterwards: serve the module with trainable=True"
            )
        self._restore()
        try:
            return closure()
        finally:
            self._hide()

    def _send(self) -> None:
        # A GradScaler leaves unscaling and skipping to a fused step.
        scale = getattr(self._optimizer, "grad_scale", None)
        found_inf = getattr(self._optimizer, "found_inf", None)
        if found_inf is not None and bool(found_inf):
            return
        for server, parameters in self._sealed.items():
            if _this_thread.stepping[server]:
                continue
            gradients = {each: each.grad for each in parameters}
            numbers = gradient_handles(server, gradients)
            if scale is not None:
                for gradient in gradients.values():
                    if gradient is not None:
                        gradient.div_(scale)
            _this_thread.stepping[server] = True
            server.step_server(numbers)
