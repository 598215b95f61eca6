"""The insides of optimizers and of `GradScaler`."""

from collections.abc import Callable
from typing import Any

import torch


def has_own_state_dict(optimizer: torch.optim.Optimizer) -> bool:
    """Whether an optimizer overrides `state_dict`, or has hooks on saving or loading it."""
    return type(optimizer).state_dict is not torch.optim.Optimizer.state_dict or any(
        hooks
        for name, hooks in vars(optimizer).items()
        if name.startswith("_optimizer_") and "state_dict" in name
    )


def has_unscaled(scaler: torch.amp.GradScaler) -> bool:
    """Whether `unscale_` has run for an optimizer that has not stepped yet."""
    states = scaler._per_optimizer_states.values() if scaler.is_enabled() else ()
    return any(state["stage"].name == "UNSCALED" for state in states)


def forget_unscaling(scaler: torch.amp.GradScaler) -> None:
    """Forgets that `unscale_` has run, as `update` does, so that the next `step` unscales."""
    if scaler.is_enabled():
        scaler._per_optimizer_states.clear()


def device_type_of(scaler: torch.amp.GradScaler) -> str:
    return scaler._device


def allow_foreach(tensor_class: type[torch.Tensor]) -> None:
    """Lets optimizers and clipping use foreach kernels for tensors of this class."""
    from torch.optim import optimizer
    from torch.utils import _foreach_utils

    optimizer._foreach_supported_types.append(tensor_class)
    _foreach_utils._foreach_supported_types.append(tensor_class)


def wrap_step(optimizer_class: type[Any], wrap: Callable[[Any], Any]) -> None:
    """Wraps a class's own `step`, inside the wrapper that runs an optimizer's step hooks."""
    step = vars(optimizer_class)["step"]
    hooks = torch.optim.Optimizer.profile_hook_step
    if getattr(step, "hooked", False):
        optimizer_class.step = hooks(wrap(step.__wrapped__))
        optimizer_class.step.hooked = True
    else:
        optimizer_class.step = wrap(step)


def is_optimizer_hook_table(attribute: str) -> bool:
    """Whether torch keeps an optimizer's step or state dict hooks under this attribute."""
    return attribute.startswith("_optimizer_")
