"""Follows the steps of optimizers that hold a Remote's parameters.

torch has no hook for an optimizer's construction, and its step hooks do not run after an exception.
So once a Remote has parameters, `Optimizer.add_param_group` and `load_state_dict` are wrapped, and
so is `step` in each class whose instances are given such parameters. For any other optimizer the
wrappers do nothing.

With open parameters, the step runs as it is. Its ops are queued, and sent together when the
outermost `step` returns. Sealed parameters are for the server's optimizer, which steps just before
the innermost `step` runs. They have no gradients while that runs, so it passes them over.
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

from torch import Tensor
from torch.optim import Optimizer

from gradwire import _torch
from gradwire._remote_tensors import optimizers
from gradwire._remote_tensors.optimizers import parameters_of
from gradwire._remote_tensors.sealed import WithheldGradient, is_sealed, withheld_error
from gradwire._remote_tensors.tensor import Flag, RemoteTensor, is_on
from gradwire._serving.client import relay
from gradwire._serving.client.proxy import ServerProxy
from gradwire._sessions import requests
from gradwire.errors import Error, GraphError

Held = dict[ServerProxy, list[RemoteTensor]]
Gradients = Mapping[Any, Tensor | None]

_live: weakref.WeakSet[Optimizer] = weakref.WeakSet()
_live_lock = threading.Lock()
# The learning rates that an optimizer had for sealed parameters, or None once it has been told.
_first_rates: weakref.WeakKeyDictionary[Optimizer, list[float] | None] = weakref.WeakKeyDictionary()
# The parameters that each server's own optimizer trains. They hold their proxy, so it cannot.
_trained: weakref.WeakKeyDictionary[ServerProxy, list[weakref.ref[RemoteTensor]]] = (
    weakref.WeakKeyDictionary()
)


class _Thread(threading.local):
    def __init__(self) -> None:
        # The servers whose step is running, and whether their own optimizer has stepped.
        self.stepping: dict[ServerProxy, bool] = {}
        self.hides_gradients = False


_this_thread = _Thread()


def follow(server: ServerProxy, parameters: list[RemoteTensor]) -> None:
    _trained[server] = [weakref.ref(x) for x in parameters if is_sealed(x) and not is_fixed(x)]
    _wrap_optimizer_class()


def is_fixed(tensor: Tensor) -> bool:
    """Whether it is a parameter of a server that trains nothing."""
    handle = tensor._handle if is_sealed(tensor) else None  # type: ignore[attr-defined]
    return handle is not None and handle.proxy.description.tensors[handle.number].is_fixed


def _held_by(optimizer: Optimizer) -> Held:
    found = optimizers.remote_parameters(optimizer).items()
    return {proxy: parameters for proxy, parameters in found if type(proxy) is ServerProxy}


def check_that_one_holds(server: ServerProxy, parameters: Sequence[Tensor]) -> None:
    """For a backward pass that is about to give these parameters gradients."""
    sealed = {id(each) for each in parameters if is_sealed(each)}
    if not sealed:
        return
    with _live_lock:
        optimizers = list(_live)
    counts = [len(sealed.intersection(map(id, parameters_of(each)))) for each in optimizers]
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


def step_servers(gradients: Mapping[ServerProxy, Gradients], check_only: bool = False) -> None:
    """Makes these servers' own optimizers step, each on the gradients of its sealed parameters.

    Several servers are all asked first, so that none steps if another cannot.
    """
    handles = {server: _handles_of(server, each) for server, each in gradients.items()}
    for server in handles if check_only or len(handles) > 1 else ():
        server.ask(requests.Step(True, server.settings.timeout), handles[server])
    for server in () if check_only else handles:
        server.ask(requests.Step(False, server.settings.timeout), handles[server])
        server.step_is_due = False


def _handles_of(server: ServerProxy, gradients: Gradients) -> dict[int, int]:
    """By each parameter's place, the handle of its gradient."""
    numbers = {}
    for parameter, gradient in gradients.items():
        if isinstance(gradient, WithheldGradient):
            raise withheld_error()
        if gradient is not None:
            handle: Any = gradient._handle if is_on(server, gradient) else None  # type: ignore[attr-defined]
            if handle is None or not handle.flags & Flag.GRADIENT:
                raise GraphError(
                    "a server's own optimizer takes only the gradients that its backward gave. To "
                    "assign others, serve the module with trainable=True"
                )
            numbers[parameter._handle.number] = handle.number
    return numbers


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
        optimizers.move_state(self)

    Optimizer.add_param_group = add_and_follow  # type: ignore[method-assign]
    Optimizer.load_state_dict = load_and_move  # type: ignore[method-assign]


def _is_innermost(step: Callable[..., Any], optimizer: Optimizer) -> bool:
    """Whether this `step` is the one that updates weights. A subclass's or a wrapper's runs around
    that one, and may clip the gradients first."""
    *_, last = (x for x in type(optimizer).__mro__ if "step" in vars(x) and x is not Optimizer)
    holds_another = any(isinstance(x, Optimizer) for x in vars(optimizer).values())
    return inspect.unwrap(step) is inspect.unwrap(vars(last)["step"]) and not holds_another


