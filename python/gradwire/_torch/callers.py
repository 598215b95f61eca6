"""Reads the call stack, where torch tells a module nothing of why it is being asked."""

import sys
import traceback

import torch


def loads_strictly() -> bool:
    """The `strict` of the running `load_state_dict`, which tells each module True regardless."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code is torch.nn.Module.load_state_dict.__code__:
            return bool(frame.f_locals["strict"])
    return True


def caller_makes_state_dict() -> bool:
    """Whether a module that is filling its state dict has called the function that asks."""
    return sys._getframe(2).f_code is torch.nn.Module._save_to_state_dict.__code__


def caller_is_module_cpu() -> bool:
    """Whether `Module.cpu` has called the function that asks, for one of its tensors."""
    return sys._getframe(2).f_code in torch.nn.Module.cpu.__code__.co_consts


def _called_from(*packages: str) -> bool:
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_globals.get("__name__", "").startswith(packages) for frame, _ in frames)


def in_data_parallel_setup() -> bool:
    """Whether DistributedDataParallel or FSDP is among the callers. Neither has a hook for it."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return False
    return _called_from("torch.nn.parallel.distributed", "torch.distributed.fsdp")


def in_jit_setup() -> bool:
    return _called_from("torch.jit._trace")
