"""Keeps torch.compile away from gradwire's own code."""

import contextlib
import itertools
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from gradwire._torch.callers import frames_of
from gradwire._torch.lookup import UnsupportedTorch, private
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


def compiler_is_loaded() -> bool:
    """Whether torch._dynamo is imported. That takes seconds, and until then nothing is compiled."""
    return "torch._dynamo" in sys.modules
