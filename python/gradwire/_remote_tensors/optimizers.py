"""Keeps an optimizer's state beside its remote parameters, and keeps its steps whole."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim import optimizer as step_hooks

from gradwire._remote_tensors.sealed import is_sealed
from gradwire._remote_tensors.tensor import Flag, RemoteTensor

StepArguments = tuple[tuple[Any, ...], dict[str, Any]]


@functools.cache
def follow_steps() -> None:
    """The hooks are global, because an optimizer may be older than its parameters' move."""
    step_hooks.register_optimizer_step_pre_hook(_before_step)
    step_hooks.register_optimizer_step_post_hook(_after_step)


def parameters_of(optimizer: Optimizer) -> Iterator[Tensor]:
    for group in getattr(optimizer, "param_groups", ()):
        yield from group["params"]


def remote_parameters(optimizer: Optimizer) -> dict[Any, list[RemoteTensor]]:
    """By their proxies."""
    found: dict[Any, list[RemoteTensor]] = {}
    for parameter in parameters_of(optimizer):
        if isinstance(parameter, RemoteTensor):
            found.setdefault(parameter._handle.proxy, []).append(parameter)
    return found


def move_state(optimizer: Optimizer) -> None:
    """Single numbers, such as step counts, stay local, as they do for a parameter on a GPU."""
    for proxy, parameters in remote_parameters(optimizer).items():
        states = [optimizer.state.get(each) for each in parameters if not is_sealed(each)]
        local = [
            (state, key, value)
            for state in states
            if isinstance(state, dict)
            for key, value in state.items()
            if type(value) is Tensor and value.dim() and value.layout == torch.strided
        ]
        distinct = {id(value): value for _, _, value in local}
        copies = {key: proxy.upload(value) for key, value in distinct.items()}
        if copies:
            proxy.wait()  # The local state is the only one until the copies are known to exist.
        for state, key, value in local:
            state[key] = copies[id(value)]


def closure_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any] | None:
    """`args` begins with the optimizer."""
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    return closure if callable(closure) else None


def with_closure(args: tuple[Any, ...], kwargs: dict[str, Any], closure: Any) -> StepArguments:
    if len(args) > 1:
        return (args[0], closure, *args[2:]), kwargs
    return args, kwargs | {"closure": closure}


def _check_before_update(held: dict[Any, list[RemoteTensor]]) -> None:
    """Raises what would otherwise stop the step after it had changed some weights."""
    for proxy, parameters in held.items():
        proxy.confirm_ops()
        for parameter in parameters:
            if (gradient := parameter.grad) is not None:
                proxy.check_write(parameter._handle.memory)
                if isinstance(gradient, RemoteTensor) and gradient._handle.flags & Flag.LOST:
                    gradient._check_readable("step() before zero_grad()")


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> StepArguments | None:
    if not (held := remote_parameters(optimizer)):
        return None
    move_state(optimizer)
    if (closure := closure_of(args, kwargs)) is None:
        _check_before_update(held)
        return None

    def evaluate() -> Any:
        loss = closure()
        _check_before_update(held)
        return loss

    return with_closure(args, kwargs, evaluate)


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    for proxy in remote_parameters(optimizer):
        if proxy.queue.op_count and proxy.queue.stream_after:
            proxy.stream()
