"""Finds optimizers in which one parameter's update depends on another parameter's gradient.

LAMB with `max_grad_norm` is one: its `step` divides by the norm of all gradients. An optimizer does
not see the gradients that a server's own optimizer applies, so it would use the norm of its own
half. No attribute says that an optimizer does this, so a new one of its class is tried on two small
weights. If the second weight ends differently when only the first one's gradients change, the two
are coupled.
"""

import inspect
from collections.abc import Callable
from types import NoneType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradwire import _torch
from gradwire._objects.randomness import random_states, restore_random_states

_IMMUTABLE = (float, int, str, tuple, NoneType)


def couples_parameters(
    optimizer: Optimizer, step: Callable[..., Any], device: torch.device
) -> bool:
    """`step` is the method that updates the weights, without the wrapper that runs step hooks."""
    try:
        small, again, large = (_train_pair(optimizer, step, device, x) for x in (1.0, 1.0, 1e4))
    except Exception:
        return False  # It needs more than weights, settings and gradients, such as a closure.
    # If two equal trials differ, the optimizer has its own source of noise, and nothing is shown.
    return torch.equal(small, again) and not torch.equal(small, large)


def _train_pair(
    optimizer: Optimizer, step: Callable[..., Any], device: torch.device, scale: float
) -> Tensor:
    """Returns the second weight after some steps, in which the first one's gradient grows."""
    known = vars(optimizer) | optimizer.defaults
    names = inspect.signature(type(optimizer)).parameters.keys() & known
    # The trial must share nothing with the user's optimizer that a step could change.
    settings = {x: known[x] for x in names if isinstance(known[x], _IMMUTABLE)}
    states = random_states()
    try:
        with _torch.unobserved(), torch.no_grad():
            values = torch.linspace(0.01, 0.02, 16, device=device).view(4, 4)
            first, second = (torch.nn.Parameter(values.clone()) for _ in range(2))
            trial = type(optimizer)([first, second], **settings)
            for number in range(3):
                first.grad, second.grad = values * scale**number, values.clone()
                step(trial)
            return second.detach()
    finally:
        restore_random_states(states)
