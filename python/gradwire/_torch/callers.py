"""Reads the call stack and the heap, for the few things that torch has no hook for."""

import gc
import sys
import threading
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

import torch

_LOAD_STATE_DICT = "torch.nn.modules.module.load_state_dict"
# These pass strict=False for the sake of tied weights, whatever their own caller wants. That is in
# their argument `strict`, if they have one. accelerate resumes through the last.
_LENIENT_LOADERS = (
    "transformers.trainer._load_from_checkpoint",
    "transformers.trainer._load_best_model",
    "safetensors.torch.load_model",
)


def frames_of(
    thread: int | None = None, skipping: tuple[str, ...] = ()
) -> Iterator[tuple[str, FrameType]]:
    """A thread's frames from the innermost outwards, each with the name of its module.

    `skipping` names packages to leave out, each with a final dot.
    """
    is_own = thread in (None, threading.get_ident())
    frame = sys._getframe(1) if is_own else sys._current_frames().get(thread or 0)
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if not f"{module}.".startswith(skipping):
            yield module, frame
        frame = frame.f_back


def _arguments(thread: int | None, wanted: Mapping[str, str]) -> Iterator[tuple[str, Any]]:
    """Finds a thread's running calls of some functions, from the innermost outwards.

    `wanted` maps a function to the name of an argument. Each call gives its function, and the value
    of that argument, or None.
    """
    for module, frame in frames_of(thread):
        if (function := f"{module}.{frame.f_code.co_name}") in wanted:
            yield function, frame.f_locals.get(wanted[function])


def loads_strictly() -> bool:
    """The user's `strict` for the running `load_state_dict`, which tells each module True."""
    calls = list(_arguments(None, dict.fromkeys((_LOAD_STATE_DICT, *_LENIENT_LOADERS), "strict")))
    deciding = [call for call in calls if call[0] in _LENIENT_LOADERS] or calls
    return not deciding or deciding[0][1] is None or bool(deciding[0][1])


def user_line(thread: int | None = None) -> tuple[str, int] | None:
    """The file and line of a thread's innermost caller that is neither torch nor gradwire."""
    for _, frame in frames_of(thread, skipping=("torch.", "gradwire.", "contextlib.")):
        return frame.f_code.co_filename, frame.f_lineno
    return None


def roots_of_backward(thread: int) -> list[torch.Tensor]:
    """The tensors that a thread is differentiating. The engine tells a hook nothing of them."""
    wanted = {"torch.autograd.backward": "tensors", "torch.autograd.grad": "outputs"}
    calls = list(_arguments(thread, wanted))
    roots = calls[-1][1] if calls else ()  # The inner calls are those of activation checkpoints.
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