def _following(step: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(step)
    def follow_step(*args: Any, **kwargs: Any) -> Any:
        if not (held := _held_by(optimizer := args[0])):
            return step(*args, **kwargs)
        sealed = {server: [*filter(is_sealed, each)] for server, each in held.items()}
        sealed = {server: each for server, each in sealed.items() if each}
        _check_trained(sealed)
        with contextlib.ExitStack() as steps:
            for server in held.keys() - _this_thread.stepping.keys():
                writes = any(each.requires_grad and not is_sealed(each) for each in held[server])
                steps.enter_context(_step_of(server, writes))
            served = relay.this_thread.relay
            if sealed and _is_innermost(step, optimizer) and not (served and served.is_stepping):
                return _SealedStep(optimizer, sealed).run(step, args, kwargs)
            return step(*args, **kwargs)

    follow_step.follows_remotes = True  # type: ignore[attr-defined]
    return follow_step


def _check_trained(sealed: Held) -> None:
    for server, parameters in sealed.items():
        if any(each.requires_grad and is_fixed(each) for each in parameters):
            raise GraphError(
                f"this optimizer holds parameters of the Remote of {server.peer} that their server "
                "does not train, so they would never change. Serve the module with trainable=True, "
                "or freeze them with requires_grad_(False)"
            )
    if sealed and _this_thread.hides_gradients:
        raise GraphError(
            "this optimizer steps another one, and has not seen the gradients that are for a "
            "server's own optimizer: keep the inner one as an attribute, or use trainable=True"
        )


@contextlib.contextmanager
def _step_of(server: ServerProxy, writes: bool) -> Iterator[None]:
    try:
        server.begin_step(writes)
        _this_thread.stepping[server] = False
        yield
    except BaseException:
        with contextlib.suppress(Error):
            server.end_step(failed=True)
        raise
    else:
        server.end_step(failed=False)
    finally:
        server.step_part = requests.StepPart.NONE
        _this_thread.stepping.pop(server, None)


class _SealedStep:
    """One step of a client's optimizer, beside which the servers' own optimizers step."""

    def __init__(self, optimizer: Optimizer, sealed: Held) -> None:
        self._optimizer, self._sealed = optimizer, sealed
        self._followers = {
            server: each for server, each in sealed.items() if not server.describe().steps_manually
        }
        self._hidden: dict[Tensor, Tensor | None] = {}
        self._own_gradients: list[Tensor] = []
        self._evaluations = 0

    def run(self, step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._check(kwargs)
        if (closure := optimizers.closure_of(args, kwargs)) is None:
            self._step_servers()
        else:
            args, kwargs = optimizers.with_closure(args, kwargs, lambda: self._evaluate(closure))
        try:
            self._hide()
            result = step(*args, **kwargs)
        finally:
            self._restore()
        if closure is not None:
            self._step_servers()
        # An optimizer that has cleared its gradients would have cleared these too.
        if self._own_gradients and all(each.grad is None for each in self._own_gradients):
            for parameter in itertools.chain(*self._followers.values()):
                parameter.grad = None
        return result

    def _check(self, kwargs: dict[str, Any]) -> None:
        if "grad_scaler" in kwargs:
            raise GraphError(
                "this optimizer unscales its gradients itself, which a server's own optimizer "
                "would miss: serve the module with trainable=True"
            )
        stepped = [
            server for server, each in self._followers.items() if not all(map(is_fixed, each))
        ]
        if len({server.status.instance or server for server in stepped}) < len(stepped):
            raise GraphError(
                "this optimizer holds two Remotes of one server, which would step twice: call one "
                "Remote twice"
            )
        for server in stepped:
            held = set(map(id, self._sealed[server]))
            for each in (reference() for reference in _trained[server]):
                if each is not None and each.requires_grad and id(each) not in held:
                    raise _holds_some(server)
        if stepped:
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
        self._hidden = {each: each.grad for each in itertools.chain(*self._sealed.values())}
        _this_thread.hides_gradients = True
        for parameter in self._hidden:
            parameter.grad = None
        self._own_gradients = [x for x in parameters_of(self._optimizer) if x.grad is not None]

    def _restore(self) -> None:
        for parameter, gradient in self._hidden.items():
            parameter.grad = gradient
        self._hidden, _this_thread.hides_gradients = {}, False

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        self._evaluations += 1
        if self._evaluations > 1:
            raise GraphError(
                "this optimizer evaluates its closure twice in a step, and a server's own "
                "optimizer steps only once, afterwards: serve the module with trainable=True"
            )
        self._restore()
        loss = closure()
        step_servers(self._gradients_to_apply(), check_only=True)
        self._hide()
        return loss

    def _gradients_to_apply(self) -> dict[ServerProxy, Gradients]:
        return {
            server: {each: each.grad for each in parameters}
            for server, parameters in self._followers.items()
            if not (_this_thread.stepping[server] or all(map(is_fixed, parameters)))
        }

    def _step_servers(self) -> None:
        # A GradScaler leaves unscaling and skipping to a fused step.
        scale = getattr(self._optimizer, "grad_scale", None)
        found_inf = getattr(self._optimizer, "found_inf", None)
        if found_inf is not None and bool(found_inf):
            return
        for server, parameters in self._sealed.items():
            present = [each.grad for each in parameters if each.grad is not None]
            server.awaits_manual_step |= bool(present)
            for gradient in present if scale is not None else ():
                gradient.div_(scale)
        step_servers(gradients := self._gradients_to_apply())
        _this_thread.stepping |= dict.fromkeys(gradients, True)
