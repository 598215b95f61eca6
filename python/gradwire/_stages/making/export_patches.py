"""Temporary changes that let torch.export trace common code which it would refuse or specialize.

Each lasts for one traced forward. Real runs of the module, which the trace is compared with, are
made without them.
"""

import contextlib
import functools
import inspect
import sys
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
def export_patches(modules: Sequence[nn.Module]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        # Validation branches on the arguments' values, and changes no result.
        undo.enter_context(unvalidated_distributions())
        for module in modules:
            if hint := _CAUSAL_HINTS.get(type(module).forward):
                hook = functools.partial(_assume_any_mask, *hint)
                undo.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        for file_globals in _defining_files(modules):
            if "len" not in file_globals:
                file_globals["len"] = _symbolic_len
                undo.callback(file_globals.pop, "len")
        yield


def _assume_any_mask(
    position: int, name: str, module: nn.Module, args: Any, kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    if len(args) <= position and kwargs.get(name) is None:
        kwargs = kwargs | {name: False}
    return args, kwargs


def _defining_files(modules: Sequence[nn.Module]) -> Iterator[dict[str, Any]]:
    """The globals of each file that defines a class of these modules, other than torch's."""
    bases = {base for module in modules for base in type(module).__mro__}
    for base in bases:
        if issubclass(base, nn.Module) and not base.__module__.startswith("torch."):
            yield getattr(sys.modules.get(base.__module__), "__dict__", {})
            # A class that was defined through `exec` has globals that are no module's.
            methods = filter(inspect.isfunction, vars(base).values())
            found = (getattr(inspect.unwrap(each), "__globals__", {}) for each in methods)
            yield from (each for each in found if each.get("__name__") == base.__module__)


def _symbolic_len(value: Any, /) -> Any:
    """Takes the place of `len`, and gives a tensor's `shape[0]`, which may be symbolic.

    CPython converts whatever `__len__` returns to a plain int, which would fix the size, so no
    tensor subclass or mode can do this.
    """
    return value.shape[0] if isinstance(value, torch.Tensor) and value.dim() else len(value)
