"""Reads the call stack and the heap, for the few things that torch has no hook for."""

import gc
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

# These pass strict=False for the sake of tied weights, whatever their own caller wants. That is in
# their argument `strict`, if they have one. accelerate resumes through the last.
_LENIENT_LOADERS = {
    ("transformers.trainer", "_load_from_checkpoint"),
    ("transformers.trainer", "_load_best_model"),
    ("safetensors.torch", "load_model"),
}


def frames_of(thread: int | None = None) -> Iterator[tuple[str, FrameType]]:
    """A thread's frames from the innermost outwards, each with the name of its module."""
    is_own = thread in (None, threading.get_ident())
    frame = sys._getframe(1) if is_own else sys._current_frames().get(thread or 0)
    while frame is not None:
        yield frame.f_globals.get("__name__", ""), frame
        frame = frame.f_back


def _argument(frame: FrameType, name: str, default: Any = None) -> Any:
    return frame.f_locals.get(name, default)


def loads_strictly() -> bool:
    """The user's `strict` for the running `load_state_dict`, which tells each module True."""
    strict = None
    for module, frame in frames_of():
        if (module, frame.f_code.co_name) in _LENIENT_LOADERS:
            return bool(_argument(frame, "strict", True))
        if strict is None and frame.f_code is torch.nn.Module.load_state_dict.__code__:
            strict = bool(_argument(frame, "strict"))
    return strict is not False


def user_line(thread: int) -> tuple[str, int] | None:
    """The file and line of a thread's innermost caller that is neither torch nor gradwire."""
    for module, frame in frames_of(thread):
        if module.partition(".")[0] not in ("torch", "gradwire"):
            return frame.f_code.co_filename, frame.f_lineno
    return None


def roots_of_backward(thread: int) -> list[torch.Tensor]:
    """The tensors that a thread is differentiating. The engine tells a hook nothing of them."""
    names = {torch.autograd.backward.__code__: "tensors", torch.autograd.grad.__code__: "outputs"}
    calls = [frame for _, frame in frames_of(thread) if frame.f_code in names]
    # The inner ones are those of activation checkpoints.
    roots = _argument(calls[-1], names[calls[-1].f_code]) if calls else ()
    listed = roots if isinstance(roots, list | tuple) else [roots]
    return [root for root in listed if isinstance(root, torch.Tensor)]


def live_instances(classes: type | tuple[type, ...]) -> list[Any]:
    """Searches the heap, which is slow. The collector lists nothing that `gc.freeze` set aside."""
    was_frozen = gc.get_freeze_count() > 0
    gc.unfreeze()
    gc.collect()
    found = [each for each in gc.get_objects() if issubclass(type(each), classes)]
    if was_frozen:
        gc.freeze()
    return found
