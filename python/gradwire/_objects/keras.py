"""A model's layers: its torch submodules, and the Keras layers that torch does not know of.

A Keras layer on the torch backend is a torch module. But a Keras model keeps its layers in a list
of its own, and all their weights in one ParameterDict. Keras itself is never imported here.
"""

import re
import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

from gradwire import _torch


def keras_layer_class() -> Any:
    """`keras.Layer` for `isinstance`, or an empty tuple if Keras has not been imported."""
    return getattr(sys.modules.get("keras"), "Layer", ())


def is_keras_layer(module: object) -> bool:
    return isinstance(module, keras_layer_class())


def children_of(module: Any) -> dict[str, nn.Module]:
    """A module's children by name, with its Keras layers.

    A Keras layer is listed under any attribute name that it has, and then under its own name.
    """
    children = {name: each for name, each in _torch.children_of(module).items() if each is not None}
    if is_keras_layer(module):
        for layer in module._flatten_layers(include_self=False, recursive=False):
            name = re.sub("[.#]", "_", layer.name)  # Those two have a meaning in a path.
            while children.setdefault(name, layer) is not layer:
                name += "_"
        # Keras's own containers come last, so that no layer or weight is named after one of them.
        children = dict(sorted(children.items(), key=lambda item: item[0].startswith("_")))
    return children


def _walk(path: str, module: nn.Module, around: set[int]) -> Iterator[tuple[str, nn.Module]]:
    """Yields a module and its descendants. `around` has the ids of its ancestors.

    A layer may refer to one of those, and the walk skips it there.
    """
    yield path, module
    for name, child in children_of(module).items():
        if id(child) not in (inside := around | {id(module)}):
            yield from _walk(f"{path}.{name}" if path else name, child, inside)


def named_layers(model: nn.Module, *, remove_duplicate: bool = True) -> list[tuple[str, nn.Module]]:
    """As `model.named_modules`, with the Keras layers too."""
    found = list(model.named_modules(remove_duplicate=remove_duplicate))
    if not any(is_keras_layer(module) for _, module in found):
        return found
    first: dict[object, tuple[str, nn.Module]] = {}
    for path, module in _walk("", model, set()):
        first.setdefault(id(module) if remove_duplicate else path, (path, module))
    return list(first.values())


def own_parameters(module: Any) -> dict[str, Any]:
    """A layer's own parameters by name. Those of a wrapped torch module belong to that module."""
    if not is_keras_layer(module) or type(module).__name__ == "TorchModuleWrapper":
        return _torch.parameter_table(module)
    variables = (*module._trainable_variables, *module._non_trainable_variables)
    return {variable.name: variable.value for variable in variables}
