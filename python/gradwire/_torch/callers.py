"""Reads the call stack, where torch tells a module nothing of why it is being asked."""

import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType

import torch

# These pass strict=False for the sake of tied weights, whatever their own caller wants. That is in
# their argument `strict`, if they have one. accelerate resumes through the last.
_LENIENT_LOADERS = {
    ("transformers.trainer", "_load_from_checkpoint"),
    ("transformers.trainer", "_load_best_model"),
    ("safetensors.torch", "load_model"),
}


def loads_strictly() -> bool:
    """The user's `strict` for the running `load_state_dict`, which tells each module True."""
    strict = None
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) in _LENIENT_LOADERS:
            return bool(frame.f_locals.get("strict", True))
        if strict is None and frame.f_code is torch.nn.Module.load_state_dict.__code__:
            strict = bool(frame.f_locals["strict"])
    return strict is not False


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


def in_torch_save() -> bool:
    return _called_from("torch.serialization")


def in_jit_setup() -> bool:
    return _called_from("torch.jit._trace")


def _frames(thread: int) -> Iterator[FrameType]:
    is_own = thread == threading.get_ident()
    frame = sys._getframe() if is_own else sys._current_frames().get(thread)
    while frame is not None:
        yield frame
        frame = frame.f_back


def user_line(thread: int) -> tuple[str, int] | None:
    """The file and line of a thread's innermost caller that is neither torch nor gradwire."""
    for frame in _frames(thread):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("torch", "gradwire"):
            return frame.f_code.co_filename, frame.f_lineno
    return None


def roots_of_backward(thread: int) -> list[torch.Tensor]:
    """The tensors that a thread is differentiating. The engine tells a hook nothing of them."""
    names = {torch.autograd.backward.__code__: "tensors", torch.autograd.grad.__code__: "outputs"}
    calls = [frame for frame in _frames(thread) if frame.f_code in names]
    # The inner ones are those of activation checkpoints.
    roots = calls[-1].f_locals[names[calls[-1].f_code]] if calls else ()
    listed = roots if isinstance(roots, list | tuple) else [roots]
    return [root for root in listed if isinstance(root, torch.Tensor)]


def requires_grad_being_set() -> bool | None:
    """What a running `Module.requires_grad_` was given. It tells submodules nothing."""
    for frame in _frames(threading.get_ident()):
        if frame.f_code is torch.nn.Module.requires_grad_.__code__:
            return bool(frame.f_locals["requires_grad"])
    return None
