"""Follows the steps of optimizers that hold a Remote's parameters.

torch has no hook for an optimizer's construction, and its step hooks do not run after an exception.
So once a Remote has parameters, `Optimizer.add_param_group` and `load_state_dict` are wrapped, and
so is `step` in each class whose instances are given such parameters. For any other optimizer the
wrappers do nothing.

With `trainable=True`, the step runs as it is. Its ops are queued, and sent together when the
outermost `step` returns. Sealed parameters are for the server's optimizer, which steps just before
the innermost `step` runs. They have no gradients while that runs, so it skips them.
"""

import contextlib
import functools
import inspect
import itertools
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from gradwire import _torch
from gradwire._links.bodies import accelerator_of
from gradwire._objects.walking import instances_in
from gradwire._remote_tensors import optimizers
from gradwire._remote_tensors.optimizers import parameters_of
from gradwire._remote_tensors.sealed import is_sealed
from gradwire._remote_tensors.tensor import RemoteTensor
from gradwire._serving.client.coupled_updates import couples_parameters
from gradwire._serving.client.proxy import ServerProxy
from gradwire._serving.client.steps import Gradients, is_fixed, step_servers
from gradwire._sessions.requests import StepPart
from gradwire.errors import Error, GraphError, LinkError

Held = dict[ServerProxy, list[RemoteTensor]]

# In an optimizer's first group: the step counts of the spawned servers whose parameters it holds.
_SPAWNED_STEPS = "gradwire_spawned_steps"

# The live optimizers that hold a Remote's parameters. Each has the learning rates that it first
# had for sealed ones, or None once it has been warned about them.
_first_rates: weakref.WeakKeyDictionary[Optimizer, list[float] | None] = weakref.WeakKeyDictionary()
_lock = threading.Lock()
# What each optimizer last noted under _SPAWNED_STEPS. Any other value there has been loaded.
_noted_steps: weakref.WeakKeyDictionary[Optimizer, tuple[int, ...]] = weakref.WeakKeyDictionary()
# The optimizers that have passed `check_update_rule`.
_uncoupled: weakref.WeakSet[Optimizer] = weakref.WeakSet()


class _Thread(threading.local):
    def __init__(self) -> None:
        # The servers whose step is running, and whether their own optimizer has stepped.
        self.stepping: dict[ServerProxy, bool] = {}
        self.hides_gradients = False
        # Set while a server's own optimizer runs, since the servers below it have stepped already.
        self.has_stepped_below = False


this_thread = _Thread()


def _held_by(optimizer: Optimizer) -> Held:
    found = optimizers.remote_parameters(optimizer).items()
    return {proxy: parameters for proxy, parameters in found if type(proxy) is ServerProxy}


def check_that_one_holds(server: ServerProxy, parameters: list[RemoteTensor]) -> None:
    """For a backward pass that is about to give these parameters gradients."""
    server.stepped_together = sealed = {id(each) for each in parameters if is_sealed(each)}
    with _lock:
        live = list(_first_rates) if sealed else []
    counts = [len(sealed.intersection(map(id, parameters_of(each)))) for each in live]
    if sealed and len(sealed) not in counts:
        if any(counts):
            raise _holds_some(server)
        raise GraphError(
            f"no optimizer holds the parameters of the Remote of {server.peer}, so the server "
            "would never step. Give model.parameters(), the Remote's among them, to your "
            "optimizer and call its step(). To train only this side, call requires_grad_(False) "
            "on the Remote"
        )


def check_update_rule(optimizer: Optimizer) -> None:
    """Raises if its update would need the gradients that a server's own optimizer applies."""
    if optimizer in _uncoupled:
        return
    trained = [each for each in parameters_of(optimizer) if each.requires_grad]
    if 0 < sum(map(is_sealed, trained)) < len(trained):
        step = inspect.unwrap(_step_methods(optimizer)[-1][1])
        if couples_parameters(optimizer, step, accelerator_of(trained)):
            raise GraphError(
                f"{type(optimizer).__name__} combines all gradients in its update, as in a global "
                "norm, and would miss those that a server's own optimizer applies. Turn that "
                "setting off and clip before step(), or serve the module with trainable=True"
            )
        _uncoupled.add(optimizer)


def local_gradients_beside(server: ServerProxy) -> Iterator[Tensor]:
    """The client's own gradients in the optimizers that hold parameters of this server's."""
    with _lock:
        live = list(_first_rates)
    for optimizer in live:
        if server in _held_by(optimizer):
            yield from (x.grad for x in parameters_of(optimizer) if type(x.grad) is Tensor)


