"""Temporary changes that let torch.export trace common code which it would refuse or specialize.

Each lasts for one traced forward. Real runs of the module, which the trace is compared with, are
made without them.
"""

import builtins
import contextlib
import functools
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from gradwire._torch.export import unvalidated_distributions

# The position and name of the argument that says whether the mask is causal. Without it these
# modules read the mask's values to choose a kernel, which a trace cannot do.
_CAUSAL_HINTS = {
    nn.TransformerEncoder.forward: (3, "is_causal"),
    nn.TransformerDecoder.forward: (6, "tgt_is_causal"),
}


@contextlib.contextmanager
def export_patches(modules: Sequence[nn.Module], *, symbolic_len: bool) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        # Validation branches on the arguments' values, and changes no result.
        undo.enter_context(unvalidated_distributions())
        for module in modules:
            if hint := _CAUSAL_HINTS.get(type(module).forward):
                hook = functools.partial(_assume_any_mask, *hint)
                undo.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        if symbolic_len:
            undo.enter_context(_symbolic_len(_defining_files(modules)))
        yield


def _assume_any_mask(
    position: int, name: str, module: nn.Module, args: Any, kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    if len(args) <= position and kwargs.get(name) is None:
        kwargs = kwargs | {name: False}
    return args, kwargs


def _defining_files(modules: Sequence[nn.Module]) -> set[str]:
    """The `__name__` of each file that defines a class of these modules, other than torch's."""
    bases = {base for module in modules for base in type(module).__mro__}
    names = {base.__module__ for base in bases if issubclass(base, nn.Module)}
    return {name for name in names if not name.startswith("torch.")}


@contextlib.contextmanager
def _symbolic_len(files: set[str]) -> Iterator[None]:
    """Makes `len(tensor)` in these files return `tensor.shape[0]`, which may be symbolic.

    CPython converts whatever `__len__` returns to a plain int, which fixes the size, so no tensor
    subclass or mode can do this. The builtin itself is replaced, as torch.export replaces `min`
    and `max`. Every other caller gets the builtin's answer.
    """
    original = builtins.len

    def length(value: Any, /) -> Any:
        if isinstance(value, torch.Tensor):
            frame: Any = inspect.currentframe()
            caller = frame.f_back.f_globals.get("__name__")
            del frame  # A frame that refers to itself would keep the tensor alive.
            if caller in files and value.dim():
                return value.shape[0]
        return original(value)

    builtins.len = length
    try:
        yield
    finally:
        builtins.len = original
