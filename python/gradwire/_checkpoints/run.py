"""The objects of a run, as the members of a checkpoint."""

from collections.abc import Mapping
from typing import Any

import torch

from gradwire._checkpoints.members import GeneratorMember, Member, ScalerMember
from gradwire._checkpoints.modules import ModuleMember
from gradwire._checkpoints.optimizers import OptimizerMember


def members_of(model: Any, optimizer: Any, state: Any) -> tuple[dict[str, Any], dict[str, Member]]:
    """The run's objects by their names in a checkpoint, and a member for each."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    if not isinstance(state, Mapping | None):
        raise TypeError(f"state must map names to objects, not be a {type(state).__name__}")
    objects = {"model": model} if optimizer is None else {"model": model, "optimizer": optimizer}
    objects |= {f"state.{name}": value for name, value in (state or {}).items()}
    return objects, {name: _member_for(name, each) for name, each in objects.items()}


def _member_for(name: str, value: Any) -> Member:
    if isinstance(value, torch.nn.Module):
        return ModuleMember(name, value)
    if isinstance(value, torch.optim.Optimizer):
        return OptimizerMember(name, value)
    if isinstance(value, torch.Generator):
        return GeneratorMember(name, value)
    if isinstance(value, torch.amp.GradScaler):
        return ScalerMember(name, value)
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return Member(name, value)
    raise TypeError(
        f"{name} is a {type(value).__name__}, which has no state_dict and load_state_dict. "
        "Plain values go in extra="
    )
