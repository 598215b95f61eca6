"""The names of a call's arguments, as stages and descriptions show them."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from gradwire._objects.keras import keras_layer_class


def positional_names(forward: Callable[..., Any], count: int) -> list[str]:
    """The names of a function's first `count` arguments, with "args[2]" for an unnamed one."""
    try:
        parameters = list(inspect.signature(forward).parameters.values())
    except ValueError:  # A builtin has no signature.
        parameters = []
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return [names[index] if index < len(names) else f"args[{index}]" for index in range(count)]


def forward_names(cls: Any, count: int) -> list[str]:
    """The same for a class of modules. That of a scripted module has no forward."""
    forward = getattr(cls, "call" if issubclass(cls, keras_layer_class()) else "forward", None)
    bound = partial(forward if callable(forward) else nn.Module.forward, None)
    return positional_names(bound, count)
