"""Hands the calls of every custom autograd.Function to a tracer, by patching their metaclass.

`apply` itself cannot be replaced: users keep aliases such as `quantize = Quantize.apply`, and from
torch 2.14 these lead straight into C++. But on each call `apply` looks up attributes of the class:
first its node class, then, with autograd off, `forward` and `setup_context`. While a trace runs,
the metaclass notes the grad mode at the first, and answers the others with wrappers.
"""

import contextlib
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch.autograd.function import BackwardCFunction, Function

from gradwire import _torch

_NO_SETUP = Function.setup_context


def patch_functions(handler: Callable[..., Any]) -> contextlib.AbstractContextManager[Any]:
    """Makes this thread's `SomeFunction.apply(*args)` return `handler(SomeFunction, *args)`."""
    thread = threading.get_ident()
    callers_grad_mode: dict[type, bool] = {}  # For each `apply` that has not reached its forward.

    def look_up(function: type, name: str) -> Any:
        found = type.__getattribute__(function, name)
        if threading.get_ident() != thread:
            return found
        if name == _torch.NODE_CLASS:
            callers_grad_mode[function] = torch.is_grad_enabled()
        elif name == "forward" and function in callers_grad_mode:
            return partial(_forward, handler, function, callers_grad_mode.pop(function))
        elif name == "setup_context" and found is not _NO_SETUP:
            return partial(_setup_context, found)
        return found

    return mock.patch.object(type(Function), "__getattribute__", look_up)


def has_setup_context(function: Any) -> bool:
    return function.setup_context is not _NO_SETUP


def _forward(handler: Callable[..., Any], function: Any, grad_mode: bool, *args: Any) -> Any:
    # The trace did not see `apply` turn autograd off, so a `no_grad` block in the forward would
    # seem to leave it off for good. `apply` restores the mode when this returns.
    with _torch.without_function_modes():
        torch.set_grad_enabled(grad_mode)
    if has_setup_context(function):
        return handler(function, *args)
    node, *inputs = args
    result = handler(function, *inputs)
    _keep_plain_outputs(node, result)
    return result


def _setup_context(original: Any, context: Any, inputs: Sequence[Any], output: Any) -> None:
    if isinstance(context, BackwardCFunction):
        # This call is from `apply`. The handler has already run the original, on its own ctx.
        _keep_plain_outputs(context, output)
    else:
        original(context, inputs, output)


def _keep_plain_outputs(node: Any, result: Any) -> None:
    """Marks the outputs that need no gradient, or `apply` would make them all require one."""
    returned = result if isinstance(result, tuple) else (result,)
    node.mark_non_differentiable(
        *(each for each in returned if torch.is_tensor(each) and not each.requires_grad)
    )
