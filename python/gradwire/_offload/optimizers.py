"""Keeps optimizers' state on the worker of its parameters, and sends each step as it ends."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim import optimizer as step_hooks

from gradwire._offload.tensor import WorkerTensor


@functools.cache
def follow_all() -> None:
    """An optimizer may be older than the offload, and loading a state leaves it at home."""
    step_hooks.register_optimizer_step_pre_hook(_move_state)
    step_hooks.register_optimizer_step_post_hook(_send_step)


def _far_parameters(optimizer: Optimizer) -> list[WorkerTensor]:
    groups = getattr(optimizer, "param_groups", ())
    return [each for group in groups for each in group["params"] if isinstance(each, WorkerTensor)]


def _move_state(optimizer: Optimizer, *_: Any) -> None:
    """Single numbers, such as step counts, stay at home, as they do for a parameter on a GPU."""
    places: list[tuple[Any, Any]] = []
    copies: dict[int, WorkerTensor] = {}
    for parameter in _far_parameters(optimizer):
        state = optimizer.state.get(parameter)
        for key, value in state.items() if isinstance(state, dict) else ():
            if type(value) is Tensor and value.dim() and value.layout == torch.strided:
                places.append((state, key))
                if id(value) not in copies:
                    copies[id(value)] = parameter._handle.server.upload(value)
    # The state at home is the only one until the copies are known to have been made.
    for worker in {each._handle.server for each in copies.values()}:
        worker.wait()
    for state, key in places:
        state[key] = copies[id(state[key])]


def _send_step(optimizer: Optimizer, *_: Any) -> None:
    for worker in {each._handle.server for each in _far_parameters(optimizer)}:
        if worker.queue.op_count:
            worker.stream()