def _holds_some(server: ServerProxy) -> GraphError:
    return GraphError(
        f"an optimizer holds only some parameters of the Remote of {server.peer}, whose own "
        "optimizer steps them all at once. Give one optimizer all that require grad, or serve the "
        "module with trainable=True"
    )


def _with_sealed_places(optimizer: Optimizer, state_dict: Any) -> Any:
    """Adds the places that a state dict lacks if its optimizer did not hold sealed parameters."""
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
def follow_optimizers() -> None:
    add_param_group, load_state_dict = Optimizer.add_param_group, Optimizer.load_state_dict

    @functools.wraps(add_param_group)
    def add_and_follow(self: Optimizer, param_group: dict[str, Any]) -> None:
        add_param_group(self, param_group)
        if _held_by(self):
            with _lock:
                _first_rates.setdefault(self, [])
                for each, step in _step_methods(self):
                    if inspect.isfunction(step) and not hasattr(step, "follows_remotes"):
                        _torch.wrap_step(each, _following)

    @functools.wraps(load_state_dict)
    def load_and_move(self: Optimizer, state_dict: dict[str, Any]) -> None:
        if not _held_by(self):
            return load_state_dict(self, state_dict)
        load_state_dict(self, _with_sealed_places(self, state_dict))
        optimizers.move_state(self)

    Optimizer.add_param_group = add_and_follow  # type: ignore[method-assign]
    Optimizer.load_state_dict = load_and_move  # type: ignore[method-assign]


def _step_methods(optimizer: Optimizer) -> list[tuple[type, Any]]:
    classes = (each for each in type(optimizer).__mro__ if each is not Optimizer)
    return [(each, vars(each)["step"]) for each in classes if "step" in vars(each)]


def _is_innermost(step: Callable[..., Any], optimizer: Optimizer) -> bool:
    """Whether this `step` is the one that updates weights. A subclass's or a wrapper's runs around
    that one, and may clip the gradients first."""
    is_last = inspect.unwrap(step) is inspect.unwrap(_step_methods(optimizer)[-1][1])
    return is_last and not any(isinstance(each, Optimizer) for each in vars(optimizer).values())


