"""Keeps torch.compile away from gradwire's own code."""

import contextlib
import itertools
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from gradwire._torch.callers import frames_of
from gradwire._torch.lookup import UnsupportedTorch, private
from gradwire._torch.shared_patch import SharedPatch
from gradwire.errors import GraphError

set_frame_hook = private("_dynamo.eval_frame.set_eval_frame", "recording")
_frames = private("_dynamo.eval_frame", "torch.compile")
_BUILDER = "torch._dynamo.variables.builder"


def never_compile(function: Callable[..., Any]) -> None:
    """Keeps torch.compile out of a function and of all that it calls.

    It runs on import. If this torch has no way to do it, only a compiled caller suffers.
    """
    with contextlib.suppress(AttributeError, UnsupportedTorch):
        skip = _frames._FrameAction.SKIP
        _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(skip, skip))


def break_graphs_at(cls: type) -> None:
    """Has torch.compile leave the code that uses a tensor of this subclass to Python.

    It would take one for an object that needs no gradient, and drop the backward of an autograd
    Function that is given it. It has no hook for this, but it does ask whether one can be traced.
    """

    def refuse(_: object) -> NoReturn:
        if any(module == _BUILDER for module, _ in itertools.islice(frames_of(), 5)):
            # Where the graph must be whole, this reaches the user.
            unsupported = private("torch._dynamo.exc:Unsupported", "torch.compile")
            raise type(GraphError.__name__, (unsupported, GraphError), {})(
                "a remote tensor cannot be compiled. That rules out fullgraph=True, and "
                "higher-order ops such as flex_attention and torch.cond: keep that layer local"
            )
        raise AttributeError("__tensor_flatten__")

    cls.__tensor_flatten__ = property(refuse)  # type: ignore[attr-defined]


def _force_eager(undo: contextlib.ExitStack) -> None:
    # Importing torch._dynamo takes seconds, and until it is imported nothing is compiled.
    if "torch._dynamo" in sys.modules:
        with contextlib.suppress(RuntimeError):  # torch refuses this inside a compiled function.
            undo.enter_context(torch.compiler.set_stance("force_eager"))


never_compile(_force_eager)
never_compile(SharedPatch.__exit__)
without_compiling = SharedPatch(_force_eager)
"""Runs compiled functions eagerly, in every thread. Without it, one that is called under a dispatch
mode would fall back on eager code for the rest of its life."""
