"""Keeps torch.compile away from gradwire's own code."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

from gradwire._torch.lookup import UnsupportedTorch, private

set_frame_hook = private("_dynamo.eval_frame.set_eval_frame", "recording")
_frames = private("_dynamo.eval_frame", "torch.compile")


def never_compile(function: Callable[..., Any]) -> None:
    """Keeps torch.compile out of a function and of all that it calls.

    It runs on import. If this torch has no way to do it, only a compiled caller suffers.
    """
    with contextlib.suppress(AttributeError, UnsupportedTorch):
        skip = _frames._FrameAction.SKIP
        _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(skip, skip))


def compiler_is_loaded() -> bool:
    """Importing it takes seconds, and nothing can have been compiled before."""
    return "torch._dynamo" in sys.modules


def is_compiler_mark(name: str) -> bool:
    """Whether an attribute of a tensor is the compiler's, which is of no use to another process."""
    return name.startswith("_dynamo_")
