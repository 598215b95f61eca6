"""Common code that torch.export refuses, though it is one fixed program. In force while tracing."""

import contextlib
import functools
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from gradwire._torch.export import unvalidated_distributions

# Without this hint, at this position or by this name, they read the mask to choose a kernel.
_CAUSAL_HINTS = {
    nn.TransformerEncoder.forward: (3, "is_causal"),
    nn.TransformerDecoder.forward: (6, "tgt_is_causal"),
}


@contextlib.contextmanager
def export_patches(modules: Iterable[nn.Module]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        # A distribution reads its arguments only to check their range.
        undo.enter_context(unvalidated_distributions())
        for module in modules:
            if hint := _CAUSAL_HINTS.get(type(module).forward):
                hook = functools.partial(_apply_mask, *hint)
                undo.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            for source in _sources(type(module)):
                if "len" not in source:
                    source["len"] = _symbolic_length
                    undo.callback(source.pop, "len")
        yield


def _apply_mask(
    position: int, name: str, module: nn.Module, args: Any, kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    if len(args) <= position and kwargs.get(name) is None:
        kwargs = kwargs | {name: False}
    return args, kwargs


def _sources(kind: type) -> Iterator[dict[str, Any]]:
    """The globals of the files that define a module's class and its bases, other than torch's."""
    for base in kind.__mro__:
        source = sys.modules.get(base.__module__)
        if source and issubclass(base, nn.Module) and not base.__module__.startswith("torch."):
            yield vars(source)


def _symbolic_length(value: Any) -> Any:
    """The builtin can return only an int, which would fix the size."""
    return value.shape[0] if isinstance(value, torch.Tensor) and value.dim() else len(value)