def _following(step: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(step)
    def follow_step(*args: Any, **kwargs: Any) -> Any:
        if not (held := _held_by(optimizer := args[0])):
            return step(*args, **kwargs)
        sealed = {server: _trained_by_server(server, each) for server, each in held.items()}
        sealed = {server: each for server, each in sealed.items() if each}
        with contextlib.ExitStack() as steps:
            for server in held.keys() - this_thread.stepping.keys():
                writes = any(each.requires_grad and not is_sealed(each) for each in held[server])
                steps.enter_context(_step_of(server, writes))
                if writes and server.any_lost(_operands_of(optimizer, held[server])):
                    raise LinkError(
                        "this optimizer's state or gradients were lost when a session with "
                        f"{server.peer} ended, so nothing has stepped. Load a checkpoint or make a "
                        "new optimizer, and zero the gradients"
                    )
            if sealed and _is_innermost(step, optimizer) and not this_thread.has_stepped_below:
                return _SealedStep(optimizer, sealed).run(step, args, kwargs)
            return step(*args, **kwargs)

    follow_step.follows_remotes = True  # type: ignore[attr-defined]
    return follow_step


def _operands_of(optimizer: Optimizer, parameters: list[RemoteTensor]) -> Iterator[Any]:
    """The gradients and the state that a step of these parameters reads."""
    for parameter in parameters:
        if parameter.requires_grad:
            yield parameter.grad
            yield from instances_in(getattr(optimizer, "state", {}).get(parameter), RemoteTensor)


def _trained_by_server(server: ServerProxy, parameters: list[RemoteTensor]) -> list[RemoteTensor]:
    if any(each.requires_grad and is_fixed(each) for each in parameters):
        raise GraphError(
            f"this optimizer holds parameters of the Remote of {server.peer} that their server "
            "does not train, so they would never change. Serve the module with trainable=True, "
            "or freeze them with requires_grad_(False)"
        )
    return [each for each in parameters if is_sealed(each) and not is_fixed(each)]


@contextlib.contextmanager
def _step_of(server: ServerProxy, writes: bool) -> Iterator[None]:
    try:
        server.begin_step(writes)
        this_thread.stepping[server] = False
        yield
    except BaseException:
        with contextlib.suppress(Error):
            server.end_step(failed=True)
        raise
    else:
        server.end_step(failed=False)
    finally:
        server.step_part = StepPart.NONE
        this_thread.stepping.pop(server, None)


class _SealedStep:
    """One step of a client's optimizer, with which the servers' own optimizers step."""

    def __init__(self, optimizer: Optimizer, sealed: Held) -> None:
        self._optimizer, self._sealed = optimizer, sealed
        self._followers = {key: x for key, x in sealed.items() if not key.describe().steps_manually}
        self._spawned = [server for server in sealed if server.describe().shares_state]
        self._hidden: dict[Tensor, Tensor | None] = {}
        self._own_gradients: list[Tensor] = []
        self._has_evaluated = False

    def run(self, step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._check(kwargs)
        check_update_rule(self._optimizer)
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
        if self._spawned:
            counts = tuple(server.status.version for server in self._spawned)
            self._optimizer.param_groups[0][_SPAWNED_STEPS] = _noted_steps[self._optimizer] = counts
        # An optimizer that has cleared its gradients would have cleared these too.
        if self._own_gradients and all(each.grad is None for each in self._own_gradients):
            for parameter in itertools.chain(*self._followers.values()):
                parameter.grad = None
        return result

    def _check(self, kwargs: dict[str, Any]) -> None:
        if "grad_scaler" in kwargs or this_thread.hides_gradients:
            raise GraphError(
                "this optimizer unscales its gradients itself, or steps another optimizer that is "
                "not among its attributes, so a server's own optimizer cannot follow it: serve the "
                "module with trainable=True"
            )
        if len({server.status.instance for server in self._followers}) < len(self._followers):
            raise GraphError(
                "this optimizer holds two Remotes of one server, which would step twice: call one "
                "Remote twice"
            )
        for server, parameters in self._followers.items():
            if not server.stepped_together.issubset(map(id, parameters)):
                raise _holds_some(server)
        saved = self._optimizer.param_groups[0].get(_SPAWNED_STEPS, ())
        is_loaded = saved != _noted_steps.get(self._optimizer)
        for server, count in zip(self._spawned, saved if is_loaded else (), strict=False):
            # A manual server may have taken its own step after the count was noted.
            if not 0 <= server.status.version - count <= server.describe().steps_manually:
                raise GraphError(
                    f"this optimizer's state is from step {count}, and a spawned server's own "
                    f"optimizer, whose state cannot be loaded, is at step {server.status.version}. "
                    "Load only the weights, or spawn with trainable=True"
                )
        if self._followers and (first := _first_rates.get(self._optimizer)) is not None:
            self._check_rates(first)

    def _check_rates(self, first: list[float]) -> None:
        groups = self._optimizer.param_groups
        rates = [float(x.get("lr") or 0) for x in groups if any(map(is_sealed, x["params"]))]
        is_changed = rates[: len(first)] != first or 0 in rates or len(set(rates)) > 1
        _first_rates[self._optimizer] = None if is_changed else first or rates
        if is_changed:
            warnings.warn(
                "the learning rate of a Remote's parameters has been changed or set apart here, "
                "but their server has its own optimizer, whose rate applies. Set it there, or "
                "serve the module with trainable=True",
                stacklevel=2,
            )

    def _hide(self) -> None:
        self._hidden = {each: each.grad for each in itertools.chain(*self._sealed.values())}
        this_thread.hides_gradients = True
        for parameter in self._hidden:
            parameter.grad = None
        self._own_gradients = [x for x in parameters_of(self._optimizer) if x.grad is not None]

    def _restore(self) -> None:
        for parameter, gradient in self._hidden.items():
            parameter.grad = gradient
        self._hidden, this_thread.hides_gradients = {}, False

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        if self._has_evaluated:
            raise GraphError(
                "this optimizer evaluates its closure twice in a step, and a server's own "
                "optimizer steps only once, afterwards: serve the module with trainable=True"
            )
        self._has_evaluated = True
        self._restore()
        loss = closure()
        step_servers(self._gradients_to_apply(), check_only=True)
        self._hide()
        return loss

    def _gradients_to_apply(self) -> Gradients:
        due = (x for server, x in self._followers.items() if not this_thread.stepping[server])
        return {each: each.grad for each in itertools.chain(*due)}

    def _step_servers(self) -> None:
        # A GradScaler leaves unscaling and skipping to a fused step.
        if getattr(self._optimizer, "found_inf", None):
            return
        scale: Any = getattr(self._optimizer, "grad_scale", None)
        for server, parameters in self._sealed.items():
            present = [each.grad for each in parameters if each.grad is not None]
            server.awaits_manual_step |= bool(present)
            for gradient in present if scale is not None else ():
                gradient.div_(scale)
        step_servers(self._gradients_to_apply())
        this_thread.stepping |= dict.fromkeys(self._followers, True)
